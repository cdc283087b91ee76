"""uint8 images to normalized patches in window order."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _cpu_kernels
from .backend import jit, launch_kernel, uses_cpu_kernel, uses_triton
from .plan import ImagePlan

_PATCHES_PER_PROGRAM = 4


def cut_patches(
    pixels: Tensor, plan: ImagePlan, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype
) -> Tensor:
    """Returns (patches, 3 * patch_size ** 2), channel first. `pixels` is the images' flat RGB bytes."""
    patch_count, patch_bytes = len(plan.byte_offsets), 3 * plan.patch_size**2
    byte_count = patch_count * patch_bytes
    if pixels.dtype != torch.uint8 or pixels.shape != (byte_count,) or not pixels.is_contiguous():
        raise ValueError(f"`pixels` must hold the plan's {byte_count} contiguous uint8 values")
    scales = [1 / (255 * deviation) for deviation in std]
    shifts = [-average / deviation for average, deviation in zip(mean, std, strict=True)]
    if uses_cpu_kernel(pixels):
        arrays = pixels.numpy(), plan.byte_offsets.numpy(), plan.row_strides.numpy()
        patches = _cpu_kernels.cut_patches(*arrays, plan.patch_size, scales, shifts, torch.get_num_threads())
        return torch.from_numpy(patches).to(dtype)
    if not uses_triton(pixels):
        return _cut_patches_reference(pixels, plan, scales, shifts).to(dtype)
    output = pixels.new_empty((patch_count, patch_bytes), dtype=dtype)
    launch_kernel(
        _cut_patches_kernel,
        (triton.cdiv(patch_count, _PATCHES_PER_PROGRAM),),
        *(pixels, plan.byte_offsets, plan.row_strides, output, patch_count, *scales, *shifts),
        PATCH_SIZE=plan.patch_size,
        BLOCK_PATCHES=_PATCHES_PER_PROGRAM,
        BLOCK_COLUMNS=triton.next_power_of_2(patch_bytes),
        num_warps=8,
    )
    return output


def _cut_patches_reference(
    pixels: Tensor, plan: ImagePlan, scales: list[float], shifts: list[float]
) -> Tensor:
    patch_size = plan.patch_size
    first_pixels, strides = (offsets[:, None] // 3 for offsets in (plan.byte_offsets, plan.row_strides))
    line_starts = first_pixels + strides * torch.arange(patch_size, device=pixels.device)
    lines = pixels.unfold(0, 3 * patch_size, 3)
    patches = lines.index_select(0, line_starts.flatten()).view(-1, patch_size**2, 3).float()
    return (patches * patches.new_tensor(scales) + patches.new_tensor(shifts)).mT.flatten(1)


@jit
def _cut_patches_kernel(
    pixels_ptr: tl.tensor,  # (patch_count * 3 * PATCH_SIZE ** 2,) uint8
    byte_offsets_ptr: tl.tensor,  # (patch_count,)
    row_strides_ptr: tl.tensor,  # (patch_count,)
    output_ptr: tl.tensor,  # (patch_count, 3 * PATCH_SIZE ** 2)
    patch_count: tl.tensor,
    red_scale: tl.tensor,
    green_scale: tl.tensor,
    blue_scale: tl.tensor,
    red_shift: tl.tensor,
    green_shift: tl.tensor,
    blue_shift: tl.tensor,
    PATCH_SIZE: tl.constexpr,
    BLOCK_PATCHES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    patch = tl.program_id(0).to(tl.int64) * BLOCK_PATCHES + tl.arange(0, BLOCK_PATCHES)[:, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    channel = column // (PATCH_SIZE * PATCH_SIZE)
    mask = (patch < patch_count) & (channel < 3)
    byte_offset = tl.load(byte_offsets_ptr + patch, mask=patch < patch_count, other=0)
    row_stride = tl.load(row_strides_ptr + patch, mask=patch < patch_count, other=0)
    offset = column // PATCH_SIZE % PATCH_SIZE * row_stride + column % PATCH_SIZE * 3 + channel
    value = tl.load(pixels_ptr + byte_offset + offset, mask=mask, other=0).to(tl.float32)
    scale = tl.where(channel == 0, red_scale, tl.where(channel == 1, green_scale, blue_scale))
    shift = tl.where(channel == 0, red_shift, tl.where(channel == 1, green_shift, blue_shift))
    tl.store(output_ptr + patch * (3 * PATCH_SIZE * PATCH_SIZE) + column, value * scale + shift, mask=mask)
