"""File errors that name the file, output directory markers and locks, and atomic writes."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError

from .errors import PointRftError

_STAGING_SUFFIX, _BACKUP_SUFFIX = ".partial", ".replaced"


@contextmanager
def translate_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PointRftError(f"cannot read {file}: {error.strerror}") from None


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise PointRftError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def acquire_lock(stream: IO[Any], path: Path, kind: str) -> None:
    """Holds an exclusive lock until `stream` is closed or the process ends."""
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise PointRftError(f"another {kind} is using {path}") from None


def mark_output_directory(directory: Path, kind: str) -> Path:
    """Creates the marker that lets a command of this `kind` write and delete in `directory`, and returns it.

    A directory that has other files but no marker is refused, whatever those files are named.
    """
    marker = directory / f".{kind}-lock"
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        if not marker.exists():
            if any(path != marker for path in directory.iterdir()):
                raise PointRftError(
                    f"{directory} holds files that no {kind} wrote (it has no {marker.name}); "
                    "choose another output"
                )
            marker.touch()
    return marker


@contextmanager
def lock_output_directory(directory: Path, kind: str) -> Iterator[None]:
    """Marks `directory` (see `mark_output_directory`) and locks it against other processes."""
    marker = mark_output_directory(directory, kind)
    with translate_write_errors(directory):
        stream = marker.open("a")
    with stream:
        acquire_lock(stream, directory, kind)
        yield


def get_staging_path(path: Path) -> Path:
    """The hidden path at which to write `path` before `commit_staged_path`."""
    return path.with_name(f".{path.name}{_STAGING_SUFFIX}")


def write_atomically(file: Path, text: str) -> None:
    with translate_write_errors(file):
        get_staging_path(file).write_text(text, encoding="utf-8")
        commit_staged_path(file)


def commit_staged_path(path: Path) -> None:
    """Flushes the staged file or directory to disk, then renames it to `path`."""
    staging_path = get_staging_path(path)
    for entry in (*staging_path.rglob("*"), staging_path):
        _sync_path(entry)
    if replaces_directory := path.is_dir():
        path.rename(_get_backup_path(path))
    staging_path.replace(path)
    _sync_path(path.parent)
    if replaces_directory:
        shutil.rmtree(_get_backup_path(path))


def remove_directory(directory: Path) -> None:
    """Renames `directory` first, so that a partly deleted one is never read as complete."""
    shutil.rmtree(directory.rename(get_staging_path(directory)))


def recover_staged_paths(parent: Path) -> None:
    """Rolls back or completes the directory replacements that a killed process left in `parent`."""
    for backup in parent.glob(f".*{_BACKUP_SUFFIX}"):
        original = backup.with_name(backup.name[1:].removesuffix(_BACKUP_SUFFIX))
        if original.exists():
            shutil.rmtree(backup)
        else:
            backup.rename(original)
    for staging_path in filter(Path.is_dir, parent.glob(f".*{_STAGING_SUFFIX}")):
        shutil.rmtree(staging_path)


def _get_backup_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{_BACKUP_SUFFIX}")


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
