"""Finds the tables behind a path: a file, a data set's directory, or a hub data set."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pointrft.utils.errors import PointRftError
from pointrft.utils.json_files import read_json

from .adapters.benchmarks import parse_iconqa_row
from .adapters.common import DatasetAdapter
from .adapters.registry import detect_published_adapter
from .arrow_tables import read_arrow_records, read_hub_records, read_parquet_records
from .tables import RawRecord, read_json_document, read_text_records

_SPLIT_ALIASES = {"val": ("val", "validation", "dev")}
_ICONQA_TASKS = ("choose_img", "choose_txt", "fill_in_blank")
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow")
# Globs for a split's files in a directory. The first entry that matches a file is used.
_SPLIT_PATTERNS = (
    *("{split}/{split}_human.json {split}/{split}_augmented.json", "*_human.json *_augmented.json"),
    *("data/reasoning_{split}.json", "reasoning_{split}.json"),
    *("{split}/qa_pairs_[vV]1.json", "qa_pairs_[vV]1.json"),
    *("problems_{split}1k.json", "problems_{split}.json"),
    "superclevr_{split}*_counting_problems.jsonl",
    *("{split}.jsonl", "{split}.parquet", "{split}-*.parquet", "data/{split}-*.parquet"),
    *("{split}.json", "{split}.csv", "{split}.tsv"),
    # imagefolder and save_to_disk directories, with and without splits
    *(
        f"{prefix}{name}"
        for prefix in ("{split}/", "")
        for name in ("metadata.jsonl", "metadata.csv", "metadata.parquet", "state.json")
    ),
)
_TEST_NAME = re.compile(r"(^|_)test(1k|200)?($|[-_.])")


class TableSource(NamedTuple):
    file: Path
    read_records: Callable[[], Iterator[RawRecord]]
    adapter: DatasetAdapter | None = None  # for a layout that the rows do not identify
    hub_split: str = ""


def find_tables(path: Path, split: str) -> list[TableSource]:
    """`split` selects within a directory or a hub data set, unless the path ends in `@SPLIT`."""
    if not path.exists() and "@" in path.name and path.suffix not in _FILE_SUFFIXES:
        name, _, split = str(path).rpartition("@")
        path = Path(name)
    if path.is_dir():
        if tables := _find_split_tables(path, split):
            return tables
        raise PointRftError(
            f"{path} holds no {split} split in a known layout. Name one file in it, or add @SPLIT."
        )
    if _is_hub_id(path):
        read_records = functools.partial(read_hub_records, str(path), _SPLIT_ALIASES.get(split, (split,)))
        return [TableSource(Path(path.name), read_records, hub_split=split)]
    return [_create_file_table(path)]


def find_first_split(path: Path, *splits: str) -> str:
    """The first of `splits` that a directory holds. For any other path, `splits[0]`."""
    return next((split for split in splits if _find_split_tables(path, split)), splits[0])


def is_test_split(path: Path, split: str) -> bool:
    """Whether the path is a hub data set's test split, or a test file in a published benchmark's layout."""
    table = find_tables(path, split)[0]
    if table.hub_split:
        return table.hub_split == "test"
    if not _TEST_NAME.search(table.file.name) and table.file.parent.name != "test":
        return False
    first_record = next(table.read_records(), None)
    return bool(table.adapter or (first_record and detect_published_adapter(first_record)))


def name_sets(paths: Sequence[Path]) -> dict[str, Path]:
    """A distinct name for each path, safe in file names: its stem, after as many parents as needed."""
    stems = [path.with_suffix("") if path.suffix.lower() in _FILE_SUFFIXES else path for path in paths]
    components = [stem.absolute().parts for stem in stems]
    for depth in range(1, max(map(len, components), default=0) + 1):
        names = [re.sub(r"[^\w.]+", "-", "-".join(parts[-depth:])).strip("-") for parts in components]
        if len(set(names)) == len(names):
            return dict(zip(names, paths, strict=True))
    return {f"{path.stem}-{number}": path for number, path in enumerate(paths, 1)}


def _is_hub_id(path: Path) -> bool:
    # A mistyped local path must not be sent to the hub, nor the recipes' `data/NAME` before it exists.
    is_local = path.parent.exists() or path.parent.name == "data"
    return len(path.parts) == 2 and not is_local and path.suffix.lower() not in _FILE_SUFFIXES


def _create_file_table(file: Path) -> TableSource:
    readers = {".parquet": read_parquet_records, ".arrow": read_arrow_records}
    return TableSource(file, functools.partial(readers.get(file.suffix.lower(), read_text_records), file))


def _find_split_tables(directory: Path, split: str) -> list[TableSource]:
    for alias in _SPLIT_ALIASES.get(split, (split,)):
        for subdirectory in (".", alias, f"iconqa/{alias}", f"iconqa_data/iconqa/{alias}"):
            root = directory / subdirectory
            if any((root / task).is_dir() for task in _ICONQA_TASKS):
                return [TableSource(root, functools.partial(_read_iconqa_records, root), parse_iconqa_row)]
        for patterns in _SPLIT_PATTERNS:
            globs = patterns.format(split=alias).split()
            if files := [file for pattern in globs for file in sorted(directory.glob(pattern))]:
                if files[0].name == "state.json":
                    files = _list_arrow_shards(files[0])
                return list(map(_create_file_table, files))
    return []


def _list_arrow_shards(state_file: Path) -> list[Path]:
    """A `save_to_disk` directory may also hold `cache-*.arrow` files, which are not part of the data."""
    return [state_file.parent / shard["filename"] for shard in read_json(state_file).get("_data_files", ())]


def _read_iconqa_records(root: Path) -> Iterator[RawRecord]:
    for task in _ICONQA_TASKS:
        for file in sorted(root.glob(f"{task}/*/data.json")):
            yield RawRecord(str(root), "id", f"{task}/{file.parent.name}", read_json_document(file))
