"""The loop that SFT and RFT share: step, validate, log, save, and at the end export."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from pointrft.config import RunConfig
from pointrft.runs import run_directory
from pointrft.runs.run_directory import Metrics
from pointrft.utils.errors import Interrupted, PointRftError

from . import guards
from .background_writer import BackgroundWriter
from .checkpoints import CheckpointManager
from .collapse import detect_collapse
from .context import TrainerContext
from .engine import compute_learning_rate
from .export import export_adapter, export_model
from .progress import ProgressLogger, format_metrics
from .signals import handle_stop_signals
from .trackers import LoggedSample, Tracker
from .validation import Validator, has_reached_stop_accuracy

logger = logging.getLogger(__name__)

# How long a rank with an error waits for the other ranks to have one too, before it exits without saving.
ERROR_BARRIER_TIMEOUT = timedelta(minutes=2)


class Task(Protocol):
    samples: list[LoggedSample]  # a few from the last step

    def prepare(self, step: int) -> Any:
        """Runs on another thread during the previous step, so it must contain no collective."""

    def run(self, step: int, batch: Any) -> Metrics: ...

    def serialize_state(self) -> dict[str, bytes]:
        """Files that a checkpoint stores, by name. Their contents are equal on all ranks."""

    def load_state(self, checkpoint: Path) -> None: ...


@dataclass
class Trainer:
    config: RunConfig
    context: TrainerContext
    task: Task
    validator: Validator
    checkpoints: CheckpointManager
    writer: BackgroundWriter
    trackers: Sequence[Tracker]
    history: list[Metrics]  # a row for each finished step, and for step 0 if it was validated
    _step: int = field(init=False)  # the last finished one
    _update_count: int = field(init=False)  # the train engine's, at the end of that step

    def __post_init__(self) -> None:
        self._distributed = self.context.train_engine.distributed
        self._progress = ProgressLogger(self.config.train.steps)
        self._mark_step_finished(self.checkpoints.manifest.step)

    def run(self) -> list[Metrics]:
        """Returns the metrics of every step, including those before a resume."""
        with (
            self._distributed.open_cpu_group(ERROR_BARRIER_TIMEOUT) as error_group,
            handle_stop_signals() as is_stop_requested,
        ):
            try:
                self._validate_starting_step()
                self._train(is_stop_requested)
                self.writer.wait_all()
                self._export()
            except PointRftError:
                self._save_after_error(error_group)
                raise
        return self.history

    def _validate_starting_step(self) -> None:
        """For `train.val_at_start`, and for a checkpoint that was saved because its validation failed."""
        has_row = bool(self.history) and self.history[-1]["step"] == self._step
        if not self.validator.is_due(self._step) or (has_row and "val/accuracy" in self.history[-1]):
            return
        row: Metrics = {"step": self._step} | self.validator.validate(self._step)
        if has_row:
            self.history[-1] |= row
        else:
            self.history.append(row | self.context.timer.pop_durations())
        self._write_history()
        for tracker in self.trackers:
            tracker.log(row, [])
        logger.info("  ".join([f"step {self._step}/{self.config.train.steps}", *format_metrics(row)]))

    def _train(self, is_stop_requested: Callable[[], bool]) -> None:
        settings, timer = self.config.train, self.context.timer
        with ThreadPoolExecutor(1, "pointrft-prepare") as executor:
            next_batch = executor.submit(self.task.prepare, self._step + 1)
            timer.pop_durations()
            while not self._is_finished():
                step = self._step + 1
                with self._profile_step(step):
                    with timer.measure_phase("data"), self._distributed.propagate_errors():
                        batch = next_batch.result()
                    if step < settings.steps:
                        next_batch = executor.submit(self.task.prepare, step + 1)
                    metrics = self.task.run(step, batch)
                self._mark_step_finished(step)
                self.history.append({"step": step, "lr": compute_learning_rate(settings, step)} | metrics)
                try:
                    if self.validator.is_due(step):
                        self.history[-1] |= self.validator.validate(step)
                finally:
                    self.history[-1] |= timer.pop_durations()
                self._end_step(any(self._distributed.all_gather_object(is_stop_requested())))

    def _mark_step_finished(self, step: int) -> None:
        self._step, self._update_count = step, self.context.train_engine.update_count

    def _is_finished(self) -> bool:
        return self._step >= self.config.train.steps or has_reached_stop_accuracy(self.config, self.history)

    def _end_step(self, is_stopping: bool) -> None:
        config, step, row, is_last = self.config, self._step, self.history[-1], self._is_finished()
        interval = config.train.save_every
        is_saving = is_stopping or (interval > 0 and (is_last or step % interval == 0))
        with self._distributed.propagate_errors():
            if self._distributed.is_main_process:
                run_directory.append_metrics(config.output, row, durable=is_saving)
                for tracker in self.trackers:
                    tracker.log(
                        row, self.task.samples if is_last or step % config.log.images_every == 0 else []
                    )
        self._progress.log_step(self.history, is_last)
        self._check_guards()
        if is_saving:
            self._save_checkpoint()
        if is_stopping:
            self.writer.wait_all()
            raise Interrupted(f"stopped and saved after step {step}; the same command resumes")
        self.writer.raise_if_failed()

    def _get_guard_history(self) -> list[Metrics]:
        """Rewards from before an accepted change are no baseline for the later ones."""
        return [row for row in self.history if row["step"] > self.checkpoints.manifest.reward_change_step]

    def _check_guards(self) -> None:
        history = self._get_guard_history()
        guards.check_gradients(history)
        if (rft := self.config.rft) and rft.guard.enabled:
            guards.check_learning_signal(rft, history)
            if symptom := detect_collapse(history, rft.guard.patience, rft.guard.patience):
                # The message names the checkpoints and the best model, which may still be being written.
                self.writer.wait_all()
                raise PointRftError(guards.describe_collapse(rft, self._step, symptom))

    def _save_checkpoint(self) -> None:
        # While a collapse may be starting, the checkpoints from before it are kept.
        prune = not guards.is_collapse_suspected(self.config, self._get_guard_history())
        with self.context.timer.measure_phase("checkpoint"):
            self.checkpoints.save(self._step, self.task.serialize_state(), prune)

    def _save_after_error(self, error_group: dist.ProcessGroup) -> None:
        if self._step == self.checkpoints.manifest.step:
            return
        if self.context.train_engine.update_count != self._update_count:
            logger.info(f"Step {self._step + 1} is partly applied, so no checkpoint is saved.")
            return
        try:
            # A rank without the error is blocked in another collective, and would never join the save.
            dist.barrier(error_group)
        except RuntimeError:
            logger.warning("not all ranks reached this error, so no checkpoint is saved")
            return
        try:
            self._write_history()
            self._save_checkpoint()
            self.writer.wait_all()
        except PointRftError as error:
            logger.warning(f"step {self._step} could not be saved: {error}")
        else:
            logger.info(f"Saved step {self._step} before stopping; the same command resumes.")

    def _write_history(self) -> None:
        self._distributed.run_on_rank_zero(
            lambda: run_directory.write_metrics(self.config.output, self.history)
        )

    def _export(self) -> None:
        config, train_engine = self.config, self.context.train_engine
        if has_reached_stop_accuracy(config, self.history):
            logger.info(
                f"Stopped early at step {self._step}: val/accuracy {self.history[-1]['val/accuracy']:.3f} "
                f"reached train.stop_accuracy ({config.train.stop_accuracy})."
            )
        if config.lora.rank:
            export_adapter(train_engine, config, config.output / "adapter")
        export_model(train_engine, config.output / "model")
        logger.info(f"The model is in {config.output / 'model'}")

    @contextmanager
    def _profile_step(self, step: int) -> Iterator[None]:
        if step != self.config.log.profile_step:
            yield
            return
        with torch.profiler.profile() as profile:
            yield
        profile.export_chrome_trace(str(self.config.output / f"trace-rank{self._distributed.rank}.json"))
