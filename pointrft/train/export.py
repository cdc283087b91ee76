"""Writes the model as a Hugging Face directory, and LoRA's adapters in peft's layout."""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from pointrft.config import RunConfig
from pointrft.model.files import PretrainedModelFiles
from pointrft.model.lora import LORA_TARGET_MODULES
from pointrft.utils.filesystem import commit_staged_path, get_staging_path, translate_write_errors
from pointrft.utils.json_files import Record, write_json

from .engine import TrainEngine


def remove_instruction(model_files: PretrainedModelFiles) -> PretrainedModelFiles:
    """For a model that was trained without the instruction, which its export must then not append."""
    return replace(model_files, style=model_files.style.apply_overrides({"instruction": ""}))


def export_model(train_engine: TrainEngine, target: Path) -> None:
    """Collective. Streams the weights that the inference engines get, with one file's worth on the host."""
    with train_engine.distributed.propagate_errors(), _stream_weights(train_engine) as weights:
        if train_engine.distributed.is_main_process:
            write_model_directory(train_engine, weights, target, {})


def copy_weights_to_host(train_engine: TrainEngine) -> dict[str, Tensor]:
    """Collective. The weights that `export_model` writes. Empty on all but rank 0."""
    with _stream_weights(train_engine) as weights:
        if not train_engine.distributed.is_main_process:
            return {}
        return {name: tensor.to("cpu", copy=True) for name, tensor in weights}


def write_model_directory(
    train_engine: TrainEngine,
    weights: Iterable[tuple[str, Tensor]],
    target: Path,
    records: Mapping[str, Record],
) -> None:
    """`records` adds JSON files, by name."""
    with _stage_directory(target) as directory:
        train_engine.model_files.write_weights(weights, directory)
        train_engine.model_files.write_settings(directory, train_engine.plan.dtype)
        for name, record in records.items():
            write_json(directory / name, record)


def export_adapter(train_engine: TrainEngine, config: RunConfig, target: Path) -> None:
    """Collective. Writes the layout that peft loads onto transformers' implementation of the model."""
    adapters = train_engine.policy.gather_adapters()
    with train_engine.distributed.propagate_errors():
        if not train_engine.distributed.is_main_process:
            return
        prefix = train_engine.model_files.model_config.spec.peft_prefix
        tensors = {
            f"{prefix}{name.removeprefix('model.')}.weight": tensor.to("cpu", copy=True)
            for name, tensor in adapters.items()
        }
        module_prefix = prefix.removeprefix("base_model.model.")  # the path through peft's own wrappers
        base_directory = Path(config.model.path).expanduser()
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(base_directory.absolute())
            if base_directory.is_dir()
            else config.model.path,
            "r": config.lora.rank,
            "lora_alpha": config.lora.alpha,
            "target_modules": rf"{re.escape(module_prefix)}layers\..*\.({'|'.join(LORA_TARGET_MODULES)})",
        }
        with _stage_directory(target) as directory:
            save_file(tensors, directory / "adapter_model.safetensors", metadata={"format": "pt"})
            write_json(directory / "adapter_config.json", settings)


@contextmanager
def _stream_weights(train_engine: TrainEngine) -> Iterator[Iterator[tuple[str, Tensor]]]:
    with train_engine.policy.stream_buckets() as buckets:
        yield (item for bucket in buckets for item in bucket.tensors.items())


@contextmanager
def _stage_directory(target: Path) -> Iterator[Path]:
    """Yields an empty directory, which becomes `target` if the block succeeds."""
    with translate_write_errors(target):
        shutil.rmtree(directory := get_staging_path(target), ignore_errors=True)
        directory.mkdir(parents=True)
        yield directory
        commit_staged_path(target)
