"""Runs an evaluation: validates the rows, generates the missing predictions, and scores them."""

import itertools
import logging
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from pointrft.config import EngineSettings
from pointrft.config.reward import AccuracyRule, RewardSettings
from pointrft.data.readers import ReadOptions, read_rows
from pointrft.data.records import Example, Response
from pointrft.data.tables import Row
from pointrft.distributed.context import DistributedContext, init_distributed
from pointrft.processing.chat import ChatRenderer
from pointrft.processing.validation import TokenLimits, validate_rows_distributed
from pointrft.recipe import build
from pointrft.rollout.interface import InferenceEngine, Request
from pointrft.rollout.prediction import iter_prompt_batches, parse_prediction, serialize_prediction
from pointrft.runs.evaluation_directory import RESULTS_FILE, get_predictions_path, get_verdicts_path
from pointrft.runs.predictions import read_saved_predictions
from pointrft.scoring.custom_rewards import load_custom_rewards
from pointrft.scoring.rewards import RewardSet, average_metrics, is_reward_key
from pointrft.scoring.rules import EXACT_YEARS
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import lock_output_directory
from pointrft.utils.json_files import append_jsonl, read_json, read_jsonl, write_json, write_jsonl
from pointrft.utils.logging import configure_logging

from .benchmarks import BENCHMARKS, CUSTOM, OUT_OF_DOMAIN, get_dataset_name, resolve_benchmark_paths
from .resume import BenchmarkData, prepare_output_directory, read_benchmark_version
from .score import Result, check_scoring, score_saved_predictions, select_benchmark
from .settings import EvalSettings, Mode
from .standalone import open_inference_engine, open_model
from .statistics import compute_mean_proportion

logger = logging.getLogger(__name__)


def evaluate(settings: EvalSettings) -> Result:
    """Collective. Returns the contents of results.json. Saved rows are not generated again."""
    configure_logging()
    distributed = init_distributed()
    limits = TokenLimits(settings.max_prompt_tokens, settings.max_response_tokens)
    engine_settings = build(EngineSettings, {"engine": settings.engine, "max_batch": settings.batch_size})
    with ExitStack() as stack:
        with distributed.propagate_errors():
            paths = resolve_benchmark_paths(settings.benchmark, settings.data)
            check_scoring(list(paths), settings.scoring)
            _check_sampling(settings)
            reward_settings = RewardSettings(custom=settings.rewards, custom_kwargs=settings.reward_kwargs)
            rewards = stack.enter_context(closing(RewardSet([], load_custom_rewards(reward_settings))))
            model_files = open_model(settings.model, settings.mode, settings.prompt)
            renderer = model_files.load_renderer()
            if distributed.is_main_process:
                stack.enter_context(lock_output_directory(settings.output, "evaluation"))
        data = {name: _load_benchmark(name, settings, paths, renderer, distributed) for name in paths}
        rewards.check_examples([example for item in data.values() for example in item.rows.examples])
        on_gpu = distributed.device.type == "cuda"
        finished_counts = distributed.run_on_rank_zero(
            lambda: prepare_output_directory(settings, model_files, data, on_gpu)
        )
        if any(finished_counts[name] < len(item.rows.examples) for name, item in data.items()):
            max_model_len = max(item.rows.get_max_sequence_length(limits) for item in data.values())
            with open_inference_engine(
                model_files,
                renderer,
                engine_settings,
                settings.dtype,
                max_model_len,
                distributed,
                settings.seed,
            ) as engine:
                for name, item in data.items():
                    _generate_rows(
                        name,
                        item.rows.examples,
                        finished_counts[name],
                        settings,
                        engine,
                        renderer,
                        distributed,
                    )
        return distributed.run_on_rank_zero(lambda: _write_results(settings, data, renderer, rewards))


def _check_sampling(settings: EvalSettings) -> None:
    temperature = settings.resolve_temperature()
    if settings.samples < 1 or not 0 <= temperature < float("inf"):
        raise PointRftError("--samples must be at least 1, and --temperature must be finite and at least 0")
    if settings.samples > 1 and not temperature:
        raise PointRftError(f"--samples {settings.samples} needs a --temperature above 0")


def _load_benchmark(
    name: str,
    settings: EvalSettings,
    paths: Mapping[str, Path],
    renderer: ChatRenderer,
    distributed: DistributedContext,
) -> BenchmarkData:
    row_count = BENCHMARKS[name].row_count if settings.rows is None else settings.rows or None
    version = distributed.run_on_rank_zero(lambda: read_benchmark_version(settings.output, name))
    with distributed.propagate_errors():
        options = ReadOptions(row_count, settings.seed, settings.images, settings.columns, version=version)
        rows = read_rows(paths[name], BENCHMARKS[name].split, options)
    limits = TokenLimits(settings.max_prompt_tokens, settings.max_response_tokens)
    needs_answer = name != CUSTOM or not settings.rewards
    validated = validate_rows_distributed(
        rows, renderer, limits, False, distributed, needs_answer=needs_answer
    )
    validated.raise_if_invalid(name, None if settings.skip_bad_rows else "--skip-bad-rows")
    return BenchmarkData(paths[name], validated, version)


