"""Reads safetensors files a slice at a time, writes them a file at a time, and fingerprints them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pointrft.utils.errors import PointRftError, raise_if_errors
from pointrft.utils.filesystem import translate_read_errors
from pointrft.utils.json_files import read_json, write_json

from .directory import explain_missing_weights

# Pairs of a name and an unsharded tensor.
Weights = Iterable[tuple[str, Tensor]]
Shapes = Mapping[str, torch.Size]

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_MAX_FILE_BYTES = 4 << 30
_HASH_RANGE_BYTES, _HASH_BLOCK_BYTES, _HASH_THREAD_COUNT = 64 << 20, 1 << 20, 8
_V1_SAMPLE_COUNT, _V1_SAMPLE_BYTES = 256, 4096
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# From the prefix of a parameter here to its prefix in transformers' modules, which nest both under `model`.
_NESTED_PREFIXES = {"model.": "model.language_model.", "visual.": "model.visual."}


def get_nested_name(parameter_name: str) -> str:
    """The name of a parameter in transformers' modules."""
    return _replace_prefix(parameter_name, _NESTED_PREFIXES.items())


def get_parameter_name(checkpoint_name: str) -> str:
    """The inverse of `get_nested_name`. A name that is not nested is returned unchanged."""
    return _replace_prefix(checkpoint_name, ((nested, flat) for flat, nested in _NESTED_PREFIXES.items()))


@contextmanager
def open_weights(directory: Path, shapes: Shapes) -> Iterator[dict[str, Any]]:
    """Yields each parameter in `shapes` as a lazy tensor: slicing it reads only that slice."""
    with ExitStack() as stack:
        stored: dict[str, Any] = {}
        for file in _list_weight_files(directory):
            try:
                reader = stack.enter_context(safe_open(file, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise PointRftError(f"cannot read {file}: {error}") from None
            stored |= {get_parameter_name(name): reader.get_slice(name) for name in reader.keys()}  # noqa: SIM118

        problems = []
        # Some trainers save a tied head twice, and some untie it without changing the config.
        head = stored.pop(_HEAD, None) if _HEAD not in shapes else None
        if head is not None and not torch.equal(head[:], stored.setdefault(_EMBEDDING, head)[:]):
            problems.append(
                f"config.json ties the head to the embedding, but {_HEAD} differs from it; "
                "set tie_word_embeddings to false to use both"
            )
        expected = {name: list(shape) for name, shape in shapes.items()}
        problems += [f"{name} is not part of this model" for name in stored if name not in expected]
        for name, shape in expected.items():
            if name not in stored:
                problems.append(f"{name} is missing")
            elif stored[name].get_shape() != shape:
                problems.append(f"{name} is {stored[name].get_shape()}, but config.json makes it {shape}")
        raise_if_errors(f"the weights in {directory}", problems)
        yield stored


def compute_weights_fingerprint(directory: Path) -> str:
    """A hash of every byte of the weight files. Threads hash fixed-size ranges, without holding the GIL."""

    def hash_range(file: Path, offset: int) -> bytes:
        digest = xxhash.xxh3_128()
        with translate_read_errors(file), file.open("rb") as stream:
            stream.seek(offset)
            for _ in range(_HASH_RANGE_BYTES // _HASH_BLOCK_BYTES):
                digest.update(stream.read(_HASH_BLOCK_BYTES))
        return digest.digest()

    with ThreadPoolExecutor(_HASH_THREAD_COUNT, "pointrft-hash") as pool:
        futures = [
            pool.submit(hash_range, file, offset)
            for file in _list_weight_files(directory)
            for offset in range(0, file.stat().st_size, _HASH_RANGE_BYTES)
        ]
        return xxhash.xxh3_128_hexdigest(b"".join(future.result() for future in futures))


def compute_weights_fingerprint_v1(directory: Path) -> str:
    """The fingerprint in files of format version 1: a hash of samples of the weight files."""
    digest = hashlib.sha256()
    for file in _list_weight_files(directory):
        size = file.stat().st_size
        with translate_read_errors(file), file.open("rb") as stream:
            for offset in range(0, size, max(_V1_SAMPLE_BYTES, size // _V1_SAMPLE_COUNT)):
                stream.seek(offset)
                digest.update(stream.read(_V1_SAMPLE_BYTES))
    return digest.hexdigest()


def write_weights(weights: Weights, directory: Path, file_bytes: int = _MAX_FILE_BYTES) -> None:
    """Holds at most one file's tensors, of about `file_bytes` bytes, in host memory."""
    names_by_file: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def write_pending() -> None:
        save_file(pending, directory / f"part-{len(names_by_file)}", metadata={"format": "pt"})
        names_by_file.append(list(pending))
        pending.clear()

    for name, tensor in weights:
        if pending and pending_bytes + tensor.nbytes > file_bytes:
            write_pending()
            pending_bytes = 0
        pending[name] = tensor.to("cpu", copy=True)
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_pending()

    file_count = len(names_by_file)
    weight_map: dict[str, str] = {}
    for index, names in enumerate(names_by_file):
        file_name = f"model-{index + 1:05}-of-{file_count:05}.safetensors" if file_count > 1 else _SINGLE_FILE
        (directory / f"part-{index}").rename(directory / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    if file_count > 1:
        write_json(
            directory / _INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        )


def _list_weight_files(directory: Path) -> list[Path]:
    if (directory / _SINGLE_FILE).exists():
        return [directory / _SINGLE_FILE]
    if not (weight_map := read_json(directory / _INDEX_FILE, missing_ok=True).get("weight_map")):
        raise PointRftError(
            f"{directory} has neither {_SINGLE_FILE} nor the files of {_INDEX_FILE}. "
            + explain_missing_weights(directory)
        )
    files = [directory / name for name in sorted(set(weight_map.values()))]
    raise_if_errors(
        f"the files that {directory / _INDEX_FILE} lists",
        [f"{file.name} is missing; copy or download it again" for file in files if not file.is_file()],
    )
    return files


def _replace_prefix(name: str, replacements: Iterable[tuple[str, str]]) -> str:
    return next((new + name.removeprefix(old) for old, new in replacements if name.startswith(old)), name)
