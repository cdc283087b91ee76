"""The tables that tell `decode_attention` which keys each query row reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _decoding
from .backend import uses_triton

type IntArray = NDArray[np.int32]

# Query heads, of all rows together, in one program's tile.
TILE_QUERIES = 64
# Partial results for one query, which the second kernel merges.
MAX_SPLITS = 16
TASK_FIELD_COUNT = 7
_PROGRAMS_PER_MULTIPROCESSOR = 2
# For Triton's interpreter, and for compiling without a GPU.
_DEFAULT_PROGRAM_COUNT = 6


class BlockTables(NamedTuple):
    block_ids: IntArray  # (sequences, max blocks)
    lengths: IntArray  # (sequences,): the tokens that are cached in those blocks


class TaskLayout(NamedTuple):
    """How a step's attention is divided on one device."""

    block_size: int
    tile_rows: int
    program_count: int  # for each KV head

    @classmethod
    def from_cache(cls, keys: Tensor, num_attention_heads: int) -> Self:
        """`keys` is a `SharedCache`'s."""
        num_kv_heads, _, block_size, _ = keys.shape
        if not uses_triton(keys):
            # Unsplit tasks are the fastest, and their results do not depend on the batch.
            return cls(block_size, 1 << 20, 1)
        program_count = _DEFAULT_PROGRAM_COUNT
        if keys.is_cuda:
            multiprocessors = torch.cuda.get_device_properties(keys.device).multi_processor_count
            program_count = max(1, _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // num_kv_heads)
        return cls(block_size, TILE_QUERIES * num_kv_heads // num_attention_heads, program_count)

    def count_max_tasks(self, row_count: int) -> int:
        return 2 * row_count + self.program_count


def plan_decode(
    cu_rows: IntArray,
    subtree_ends: IntArray,
    prompts: BlockTables,
    responses: BlockTables,
    layout: TaskLayout,
) -> dict[str, IntArray]:
    """The tables of a `DecodePlan`, by field name.

    Sequence s has the query rows `cu_rows[s]` to `cu_rows[s + 1] - 1`, which form a tree in depth-first
    order: row i attends to row j if `j <= i < subtree_ends[j]`. The rows' keys are stored after the cached
    response tokens. Consecutive sequences with the same prompt blocks read those keys once.
    """
    slots, split_counts, block_ids, tasks = _decoding.plan_decode(
        cu_rows, *prompts, *responses, *layout, MAX_SPLITS
    )
    return {
        "slots": slots,
        "split_counts": split_counts,
        "subtree_ends": subtree_ends,
        "block_ids": block_ids,
        "tasks": tasks,
        "task_count": np.array([len(tasks)], np.int32),
    }


class PaddedTasks(NamedTuple):
    """Tasks padded to one shape, for the reference."""

    rows: Tensor  # (tasks, max rows)
    destinations: Tensor  # (tasks * max rows,): row * splits + split index, or one past the end for padding
    block_ids: Tensor  # (tasks * max blocks,)
    score_bias: Tensor  # (tasks, max rows, 1, max blocks * block_size): 0 for a visible key


@dataclass(frozen=True)
class DecodePlan:
    """All tensors are int32. No launch depends on their values, so a CUDA graph can replay a step."""

    layout: TaskLayout
    slots: Tensor  # (rows,): block id * block_size + offset for the row's key, or -1 for a padding row
    split_counts: Tensor  # (rows,): 0 for a padding row
    subtree_ends: Tensor  # (rows,)
    block_ids: Tensor
    tasks: Tensor  # (task_count or more, TASK_FIELD_COUNT): see csrc/decode_planner.h
    task_count: Tensor  # (1,)

    @classmethod
    def from_tables(cls, tables: Mapping[str, IntArray], layout: TaskLayout, device: torch.device) -> Self:
        return cls(layout, **{name: torch.from_numpy(table).to(device) for name, table in tables.items()})

    @cached_property
    def padded_tasks(self) -> tuple[int, list[PaddedTasks]]:
        """The most splits of a row, and the tasks for prompts and for responses. All layers share them."""
        tasks = self.tasks[: int(self.task_count)].cpu().numpy()
        split_count = int(tasks[:, 4].max()) + 1
        is_prompt = tasks[:, 6] < 0
        batches = [tasks[selected] for selected in (is_prompt, ~is_prompt) if selected.any()]
        return split_count, [self._pad_tasks(batch, split_count) for batch in batches]

    def _pad_tasks(self, tasks: IntArray, split_count: int) -> PaddedTasks:
        first_row, row_count, block_offset, key_count, split_index, tree_offset, tree_row = tasks.T[
            :, :, None
        ]
        block_size, subtree_ends = self.layout.block_size, self.subtree_ends.cpu().numpy()
        row_index, block_index = np.arange(row_count.max()), np.arange(-(-key_count.max() // block_size))
        rows = first_row + np.minimum(row_index, row_count - 1)
        destinations = np.where(
            row_index < row_count, rows * split_count + split_index, len(self.slots) * split_count
        )
        block_indices = block_offset + np.minimum(block_index, (key_count - 1) // block_size)
        key_index = np.arange(len(block_index) * block_size)
        visible = (key_index < key_count)[:, None]
        if (tree_row >= 0).all() and len(subtree_ends) > len(np.unique(tree_row)):
            key_rows = (tree_row + key_index - tree_offset).clip(0, len(subtree_ends) - 1)[:, None]
            is_ancestor = (key_rows <= rows[:, :, None]) & (rows[:, :, None] < subtree_ends[key_rows])
            visible = visible & ((key_index < tree_offset)[:, None] | is_ancestor)
        score_bias = np.where(visible, np.float32(0), np.float32(-1e30))[:, :, None]
        arrays = rows, destinations.ravel(), self.block_ids.cpu().numpy()[block_indices.ravel()], score_bias
        return PaddedTasks(*(torch.from_numpy(array).to(self.slots.device) for array in arrays))
