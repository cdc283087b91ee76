"""The process group of a torchrun job or of a single process, and its collectives."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from pointrft.utils.errors import PointRftError

from .cuda import check_cuda_works

# Ranks wait for each other during downloads, data checks and uneven generation.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    device: torch.device

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_rank_zero[Value](self, function: Callable[[], Value]) -> Value:
        """Calls `function` on rank 0 alone. Every rank gets its result, or its PointRftError."""
        with self.propagate_errors():
            value = function() if self.is_main_process else None
        return cast(Value, self.all_gather_object(value)[0])

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sums over ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    @contextmanager
    def open_cpu_group(self, timeout: timedelta = COLLECTIVE_TIMEOUT) -> Iterator[dist.ProcessGroup]:
        """Collective. A gloo group of all ranks, whose collectives are ordered apart from the default's."""
        group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
        try:
            yield group
        finally:
            dist.destroy_process_group(group)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """A PointRftError on any rank is raised on all, so none waits for a rank that has exited.

        After such an error, the block must contain no collective that the other ranks still enter.
        """
        failure: PointRftError | None = None
        try:
            yield
        except PointRftError as error:
            failure = error
        for message in self.all_gather_object(failure and str(failure)):
            if message is not None:
                raise failure or PointRftError(message)


@functools.cache
def init_distributed() -> DistributedContext:
    """Joins the job that torchrun describes in the environment. Without torchrun there is one rank."""
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    check_cuda_works()
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        if local_world_size > (gpu_count := torch.cuda.device_count()):
            raise PointRftError(f"{local_world_size} ranks were started on a node with {gpu_count} GPUs")
        device, backend = torch.device("cuda", local_rank), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    if world_size == local_world_size:
        # Both would otherwise listen on the node's public address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Both ends of a broadcast must agree on this, and SGLang turns it off unless it is set.
    os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
    store = dist.HashStore() if world_size == 1 else None
    dist.init_process_group(
        backend, timeout=COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank, store=store
    )
    return DistributedContext(rank, world_size, local_rank, local_world_size, device)


def destroy_distributed() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    init_distributed.cache_clear()
