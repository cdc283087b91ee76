"""Decides whether a run may continue in its directory, and removes what its lost steps left there."""

import itertools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pointrft.config import RunConfig
from pointrft.recipe import Values, flatten_config
from pointrft.runs import run_directory
from pointrft.runs.run_directory import Metrics
from pointrft.utils.errors import PointRftError, raise_if_changed
from pointrft.utils.filesystem import recover_staged_paths, translate_write_errors
from pointrft.utils.json_files import read_json, write_json

from .checkpoint_format import FORMAT_VERSION, MANIFEST_FILE, Manifest, read_manifest
from .checkpoints import list_checkpoints
from .validation import get_best_metric, has_reached_stop_accuracy, read_best_record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRun:
    """What a run's directory holds at the start. Only `prepare_directory` writes."""

    config: RunConfig | None  # None if no step has finished
    history: list[Metrics]
    is_finished: bool
    checkpoint: Path | None  # the newest
    manifest: Manifest | None
    has_version_1_config: bool

    @classmethod
    def read(cls, directory: Path) -> Self:
        history = run_directory.read_metrics(directory)
        checkpoint = next(reversed(list_checkpoints(directory).values()), None)
        is_finished = (directory / "model").exists()
        has_steps = is_finished or checkpoint is not None or any(row["step"] for row in history)
        return cls(
            run_directory.read_saved_config(directory) if has_steps else None,
            history,
            is_finished,
            checkpoint,
            read_manifest(checkpoint) if checkpoint else None,
            has_steps and run_directory.has_version_1_config(directory),
        )

    @property
    def step(self) -> int:
        """The step after which the run resumes."""
        return self.manifest.step if self.manifest else 0

    @property
    def reward_change_step(self) -> int:
        return self.manifest.reward_change_step if self.manifest else 0

    @property
    def initial_format_version(self) -> int:
        if self.manifest:
            return self.manifest.initial_format_version
        return 1 if self.has_version_1_config else FORMAT_VERSION

    def inherit_accuracy_rule(self, config: RunConfig) -> RunConfig:
        """A run of version 1 keeps its rule, although its recipe does not name it."""
        if not self.config or self.initial_format_version > 1:
            return config
        defaults = type(config.reward)()
        overridden = config.reward.model_fields_set if _accepts_reward_change(config) else set()
        inherited = {
            name: getattr(self.config.reward, name)
            for name in run_directory.VERSION_1_ACCURACY_SETTINGS
            if getattr(config.reward, name) == getattr(defaults, name) and name not in overridden
        }
        return config.model_copy(update={"reward": config.reward.model_copy(update=inherited)})

    def check_settings(self, config: RunConfig) -> None:
        """Checks all but the step count and the reward, which are known only after the data is read."""
        if not self.config:
            return
        if self.config.stage != config.stage:
            raise PointRftError(
                f"{config.output} holds a run of the other stage, {self.config.stage}; choose another output"
            )
        ignored = ("train.steps", "train.epochs", *(["reward."] if config.rft else []))
        if self.initial_format_version == 1:
            ignored += ("prompt.instruct_conversations",)  # its reader produces no conversations
        stored, current = (
            {key: value for key, value in _get_training_values(item).items() if not key.startswith(ignored)}
            for item in (self.config, config)
        )
        raise_if_changed(_describe_changed_settings(config), stored, current)

    def check_step_count(self, config: RunConfig) -> None:
        if not self.config:
            return
        step_count, stored_count = config.train.steps, self.config.train.steps
        if step_count < self.step:
            raise PointRftError(
                f"train.steps is {step_count}, but {self.checkpoint} is at step {self.step}. "
                "Raise train.steps, or use `pointrft export` on the checkpoint that you need"
            )
        if self.is_finished:
            self._check_extension(config)
        if step_count != stored_count and run_directory.affects_training("train.steps", config):
            if not self.is_finished:
                raise_if_changed(
                    _describe_changed_settings(config),
                    {"train.steps": stored_count},
                    {"train.steps": step_count},
                )
            logger.info(f"The learning rate now follows the cosine schedule of a run of {step_count} steps.")

    def _check_extension(self, config: RunConfig) -> None:
        last_step = self.history[-1]["step"] if self.history else self.step
        subject = f"{config.output} holds a finished run of {last_step} steps"
        if has_reached_stop_accuracy(config, self.history):
            raise PointRftError(f"{subject}, which reached train.stop_accuracy; choose another output")
        if config.train.steps <= last_step:
            raise PointRftError(f"{subject}; raise train.steps to extend it, or choose another output")
        if not self.checkpoint or self.step != last_step:
            raise PointRftError(
                f"{subject}, with no checkpoint of the last step to extend. "
                f"Start a new run with model.path={config.output / 'model'} and another output"
            )

    def check_reward(self, config: RunConfig, fingerprint: str) -> bool:
        """Returns whether the reward has changed, which `train.accept_reward_change` must then allow."""
        if not self.config or not config.rft:
            return False
        stored, current = (
            {key: value for key, value in _get_training_values(item).items() if key.startswith("reward.")}
            for item in (self.config, config)
        )
        if self.manifest and self.manifest.reward_fingerprint is not None:
            key = "the custom reward's source fingerprint"
            stored[key], current[key] = self.manifest.reward_fingerprint, fingerprint
        if not _accepts_reward_change(config):
            raise_if_changed(
                f"{config.output} holds a run with another reward; "
                "set train.accept_reward_change=true to resume with the new one",
                stored,
                current,
            )
        return stored != current

    def prepare_directory(
        self, config: RunConfig, has_reward_changed: bool, reward_fingerprint: str
    ) -> list[Metrics]:
        """Records `config`, and returns the metrics of the steps that are kept."""
        directory = config.output
        history = [row for row in self.history if self.checkpoint and row["step"] <= self.step]
        with translate_write_errors(directory):
            (directory / "checkpoints").mkdir(exist_ok=True)
            recover_staged_paths(directory / "checkpoints")
            recover_staged_paths(directory)
            best_record = read_best_record(directory)
            is_comparable = (
                self.checkpoint and not has_reward_changed and get_best_metric(config) in best_record
            )
            if best_record and not is_comparable:
                _archive_directory(directory / "best", best_record["step"])
            if self.is_finished:
                for name in ("adapter", "model"):
                    _archive_directory(directory / name, self.step)
            for name in ("rollouts", "validation"):
                for step, file in run_directory.list_step_paths(directory / name, ".jsonl").items():
                    if step > self.step or not self.checkpoint:
                        file.unlink()
        if has_reward_changed and self.checkpoint:
            # The change must outlast a run that ends before its next checkpoint.
            change = {"reward_fingerprint": reward_fingerprint, "reward_change_step": self.step}
            write_json(self.checkpoint / MANIFEST_FILE, read_json(self.checkpoint / MANIFEST_FILE) | change)
        if config.rft:
            train_settings = config.train.model_copy(update={"accept_reward_change": False})
            config = config.model_copy(update={"train": train_settings})
        run_directory.write_config(config)
        run_directory.write_metrics(directory, history)
        return history


def _accepts_reward_change(config: RunConfig) -> bool:
    return config.rft is not None and config.rft.train.accept_reward_change


def _get_training_values(config: RunConfig) -> Values:
    values = flatten_config(config)
    return {key: value for key, value in values.items() if run_directory.affects_training(key, config)}


def _describe_changed_settings(config: RunConfig) -> str:
    return f"{config.output} holds a run with other settings; restore them or choose another output"


def _archive_directory(directory: Path, step: int) -> None:
    """Keeps an export that the resumed run makes stale, under a name with its step."""
    if not directory.exists():
        return
    suffixes = itertools.chain([""], (f"-{index}" for index in itertools.count(2)))
    candidates = (directory.with_name(f"{directory.name}-step-{step:06}{suffix}") for suffix in suffixes)
    target = next(candidate for candidate in candidates if not candidate.exists())
    directory.rename(target)
    logger.info(f"{directory} was moved to {target}")
