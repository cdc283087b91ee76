"""The JSON and JSON Lines files that pointrft writes."""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import PointRftError
from .filesystem import translate_read_errors, translate_write_errors, write_atomically

Record = dict[str, Any]


def read_json(file: Path, missing_ok: bool = False) -> Record:
    if missing_ok and not file.exists():
        return {}
    with _translate_json_errors(file):
        record: Record = json.loads(file.read_bytes())
    return record


def write_json(file: Path, record: Mapping[str, Any]) -> None:
    write_atomically(file, json.dumps(record, indent=2) + "\n")


def iter_jsonl(file: Path) -> Iterator[Record]:
    """Skips a partial last line, which a killed writer leaves."""
    with _translate_json_errors(file), file.open("rb") as stream:
        yield from (json.loads(line) for line in stream if line.strip() and not _is_partial_line(line))


def read_jsonl(file: Path) -> list[Record]:
    return list(iter_jsonl(file))


def truncate_partial_line(file: Path) -> None:
    """Makes `file` safe to append to: a partial last line is removed, and a complete one gets its newline."""
    with translate_write_errors(file), file.open("r+b") as stream:
        last_line = b"".join(deque(stream, maxlen=1))
        if last_line and _is_partial_line(last_line):
            stream.truncate(stream.tell() - len(last_line))
        elif last_line and not last_line.endswith(b"\n"):
            stream.write(b"\n")


def repair_and_read_jsonl(file: Path) -> list[Record]:
    """The rows of `file` after `truncate_partial_line`. A missing file has none."""
    if not file.exists():
        return []
    truncate_partial_line(file)
    return read_jsonl(file)


def write_jsonl(file: Path, rows: Iterable[Record]) -> None:
    write_atomically(file, _format_lines(rows))


def append_jsonl(file: Path, rows: Iterable[Record], durable: bool = True) -> None:
    with translate_write_errors(file), file.open("a", encoding="utf-8") as stream:
        stream.write(_format_lines(rows))
        stream.flush()
        if durable:
            os.fsync(stream.fileno())


def _is_partial_line(line: bytes) -> bool:
    if line.endswith(b"\n"):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def _format_lines(rows: Iterable[Record]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


@contextmanager
def _translate_json_errors(file: Path) -> Iterator[None]:
    try:
        with translate_read_errors(file):
            yield
    except ValueError as error:
        raise PointRftError(f"{file} is not valid JSON: {error}") from None
