"""The input rows by id, their image paths in the output, and their matching to saved rows."""

import hashlib
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path

from pointrft.data.fingerprint import compute_file_digests
from pointrft.data.image_cache import is_cached_image
from pointrft.data.records import Example
from pointrft.data.tables import Row
from pointrft.utils.filesystem import commit_staged_path, get_staging_path, translate_write_errors

_FORMAT_VERSION = 2


class InputRows:
    """An id is a hash of the row's contents, so the input may be reordered or extended between runs."""

    def __init__(self, examples: Sequence[Example], output: Path) -> None:
        self._output_directory = output.parent.resolve()
        self._resolve_directory = cache(Path.resolve)
        paths = {path for example in examples for path in example.images}
        cached_directories = {
            directory
            for directory, path in {path.parent: path for path in paths}.items()
            if is_cached_image(path)
        }
        digests = compute_file_digests(path for path in paths if path.parent in cached_directories)
        # A cache may be deleted, so the output refers to copies of the images in it.
        self._copy_paths = {
            path: f"{output.stem}.images/{digest.hex()[:32]}{path.suffix}"
            for path, digest in digests.items()
            if digest
        }
        self.examples = {
            _compute_id(self._list_stored_paths(example), example): example for example in examples
        }

    def build_row(self, row_id: str, annotation: Row, image_count: int) -> Row:
        """Also copies the row's cached images."""
        example = self.examples[row_id]
        return {
            "id": row_id,
            "image": self._store_images(example, image_count),
            **annotation,
            "source": _get_source_name(example),
            "origin": example.source,
            "format_version": _FORMAT_VERSION,
        }

    def match_saved_row(self, row: Row) -> Example | None:
        """Returns the input row from which `row` was made, if there is one."""
        if row["id"] in self.examples or "format_version" in row:
            return self.examples.get(row["id"])
        # Format version 1 referred to images in the cache, omitted choices, and had a row for each turn.
        for example in self._examples_by_images.get(tuple(_list_row_images(row)), ()):
            questions = [message.text for message in example.get_messages() if message.role == "user"]
            if example.choices or example.messages:
                if any(_contains_question(question, row) for question in questions):
                    return example
            elif row["id"] == _compute_id(self._list_source_paths(example), example):
                return example
        return None

    def upgrade_saved_row(self, row: Row, example: Example) -> Row:
        """Gives a row of format version 1 its current id, and copies of its cached images."""
        if row["id"] in self.examples:
            return row
        row = row | {"image": self._store_images(example, len(example.images))}
        if _contains_question(example.question, row):
            row["id"] = _compute_id(self._list_stored_paths(example), example)
        return row

    @cached_property
    def _examples_by_images(self) -> dict[tuple[str, ...], list[Example]]:
        index = defaultdict(list)
        for example in self.examples.values():
            for paths in {tuple(self._list_source_paths(example)), tuple(self._list_stored_paths(example))}:
                index[paths].append(example)
        return index

    def _list_source_paths(self, example: Example) -> list[str]:
        """Resolves directories, since ".." after a symlink is not lexical. A file may remain a symlink."""
        return [
            os.path.relpath(self._resolve_directory(path.parent) / path.name, self._output_directory)
            for path in example.images
        ]

    def _list_stored_paths(self, example: Example) -> list[str]:
        return list(map(self._copy_paths.get, example.images, self._list_source_paths(example)))

    def _store_images(self, example: Example, image_count: int) -> str | list[str]:
        """Returns the row's `image` cell."""
        for path in filter(self._copy_paths.__contains__, example.images[:image_count]):
            if not (copy := self._output_directory / self._copy_paths[path]).exists():
                with translate_write_errors(copy):
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, get_staging_path(copy))
                    commit_staged_path(copy)
        paths = self._list_stored_paths(example)[:image_count]
        return paths[0] if len(paths) == 1 else paths


def _compute_id(image_paths: Iterable[str], example: Example) -> str:
    fields = [list(image_paths), example.question, example.answer]
    if example.messages:
        fields.append(json.dumps([example.messages, example.response]))
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]


def _list_row_images(row: Row) -> list[str]:
    return row["image"] if isinstance(row["image"], list) else [row["image"]]


def _contains_question(text: str, row: Row) -> bool:
    """Choices follow the question on their own lines."""
    return f"{text.strip()}\n".startswith(f"{row['question'].strip()}\n")


def _get_source_name(example: Example) -> str:
    """The row's `source` column, as MAmmoTH-VL and Point-CoT have, or else the name of its file."""
    file = re.sub(r", (line|row|id) .*", "", example.source)
    return " ".join(filter(str.isprintable, str(example.columns.get("source") or Path(file).name).split()))
