"""One decode step's attention: a tree of queries for each sequence, on a paged cache, split over the keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _cpu_kernels
from .backend import jit, launch_kernel, uses_cpu_kernel, uses_triton
from .decode_plan import MAX_SPLITS, TASK_FIELD_COUNT, TILE_QUERIES, DecodePlan
from .kv_cache import SharedCache

# Replaces minus infinity, which would give NaN in a split where a query sees no key.
_MASKED_SCORE = -1e30


def decode_attention(query: Tensor, cache: SharedCache, plan: DecodePlan) -> Tensor:
    """Each row attends to its prompt, its sequence's cached tokens, its ancestors and itself.

    `query` and the result are (rows, heads, head_dim). `rotate_and_cache` has stored the rows' own keys.
    """
    if uses_cpu_kernel(query) and query.shape[2] % _cpu_kernels.LANE_COUNT == 0:
        arrays = query.detach().numpy(), cache.keys.detach().numpy(), cache.values.detach().numpy()
        tasks = plan.tasks.numpy()[: int(plan.task_count)]
        tables = tasks, plan.block_ids.numpy(), plan.subtree_ends.numpy()
        return torch.from_numpy(_cpu_kernels.compute_attention(*arrays, *tables, torch.get_num_threads()))
    if not uses_triton(query):
        return _decode_attention_reference(query, cache, plan)
    row_count, num_heads, head_dim = query.shape
    num_kv_heads, _, block_size, _ = cache.keys.shape
    if plan.layout.tile_rows * num_heads > TILE_QUERIES * num_kv_heads:
        raise ValueError("`plan` was made for the reference, or for fewer query heads")
    partial_outputs = query.new_empty((row_count, num_heads, MAX_SPLITS, head_dim), dtype=torch.float32)
    partial_lse = query.new_empty((row_count, num_heads, MAX_SPLITS), dtype=torch.float32)
    # tl.dot needs at least 16 columns.
    sizes = {"HEAD_DIM": head_dim, "BLOCK_DIM": max(16, triton.next_power_of_2(head_dim))}
    launch_kernel(
        _decode_attention_kernel,
        (num_kv_heads, plan.layout.program_count),
        *(query.contiguous(), *cache, partial_outputs, partial_lse),
        *(plan.tasks, plan.task_count, plan.block_ids, plan.subtree_ends, cache.keys.stride(0)),
        SCALE=head_dim**-0.5 * math.log2(math.e),
        MASKED_SCORE=_MASKED_SCORE,
        GQA_GROUP_SIZE=num_heads // num_kv_heads,
        MAX_SPLITS=MAX_SPLITS,
        TASK_FIELD_COUNT=TASK_FIELD_COUNT,
        BLOCK_SIZE=block_size,
        BLOCK_QUERIES=TILE_QUERIES,
        # Larger tiles spill registers.
        BLOCK_KEYS=min(block_size, 64 // query.element_size()),
        num_warps=4,
        num_stages=5,
        **sizes,
    )
    output = query.new_empty(query.shape)
    launch_kernel(
        _merge_splits_kernel,
        (row_count, num_heads),
        *(partial_outputs, partial_lse, plan.split_counts, output),
        MAX_SPLITS=MAX_SPLITS,
        num_warps=1,
        **sizes,
    )
    return output


def _decode_attention_reference(query: Tensor, cache: SharedCache, plan: DecodePlan) -> Tensor:
    row_count, num_heads, head_dim = query.shape
    num_kv_heads = len(cache.keys)
    group_size = num_heads // num_kv_heads
    split_count, batches = plan.padded_tasks
    # The last entry along the second axis takes the results of padding rows.
    shape = (num_kv_heads, row_count * split_count + 1, group_size)
    outputs = query.new_zeros((*shape, head_dim), dtype=torch.float32)
    lse = query.new_full((*shape, 1), _MASKED_SCORE, dtype=torch.float32)
    query = query.view(row_count, num_kv_heads, group_size, head_dim).transpose(0, 1) * head_dim**-0.5
    for rows, destinations, block_ids, score_bias in batches:
        batch_shape = (num_kv_heads, len(rows), -1, head_dim)
        keys, values = (x.index_select(1, block_ids).view(batch_shape) for x in cache)
        scores = (query.index_select(1, rows.view(-1)).view(batch_shape) @ keys.mT).float()
        scores.view(num_kv_heads, *rows.shape, group_size, -1).add_(score_bias)
        weights = scores.softmax(3)
        task_lse = scores.amax(3) - weights.amax(3).log_()
        task_outputs = (weights.to(values.dtype) @ values).float()
        lse.index_copy_(1, destinations, task_lse.view(num_kv_heads, -1, group_size, 1))
        outputs.index_copy_(1, destinations, task_outputs.view(num_kv_heads, -1, group_size, head_dim))
    outputs, lse = (x[:, :-1].unflatten(1, (row_count, split_count)) for x in (outputs, lse))
    merged: Tensor = (outputs * lse.softmax(2)).sum(2)
    return merged.transpose(0, 1).reshape(row_count, num_heads, head_dim).to(query.dtype)


@jit
def _decode_attention_kernel(
    query_ptr: tl.tensor,  # (rows, heads, HEAD_DIM)
    key_cache_ptr: tl.tensor,  # (kv_heads, blocks, BLOCK_SIZE, HEAD_DIM), as is the value cache
    value_cache_ptr: tl.tensor,
    partial_outputs_ptr: tl.tensor,  # (rows, heads, MAX_SPLITS, HEAD_DIM)
    partial_lse_ptr: tl.tensor,  # (rows, heads, MAX_SPLITS), in base 2
    tasks_ptr: tl.tensor,  # (task_count or more, TASK_FIELD_COUNT)
    task_count_ptr: tl.tensor,  # (1,)
    block_ids_ptr: tl.tensor,
    subtree_ends_ptr: tl.tensor,  # (rows,)
    cache_head_stride: tl.tensor,
    SCALE: tl.constexpr,
    MASKED_SCORE: tl.constexpr,
    GQA_GROUP_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    TASK_FIELD_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    kv_head, num_heads = tl.program_id(0), tl.num_programs(0) * GQA_GROUP_SIZE
    key_cache_ptr += kv_head.to(tl.int64) * cache_head_stride
    value_cache_ptr += kv_head.to(tl.int64) * cache_head_stride
    query_index, key_index = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_KEYS)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    task, task_count = tl.program_id(1), tl.load(task_count_ptr)
    while task < task_count:
        task_ptr = tasks_ptr + task * TASK_FIELD_COUNT
        first_row, row_count, block_offset = tl.load(task_ptr), tl.load(task_ptr + 1), tl.load(task_ptr + 2)
        key_count, split_index = tl.load(task_ptr + 3), tl.load(task_ptr + 4)
        tree_offset, tree_first_row = tl.load(task_ptr + 5), tl.load(task_ptr + 6)

        # The tile holds the heads of one KV group, for several rows.
        row = first_row + query_index // GQA_GROUP_SIZE
        head_index = row * num_heads + kv_head * GQA_GROUP_SIZE + query_index % GQA_GROUP_SIZE
        query_mask = query_index < row_count * GQA_GROUP_SIZE
        tile_mask = query_mask[:, None] & (column < HEAD_DIM)
        query = tl.load(query_ptr + head_index[:, None] * HEAD_DIM + column, mask=tile_mask, other=0)

        running_max = tl.full((BLOCK_QUERIES,), MASKED_SCORE, tl.float32)
        running_sum = tl.zeros((BLOCK_QUERIES,), tl.float32)
        accumulator = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
        for start in range(0, key_count, BLOCK_KEYS):
            block_id = tl.load(block_ids_ptr + block_offset + start // BLOCK_SIZE).to(tl.int64)
            block_start = (block_id * BLOCK_SIZE + start % BLOCK_SIZE) * HEAD_DIM
            offset = key_index[:, None] * HEAD_DIM + column
            key_mask = start + key_index < key_count
            cache_mask = key_mask[:, None] & (column < HEAD_DIM)
            keys = tl.load(key_cache_ptr + block_start + offset, mask=cache_mask, other=0)
            values = tl.load(value_cache_ptr + block_start + offset, mask=cache_mask, other=0)

            # A key is visible to the rows from `key_row` to `end_row` - 1. A cached one has every row.
            is_tree = start + key_index >= tree_offset
            key_row = tl.where(is_tree, tree_first_row + start + key_index - tree_offset, 0)
            end_row = tl.load(subtree_ends_ptr + key_row, mask=is_tree & key_mask, other=0)
            end_row = tl.where(key_mask & ~is_tree, first_row + row_count, end_row)
            visible = (key_row[None, :] <= row[:, None]) & (row[:, None] < end_row[None, :])

            scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * SCALE
            scores = tl.where(visible, scores, MASKED_SCORE)
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            rescale = tl.exp2(running_max - new_max)
            weights = tl.exp2(scores - new_max[:, None])
            accumulator *= rescale[:, None]
            accumulator = tl.dot(weights.to(values.dtype), values, accumulator, input_precision="ieee")
            running_sum = running_sum * rescale + tl.sum(weights, 1)
            running_max = new_max

        partial_index = head_index * MAX_SPLITS + split_index
        tl.store(partial_lse_ptr + partial_index, running_max + tl.log2(running_sum), mask=query_mask)
        output = accumulator / running_sum[:, None]
        tl.store(partial_outputs_ptr + partial_index[:, None] * HEAD_DIM + column, output, mask=tile_mask)
        task += tl.num_programs(1)


@jit
def _merge_splits_kernel(
    partial_outputs_ptr: tl.tensor,  # (rows, heads, MAX_SPLITS, HEAD_DIM)
    partial_lse_ptr: tl.tensor,  # (rows, heads, MAX_SPLITS), in base 2
    split_counts_ptr: tl.tensor,  # (rows,)
    output_ptr: tl.tensor,  # (rows, heads, HEAD_DIM)
    MAX_SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head_index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, column = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    split_mask = split < tl.load(split_counts_ptr + tl.program_id(0))
    partial_index = head_index * MAX_SPLITS + split
    lse = tl.load(partial_lse_ptr + partial_index, mask=split_mask, other=-3e38)
    outputs = tl.load(
        partial_outputs_ptr + partial_index * HEAD_DIM + column,
        mask=split_mask & (column < HEAD_DIM),
        other=0,
    )
    weights = tl.exp2(lse - tl.max(lse))
    output = tl.sum(outputs * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(output_ptr + head_index * HEAD_DIM + column, output, mask=column < HEAD_DIM)
