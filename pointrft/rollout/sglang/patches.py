"""Image patches that are written once and mapped by SGLang's scheduler for every sample of a prompt."""

import hashlib
import math
import os
import tempfile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class PatchFormat(NamedTuple):
    """The settings of transformers' image processor that apply after resizing."""

    patch_size: int
    merge_size: int
    temporal_patch_size: int
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    dtype: torch.dtype


def map_tensor(path: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory-maps a file, copy-on-write."""
    return torch.from_file(path, shared=False, size=math.prod(shape), dtype=dtype).view(shape)


class SharedPatches:
    """One image's `pixel_values`, (patches, 3 * temporal_patch_size * patch_size²), in an unlinked file.

    Unpickling it in another process gives a tensor that maps the file. Unlike SGLang's files in /dev/shm,
    it is not limited by a container's shm size, and is freed when its processes are killed.
    """

    def __init__(self, pixels: NDArray[np.uint8], patch_format: PatchFormat) -> None:
        """`pixels` is (height, width, 3), already resized: SGLang would resize a raw image again."""
        patch_size, merge_size, frame_count, mean, std, self._dtype = patch_format
        row_count, column_count = pixels.shape[0] // patch_size, pixels.shape[1] // patch_size
        self.grid_thw = (1, row_count, column_count)
        self._shape = (row_count * column_count, 3 * frame_count * patch_size**2)
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
        self.content_hash = int.from_bytes(digest[:8], signed=True)

        block_shape = (-1, merge_size, patch_size, column_count // merge_size, merge_size, patch_size, 3)
        blocks = torch.from_numpy(pixels).reshape(block_shape).permute(0, 3, 1, 4, 6, 2, 5)
        patches = blocks.to(torch.float32, memory_format=torch.contiguous_format).view(
            -1, 3, 1, patch_size**2
        )
        scale = torch.tensor([1 / (255 * value) for value in std]).view(3, 1, 1)
        shift = torch.tensor([-m / s for m, s in zip(mean, std, strict=True)]).view(3, 1, 1)
        torch.addcmul(shift, patches, scale, out=patches)
        pixel_values = patches.to(self._dtype).expand(-1, -1, frame_count, -1).contiguous()

        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._file.write(pixel_values.view(torch.uint8).numpy().data)
        self._file.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return map_tensor, (f"/proc/{os.getpid()}/fd/{self._file.fileno()}", self._shape, self._dtype)

    def close(self) -> None:
        """Existing mappings stay valid, but a pickle of this object can no longer be loaded."""
        self._file.close()
