"""`pointrft export`: writes the model of a checkpoint."""

import logging
from pathlib import Path

from pointrft.config import MemorySettings, RunConfig
from pointrft.distributed.context import init_distributed
from pointrft.memory.planner import Hardware, plan_memory
from pointrft.model.files import PretrainedModelFiles
from pointrft.runs.run_directory import CONFIG_FILE, read_saved_config
from pointrft.utils.errors import PointRftError

from .checkpoint_format import (
    MANIFEST_FILE,
    Manifest,
    check_fingerprints,
    load_tensors,
    read_manifest,
    verify_checksums,
)
from .engine import TrainEngine
from .export import export_model, remove_instruction
from .fingerprints import compute_model_fingerprints

logger = logging.getLogger(__name__)


def export_checkpoint(checkpoint: Path, target: Path, base_model: str | None = None) -> None:
    """Writes what the run would have exported at that step. `base_model` replaces the run's `model.path`."""
    distributed = init_distributed()
    with distributed.propagate_errors():
        if target.exists():
            raise PointRftError(f"{target} exists; choose another output")
        run_directory = checkpoint.resolve().parent.parent
        if not (checkpoint / MANIFEST_FILE).exists() or not (run_directory / CONFIG_FILE).exists():
            raise PointRftError(
                f"{checkpoint} is not a checkpoint of a run, such as RUN/checkpoints/step-000040"
            )
        manifest, config = read_manifest(checkpoint), read_saved_config(run_directory)
        try:
            model_files = PretrainedModelFiles.open(
                base_model or _find_base_model(config, manifest, run_directory),
                config.prompt.model_dump(exclude_none=True),
            )
        except PointRftError as error:
            raise PointRftError(f"{error}. Pass the run's base model with --model") from None
    fingerprints = distributed.run_on_rank_zero(
        lambda: compute_model_fingerprints(model_files, manifest.format_version)
    )
    check_fingerprints(checkpoint, manifest, fingerprints)
    verify_checksums(checkpoint, manifest, distributed)
    # Nothing is trained, so the run's memory settings and limits do not apply.
    config = config.model_copy(update={"memory": MemorySettings()})
    hardware = Hardware(distributed.world_size, distributed.local_world_size, None)
    plan = plan_memory(config, model_files.model_config, hardware, 1)
    export_files = model_files if manifest.uses_instruction else remove_instruction(model_files)
    train_engine = TrainEngine(config, export_files, plan, distributed)
    load_tensors(checkpoint, train_engine.get_weights(), distributed)
    export_model(train_engine, target)
    logger.info(f"The model is in {target}")


def _find_base_model(config: RunConfig, manifest: Manifest, run_directory: Path) -> str:
    """A relative `model.path` starts from the run's working directory, which usually contains the run."""
    recorded = [Path(manifest.model_directory)] if manifest.model_directory else []
    candidates = [*recorded, *(parent / config.model.path for parent in run_directory.parents)]
    return next((str(path) for path in candidates if (path / "config.json").is_file()), config.model.path)
