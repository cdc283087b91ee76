"""Typed views of the C++ planner's index tables, so that a forward pass never synchronizes with the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from . import _planner

# In bytes. Triton specializes a kernel on whether each pointer has this alignment.
_UPLOAD_ALIGNMENT = 16


@dataclass(frozen=True)
class TensorRecord:
    """A record of tensors, and of other such records, that moves between devices as one."""

    def to(self, device: torch.device | str) -> Self:
        if torch.device(device).type != "cuda":
            return self._map_tensors(lambda tensor: tensor.to(device))
        tensors: list[Tensor] = []
        self._map_tensors(tensors.append)
        uploaded = iter(upload_tensors([tensor for tensor in tensors if tensor.is_cpu], torch.device(device)))
        return self._map_tensors(lambda tensor: next(uploaded) if tensor.is_cpu else tensor.to(device))

    def _map_tensors(self, function: Callable[[Tensor], Any]) -> Self:
        fields = dict(vars(self))
        for name, value in fields.items():
            if isinstance(value, Tensor):
                fields[name] = function(value)
            elif isinstance(value, TensorRecord):
                fields[name] = value._map_tensors(function)
        return type(self)(**fields)


def upload_tensors(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Moves host tensors in one asynchronous copy from pinned memory. The results share one buffer."""
    arrays = [tensor.numpy() for tensor in tensors]
    offsets = [0]
    for array in arrays:
        offsets.append(offsets[-1] + array.nbytes + -array.nbytes % _UPLOAD_ALIGNMENT)
    staging = torch.empty(offsets[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    staging_bytes = staging.numpy()
    for offset, array in zip(offsets, arrays, strict=False):
        staging_bytes[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
    buffer = staging.to(device, non_blocking=True)
    typed_buffers = {dtype: buffer.view(dtype) for dtype in {tensor.dtype for tensor in tensors}}
    return [
        typed_buffers[tensor.dtype].as_strided(
            array.shape, tensor.contiguous().stride(), offset // array.itemsize
        )
        for offset, array, tensor in zip(offsets, arrays, tensors, strict=False)
    ]


class PatchConfig(NamedTuple):
    patch_size: int = 14  # pixels along a patch's side
    merge_size: int = 2  # patches along a token's side
    window_size: int = 4  # tokens along an attention window's side; 0 is one window for a whole image

    @property
    def pixels_per_token(self) -> int:
        """Along a token's side."""
        return self.patch_size * self.merge_size


class PromptGroup(NamedTuple):
    """A prompt and the responses that continue it."""

    prompt: Sequence[int]
    images: Sequence[tuple[int, int]]  # (offset of the first token, image index), ascending
    responses: Sequence[Sequence[int]]
    prompt_targets: Sequence[int] = ()  # indices of prompt tokens that are targets of the first response too


@dataclass(frozen=True)
class RowMap(TensorRecord):
    """Output row i reads source row `index[i]`, or none at -1. The other tables are its transpose, as CSR."""

    index: Tensor  # (output rows,)
    offsets: Tensor  # (source rows + 1,), into `output_rows`
    output_rows: Tensor  # sorted by the source row that they read

    @classmethod
    def from_indices(cls, index: Sequence[int], source_count: int) -> Self:
        return cls(*map(torch.from_numpy, _planner.map_rows(index, source_count)))

    @property
    def source_count(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class Segments(TensorRecord):
    """Ranges of packed queries, and the ranges of keys that they attend to."""

    cu_seqlens_q: Tensor  # (segments + 1,) int32
    cu_seqlens_k: Tensor  # (segments + 1,) int32
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]

    @classmethod
    def from_cu_seqlens(cls, cu_seqlens_q: Sequence[int], cu_seqlens_k: Sequence[int] | None = None) -> Self:
        queries = np.asarray(cu_seqlens_q, dtype=np.int32)
        keys = queries if cu_seqlens_k is None else np.asarray(cu_seqlens_k, dtype=np.int32)
        lengths = (tuple((offsets[1:] - offsets[:-1]).tolist()) for offsets in (queries, keys))
        return cls(torch.from_numpy(queries), torch.from_numpy(keys), *lengths)


@dataclass(frozen=True)
class ImagePlan(TensorRecord):
    """One entry per patch, in window order, for (height, width, 3) images stored consecutively."""

    patch_size: int
    byte_offsets: Tensor  # (patches,): of the patch's top-left pixel
    row_strides: Tensor  # (patches,): bytes in one pixel row of its image
    positions: Tensor  # (2, patches): row and column in its image
    windows: Segments
    images: Segments
    grid_sizes: tuple[tuple[int, int], ...]  # each image's (height, width) in patches


@dataclass(frozen=True)
class TextPlan(TensorRecord):
    """Groups packed as [prompt, r1 ... rG], each response without its last token."""

    token_ids: Tensor  # (tokens,)
    positions: Tensor  # (3, tokens): M-RoPE time, height and width
    segments: Segments
    keys: RowMap  # packed rows -> each segment's keys, prompt first
    features: RowMap  # merged image features, in window order -> packed rows
    logits_indices: RowMap  # packed rows -> one row per target
    targets: Tensor  # (targets,)
    response: Tensor  # (targets,): the index of the response that each target belongs to
    next_position: Tensor  # (prompts,): the position of the token after each prompt


def plan_batch(
    groups: Sequence[PromptGroup], image_sizes: Sequence[tuple[int, int]], geometry: PatchConfig
) -> tuple[TextPlan, ImagePlan]:
    """Every index table of a micro-batch. `image_sizes` are (height, width) in pixels."""
    tables = _planner.plan_batch(groups, image_sizes, *geometry)

    def get_tensor(name: str) -> Tensor:
        return torch.from_numpy(tables[name])

    def get_row_map(name: str) -> RowMap:
        return RowMap(*map(torch.from_numpy, tables[name]))

    text = TextPlan(
        token_ids=get_tensor("token_ids"),
        positions=get_tensor("positions"),
        segments=Segments.from_cu_seqlens(tables["cu_seqlens_q"], tables["cu_seqlens_k"]),
        keys=get_row_map("keys"),
        features=get_row_map("features"),
        logits_indices=get_row_map("logits_indices"),
        targets=get_tensor("targets"),
        response=get_tensor("response"),
        next_position=get_tensor("next_position"),
    )
    patch_size = geometry.patch_size
    images = ImagePlan(
        patch_size=patch_size,
        byte_offsets=get_tensor("byte_offsets"),
        row_strides=get_tensor("row_strides"),
        positions=get_tensor("patch_positions"),
        windows=Segments.from_cu_seqlens(tables["cu_window_seqlens"]),
        images=Segments.from_cu_seqlens(tables["cu_image_seqlens"]),
        grid_sizes=tuple((height // patch_size, width // patch_size) for height, width in image_sizes),
    )
    return text, images
