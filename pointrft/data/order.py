"""Which rows a step takes: a function of the seed and the step alone, whatever the number of ranks."""

import functools
import heapq
import random
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def sample_subset[Row](rows: Iterable[Row], count: int | None, seed: int) -> list[Row]:
    """A seeded sample of at most `count` rows, in their original order. Only the sample is held in memory."""
    if count is None:
        return list(rows)
    generator = random.Random(seed)
    sample = heapq.nsmallest(count, enumerate(rows), key=lambda _: generator.random())
    return [row for _, row in sorted(sample, key=lambda pair: pair[0])]


def get_batch_indices(row_count: int, batch_size: int, step: int, seed: int) -> list[int]:
    """Steps count from 1 and read sequentially through a new permutation each epoch, dropping no row."""
    positions = (divmod(index, row_count) for index in range((step - 1) * batch_size, step * batch_size))
    return [int(_get_permutation(row_count, seed, epoch)[offset]) for epoch, offset in positions]


@functools.lru_cache(maxsize=2)
def _get_permutation(row_count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(row_count)
