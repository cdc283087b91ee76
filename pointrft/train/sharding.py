"""A model across ranks: loads each rank's shard, and gathers unsharded weights again in buckets."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from pointrft.distributed.context import DistributedContext
from pointrft.memory.planner import MemoryPlan
from pointrft.model.buckets import BUCKET_BYTES, Bucket, split_into_buckets
from pointrft.model.lora import get_adapter_scale, init_lora_weight, is_adapter
from pointrft.model.vlm import VisionLanguageModel
from pointrft.model.weights import Shapes, open_weights
from pointrft_kernels import TokenStats, score_tokens

from .microbatch import MicroBatch
from .parameters import create_parameter_store


def get_local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ShardedModel:
    def __init__(
        self,
        model: VisionLanguageModel,
        weights_directory: Path,
        plan: MemoryPlan,
        distributed: DistributedContext,
        seed: int = 0,
    ) -> None:
        """`model` is on the meta device, with final `requires_grad` flags. `seed` initializes adapters."""
        self.model, self._dtype, self._shard_size = model, plan.dtype, plan.shard_size
        self._device = distributed.device
        self.store = create_parameter_store(model, plan, distributed)
        self.parameters = self.store.parameters
        self._shapes = {name: p.shape for name, p in self.parameters.items() if not is_adapter(name)}
        with torch.no_grad(), open_weights(weights_directory, self._shapes) as stored:
            for name, parameter in self.parameters.items():
                if row_count := len(shard := get_local_shard(parameter)):
                    source = (
                        init_lora_weight(name, parameter.shape, seed) if is_adapter(name) else stored[name]
                    )
                    start = distributed.rank % plan.shard_size * self._count_shard_rows(parameter.shape)
                    # Converting the dtype after the upload is faster, and moves fewer bytes.
                    shard.copy_(source[start : start + row_count].to(self._device))

    def iter_buckets(self, max_bytes: int = BUCKET_BYTES) -> Iterator[Bucket]:
        """Collective. The whole model in the compute dtype, with any adapters merged in."""
        adapters = self.gather_adapters()

        def get_merged_shard(name: str) -> Tensor:
            weight, layer_name = get_local_shard(self.parameters[name]), name.removesuffix(".weight")
            if (lora_a := adapters.get(f"{layer_name}.lora_A")) is None:
                return weight
            lora_b = get_local_shard(self.parameters[f"{layer_name}.lora_B"])
            scale = get_adapter_scale(self.model, layer_name)
            return weight.float().addmm(lora_b, lora_a, alpha=scale).to(self._dtype)

        return self._gather_buckets(self._shapes, get_merged_shard, self._dtype, max_bytes)

    @contextmanager
    def stream_buckets(self) -> Iterator[Iterator[Bucket]]:
        """`iter_buckets`, for a rank that may fail or not read them all: the others still need its shards."""
        buckets = self.iter_buckets()
        try:
            yield buckets
        finally:
            for _ in buckets:
                pass

    def gather_adapters(self) -> dict[str, Tensor]:
        """Collective. Unsharded and in fp32."""
        shapes = {name: p.shape for name, p in self.parameters.items() if is_adapter(name)}
        buckets = self._gather_buckets(
            shapes, lambda name: get_local_shard(self.parameters[name]), torch.float32, BUCKET_BYTES
        )
        return {name: tensor for bucket in buckets for name, tensor in bucket.tensors.items()}

    @torch.no_grad()
    def score_batches(
        self, batches: Sequence[MicroBatch], temperature: float, banned: Tensor
    ) -> list[TokenStats]:
        """Collective. Forward passes alone."""
        stats = []
        for batch in batches:
            self.store.prepare_forward(is_last_micro_batch=False)
            packed = batch.packed.to(self._device)
            head = functools.partial(
                score_tokens, targets=packed.text.targets, temperature=temperature, banned=banned
            )
            stats.append(self.model(packed, head))
        self.store.free_compute_weights()
        return stats

    @torch.no_grad()
    def _gather_buckets(
        self, shapes: Shapes, get_shard: Callable[[str], Tensor], dtype: torch.dtype, max_bytes: int
    ) -> Iterator[Bucket]:
        """Each bucket is gathered while the caller uses the one before."""
        wait_for_bucket: Callable[[], Bucket] | None = None
        for bucket_shapes in split_into_buckets(shapes, dtype, max_bytes):
            previous = wait_for_bucket() if wait_for_bucket else None
            shards = {name: get_shard(name) for name in bucket_shapes}
            wait_for_bucket = self._start_all_gather(shards, bucket_shapes, dtype)
            del shards
            if previous:
                yield previous
        if wait_for_bucket:
            yield wait_for_bucket()

    def _start_all_gather(
        self, shards: Mapping[str, Tensor], shapes: Shapes, dtype: torch.dtype
    ) -> Callable[[], Bucket]:
        bucket = Bucket.empty(shapes, dtype, self._device)
        if self._shard_size == 1:
            torch._foreach_copy_(list(bucket.tensors.values()), list(shards.values()))
            return lambda: bucket
        sizes = [self._count_shard_rows(shape) * shape[1:].numel() for shape in shapes.values()]
        local_buffer = bucket.flat.new_empty(sum(sizes))
        for slot, shard in zip(local_buffer.split(sizes), shards.values(), strict=True):
            slot[: shard.numel()] = shard.flatten()
        gathered = local_buffer.new_empty(self._shard_size, len(local_buffer))
        work = dist.all_gather_into_tensor(
            gathered.view(-1), local_buffer, self.store.shard_group, async_op=True
        )

        def wait_for_bucket() -> Bucket:
            assert work
            work.wait()
            for tensor, parts in zip(bucket.tensors.values(), gathered.split(sizes, 1), strict=True):
                tensor.view(-1).copy_(parts.flatten()[: tensor.numel()])
            return bucket

        return wait_for_bucket

    def _count_shard_rows(self, shape: torch.Size) -> int:
        """FSDP splits the first axis as torch.chunk does, so the last ranks may hold fewer rows."""
        return -(-shape[0] // self._shard_size)
