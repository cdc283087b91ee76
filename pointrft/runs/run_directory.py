"""The files of a run's directory: its resolved config, its metrics and its saved rollouts."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from pointrft.config import CONFIG_CLASSES, RunConfig
from pointrft.recipe import Values, build, format_toml, read_recipe
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import translate_write_errors, write_atomically
from pointrft.utils.json_files import Record, append_jsonl, read_jsonl, write_jsonl

Metrics = dict[str, float]

CONFIG_FILE, METRICS_FILE, LOG_FILE = "config.toml", "metrics.jsonl", "train.log"
# The only answer matching rule that format version 1 had.
VERSION_1_ACCURACY_SETTINGS = {"accuracy_rule": "relaxed", "normalize_answers": False}

# These change where and how fast a run executes, or when it ends, but not what a step computes.
# The contents of the paths among them are covered by fingerprints.
_MUTABLE_SECTIONS = ("memory", "log", "guard")
_MUTABLE_KEYS = (
    *("stage", "output", "model.path", "data.train", "data.val", "data.train_images", "data.val_images"),
    *("train.save_every", "train.keep_checkpoints", "train.accept_reward_change"),
    *("train.val_every", "train.val_at_start", "train.best_metric", "train.stop_accuracy"),
    *("rollout.engine", "rollout.layout", "rollout.max_batch", "rollout.max_gap", "rollout.timeout"),
    *("rollout.draft_tokens", "reward.concurrency", "reward.timeout", "reward.retries"),
)


def affects_training(key: str, config: RunConfig) -> bool:
    """Whether the setting `key` changes what the steps of a run with `config` compute."""
    if key in ("train.steps", "train.epochs"):
        return config.train.schedule != "constant"
    return key not in _MUTABLE_KEYS and key.partition(".")[0] not in _MUTABLE_SECTIONS


def write_config(config: RunConfig) -> None:
    write_atomically(config.output / CONFIG_FILE, format_toml(config))


def read_saved_config(run_directory: Path) -> RunConfig:
    values = read_recipe(file := run_directory / CONFIG_FILE)
    if "stage" not in values:
        values = _migrate_version_1_config(values)
    if (stage := str(values["stage"])) not in CONFIG_CLASSES:
        raise PointRftError(f"{file} has stage={stage}; expected one of {', '.join(CONFIG_CLASSES)}")
    return build(CONFIG_CLASSES[stage], values)


def has_version_1_config(run_directory: Path) -> bool:
    return "stage" not in read_recipe(run_directory / CONFIG_FILE)


def _migrate_version_1_config(values: Values) -> Values:
    """Version 1 stored every setting but not the stage, so the `grpo` section identifies RFT."""
    rule = {f"reward.{name}": value for name, value in VERSION_1_ACCURACY_SETTINGS.items()}
    prompt = {"prompt.system": "", "prompt.answer_format": "tags", "prompt.instruct_conversations": False}
    return rule | prompt | values | {"stage": "rft" if "grpo.clip" in values else "sft"}


def read_metrics(run_directory: Path) -> list[Metrics]:
    rows = read_jsonl(file) if (file := run_directory / METRICS_FILE).exists() else []
    return [{name: math.nan if value is None else value for name, value in row.items()} for row in rows]


def write_metrics(run_directory: Path, rows: Iterable[Metrics]) -> None:
    write_jsonl(run_directory / METRICS_FILE, map(_serialize_metrics, rows))


def append_metrics(run_directory: Path, row: Metrics, durable: bool) -> None:
    append_jsonl(run_directory / METRICS_FILE, [_serialize_metrics(row)], durable)


def _serialize_metrics(row: Metrics) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in row.items()}


def get_rollouts_path(run_directory: Path, step: int) -> Path:
    return run_directory / "rollouts" / f"step-{step:06d}.jsonl"


def write_rollouts(run_directory: Path, step: int, rows: Iterable[Record]) -> None:
    with translate_write_errors(file := get_rollouts_path(run_directory, step)):
        file.parent.mkdir(exist_ok=True)
    write_jsonl(file, rows)


def list_rollout_files(run_directory: Path) -> dict[int, Path]:
    return list_step_paths(run_directory / "rollouts", ".jsonl")


def list_step_paths(directory: Path, suffix: str = "") -> dict[int, Path]:
    """The entries of `directory` that are named `step-N` plus `suffix`, by ascending step."""
    pattern = re.compile(rf"step-([0-9]+){re.escape(suffix)}")
    matches = ((pattern.fullmatch(path.name), path) for path in directory.glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
