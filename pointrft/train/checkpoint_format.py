"""A checkpoint on disk: its manifest, its checksums, and loading that runs no code from its files."""

import pickle
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load

from pointrft.distributed.context import DistributedContext
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import translate_read_errors
from pointrft.utils.json_files import read_json

FORMAT_VERSION = 2
MANIFEST_FILE, METADATA_FILE = "checkpoint.json", ".metadata"

# A rank writes one file of up to 100 GB. A checksum for each chunk lets several threads read it.
_CHUNK_BYTES, _READ_BYTES, _CHECKSUM_THREADS = 1 << 28, 1 << 24, 8
_DAMAGE_REMEDY = "Move that directory away to resume from the checkpoint before it."

# BytesStorageMetadata is left out because torch unpickles the entries that it describes.
_ALLOWED_GLOBALS = {
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # Python 3.13
    "torch": ("Size", "float32", "float64", "bfloat16"),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata"),
    ),
}


class Manifest(BaseModel, frozen=True):
    """The contents of checkpoint.json. The defaults stand for the keys that version 1 lacks."""

    format_version: int
    step: int
    inputs: dict[str, str]  # fingerprints, by a description of what they cover
    files: dict[str, list[int] | int]  # the CRC-32 of each chunk, or in version 1 of the whole file
    # The version that started the run, which decides how its rows are read and its answers matched.
    initial_format_version: int = 1
    model_directory: str | None = None  # the absolute path of the base model
    uses_instruction: bool = True  # whether any row had `prompt.instruction` appended
    reward_fingerprint: str | None = None
    reward_change_step: int = 0  # the last step before the most recent accepted change of the reward


def read_manifest(directory: Path) -> Manifest:
    try:
        record = read_json(directory / MANIFEST_FILE)
        if (version := record["format_version"]) in range(1, FORMAT_VERSION + 1):
            return Manifest.model_validate(record)
    except PointRftError as error:
        raise PointRftError(f"{directory} is damaged: {error}. {_DAMAGE_REMEDY}") from None
    except (ValidationError, KeyError, TypeError):
        raise PointRftError(f"{directory} is damaged: {MANIFEST_FILE} is invalid. {_DAMAGE_REMEDY}") from None
    raise PointRftError(f"{directory} has format version {version}; this release reads 1 to {FORMAT_VERSION}")


def check_fingerprints(directory: Path, manifest: Manifest, fingerprints: Mapping[str, str]) -> None:
    if changed := [name for name, value in fingerprints.items() if manifest.inputs.get(name) != value]:
        raise PointRftError(
            f"the contents of {' and '.join(changed)} differ from those that {directory} was trained with"
        )


def compute_checksums(file: Path, chunk_bytes: int | None = None) -> list[int]:
    chunk_bytes = chunk_bytes or _CHUNK_BYTES

    def compute_chunk_checksum(start: int) -> int:
        checksum = 0
        with file.open("rb") as stream:
            stream.seek(start)
            while block := stream.read(min(_READ_BYTES, start + chunk_bytes - stream.tell())):
                checksum = zlib.crc32(block, checksum)
        return checksum

    with ThreadPoolExecutor(_CHECKSUM_THREADS) as executor:
        return list(executor.map(compute_chunk_checksum, range(0, file.stat().st_size or 1, chunk_bytes)))


def verify_checksums(directory: Path, manifest: Manifest, distributed: DistributedContext) -> None:
    """Collective. Each rank reads a share of the files."""
    with distributed.propagate_errors(), translate_read_errors(directory):
        for name, expected in list(manifest.files.items())[distributed.rank :: distributed.world_size]:
            if not _has_checksums(directory / name, expected):
                raise PointRftError(
                    f"{directory} is damaged: {name} is missing or has changed. {_DAMAGE_REMEDY}"
                )


def _has_checksums(file: Path, expected: list[int] | int) -> bool:
    if not file.is_file():
        return False
    if isinstance(expected, int):
        return compute_checksums(file, chunk_bytes=file.stat().st_size) == [expected]
    return compute_checksums(file) == expected


def load_tensors(directory: Path, state: dict[str, Tensor], distributed: DistributedContext) -> None:
    """Collective. Fills the tensors of `state` in place."""
    with distributed.propagate_errors():
        reader = _RestrictedReader(directory)
    try:
        load(state, storage_reader=reader)
    except CheckpointException as error:
        raise PointRftError(f"cannot load {directory}: {get_failure_message(error)}") from None


def get_failure_message(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause).partition("\n")[0]


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which a checkpoint does not use")
        return super().find_class(module.removesuffix("._local"), name)


class _RestrictedReader(FileSystemReader):
    """torch reads the tensors with `weights_only=True`, but the metadata with an unrestricted unpickler."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        with translate_read_errors(file := directory / METADATA_FILE), file.open("rb") as stream:
            try:
                self._metadata: Metadata = _RestrictedUnpickler(stream).load()
            except (pickle.UnpicklingError, EOFError) as error:
                raise PointRftError(f"cannot load {file}: {error}") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata
