"""Saves checkpoints: written in the background, visible only when complete, loadable on any rank count.

Data order, sampling and the learning rate are functions of the seed and the step, so no RNG state is saved.
"""

import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import save

from pointrft.config import RunConfig
from pointrft.runs.run_directory import list_step_paths
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import (
    commit_staged_path,
    get_staging_path,
    remove_directory,
    translate_write_errors,
)
from pointrft.utils.json_files import write_json

from .background_writer import BackgroundWriter
from .checkpoint_format import MANIFEST_FILE, METADATA_FILE, Manifest, compute_checksums, get_failure_message
from .engine import TrainEngine

_WRITE_NAME = "checkpoint"


def list_checkpoints(run_directory: Path) -> dict[int, Path]:
    """The complete checkpoints, by ascending step."""
    return list_step_paths(run_directory / "checkpoints")


class CheckpointManager:
    def __init__(
        self,
        config: RunConfig,
        train_engine: TrainEngine,
        manifest: Manifest,
        writer: BackgroundWriter,
        group: dist.ProcessGroup,
    ) -> None:
        """`manifest` has the values that all of this run's checkpoints share, and the step it resumes from.

        The writer's collectives run concurrently with the trainer's, so `group` must be used by nothing else.
        """
        self._config = config
        self._train_engine = train_engine
        self._distributed = train_engine.distributed
        self._writer = writer
        self._group = group
        self.manifest = manifest  # of the last checkpoint that was requested

    def save(self, step: int, extra_files: Mapping[str, bytes], prune: bool) -> None:
        """Collective. Returns once the state has been copied to host memory."""
        self._writer.wait(_WRITE_NAME)
        # async_save would copy each DTensor to the host twice: once only to allocate the destination.
        state = {name: tensor.to("cpu", copy=True) for name, tensor in self._train_engine.get_state().items()}
        self.manifest = self.manifest.model_copy(update={"step": step})
        write = functools.partial(self._write_checkpoint, state, self.manifest, extra_files, prune)
        self._writer.submit(_WRITE_NAME, write)

    def _write_checkpoint(
        self, state: dict[str, Tensor], manifest: Manifest, extra_files: Mapping[str, bytes], prune: bool
    ) -> None:
        directory = self._config.output / "checkpoints" / f"step-{manifest.step:06}"
        staging_directory = get_staging_path(directory)
        try:
            # With copy-ahead, this thread would create a CUDA context on GPU 0 from every rank.
            storage_writer = FileSystemWriter(staging_directory, per_thread_copy_ahead=0)
            save(state, storage_writer=storage_writer, process_group=self._group)
        except CheckpointException as error:
            shutil.rmtree(staging_directory, ignore_errors=True)
            raise PointRftError(
                f"cannot write {directory}: {get_failure_message(error)}. Earlier checkpoints are kept."
            ) from None
        state.clear()
        with translate_write_errors(directory):
            checksums = self._gather_checksums(staging_directory)
            if not self._distributed.is_main_process:
                return
            if missing := [name for name in checksums if not (staging_directory / name).exists()]:
                raise PointRftError(
                    f"rank 0 cannot see {missing[0]} in {directory}; use a shared file system"
                )
            for name, content in extra_files.items():
                (staging_directory / name).write_bytes(content)
            for name in (METADATA_FILE, *extra_files):
                checksums[name] = compute_checksums(staging_directory / name)
            write_json(staging_directory / MANIFEST_FILE, manifest.model_dump() | {"files": checksums})
            commit_staged_path(directory)
            if prune:
                directories = list(list_checkpoints(self._config.output).values())
                for old_directory in directories[: -self._config.train.keep_checkpoints]:
                    remove_directory(old_directory)

    def _gather_checksums(self, directory: Path) -> dict[str, list[int]]:
        local_files = directory.glob(f"__{self._distributed.rank}_*")
        by_rank: list[Any] = [None] * self._distributed.world_size
        dist.all_gather_object(by_rank, {f.name: compute_checksums(f) for f in local_files}, self._group)
        return {name: checksums for files in by_rank for name, checksums in files.items()}
