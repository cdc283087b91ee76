"""Transfers the decoded images of groups that change rank between generation and the update."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from pointrft.data.records import Group
from pointrft.distributed.context import DistributedContext

from .schedule import Schedule


def transfer_pixels(
    groups: Sequence[Group], schedules: Sequence[Schedule], distributed: DistributedContext
) -> None:
    """Collective. A group's images were decoded by the rank that generated it."""
    if distributed.world_size == 1:
        return
    available: set[tuple[int, Path]] = {(g.origin, image.path) for g in groups for image in g.prompt.images}
    transfers = []
    for rank in range(distributed.world_size):
        for group in (
            groups[group_slice.group]
            for schedule in schedules
            for slices in schedule[rank]
            for group_slice in slices
        ):
            for image in group.prompt.images:
                if (rank, image.path) in available:
                    continue
                available.add((rank, image.path))
                if distributed.rank == group.origin:
                    transfers.append(dist.isend(image.load_pixels(), rank, tag=len(available)))
                elif distributed.rank == rank:
                    image.decoded = torch.empty(*image.size[::-1], 3, dtype=torch.uint8)
                    transfers.append(dist.irecv(image.decoded, group.origin, tag=len(available)))
    for transfer in filter(None, transfers):
        transfer.wait()
