"""Validates with greedy responses, and keeps the best model in `best/`."""

import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from pointrft.config import RunConfig
from pointrft.rollout.prediction import (
    generate_predictions,
    save_validation_rows,
    score_predictions,
    summarize_scored_rows,
)
from pointrft.runs.run_directory import Metrics
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.scoring.rewards import RewardSet, average_metrics
from pointrft.utils.errors import PointRftError
from pointrft.utils.json_files import Record, read_json

from .background_writer import BackgroundWriter
from .context import TrainerContext
from .export import copy_weights_to_host, write_model_directory

_BEST_RECORD_FILE, _WRITE_NAME = "validation.json", "best"


def read_best_record(run_directory: Path) -> Record:
    """The step and the validation metrics of `best/`, without their `val/` prefix. Empty if there is none."""
    return read_json(run_directory / "best" / _BEST_RECORD_FILE, missing_ok=True)


def has_reached_stop_accuracy(config: RunConfig, history: Sequence[Metrics]) -> bool:
    target = config.train.stop_accuracy
    return target is not None and any(row.get("val/accuracy", -1) >= target for row in history[-1:])


def get_best_metric(config: RunConfig) -> str:
    """Without the `val/` prefix."""
    default = "reward" if config.rft and config.rft.reward.custom else "accuracy"
    return (config.train.best_metric or default).removeprefix("val/")


def check_best_metric(config: RunConfig, set_names: Sequence[str]) -> None:
    """The names of the rewards' parts are known only at the first validation, which checks again."""
    prefixes = ["", *(f"{name}/" for name in set_names if len(set_names) > 1)]
    base_names = ("accuracy", "format", "reward") if config.rft else ("accuracy", "format")
    names = [prefix + name for prefix in prefixes for name in base_names]
    metric = get_best_metric(config)
    if not any(metric.startswith(f"{name}/") for name in names if name.endswith("reward")):
        _check_metric_name(metric, names)


def _check_metric_name(metric: str, names: Iterable[str]) -> None:
    if metric not in names:
        choices = ", ".join(f"val/{name}" for name in names)
        raise PointRftError(f"train.best_metric is val/{metric}, which is not one of {choices}")


class Validator:
    def __init__(
        self, config: RunConfig, context: TrainerContext, rewards: RewardSet | None, writer: BackgroundWriter
    ) -> None:
        """Collective."""
        self._config = config
        self._context = context
        self._rewards = rewards
        self._writer = writer
        self._distributed = context.train_engine.distributed
        self._best_metric = get_best_metric(config)
        # best/ stores its own score, so it survives a resume from an earlier step.
        best_record = self._distributed.run_on_rank_zero(lambda: read_best_record(config.output))
        self._best_score: float = best_record.get(self._best_metric, -math.inf)

    def is_due(self, step: int) -> bool:
        settings = self._config.train
        if step == 0:
            return settings.val_at_start
        return bool(self._context.data.val) and (step % settings.val_every == 0 or step == settings.steps)

    def validate(self, step: int) -> Metrics:
        """Collective. With several sets, the metrics without a set's name are means over the sets."""
        rows_by_set = self._score_sets(step)
        summaries = {name: summarize_scored_rows(rows) for name, rows in rows_by_set.items()}
        summary = average_metrics(summaries.values())
        if len(summaries) > 1:
            for name, metrics in summaries.items():
                summary |= {f"{name}/{key}": value for key, value in metrics.items()}
        saved_rows = (row | {"set": name} for name, rows in rows_by_set.items() for row in rows)
        self._distributed.run_on_rank_zero(
            lambda: save_validation_rows(self._config.output, step, saved_rows)
        )
        _check_metric_name(self._best_metric, summary)
        if summary[self._best_metric] > self._best_score:
            self._best_score = summary[self._best_metric]
            self._save_best_model({"step": step, **summary})
        return {f"val/{name}": value for name, value in summary.items()}

    def _score_sets(self, step: int) -> dict[str, list[Record]]:
        context, distributed = self._context, self._distributed
        sets = context.data.val_sets
        examples = [example for set_examples in sets.values() for example in set_examples]
        local_examples = examples[distributed.rank :: distributed.world_size]
        with context.activate_inference_engine() as engine, context.timer.measure_phase("validate"):
            predictions = generate_predictions(
                engine, context.renderer, local_examples, self._config.data.max_response_tokens
            )
        with context.timer.measure_phase("validate"), distributed.propagate_errors():
            matcher = AnswerMatcher.from_settings(self._config.reward)
            local_rows = score_predictions(predictions, matcher, self._rewards, step)
        rows_by_rank = distributed.all_gather_object(local_rows)
        positions = (divmod(index, distributed.world_size) for index in range(len(examples)))
        rows = (rows_by_rank[rank][local_index] for local_index, rank in positions)
        return {name: [next(rows) for _ in set_examples] for name, set_examples in sets.items()}

    def _save_best_model(self, record: Record) -> None:
        train_engine = self._context.train_engine
        with self._context.timer.measure_phase("checkpoint"):
            self._writer.wait(_WRITE_NAME)
            weights = copy_weights_to_host(train_engine)
        if self._distributed.is_main_process:
            target, records = self._config.output / "best", {_BEST_RECORD_FILE: record}
            write = functools.partial(write_model_directory, train_engine, weights.items(), target, records)
            self._writer.submit(_WRITE_NAME, write)
