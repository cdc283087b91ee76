"""Decides which rank runs which responses in which micro-batch. Every rank computes the same answer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pointrft.data.records import Group
from pointrft.distributed.balance import partition_by_cost


class GroupSlice(NamedTuple):
    """Some responses of one group, with one copy of its prompt."""

    group: int
    responses: tuple[int, ...]


# Indexed by rank, then by micro-batch. Every rank has as many as the others, and some may be empty.
Schedule = list[list[list[GroupSlice]]]


def count_slice_tokens(groups: Sequence[Group], group_slice: GroupSlice) -> int:
    group = groups[group_slice.group]
    return len(group.prompt.token_ids) + sum(
        len(group.responses[index].token_ids) for index in group_slice.responses
    )


def build_schedule(
    groups: Sequence[Group],
    requested: Iterable[GroupSlice],
    world_size: int,
    budget: int,
    group_budget: int,
    image_cost: float,
) -> Schedule:
    """Slices share a micro-batch up to `budget` tokens. One over `group_budget` is split by responses.

    `image_cost` is the vision tower's work per image token, in units of the text model's per token.
    """
    slices = [chunk for group_slice in requested for chunk in _split_slice(groups, group_slice, group_budget)]
    token_counts = [count_slice_tokens(groups, group_slice) for group_slice in slices]
    costs = [
        n + image_cost * groups[group_slice.group].prompt.image_tokens
        for n, group_slice in zip(token_counts, slices, strict=True)
    ]
    round_count = math.ceil(sum(min(n, budget) for n in token_counts) / (world_size * budget))
    while True:
        bins = partition_by_cost(costs, world_size * round_count)
        if all(len(items) < 2 or sum(token_counts[item] for item in items) <= budget for items in bins):
            break
        round_count += 1 + round_count // 16
    # Ranks synchronize at every layer, so the micro-batches of one round should have similar costs.
    bins.sort(key=lambda items: -sum(costs[item] for item in items))
    bin_count = world_size * math.ceil(sum(map(bool, bins)) / world_size)
    return [
        [[slices[item] for item in items] for items in bins[rank:bin_count:world_size]]
        for rank in range(world_size)
    ]


def _split_slice(groups: Sequence[Group], group_slice: GroupSlice, budget: int) -> Iterator[GroupSlice]:
    selected: tuple[int, ...] = ()
    for index in group_slice.responses:
        if (
            selected
            and count_slice_tokens(groups, GroupSlice(group_slice.group, (*selected, index))) > budget
        ):
            yield GroupSlice(group_slice.group, selected)
            selected = ()
        selected += (index,)
    if selected:
        yield GroupSlice(group_slice.group, selected)
