"""A study's training runs. A run's directory name hashes all its inputs, so no run is trained twice."""

import functools
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pointrft.config import DataSettings, RunConfig
from pointrft.data.fingerprint import compute_rows_fingerprint, compute_rows_fingerprint_v1
from pointrft.recipe import Values, build, flatten_config
from pointrft.runs.run_directory import CONFIG_FILE, METRICS_FILE, affects_training
from pointrft.scoring.reward_sources import compute_reward_fingerprint
from pointrft.train.checkpoints import list_checkpoints
from pointrft.train.dataset import read_split
from pointrft.utils.filesystem import mark_output_directory, remove_directory, translate_write_errors

from .naming import FORMAT_VERSION, RUNS_DIRECTORY, StudyManifest, select_version_1_settings
from .settings import Study
from .variants import Variant

# Returns the base model's fingerprint for a format version.
GetModelFingerprint = Callable[[int], str]


class PlannedRun(NamedTuple):
    config: RunConfig
    # Equal for runs that differ only in their step count, of which a longer can resume from a shorter.
    trajectory_hash: str

    @property
    def model_directory(self) -> Path:
        return self.config.output / "model"

    @property
    def checkpoints_directory(self) -> Path:
        return self.config.output / "checkpoints"

    @property
    def is_finished(self) -> bool:
        return self.model_directory.exists()


def plan_runs(
    study: Study,
    variants: Sequence[Variant],
    get_model_fingerprint: GetModelFingerprint,
    manifest: StudyManifest,
) -> dict[tuple[int, Variant], PlannedRun]:
    """Returns the runs by seed and variant, in training order."""
    runs: dict[tuple[int, Variant], PlannedRun] = {}
    get_rows_fingerprint = functools.cache(_compute_train_fingerprint)
    reward_fingerprint = compute_reward_fingerprint(study.rft.reward.custom)

    def plan_run(seed: int, variant: Variant) -> PlannedRun:
        template, parent = study.rft if variant.rft_steps else study.sft, runs.get((seed, variant.parent))
        values = flatten_config(template) | {"seed": seed, "prompt.syntax": variant.syntax}
        values["train.steps"] = variant.rft_steps or variant.sft_steps
        settings = _select_hashed_settings(values, template)

        def list_fingerprints(version: int) -> list[str]:
            return [
                parent.config.output.name if parent else get_model_fingerprint(version),
                get_rows_fingerprint(template.data, seed if template.data.train_rows else 0, version),
            ]

        trajectory_hash = manifest.resolve_hash(
            [settings, *list_fingerprints(FORMAT_VERSION), reward_fingerprint if template.rft else ""],
            lambda: [select_version_1_settings(settings, template), *list_fingerprints(1)],
        )
        values["output"] = (
            study.config.output / RUNS_DIRECTORY / f"{variant.name}-seed{seed}-{trajectory_hash}"
        )
        if parent:
            values["model.path"] = str(parent.model_directory)
        return PlannedRun(build(type(template), values), trajectory_hash)

    for seed in study.config.seeds:
        for variant in (variant for variant in variants if variant.sft_steps):
            runs[seed, variant] = plan_run(seed, variant)
    return runs


def inherit_checkpoint(run: PlannedRun, all_runs: Iterable[PlannedRun]) -> None:
    """Moves to a run that has no checkpoint those of the longest finished, shorter run on its trajectory."""
    output = run.config.output
    shorter_runs = [
        other
        for other in all_runs
        if other.trajectory_hash == run.trajectory_hash
        and other.config.train.steps < run.config.train.steps
        and other.is_finished
    ]
    if list_checkpoints(output) or not shorter_runs or not list_checkpoints(shorter_runs[-1].config.output):
        return
    mark_output_directory(output, "run")
    with translate_write_errors(output):
        for name in (CONFIG_FILE, METRICS_FILE):
            shutil.copyfile(shorter_runs[-1].config.output / name, output / name)
        for name in ("rollouts", "validation", "best"):
            if (source := shorter_runs[-1].config.output / name).exists():
                shutil.rmtree(output / name, ignore_errors=True)
                # Their files are replaced whole and never modified, so the two runs can share them.
                shutil.copytree(source, output / name, copy_function=os.link)
        shutil.rmtree(run.checkpoints_directory, ignore_errors=True)
        shorter_runs[-1].checkpoints_directory.rename(run.checkpoints_directory)


def delete_unused_checkpoints(run: PlannedRun, all_runs: Iterable[PlannedRun]) -> None:
    """A 7B checkpoint takes about 100 GB, and a finished run's is needed only to start a longer run."""
    is_needed = any(
        other.trajectory_hash == run.trajectory_hash and not other.is_finished for other in all_runs
    )
    if not is_needed and run.checkpoints_directory.exists():
        mark_output_directory(run.config.output, "run")
        with translate_write_errors(run.checkpoints_directory):
            remove_directory(run.checkpoints_directory)


def _select_hashed_settings(values: Values, config: RunConfig) -> Values:
    """Excludes the settings that only validation reads, which in SFT include `reward.*`."""
    excluded_prefixes = ("data.val_rows",) if config.rft else ("data.val_rows", "reward.")
    return {
        key: value
        for key, value in values.items()
        if affects_training(key, config) and not key.startswith(excluded_prefixes)
    }


def _compute_train_fingerprint(data: DataSettings, seed: int, format_version: int) -> str:
    examples = read_split(data, "train", seed, reader_version=format_version).examples
    return (compute_rows_fingerprint_v1 if format_version == 1 else compute_rows_fingerprint)(examples)
