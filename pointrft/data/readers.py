"""Data sets to Examples, whatever their layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pointrft.utils.errors import PointRftError, raise_if_errors

from .adapters import version_1
from .adapters.common import DatasetAdapter, RowContext
from .adapters.completion import complete_example
from .adapters.native import parse_native_row
from .adapters.registry import detect_published_adapter
from .cells import find_cell
from .order import sample_subset
from .records import Example
from .sources import TableSource, find_tables
from .tables import RawRecord

READER_VERSION = 2


@dataclass(frozen=True)
class ReadOptions:
    """Which rows to read, and how to interpret them."""

    rows: int | None = None  # a seeded subset of at most this many
    seed: int = 0
    images: Path | None = None  # the image directory, if it is not the layout's default
    columns: Mapping[str, str] = field(default_factory=dict)  # the user's name for each of our columns
    version: int = READER_VERSION  # 1 gives the rows that files of format version 1 were made from


class ReadResult(NamedTuple):
    examples: list[Example]
    problems: list[str]  # one for each row that could not be read


class _PendingRow(NamedTuple):
    set_name: str
    table: TableSource
    adapter: DatasetAdapter
    row_id: str
    record: RawRecord


def read_examples(path: Path, split: str = "train", options: ReadOptions | None = None) -> list[Example]:
    """`path` is a file, a directory or a hub id, within which `split` selects. Raises for bad rows."""
    examples, problems = read_rows(path, split, options)
    raise_if_errors(str(path), problems)
    return examples


def read_rows(path: Path, split: str, options: ReadOptions | None = None) -> ReadResult:
    return read_named_sets({"": path}, split, options or ReadOptions())


def read_named_sets(paths: Mapping[str, Path], split: str, options: ReadOptions) -> ReadResult:
    """Concatenates the sets, whose names are the keys of `paths`. A subset is sampled from all of them."""
    rows = (row for name, path in paths.items() for row in _iter_rows(name, path, split, options))
    examples, problems = [], []
    for set_name, table, adapter, row_id, record in (
        sample_subset(rows, options.rows, options.seed) if options.rows else rows
    ):
        context = RowContext(record.source, row_id, table.file, options.images, options.columns)
        try:
            parsed = adapter(record.row, context)
            if options.version > 1:
                parsed = [complete_example(example, context) for example in parsed]
            examples += [replace(example, set_name=set_name) for example in parsed] if set_name else parsed
        except (PointRftError, RecursionError, ValueError) as error:
            problems.append(f"{record.source}: {error}")
        except (AttributeError, LookupError, TypeError) as error:
            problems.append(f"{record.source}: not in the file's layout ({error!r})")
    # One row of a file may hold several questions.
    return ReadResult(sample_subset(examples, options.rows, options.seed), problems)


def _iter_rows(set_name: str, path: Path, split: str, options: ReadOptions) -> Iterator[_PendingRow]:
    """A row without a key gets its number as its id. Numbers continue from one file into the next."""
    row_count = 0
    default_adapter = version_1.parse_native_row if options.version == 1 else parse_native_row
    unseen_columns, seen_keys = list(options.columns.values()), set[str]()
    for table in find_tables(path, split):
        adapter = table.adapter
        for record in table.read_records():
            adapter = adapter or _detect_adapter(record, options)
            if unseen_columns and not adapter and isinstance(record.value, dict):
                unseen_columns = [name for name in unseen_columns if not find_cell(record.value, name)[0]]
                seen_keys.update(record.value)
            row_count += 1
            row_id = str(record.key if record.key_kind == "id" else row_count)
            yield _PendingRow(set_name, table, adapter or default_adapter, row_id, record)
    if not row_count:
        raise PointRftError(f"{path} has no rows")
    if unseen_columns and seen_keys:
        raise PointRftError(f'{path}: there is no column "{unseen_columns[0]}", only {sorted(seen_keys)}')


def _detect_adapter(record: RawRecord, options: ReadOptions) -> DatasetAdapter | None:
    """A layout is not detected in a row that has a column which the user's mapping names."""
    adapter = detect_published_adapter(record)
    if options.version == 1:
        adapter = adapter or version_1.detect_adapter(record)
    is_mapped = adapter and any(find_cell(record.row, name)[0] for name in options.columns.values())
    return None if is_mapped else adapter
