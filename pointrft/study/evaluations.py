"""A study's evaluations, each in its own directory."""

from collections.abc import Sequence
from dataclasses import replace

from pointrft.config.reward import AccuracyRule
from pointrft.evaluate.benchmarks import BENCHMARKS, CUSTOM
from pointrft.evaluate.resume import read_benchmark_version
from pointrft.evaluate.score import ScoredPredictions, check_scoring, select_benchmark
from pointrft.evaluate.settings import EvalSettings, Mode, Scoring
from pointrft.runs.evaluation_directory import RESULTS_FILE, get_predictions_path
from pointrft.runs.predictions import read_saved_predictions
from pointrft.utils.json_files import iter_jsonl, read_json

from .naming import EVALUATIONS_DIRECTORY, FORMAT_VERSION, StudyManifest, compute_short_hash
from .settings import Study
from .stages import GetModelFingerprint, PlannedRun
from .variants import Comparison, Variant

# By seed, variant and benchmark name.
Evaluations = dict[tuple[int, Variant, str], EvalSettings]


def check_study_scoring(study: Study) -> None:
    check_scoring(list(map(_get_benchmark_kind, study.benchmarks)), _build_scoring(study))


def plan_evaluations(
    study: Study,
    comparisons: Sequence[Comparison],
    variants: Sequence[Variant],
    runs: dict[tuple[int, Variant], PlannedRun],
    get_model_fingerprint: GetModelFingerprint,
    manifest: StudyManifest,
) -> Evaluations:
    """All seeds share the evaluations of the base model."""
    prompt = study.sft.prompt.model_dump(exclude_none=True)
    base_hash = manifest.resolve_hash(
        [get_model_fingerprint(FORMAT_VERSION), prompt], lambda: [get_model_fingerprint(1), prompt]
    )
    evaluations = {
        (seed, variant, name): _build_settings(study, variant, runs.get((seed, variant)), base_hash, name)
        for seed in study.config.seeds
        for variant in variants
        for comparison in comparisons
        if variant in comparison.rows.values()
        for name in comparison.benchmarks
    }
    return _keep_version_1_tolerance(evaluations) if manifest.initial_format_version == 1 else evaluations


def read_scored_predictions(settings: EvalSettings) -> ScoredPredictions:
    """Reads the verdicts that the evaluation saved, so no judge is called again."""
    file = get_predictions_path(settings.output, settings.benchmark)
    return ScoredPredictions(
        read_saved_predictions(file),
        [row["correct"] for row in iter_jsonl(file)],
        read_json(settings.output / RESULTS_FILE)["benchmarks"][settings.benchmark],
    )


def _build_settings(
    study: Study, variant: Variant, run: PlannedRun | None, base_hash: str, name: str
) -> EvalSettings:
    """Without a `run`, the base model is evaluated."""
    options, data, kind = study.config.eval, study.rft.data, _get_benchmark_kind(name)
    model_name = run.config.output.name if run else f"{variant.name}-{base_hash}"
    options_hash = compute_short_hash(
        [options.rows, options.skip_bad_rows, data.max_response_tokens, study.rft.model.dtype]
    )
    scoring = _build_scoring(study)
    if not select_benchmark(kind, scoring).judged:
        scoring = replace(scoring, judge_url=None, judge_model=None)
    return EvalSettings(
        model=str(run.model_directory) if run else study.sft.model.path,
        benchmark=kind,
        data=study.benchmarks[name],
        output=study.config.output / EVALUATIONS_DIRECTORY / model_name / f"{name}-{options_hash}",
        mode=Mode.SAVED if run else Mode.TEXT if variant.syntax else Mode.DIRECT,
        scoring=scoring,
        rows=options.rows,
        skip_bad_rows=options.skip_bad_rows,
        prompt={} if run else study.sft.prompt.model_dump(exclude_none=True),
        max_prompt_tokens=data.max_prompt_tokens,
        max_response_tokens=data.max_response_tokens,
        engine=options.engine,
        dtype=study.rft.model.dtype,
    )


def _keep_version_1_tolerance(evaluations: Evaluations) -> Evaluations:
    """Stored evaluations of a user's data allow 5%. If any is added, all are scored as `relaxed`."""
    custom = {
        key: item
        for key, item in evaluations.items()
        if (item.benchmark, item.scoring) == (CUSTOM, Scoring())
    }
    if all(read_benchmark_version(item.output, CUSTOM) == 1 for item in custom.values()):
        return evaluations
    scoring = Scoring(rule=AccuracyRule.RELAXED)
    return evaluations | {key: replace(item, scoring=scoring) for key, item in custom.items()}


def _get_benchmark_kind(name: str) -> str:
    return name if name in BENCHMARKS else CUSTOM


def _build_scoring(study: Study) -> Scoring:
    return Scoring(**study.config.eval.model_dump(include={"rule", "paper_rule", "judge_url", "judge_model"}))
