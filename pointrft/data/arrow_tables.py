"""The rows of Parquet files, `save_to_disk` shards and hub data sets. An image stays its file's bytes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pointrft.utils.errors import PointRftError

from .tables import RawRecord

_BATCH_SIZE = 64
_READ_BUFFER_BYTES = 1 << 20


def read_parquet_records(file: Path) -> Iterator[RawRecord]:
    from pyarrow.parquet import ParquetFile

    # Without a buffer size, pyarrow reads a whole row group, which is often the whole file.
    with (
        _translate_load_errors(str(file)),
        ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as parquet,
    ):
        batches = parquet.iter_batches(_BATCH_SIZE, use_threads=False)
        yield from _iter_records(batches, _get_features(parquet.schema_arrow), str(file))


def read_arrow_records(file: Path) -> Iterator[RawRecord]:
    from pyarrow import ipc

    with _translate_load_errors(str(file)), file.open("rb") as stream, ipc.open_stream(stream) as reader:
        yield from _iter_records(reader, _get_features(reader.schema), str(file))


def read_hub_records(name: str, splits: Sequence[str]) -> Iterator[RawRecord]:
    """`name` is `owner/set` or `owner/set:config`. Reads the first of `splits` that it has."""
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError

    path, _, config = name.partition(":")
    with _translate_load_errors(name, DatasetsError):
        datasets = load_dataset(path, config or None)
        if not (split := next((split for split in splits if split in datasets), None)):
            raise PointRftError(f"{name} has no split {splits[0]}; add @ and one of {', '.join(datasets)}")
        batches = datasets[split].with_format("arrow").iter(_BATCH_SIZE)
        yield from _iter_records(batches, datasets[split].features.to_dict(), f"{name}@{split}")


def _get_features(schema: Any) -> dict[str, Any]:
    """The column types that `datasets` stores in a file's metadata."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return dict(metadata.get("info", {}).get("features") or {})


def _iter_records(batches: Iterable[Any], features: dict[str, Any], table: str) -> Iterator[RawRecord]:
    encoded = {
        column: feature
        for column, feature in features.items()
        if any(f"'_type': '{kind}'" in repr(feature) for kind in ("ClassLabel", "Json"))
    }
    rows = (
        row
        for batch in batches
        for start in range(0, batch.num_rows, _BATCH_SIZE)
        for row in batch.slice(start, _BATCH_SIZE).to_pylist()
    )
    for number, row in enumerate(rows, 1):
        yield RawRecord(table, "row", number, _decode_value(row, encoded) if encoded else row)


def _decode_value(value: Any, feature: Any) -> Any:
    """Replaces a class index with its name, and a `Json` feature's text with its value."""
    if value is None or not feature:
        return value
    if isinstance(value, list):
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [_decode_value(item, item_feature) for item in value]
    if isinstance(value, dict):
        return {key: _decode_value(item, feature.get(key)) for key, item in value.items()}
    if feature.get("_type") == "ClassLabel":
        return feature["names"][value] if value in range(len(feature["names"])) else None
    return json.loads(value) if feature.get("_type") == "Json" else value


@contextmanager
def _translate_load_errors(name: str, *other_errors: type[Exception]) -> Iterator[None]:
    from pyarrow import ArrowException

    error_types = (OSError, ValueError, ArrowException, *other_errors)
    try:
        yield
    except error_types as error:
        raise PointRftError(f"cannot load the data set {name}: {error}") from None
