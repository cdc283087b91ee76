"""The statistics that `pointrft check` reports."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pointrft.data.overlap import find_shared_images
from pointrft.data.readers import ReadResult

from .chat import ChatRenderer
from .validation import TokenLimits, partition_valid_rows, validate_rows

_BIN_COUNT = 10


def compute_dataset_stats(
    rows: ReadResult,
    held_out_sets: Sequence[ReadResult],
    renderer: ChatRenderer,
    limits: TokenLimits,
    supervised: bool | None,
    needs_answer: bool = True,
) -> dict[str, Any]:
    """With `supervised=None`, rows are checked for SFT if any has a response. Counts cover the valid rows."""
    if supervised is None:
        supervised = any(example.response for example in rows.examples)
    valid_rows, sizes, problems = partition_valid_rows(
        rows, validate_rows(rows.examples, renderer, limits, supervised, needs_answer)
    )
    kinds = ("prompt_tokens", "image_tokens", *["response_tokens"] * supervised)
    lengths = {kind: [getattr(size, kind) for size in sizes] for kind in kinds}
    held_out = (example for result in held_out_sets for example in result.examples)
    return {
        "rows": len(valid_rows) + len(problems),
        "good_rows": len(valid_rows),
        "stage": "sft" if supervised else "rft",
        "images": len({path for example in valid_rows for path in example.images}),
        **{kind: sum(counts) for kind, counts in lengths.items()},
        "lengths": {kind: _summarize_distribution(counts) for kind, counts in lengths.items() if counts},
        "problems": problems,
        "shared_images": [list(map(str, pair)) for pair in find_shared_images(rows.examples, held_out)],
        "not_compared": [problem for result in held_out_sets for problem in result.problems],
    }


def _summarize_distribution(counts: Sequence[int]) -> dict[str, Any]:
    minimum, median, p95, maximum = map(int, np.percentile(counts, [0, 50, 95, 100], method="inverted_cdf"))
    bin_width = (maximum - minimum) // _BIN_COUNT + 1
    histogram = [
        {"from": minimum + index * bin_width, "to": minimum + (index + 1) * bin_width - 1, "rows": int(count)}
        for index, count in enumerate(np.bincount((np.array(counts) - minimum) // bin_width))
    ]
    return {"min": minimum, "median": median, "p95": p95, "max": maximum, "histogram": histogram}
