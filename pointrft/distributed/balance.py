"""Partitions items of known cost into bins of similar total cost."""

import heapq
from collections.abc import Sequence


def partition_by_cost(costs: Sequence[float], bin_count: int) -> list[list[int]]:
    """Greedy, from the highest cost down. Returns each bin's indices into `costs`, ascending."""
    bins: list[list[int]] = [[] for _ in range(bin_count)]
    loads = [(0.0, bin_index) for bin_index in range(bin_count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, bin_index = loads[0]
        bins[bin_index].append(index)
        heapq.heapreplace(loads, (load + costs[index], bin_index))
    return [sorted(indices) for indices in bins]
