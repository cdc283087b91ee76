"""Rotary positions: M-RoPE for the text model and the two-axis form of the vision tower."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import jit, launch_kernel, uses_triton

_BLOCK_ROWS = 32


class Rotation(NamedTuple):
    """fp32 tables of shape (tokens, head_dim / 2), computed once and shared by all layers."""

    cos: Tensor
    sin: Tensor


def mrope_rotation(
    positions: Tensor, sections: Sequence[int], theta: float, interleaved: bool = False
) -> Rotation:
    """`positions` is (3, tokens), and `sections` counts the frequencies that each of those axes drives.

    The sections are consecutive. If `interleaved`, height and width take every third frequency instead.
    """
    frequencies = _compute_frequencies(sum(sections), theta, positions.device)
    if not interleaved:
        return _build_rotation(positions, frequencies.split(list(sections)))
    angles = positions[0, :, None] * frequencies
    for axis in (1, 2):
        columns = slice(axis, 3 * sections[axis], 3)
        angles[:, columns] = positions[axis, :, None] * frequencies[columns]
    return Rotation(angles.cos(), angles.sin())


def vision_rotation(positions: Tensor, head_size: int, theta: float) -> Rotation:
    """`positions` is (2, patches). A patch's row and its column each drive a full set of frequencies."""
    return _build_rotation(positions, [_compute_frequencies(head_size // 4, theta, positions.device)] * 2)


def _compute_frequencies(count: int, theta: float, device: torch.device) -> Tensor:
    return torch.reciprocal(theta ** (torch.arange(count, dtype=torch.float32, device=device) / count))


def _build_rotation(positions: Tensor, frequencies: Sequence[Tensor]) -> Rotation:
    angles = torch.cat([axis[:, None] * part for axis, part in zip(positions, frequencies, strict=True)], 1)
    return Rotation(angles.cos(), angles.sin())


def rotate(query: Tensor, key: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """Rotates (tokens, heads, head_dim) queries and keys, computing in fp32."""
    if any(rotation.cos.shape != (x.shape[0], x.shape[2] / 2) for x in (query, key)):
        raise ValueError(f"`rotation` has shape {tuple(rotation.cos.shape)}, not (tokens, head_dim / 2)")
    if not torch.is_grad_enabled():
        return _apply_rotation(query, key, rotation, inverse=False)
    query, key = _Rotate.apply(query, key, rotation)
    return query, key


def _rotate_reference(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    output = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, cos.dtype))
    (low, high), (output_low, output_high) = x.chunk(2, -1), output.chunk(2, -1)
    torch.mul(low, cos, out=output_low).addcmul_(high, sin, value=-sign)
    torch.mul(high, cos, out=output_high).addcmul_(low, sin, value=sign)
    return output.to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Shapes are as in `rotate`."""
        ctx.rotation = rotation
        return _apply_rotation(query, key, rotation, inverse=False)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor, Tensor, None]:
        return *_apply_rotation(grad_query, grad_key, ctx.rotation, inverse=True), None


def _apply_rotation(query: Tensor, key: Tensor, rotation: Rotation, inverse: bool) -> tuple[Tensor, Tensor]:
    if not uses_triton(query):
        arguments = rotation.cos.unsqueeze(1), rotation.sin.unsqueeze(1), -1 if inverse else 1
        return _rotate_reference(query, *arguments), _rotate_reference(key, *arguments)
    token_count, _, head_dim = query.shape
    # Slices of a fused qkv projection are read without a copy.
    query, key = (x if x.stride()[1:] == (head_dim, 1) else x.contiguous() for x in (query, key))
    output_query, output_key = query.new_empty(query.shape), key.new_empty(key.shape)
    launch_kernel(
        _rotate_kernel,
        (triton.cdiv(token_count * max(query.shape[1], key.shape[1]), _BLOCK_ROWS),),
        *(query, key, output_query, output_key, *(table.contiguous() for table in rotation)),
        *(query.stride(0), key.stride(0), token_count),
        NUM_QUERY_HEADS=query.shape[1],
        NUM_KEY_HEADS=key.shape[1],
        HALF_DIM=head_dim // 2,
        INVERSE=inverse,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=triton.next_power_of_2(head_dim // 2),
        num_warps=8,
    )
    return output_query, output_key


@jit
def _rotate_heads(
    input_ptr: tl.tensor,
    output_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    token_stride: tl.tensor,
    token_count: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    token = (row // NUM_HEADS).to(tl.int64)
    mask = (token < token_count) & (column < HALF_DIM)
    cos = tl.load(cos_ptr + token * HALF_DIM + column, mask=mask)
    sin = tl.load(sin_ptr + token * HALF_DIM + column, mask=mask)
    if INVERSE:
        sin = -sin
    input_ptr += token * token_stride + row % NUM_HEADS * (2 * HALF_DIM) + column
    low = tl.load(input_ptr, mask=mask).to(tl.float32)
    high = tl.load(input_ptr + HALF_DIM, mask=mask).to(tl.float32)
    output_ptr += row.to(tl.int64) * (2 * HALF_DIM) + column
    tl.store(output_ptr, low * cos - high * sin, mask=mask)
    tl.store(output_ptr + HALF_DIM, high * cos + low * sin, mask=mask)


@jit
def _rotate_kernel(
    query_ptr: tl.tensor,  # (token_count, NUM_QUERY_HEADS, 2 * HALF_DIM), as is its output
    key_ptr: tl.tensor,  # (token_count, NUM_KEY_HEADS, 2 * HALF_DIM), as is its output
    output_query_ptr: tl.tensor,
    output_key_ptr: tl.tensor,
    cos_ptr: tl.tensor,  # (token_count, HALF_DIM)
    sin_ptr: tl.tensor,  # (token_count, HALF_DIM)
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    token_count: tl.tensor,
    NUM_QUERY_HEADS: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    _rotate_heads(
        query_ptr, output_query_ptr, cos_ptr, sin_ptr, query_stride, token_count,
        NUM_QUERY_HEADS, HALF_DIM, INVERSE, BLOCK_ROWS, BLOCK_COLUMNS,
    )  # fmt: skip
    if tl.program_id(0) * BLOCK_ROWS < token_count * NUM_KEY_HEADS:
        _rotate_heads(
            key_ptr, output_key_ptr, cos_ptr, sin_ptr, key_stride, token_count,
            NUM_KEY_HEADS, HALF_DIM, INVERSE, BLOCK_ROWS, BLOCK_COLUMNS,
        )  # fmt: skip
