"""The files of kept and rejected rows, from which a run also resumes."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from pointrft.data.tables import Row
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import (
    acquire_lock,
    commit_staged_path,
    get_staging_path,
    translate_write_errors,
)
from pointrft.utils.json_files import iter_jsonl, truncate_partial_line

_ROW_PREFIX = b'{"id": "'
_REQUIRED_KEYS = {"id", "image", "question", "source", "labels", "counts"}


def get_rejected_path(output: Path) -> Path:
    return output.with_suffix(".rejected.jsonl")


def get_stats_path(output: Path) -> Path:
    return output.with_suffix(".stats.json")


class AnnotationWriter:
    """Holds a lock on `output` until `exit_stack` closes."""

    def __init__(self, output: Path, exit_stack: ExitStack) -> None:
        self._kept_file, self._rejected_file = output, get_rejected_path(output)
        self._exit_stack, self._streams = exit_stack, dict[Path, BinaryIO]()
        for file in (self._kept_file, self._rejected_file):
            self._open_stream(file)

    def iter_rows(self) -> Iterator[Row]:
        for file in self._streams:
            yield from _iter_own_rows(file)

    def rewrite_rows(self, update_row: Callable[[Row], Row | None]) -> None:
        """Replaces each saved row by `update_row(row)`, or removes it if that is None."""
        for file in list(self._streams):
            truncate_partial_line(file)
            if all(update_row(row) == row for row in iter_jsonl(file)):
                continue
            with get_staging_path(file).open("wb") as stream:
                stream.writelines(map(_encode_row, filter(None, map(update_row, iter_jsonl(file)))))
            commit_staged_path(file)
            self._open_stream(file)

    def append_row(self, row: Row) -> None:
        file = self._rejected_file if "reason" in row else self._kept_file
        with translate_write_errors(file):
            self._streams[file].write(_encode_row(row))
            self._streams[file].flush()

    def _open_stream(self, file: Path) -> None:
        self._streams[file] = stream = self._exit_stack.enter_context(file.open("ab"))
        acquire_lock(stream, file, "run")
        self._exit_stack.callback(os.fsync, stream)


@contextmanager
def open_annotation_writer(output: Path) -> Iterator[AnnotationWriter]:
    """Refuses files that annotate did not write, before it creates or changes any."""
    with translate_write_errors(output), ExitStack() as stack:
        for file in filter(Path.exists, (output, get_rejected_path(output))):
            with file.open("rb") as stream:
                first_line = stream.readline()
            # Without a newline, any text would be taken for a partial row and be removed.
            if not next(_iter_own_rows(file), None) and not _ROW_PREFIX.startswith(
                first_line[: len(_ROW_PREFIX)]
            ):
                raise _build_foreign_row_error(file, 1)
        if (file := get_stats_path(output)).exists() and b'"model-labelled"' not in file.read_bytes():
            raise PointRftError(f"{file} was not written by annotate; choose another --output")
        output.parent.mkdir(parents=True, exist_ok=True)
        yield AnnotationWriter(output, stack)


def _iter_own_rows(file: Path) -> Iterator[Row]:
    for row_number, row in enumerate(iter_jsonl(file), 1):
        if not isinstance(row, dict) or not row.keys() >= _REQUIRED_KEYS:
            raise _build_foreign_row_error(file, row_number)
        yield row


def _build_foreign_row_error(file: Path, row_number: int) -> PointRftError:
    return PointRftError(
        f"{file}, row {row_number} was not written by annotate; repair it or choose another --output"
    )


def _encode_row(row: Row) -> bytes:
    # A structured label may hold a date or a Decimal.
    return json.dumps(row, default=str).encode() + b"\n"
