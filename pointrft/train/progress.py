"""The lines that a run logs: one at the start, and one for a step."""

import logging
import math
import statistics
import time
from collections.abc import Sequence
from datetime import timedelta

import torch

from pointrft.config import RunConfig
from pointrft.distributed.context import DistributedContext
from pointrft.runs.run_directory import Metrics
from pointrft.scoring.matcher import AnswerMatcher

from .dataset import Dataset

logger = logging.getLogger(__name__)

_MIN_SECONDS_BETWEEN_LINES = 5.0
_ESTIMATE_STEP_COUNT = 20
# By the part of a metric's name before the first slash, in the order in which they are shown.
_NUMBER_FORMATS = {
    "loss": ".4f",
    "reward": ".3f",
    "live_groups": ".2f",
    "grad_norm": ".3g",
    "logprob_gap": ".1e",
    "val": ".3f",
}


def log_run_summary(config: RunConfig, dataset: Dataset, distributed: DistributedContext) -> None:
    parts = [f"{config.stage.upper()} for {config.train.steps} steps"]
    parts += [
        f"data.{item.split} {item.name}: {item.row_count:,} rows, {item.image_count:,} images"
        for item in dataset.summaries
    ]
    if distributed.device.type == "cuda":
        device_name = torch.cuda.get_device_name(distributed.device)
    else:
        device_name = f"CPU (OMP_NUM_THREADS={torch.get_num_threads()})"
    parts += [f"device {distributed.world_size} × {device_name}", f"dtype {config.model.dtype}"]
    if scored_rows := [*(dataset.train if config.rft else ()), *dataset.val]:
        datasets = [row.dataset for row in scored_rows]
        rule = AnswerMatcher.from_settings(config.reward).describe_rule(datasets)
        parts += [f"engine {config.rollout.engine}", f"accuracy rule {rule}"]
    if config.rft and config.rft.reward.custom:
        parts.append(f"custom reward {', '.join(config.rft.reward.custom)}")
    logger.info("; ".join(parts))


def format_metrics(row: Metrics) -> list[str]:
    return [
        f"{name} {value:{number_format}}"
        for prefix, number_format in _NUMBER_FORMATS.items()
        for name, value in row.items()
        # The validation reward's parts would repeat its accuracy and format.
        if name.partition("/")[0] == prefix and "/reward/" not in name
    ]


class ProgressLogger:
    """Logs a step if it was validated or is the last, and otherwise at most every few seconds."""

    def __init__(self, step_count: int) -> None:
        self._step_count = step_count
        self._last_log_time = -math.inf

    def log_step(self, history: Sequence[Metrics], is_last: bool) -> None:
        row = history[-1]
        is_recent = time.monotonic() - self._last_log_time < _MIN_SECONDS_BETWEEN_LINES
        if is_recent and not is_last and "val/accuracy" not in row:
            return
        self._last_log_time = time.monotonic()
        seconds_per_step = statistics.fmean(item["seconds"] for item in history[-_ESTIMATE_STEP_COUNT:])
        phases = [
            f"{name.removeprefix('seconds/')} {seconds:.2f}"
            for name, seconds in row.items()
            if name.startswith("seconds/")
        ]
        parts = [
            f"step {row['step']}/{self._step_count}",
            *format_metrics(row),
            f"{row['seconds']:.2f} s ({', '.join(phases)})",
            f"{row['tokens'] / row['seconds']:,.0f} tokens/s",
            f"{timedelta(seconds=round(seconds_per_step * (self._step_count - row['step'])))} left",
        ]
        logger.info("  ".join(parts))
