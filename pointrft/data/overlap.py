"""Images that two sets of rows have in common, whatever the files are called."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import translate_read_errors

from .fingerprint import compute_file_digests
from .readers import ReadOptions, ReadResult, read_rows
from .records import Example
from .sources import find_first_split


def find_shared_images(training: Iterable[Example], held_out: Iterable[Example]) -> list[tuple[Path, Path]]:
    """(training image, held-out image) pairs with equal bytes. Unreadable files are not compared."""
    held_out_sizes = _read_file_sizes(held_out)
    training_sizes = _read_file_sizes(training) if held_out_sizes else {}
    # Most files differ in size, and need not be read.
    common_sizes = set(training_sizes.values()) & set(held_out_sizes.values())
    training_digests, held_out_digests = (
        compute_file_digests(path for path, size in sizes.items() if size in common_sizes)
        for sizes in (training_sizes, held_out_sizes)
    )
    trained = {digest: path for path, digest in training_digests.items() if digest}
    return [
        (trained[digest], path)
        for path in held_out_sizes
        if (digest := held_out_digests.get(path)) and digest in trained
    ]


def read_held_out_rows(path: Path, options: ReadOptions) -> ReadResult:
    """Its problems are the rows and images that cannot be compared.

    The image directory and the column mapping in `options` may be meant for the training data alone, so the
    layout's defaults are used if they leave fewer problems.
    """

    def read_with_options(options: ReadOptions) -> ReadResult:
        try:
            examples, problems = read_rows(path, find_first_split(path, "test", "val"), options)
        except PointRftError as error:
            return ReadResult([], [str(error)])
        return ReadResult(examples, problems + _list_unreadable_images(examples))

    candidates = [options, replace(options, columns={}), replace(options, images=None), ReadOptions()]
    results = []
    for index, candidate in enumerate(candidates):
        if candidate not in candidates[:index]:
            results.append(read_with_options(candidate))
            if not results[-1].problems:
                break
    return min(results, key=lambda result: (not result.examples, len(result.problems)))


def _list_unreadable_images(examples: Iterable[Example]) -> list[str]:
    """An error message for each distinct image file that cannot be opened."""
    problems = []
    for path, source in {path: example.source for example in examples for path in example.images}.items():
        try:
            with translate_read_errors(path):
                path.open("rb").close()
        except (PointRftError, ValueError) as error:
            problems.append(f"{source}: {error}")
    return problems


def _read_file_sizes(examples: Iterable[Example]) -> dict[Path, int]:
    paths = dict.fromkeys(path for example in examples for path in example.images)
    return {path: path.stat().st_size for path in paths if path.is_file()}
