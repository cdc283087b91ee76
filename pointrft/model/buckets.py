"""Many unsharded weights in one flat buffer, for an inference engine, a file or fused matmuls."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from .weights import Shapes, open_weights

BUCKET_BYTES = 512 << 20
# In elements. cuBLAS is fastest on aligned matrices.
_ALIGNMENT = 128


@dataclass(frozen=True)
class Bucket:
    flat: Tensor
    tensors: dict[str, Tensor]  # views of `flat`, by parameter name

    @classmethod
    def empty(cls, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> Self:
        return cls.from_buffer(torch.empty(count_bucket_elements(shapes), dtype=dtype, device=device), shapes)

    @classmethod
    def from_buffer(cls, flat: Tensor, shapes: Shapes) -> Self:
        """`flat` has `count_bucket_elements(shapes)` elements."""
        slots = zip(shapes.items(), flat.split([_pad_size(shape) for shape in shapes.values()]), strict=True)
        return cls(flat, {name: slot[: shape.numel()].view(shape) for (name, shape), slot in slots})


def count_bucket_elements(shapes: Shapes) -> int:
    return sum(map(_pad_size, shapes.values()))


def order_for_fusion(shapes: Shapes) -> Shapes:
    """The order in which the weights of q, k and v are adjacent in a bucket, as are their biases."""
    return dict(sorted(shapes.items(), key=lambda item: (len(item[1]) == 1, item[0].endswith(".lora_B"))))


def split_into_buckets(shapes: Shapes, dtype: torch.dtype, max_bytes: int = BUCKET_BYTES) -> Iterator[Shapes]:
    """A tensor over `max_bytes` gets a bucket of its own."""
    bucket_shapes: dict[str, torch.Size] = {}
    byte_count = 0
    for name, shape in shapes.items():
        if bucket_shapes and byte_count + shape.numel() * dtype.itemsize > max_bytes:
            yield bucket_shapes
            bucket_shapes, byte_count = {}, 0
        bucket_shapes[name] = shape
        byte_count += shape.numel() * dtype.itemsize
    if bucket_shapes:
        yield bucket_shapes


def read_buckets(
    directory: Path, shapes: Shapes, dtype: torch.dtype, device: torch.device
) -> Iterator[Bucket]:
    with open_weights(directory, shapes) as stored:
        for bucket_shapes in split_into_buckets(shapes, dtype):
            bucket = Bucket.empty(bucket_shapes, dtype, device)
            for name, tensor in bucket.tensors.items():
                tensor.copy_(stored[name][:])
            yield bucket


def _pad_size(shape: torch.Size) -> int:
    return shape.numel() + -shape.numel() % _ALIGNMENT
