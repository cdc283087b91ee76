"""Runs a study: plans its runs, trains and evaluates the missing ones, and writes the tables."""

import functools
import gc
import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack

import torch
from rich.markdown import Markdown

from pointrft.distributed.context import DistributedContext, init_distributed
from pointrft.evaluate.run import evaluate
from pointrft.model.files import PretrainedModelFiles
from pointrft.train.fingerprints import compute_model_fingerprints
from pointrft.train.run import train
from pointrft.utils.filesystem import lock_output_directory, write_atomically
from pointrft.utils.json_files import write_json
from pointrft.utils.logging import create_console, print_lines, print_table

from .evaluations import Evaluations, check_study_scoring, plan_evaluations, read_scored_predictions
from .naming import StudyManifest
from .results import compute_comparison_results
from .settings import Study
from .stages import PlannedRun, delete_unused_checkpoints, inherit_checkpoint, plan_runs
from .synthetic_inputs import write_synthetic_inputs
from .tables import format_page, format_summary
from .variants import Comparison, Variant, build_comparisons, list_variants

logger = logging.getLogger(__name__)

TABLES_FILE, RESULTS_FILE = "tables.md", "study.json"


def run_study(study: Study, plan_only: bool = False) -> None:
    """Collective."""
    distributed, comparisons = init_distributed(), build_comparisons(study)
    check_study_scoring(study)
    with ExitStack() as stack:
        with distributed.propagate_errors():
            if distributed.is_main_process:
                stack.enter_context(lock_output_directory(study.config.output, "study"))
        runs, evaluations = distributed.run_on_rank_zero(lambda: plan_study(study))
        if distributed.is_main_process:
            print_table(
                ["run", "state"],
                ([run.config.output, "done" if run.is_finished else "to do"] for run in runs.values()),
            )
        if plan_only:
            return
        # The base model comes first, so every benchmark's rows are validated before any training.
        evaluated_directories = set()
        for (seed, variant, _), settings in evaluations.items():
            if settings.output not in evaluated_directories:
                if variant.sft_steps:
                    _finish_run(runs[seed, variant], runs.values(), distributed)
                logger.info("Evaluating into %s", settings.output)
                evaluate(settings)
                evaluated_directories.add(settings.output)
                _release_gpu_memory()
        distributed.run_on_rank_zero(lambda: _write_tables(study, comparisons, evaluations))


def plan_study(study: Study) -> tuple[dict[tuple[int, Variant], PlannedRun], Evaluations]:
    """The study's directory must be locked, since this writes the manifest and any synthetic inputs."""
    config, comparisons = study.config, build_comparisons(study)
    manifest, variants = StudyManifest.read(config.output), list_variants(comparisons)
    if manifest.initial_format_version == 1:
        study = study.with_version_1_rule()
    if config.drawn.train_rows:
        write_synthetic_inputs(config.drawn_directory, config.drawn)
    model_files = PretrainedModelFiles.open(study.sft.model.path)

    @functools.cache
    def get_model_fingerprint(format_version: int) -> str:
        return " ".join(compute_model_fingerprints(model_files, format_version).values())

    runs = plan_runs(study, variants, get_model_fingerprint, manifest)
    evaluations = plan_evaluations(study, comparisons, variants, runs, get_model_fingerprint, manifest)
    manifest.write()
    return runs, evaluations


def _finish_run(run: PlannedRun, all_runs: Collection[PlannedRun], distributed: DistributedContext) -> None:
    if not distributed.run_on_rank_zero(lambda: run.is_finished):
        distributed.run_on_rank_zero(lambda: inherit_checkpoint(run, all_runs))
        logger.info("Training %s", run.config.output)
        train(run.config)
        _release_gpu_memory()
    distributed.run_on_rank_zero(lambda: delete_unused_checkpoints(run, all_runs))


def _release_gpu_memory() -> None:
    """The next run plans for the whole GPU, and a finished run's modules are in reference cycles."""
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


def _write_tables(study: Study, comparisons: Sequence[Comparison], evaluations: Evaluations) -> None:
    output = study.config.output
    get_predictions = functools.cache(lambda *key: read_scored_predictions(evaluations[key]))
    results = [compute_comparison_results(item, study.config.seeds, get_predictions) for item in comparisons]
    write_json(output / RESULTS_FILE, {"comparisons": results})
    write_atomically(output / TABLES_FILE, format_page(results))
    create_console().print(Markdown(format_summary(results[0])), width=120)
    print_lines(f"All tables, with intervals and paired tests, are in {output / TABLES_FILE}")
