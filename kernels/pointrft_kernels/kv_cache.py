"""The paged KV cache, and the two ops that write to it while decoding."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .backend import jit, launch_kernel, uses_triton
from .norm import QueryKeyNorm
from .rotary import Rotation, rotate

_BLOCK_MOVES = 32


class SharedCache(NamedTuple):
    """One layer's keys and values, in blocks that sequences can share. Unused slots must be finite."""

    keys: Tensor  # (kv_heads, blocks, block_size, head_dim), contiguous
    values: Tensor  # the same

    def store(self, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """`slots` is (tokens,) int64, and `key` and `value` are (tokens, kv_heads, head_dim)."""
        self.keys.flatten(1, 2).index_copy_(1, slots, key.transpose(0, 1))
        self.values.flatten(1, 2).index_copy_(1, slots, value.transpose(0, 1))


def rotate_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: SharedCache,
    slots: Tensor,
    rotation: Rotation,
    norm: QueryKeyNorm | None = None,
) -> Tensor:
    """Normalizes and rotates `query` and `key`, stores `key` and `value` at `slots`, and returns the query.

    `query` and the result are (rows, heads, head_dim), `key` and `value` are (rows, kv_heads, head_dim), and
    `slots` is (rows,). The kernel stores nothing for a slot of -1.
    """
    if not uses_triton(query):
        query, key = rotate(*(norm.apply(query, key) if norm else (query, key)), rotation)
        cache.store(slots.long(), key, value)
        return query
    row_count, num_heads, head_dim = query.shape
    num_kv_heads = key.shape[1]
    query, key, value = (
        x if x.stride()[1:] == (head_dim, 1) else x.contiguous() for x in (query, key, value)
    )
    output = query.new_empty(query.shape)
    launch_kernel(
        _rotate_and_cache_kernel,
        (row_count, num_kv_heads),
        *(query, key, value, output, *cache, slots, *(table.contiguous() for table in rotation)),
        *(norm or (None, None, 0.0)),
        *(query.stride(0), key.stride(0), value.stride(0), cache.keys.stride(0)),
        GQA_GROUP_SIZE=num_heads // num_kv_heads,
        HALF_DIM=head_dim // 2,
        BLOCK_HEADS=triton.next_power_of_2(num_heads // num_kv_heads),
        BLOCK_COLUMNS=triton.next_power_of_2(head_dim // 2),
        num_warps=2,
        maxnreg=64,  # without a limit, ptxas aims at 40 registers and spills
    )
    return output


def move_cache_slots(cache: Tensor, sources: Tensor, destinations: Tensor, move_count: Tensor) -> None:
    """Copies slot `sources[i]` to `destinations[i]`, for i below the (1,) `move_count`.

    `cache` is (..., blocks, block_size, head_dim) and contiguous: all layers' keys and values. No move
    may read a slot that an earlier move writes.
    """
    slots = cache.view(-1, cache.shape[-3] * cache.shape[-2], cache.shape[-1])
    if not uses_triton(cache):
        if count := int(move_count):
            slots.index_copy_(1, destinations[:count].long(), slots.index_select(1, sources[:count]))
        return
    launch_kernel(
        _move_slots_kernel,
        (len(slots),),
        *(slots, sources, destinations, move_count, slots.stride(0)),
        HEAD_DIM=slots.shape[2],
        BLOCK_MOVES=_BLOCK_MOVES,
        BLOCK_COLUMNS=triton.next_power_of_2(slots.shape[2]),
    )


@jit
def _load_rotated(
    input_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    HALF_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(input_ptr + column, mask=mask, other=0).to(tl.float32)
    high = tl.load(input_ptr + HALF_DIM + column, mask=mask, other=0).to(tl.float32)
    if norm_weight_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF_DIM) + eps)
        low *= scale * tl.load(norm_weight_ptr + column, mask=column < HALF_DIM, other=0)
        high *= scale * tl.load(norm_weight_ptr + HALF_DIM + column, mask=column < HALF_DIM, other=0)
    return low * cos - high * sin, high * cos + low * sin


@jit
def _rotate_and_cache_kernel(
    query_ptr: tl.tensor,  # (rows, kv_heads * GQA_GROUP_SIZE, 2 * HALF_DIM), as is the output
    key_ptr: tl.tensor,  # (rows, kv_heads, 2 * HALF_DIM), as are the values
    value_ptr: tl.tensor,
    output_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,  # (kv_heads, slots, 2 * HALF_DIM), as is the value cache
    value_cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,  # (rows,)
    cos_ptr: tl.tensor,  # (rows, HALF_DIM)
    sin_ptr: tl.tensor,  # (rows, HALF_DIM)
    query_norm_ptr: tl.tensor,  # (2 * HALF_DIM,), or None
    key_norm_ptr: tl.tensor,  # (2 * HALF_DIM,), or None
    eps: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    cache_head_stride: tl.tensor,
    GQA_GROUP_SIZE: tl.constexpr,
    HALF_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0), tl.program_id(1)
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    column_mask = column < HALF_DIM
    slot = tl.load(slots_ptr + row).to(tl.int64)
    cos = tl.load(cos_ptr + row * HALF_DIM + column, mask=column_mask, other=0)
    sin = tl.load(sin_ptr + row * HALF_DIM + column, mask=column_mask, other=0)

    # All loads precede the stores, so that their latencies overlap.
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    query_mask = (head < GQA_GROUP_SIZE) & column_mask
    head_offset = (kv_head * GQA_GROUP_SIZE + head) * (2 * HALF_DIM)
    query_ptr += row * query_stride + head_offset
    key_ptr += row * key_stride + kv_head * (2 * HALF_DIM)
    value_ptr += row * value_stride + kv_head * (2 * HALF_DIM) + column
    value_low, value_high = tl.load(value_ptr, column_mask), tl.load(value_ptr + HALF_DIM, column_mask)
    query_low, query_high = _load_rotated(
        query_ptr, query_norm_ptr, query_mask, column, cos, sin, eps, HALF_DIM
    )
    key_low, key_high = _load_rotated(key_ptr, key_norm_ptr, column_mask, column, cos, sin, eps, HALF_DIM)

    output_ptr += row * tl.num_programs(1) * (GQA_GROUP_SIZE * 2 * HALF_DIM) + head_offset + column
    tl.store(output_ptr, query_low, mask=query_mask)
    tl.store(output_ptr + HALF_DIM, query_high, mask=query_mask)
    cache_offset = kv_head.to(tl.int64) * cache_head_stride + slot * (2 * HALF_DIM) + column
    if slot >= 0:
        tl.store(key_cache_ptr + cache_offset, key_low, mask=column_mask)
        tl.store(key_cache_ptr + cache_offset + HALF_DIM, key_high, mask=column_mask)
        tl.store(value_cache_ptr + cache_offset, value_low, mask=column_mask)
        tl.store(value_cache_ptr + cache_offset + HALF_DIM, value_high, mask=column_mask)


@jit
def _move_slots_kernel(
    cache_ptr: tl.tensor,  # (programs, slots, HEAD_DIM)
    sources_ptr: tl.tensor,  # (move_count or more,)
    destinations_ptr: tl.tensor,  # (move_count or more,)
    move_count_ptr: tl.tensor,  # (1,)
    head_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_MOVES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    cache_ptr += tl.program_id(0).to(tl.int64) * head_stride + column
    move_count = tl.load(move_count_ptr)
    start = 0
    while start < move_count:
        move = start + tl.arange(0, BLOCK_MOVES)[:, None]
        source = tl.load(sources_ptr + move, mask=move < move_count, other=0).to(tl.int64)
        destination = tl.load(destinations_ptr + move, mask=move < move_count, other=0).to(tl.int64)
        mask = (move < move_count) & (column < HEAD_DIM)
        values = tl.load(cache_ptr + source * HEAD_DIM, mask=mask)
        # One move's source can be a later move's destination.
        tl.debug_barrier()
        tl.store(cache_ptr + destination * HEAD_DIM, values, mask=mask)
        start += BLOCK_MOVES
