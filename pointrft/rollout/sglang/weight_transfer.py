"""The two ways to send a bucket of weights to an engine. Neither uses the disk or, on a GPU, host memory."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.multiprocessing  # registers the reducers with which ForkingPickler shares tensors
from torch import Tensor
from torch.distributed import distributed_c10d

from pointrft.model.buckets import Bucket
from pointrft.utils.errors import PointRftError

from .launch import ALLOCATOR_VARIABLES
from .worker_process import WorkerProcess

_GROUP_NAME = distributed_c10d.GroupName("pointrft-weights")


def serialize_bucket(bucket: Bucket) -> bytes:
    """SGLang's "flattened_bucket" format, with a handle to the memory (CUDA IPC on a GPU) as its data."""
    metadata = []
    for name, tensor in bucket.tensors.items():
        start = int(tensor.storage_offset()) * tensor.element_size()
        byte_range = {"start_idx": start, "end_idx": start + tensor.nbytes, "numel": tensor.nbytes}
        metadata.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **byte_range))
    return bytes(
        ForkingPickler.dumps({"flattened_tensor": bucket.flat.view(torch.uint8), "metadata": metadata})
    )


def _copy_out_of_expandable_segments(data: Tensor) -> Tensor:
    """Returns `data` itself unless the allocator has `expandable_segments:True`.

    Sharing such a segment needs the pidfd_getfd system call, which unprivileged containers refuse.
    """
    settings = next(filter(None, map(os.environ.get, ALLOCATOR_VARIABLES)), "")
    ipc_settings, match_count = re.subn(
        r"expandable_segments\s*:\s*True", "expandable_segments:False", settings
    )
    if not match_count:
        return data
    torch._C._accelerator_setAllocatorSettings(ipc_settings)
    try:
        return data.clone()
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


class SharedMemorySender:
    """For an engine on the trainer's own GPU, which NCCL would refuse as a second member of a group."""

    def __init__(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self._staging_buffer = torch.empty(0, dtype=torch.uint8)

    def send(self, bucket: Bucket) -> None:
        data = bucket.flat.view(torch.uint8)
        if data.is_cuda:
            data = _copy_out_of_expandable_segments(data)
        else:
            # Sharing CPU memory copies it, and faulting in new shared pages costs several times that copy.
            if len(self._staging_buffer) < len(data):
                self._staging_buffer = torch.empty_like(data).share_memory_()
            data = self._staging_buffer[: len(data)].copy_(data)
        self._worker.call(
            "call_engine",
            name="update_weights_from_tensor",
            named_tensors=[serialize_bucket(Bucket(data, bucket.tensors))],
            load_format="flattened_bucket",
            flush_cache=False,
        )

    def close(self) -> None:
        pass


class BroadcastSender:
    """For an engine on its own GPU, through a process group of the rank (0) and its engine (1)."""

    def __init__(self, worker: WorkerProcess, device: torch.device, timeout_seconds: float) -> None:
        self._worker = worker
        self._backend = "nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=timeout_seconds)
        listener = socket.create_server(("127.0.0.1", 0))
        address, port = listener.getsockname()
        store = dist.TCPStore(
            address, port, 2, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        worker.send(
            "call_engine",
            name="init_weights_update_group",
            master_address=address,
            master_port=port,
            rank_offset=1,
            world_size=2,
            group_name=_GROUP_NAME,
            backend=self._backend,
        )
        with self._await_reply():
            # torch has no public API for a second world. This mirrors SGLang's, so the store's keys agree.
            group_store = dist.PrefixStore(_GROUP_NAME, store)
            group, _ = distributed_c10d._new_process_group_helper(
                2, 0, [], dist.Backend(self._backend), group_store, _GROUP_NAME, timeout=timeout
            )
        assert isinstance(group, dist.ProcessGroup)
        distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        self._group, self._is_usable = group, True

    def send(self, bucket: Bucket) -> None:
        tensors = bucket.tensors
        self._worker.send(
            "call_engine",
            name="update_weights_from_distributed",
            names=list(tensors),
            dtypes=[str(bucket.flat.dtype).removeprefix("torch.")] * len(tensors),
            shapes=[list(tensor.shape) for tensor in tensors.values()],
            group_name=_GROUP_NAME,
            flush_cache=False,
        )
        try:
            with self._await_reply():
                transfers = [dist.broadcast(t, 0, self._group, async_op=True) for t in tensors.values()]
        except PointRftError:
            self._is_usable = False
            if self._backend == "nccl":
                # A broadcast kernel without a peer would block the checkpoint that follows the error.
                self._group.abort()
            raise
        for transfer in filter(None, transfers):
            transfer.wait()

    def close(self) -> None:
        # Destroying the group would block on a transfer to a dead engine.
        if self._is_usable:
            self._is_usable = False
            dist.destroy_process_group(self._group)

    @contextmanager
    def _await_reply(self) -> Iterator[None]:
        """Runs this side of a collective. The engine's own error, which names the cause, takes precedence."""
        try:
            yield
        except RuntimeError as error:
            self._worker.receive()
            raise PointRftError(
                f"the {self._backend} group of a rank and its engine failed: {error}"
            ) from error
        self._worker.receive()
