"""What all adapters share."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from pointrft.data.records import Example
from pointrft.data.tables import Row

NATIVE_COLUMNS = ("image", "question", "answer", "response", "regions")
IMAGE_PLACEHOLDER = "<image>"


class RowContext(NamedTuple):
    """Where a row was found, and the user's options for reading it."""

    source: str
    row_id: str  # its key, or its number in its data set
    file: Path
    image_directory: Path | None  # replaces the layout's default
    column_mapping: Mapping[str, str]  # the user's name for each of NATIVE_COLUMNS

    def get_image_directory(self, *default: str) -> Path:
        """`default` is the layout's image directory, relative to the file's directory."""
        return self.image_directory or _get_sibling_directory(self.file, default)


@functools.lru_cache(maxsize=16)
def _get_sibling_directory(file: Path, relative_parts: tuple[str, ...]) -> Path:
    return file.parent.joinpath(*relative_parts)


# An adapter leaves `<image>` placeholders in the text. `complete_example` resolves them.
DatasetAdapter = Callable[[Row, RowContext], list[Example]]