def _generate_rows(
    name: str,
    examples: Sequence[Example],
    finished_count: int,
    settings: EvalSettings,
    engine: InferenceEngine,
    renderer: ChatRenderer,
    distributed: DistributedContext,
) -> None:
    """The file is in the data's order and seeds depend on the row, so any number of ranks can resume it."""
    global_batch_size = settings.batch_size * distributed.world_size
    batches = list(itertools.batched(range(finished_count, len(examples)), global_batch_size))
    local_batches = [batch[distributed.rank :: distributed.world_size] for batch in batches]
    max_tokens = (settings.max_response_tokens,) * settings.samples
    prompt_batches = iter_prompt_batches(renderer, ([examples[i] for i in batch] for batch in local_batches))
    with closing(prompt_batches):
        for batch, local_indices in zip(batches, local_batches, strict=True):
            with distributed.propagate_errors():
                prompts = dict(zip(local_indices, next(prompt_batches), strict=True))
                requests = [Request(prompts[index], max_tokens, (settings.seed, index)) for index in prompts]
                outputs = engine.generate(requests, settings.resolve_temperature()) if requests else []
                local_rows = {
                    index: [
                        serialize_prediction(
                            parse_prediction(renderer, examples[index], prompts[index], response),
                            bare=settings.mode is Mode.DIRECT,
                        )
                        | ({"sample": sample} if settings.samples > 1 else {})
                        | {"token_ids": response.token_ids}
                        for sample, response in enumerate(responses)
                    ]
                    for index, responses in zip(local_indices, outputs, strict=True)
                }
                del prompts, requests  # frees this batch's pixels before the prefetch of a third starts
            rows_by_index = ChainMap(*distributed.all_gather_object(local_rows))
            with distributed.propagate_errors():
                if distributed.is_main_process:
                    rows = (row for index in batch for row in rows_by_index[index])
                    append_jsonl(get_predictions_path(settings.output, name), rows)
            logger.info("%s: %d/%d", name, batch[-1] + 1, len(examples))


def _write_results(
    settings: EvalSettings, data: Mapping[str, BenchmarkData], renderer: ChatRenderer, rewards: RewardSet
) -> Result:
    scores = read_json(settings.output / RESULTS_FILE, missing_ok=True).get("benchmarks", {})
    scores |= {name: _score_benchmark(name, item, settings, renderer, rewards) for name, item in data.items()}
    results: Result = {"benchmarks": {name: scores[name] for name in BENCHMARKS if name in scores}}
    if all(name in scores for name in OUT_OF_DOMAIN):
        proportions, intervals = (
            [scores[name][key] for name in OUT_OF_DOMAIN] for key in ("accuracy", "accuracy_interval")
        )
        results["out_of_domain"] = compute_mean_proportion("accuracy", proportions, intervals)
    write_json(settings.output / RESULTS_FILE, results)
    return results


def _score_benchmark(
    name: str, data: BenchmarkData, settings: EvalSettings, renderer: ChatRenderer, rewards: RewardSet
) -> Result:
    """Also writes each row's verdict and rewards into the predictions file."""
    file, scoring = get_predictions_path(settings.output, name), settings.scoring
    benchmark = select_benchmark(name, scoring)
    if data.version == 1 and benchmark.rule is None and scoring.rule == AccuracyRule.AUTO:
        logger.info("%s keeps the rule of the release that started it. --rule selects another.", file)
        benchmark = benchmark._replace(rule=EXACT_YEARS)
    predictions = read_saved_predictions(file, accept_indices=name == "iconqa")
    scored = score_saved_predictions(predictions, name, benchmark, scoring, get_verdicts_path(file))
    rows = read_jsonl(file)
    if settings.rewards and not all("token_ids" in row for row in rows):
        raise PointRftError(f"--reward needs token ids, which {file} lacks; choose another output")
    reward_rows = _compute_row_rewards(rows, data.rows.examples, settings, renderer, rewards)
    write_jsonl(
        file,
        (
            {key: value for key, value in row.items() if not is_reward_key(key)}
            | {"correct": None if row.get("unlabeled") else is_correct, **reward_row}
            for row, is_correct, reward_row in zip(rows, scored.correct, reward_rows, strict=True)
        ),
    )
    dataset_name = {"name": get_dataset_name(data.path)} if name == CUSTOM else {}
    return scored.result | dataset_name | average_metrics(reward_rows) | {"skipped": len(data.rows.problems)}


def _compute_row_rewards(
    rows: Sequence[Row],
    examples: Sequence[Example],
    settings: EvalSettings,
    renderer: ChatRenderer,
    rewards: RewardSet,
) -> list[dict[str, float]]:
    if not settings.rewards:
        return [{}] * len(rows)
    row_examples = [example for example in examples for _ in range(settings.samples)]
    responses = [
        parse_prediction(
            renderer, example, renderer.render_prompt(example, {}), Response(row["token_ids"])
        ).response
        for example, row in zip(row_examples, rows, strict=True)
    ]
    return rewards.compute_rewards(responses, row_examples)
