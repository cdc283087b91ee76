"""Assigns the blocks of the paged KV cache to prompts and responses."""

import numpy as np
import torch
from torch import Tensor

from pointrft_kernels.decode_plan import IntArray


class BlockManager:
    def __init__(self, cache: Tensor) -> None:
        """`cache` is (layers, 2, kv_heads, blocks, block_size, head_dim)."""
        self.cache = cache
        self.block_count, self.block_size = cache.shape[3:5]
        # A stack, lowest id last, so that a CPU touches as few of the cache's pages as it can.
        self.free_block_ids = list(reversed(range(self.block_count)))

    def count_blocks[Count: (int, IntArray)](self, token_count: Count) -> Count:
        return (token_count + self.block_size - 1) // self.block_size


class BlockTable:
    """The blocks of each of several owners: all prompts, or all responses."""

    def __init__(self, manager: BlockManager, owner_count: int, max_tokens: int) -> None:
        self._manager = manager
        self.block_ids = np.zeros((owner_count, manager.count_blocks(max_tokens)), np.int32)
        self.block_counts = np.zeros(owner_count, np.int32)
        self.swapped: dict[int, Tensor] = {}  # contents in host memory, by owner

    def grow(self, owner: int, block_count: int) -> None:
        for index in range(self.block_counts[owner], block_count):
            self.block_ids[owner, index] = self._manager.free_block_ids.pop()
            self.block_counts[owner] += 1

    def free(self, owner: int) -> None:
        self._manager.free_block_ids += self._get_block_ids(owner)[::-1].tolist()
        self.block_counts[owner] = 0

    def get_slots(self, owner: int, token_count: int) -> IntArray:
        block_size = self._manager.block_size
        slots: IntArray = self._get_block_ids(owner)[:, None] * block_size + np.arange(
            block_size, dtype=np.int32
        )
        return slots.ravel()[:token_count]

    def swap_out(self, owner: int) -> None:
        self.swapped[owner] = self._manager.cache.index_select(3, self._upload_block_ids(owner)).cpu()
        self.free(owner)

    def count_swapped_blocks(self, owner: int) -> int:
        return self.swapped[owner].shape[3] if owner in self.swapped else 0

    def swap_in(self, owner: int) -> None:
        """Does nothing if the owner's blocks are in the cache."""
        if (contents := self.swapped.pop(owner, None)) is not None:
            self.grow(owner, contents.shape[3])
            cache = self._manager.cache
            cache.index_copy_(3, self._upload_block_ids(owner), contents.to(cache.device))

    def _get_block_ids(self, owner: int) -> IntArray:
        return self.block_ids[owner, : self.block_counts[owner]]

    def _upload_block_ids(self, owner: int) -> Tensor:
        return torch.from_numpy(self._get_block_ids(owner)).to(self._manager.cache.device, torch.int64)
