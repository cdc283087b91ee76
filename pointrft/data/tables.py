"""The rows of JSON Lines, JSON, CSV and TSV files, streamed."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import ijson

from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import translate_read_errors

from .delimited import DelimitedFileError, iter_delimited_rows

Row = dict[str, Any]

DELIMITED_SUFFIXES = (".csv", ".tsv")
# The keys under which PlotQA and SuperCLEVR store their lists.
_LIST_KEYS = ("qa_pairs", "scenes")
_JSON_ERROR_HINTS = {
    "trailing garbage": " (a file with one object per line must end in .jsonl)",
    "invalid char": " (JSON has no NaN, Infinity or unquoted text)",
}
# Decimal keeps a number's digits, so that an answer of 1.50 stays "1.50".
_decode_json = json.JSONDecoder(parse_float=Decimal).decode


class RawRecord(NamedTuple):
    table: str
    key_kind: Literal["line", "row", "id"]
    key: int | str
    value: Any  # the row, or the ValueError that reading it raised

    @property
    def source(self) -> str:
        return f"{self.table}, {self.key_kind} {self.key}"

    @property
    def row(self) -> Row:
        if isinstance(self.value, ValueError):
            raise self.value
        if not isinstance(self.value, dict):
            raise ValueError("a row must be one JSON object")
        return self.value


def read_text_records(file: Path) -> Iterator[RawRecord]:
    if file.suffix.lower() in DELIMITED_SUFFIXES:
        return _read_delimited_records(file)
    return read_json_records(file) if file.suffix.lower() == ".json" else read_jsonl_records(file)


def read_jsonl_records(file: Path) -> Iterator[RawRecord]:
    with _translate_text_errors(file), file.open(encoding="utf-8-sig") as stream:
        for number, line in enumerate(stream, 1):
            if number == 1 and line.strip() == "[":
                raise PointRftError(f"{file} holds one JSON list, so its name must end in .json")
            if line.strip():
                yield RawRecord(str(file), "line", number, _try_decode(line, "one JSON object per line"))


def read_json_document(file: Path) -> Any:
    """A small JSON file's value, in the form of `RawRecord.value`."""
    with _translate_text_errors(file):
        return _try_decode(file.read_text(encoding="utf-8-sig"), "valid JSON")


def read_json_records(file: Path) -> Iterator[RawRecord]:
    """The file holds a list of rows, rows by their ids, or a list under one of `_LIST_KEYS`."""
    name, row_count = str(file), 0
    with _translate_text_errors(file), file.open(encoding="utf-8-sig") as stream:

        def rewind_stream() -> Any:
            stream.seek(0)
            return SimpleNamespace(read=lambda size: stream.read(size).encode())  # ijson reads bytes

        try:
            prefix = _find_list_prefix(ijson.parse(rewind_stream()))
            if prefix is None:
                for key, row in ijson.kvitems(rewind_stream(), ""):
                    row_count += 1
                    yield RawRecord(name, "id", key, row)
            else:
                for row_count, row in enumerate(ijson.items(rewind_stream(), prefix), 1):
                    yield RawRecord(name, "row", row_count, row)
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            hint = "".join(hint for symptom, hint in _JSON_ERROR_HINTS.items() if symptom in cause)
            raise PointRftError(f"{file} is not valid JSON after row {row_count}: {cause}{hint}") from None


def _find_list_prefix(events: Iterator[tuple[str, str, Any]]) -> str | None:
    # A short header, such as SuperCLEVR's "info", may precede the list.
    for prefix, event, _ in itertools.islice(events, 100):
        if event == "start_array" and prefix in ("", *_LIST_KEYS):
            return f"{prefix}.item".removeprefix(".")
    return None


def _read_delimited_records(file: Path) -> Iterator[RawRecord]:
    with _translate_text_errors(file), file.open(encoding="utf-8-sig", newline="") as stream:
        try:
            for line_number, value in iter_delimited_rows(stream):
                yield RawRecord(str(file), "line", line_number, value)
        except DelimitedFileError as error:
            raise PointRftError(f"{file}, {error}") from None


def _try_decode(text: str, expected: str) -> Any:
    try:
        return _decode_json(text)
    except (ValueError, RecursionError) as error:
        return ValueError(f"not {expected} ({error})")


@contextmanager
def _translate_text_errors(file: Path) -> Iterator[None]:
    try:
        with translate_read_errors(file):
            yield
    except UnicodeDecodeError as error:
        raise PointRftError(f"{file} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
