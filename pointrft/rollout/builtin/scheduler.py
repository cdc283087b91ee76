"""Continuous batching with speculative decoding, for the requests of one `generate` call.

Each row of a draft tree is sampled with the uniform number of its position in the response, and a draft token
is accepted only if it equals that sample. The responses are therefore those of plain decoding.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pointrft.data.records import Response
from pointrft.rollout.interface import DecodeStats, EngineLimits, Request
from pointrft_kernels import BlockTables, Drafter

from .block_manager import BlockManager, BlockTable
from .drafting import NO_DRAFTS, DraftBudget, DraftTrees
from .model_runner import DecodeBatch, ModelRunner, SlotMoves
from .sequences import SequenceTable

# A prompt is admitted only if the cache has capacity for this many tokens of each of its responses.
_EXPECTED_RESPONSE_TOKENS = 256
# A prefill pass stalls decoding, so it waits until all waiting sequences fit or this fraction of
# `max_num_seqs` is free.
_MIN_FREE_FRACTION = 1 / 8
_NO_MOVES = SlotMoves(np.empty(0, np.int32), np.empty(0, np.int32))


class SamplingParams(NamedTuple):
    temperature: float
    stop_token_ids: tuple[int, ...]
    banned_token_ids: tuple[int, ...]


class Scheduler:
    """Sequences run in order of their ids, and the youngest is preempted first, so the oldest always ends."""

    def __init__(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        runner: ModelRunner,
        limits: EngineLimits,
        drafter: Drafter,
        budget: DraftBudget,
    ) -> None:
        self._sampling, self._runner, self._limits = sampling, runner, limits
        self._drafter, self._budget = drafter, budget
        self._stop_token_ids = np.array(sampling.stop_token_ids, np.int32)
        self._sequences = sequences = SequenceTable(requests)
        self._blocks = BlockManager(runner.cache)
        self._prompt_blocks = BlockTable(self._blocks, len(requests), int(sequences.prompt_lengths.max()))
        self._response_blocks = BlockTable(
            self._blocks, len(sequences.lengths), int(sequences.max_tokens.max()) + budget.max_rows
        )
        self._waiting_group_ids = deque(range(len(requests)))  # not yet prefilled
        self._ready_ids: deque[int] = deque()  # prefilled or preempted sequences, all above the running ids
        self._running_ids = np.empty(0, np.int32)
        self._unfinished_counts = [len(request.max_tokens) for request in requests]
        self._moves = _NO_MOVES  # of the last step's accepted keys; the next step applies them
        self.stats = DecodeStats()

    def run(self) -> list[list[Response]]:
        try:
            while self._schedule():
                self._run_decode_step()
        finally:
            self._drafter.clear_sequences()
        return self._sequences.build_responses()

    def _schedule(self) -> bool:
        """Fills the running batch. Returns False when every sequence has finished."""
        while True:
            while self._ready_ids and self._try_resume():
                pass
            if self._ready_ids or not (group_ids := self._admit_groups()):
                return len(self._running_ids) > 0
            self._run_prefill(group_ids)

    def _try_resume(self) -> bool:
        sequence_id, running_count = self._ready_ids[0], len(self._running_ids)
        group_id = int(self._sequences.group_ids[sequence_id])
        swapped_count = self._prompt_blocks.count_swapped_blocks(group_id)
        swapped_count += self._response_blocks.count_swapped_blocks(sequence_id)
        if running_count:
            # Each running sequence reserves one more block, or the next step would preempt again.
            has_capacity = swapped_count + running_count < len(self._blocks.free_block_ids)
            if running_count >= self._limits.max_num_seqs or not has_capacity:
                return False
        while swapped_count > len(self._blocks.free_block_ids):
            self._swap_out_idle_prompt(after_group_id=group_id)
        self._prompt_blocks.swap_in(group_id)
        self._response_blocks.swap_in(sequence_id)
        self._running_ids = np.append(self._running_ids, np.int32(self._ready_ids.popleft()))
        return True

    def _admit_groups(self) -> list[int]:
        """Takes the groups of the next prefill pass."""
        group_ids: list[int] = []
        sequence_count, max_num_seqs = len(self._running_ids), self._limits.max_num_seqs
        if not self._waiting_group_ids:
            return group_ids
        waiting_count = (
            len(self._sequences.lengths) - self._sequences.get_sequence_ids(self._waiting_group_ids[0])[0]
        )
        if max_num_seqs - sequence_count < min(waiting_count, _MIN_FREE_FRACTION * max_num_seqs):
            return group_ids
        lengths, max_tokens = self._sequences.lengths, self._sequences.max_tokens
        expected = np.minimum(max_tokens[self._running_ids], _EXPECTED_RESPONSE_TOKENS)
        growth = self._blocks.count_blocks(np.maximum(1, expected - lengths[self._running_ids]))
        free_count, token_count = len(self._blocks.free_block_ids) - int(growth.sum()), 0
        while self._waiting_group_ids:
            prompt, limits, _ = self._sequences.requests[self._waiting_group_ids[0]]
            token_count += len(prompt.token_ids)
            free_count -= self._blocks.count_blocks(len(prompt.token_ids))
            free_count -= sum(self._blocks.count_blocks(min(n, _EXPECTED_RESPONSE_TOKENS)) for n in limits)
            if sequence_count and (free_count < 0 or sequence_count >= max_num_seqs):
                break
            if group_ids and token_count > self._limits.max_num_batched_tokens:
                break
            sequence_count += len(limits)
            group_ids.append(self._waiting_group_ids.popleft())
        return group_ids

    def _run_prefill(self, group_ids: Sequence[int]) -> None:
        sequences, slots = self._sequences, []
        prompts = [sequences.requests[group_id].prompt for group_id in group_ids]
        for group_id, prompt in zip(group_ids, prompts, strict=True):
            self._prompt_blocks.grow(group_id, self._blocks.count_blocks(len(prompt.token_ids)))
            slots.append(self._prompt_blocks.get_slots(group_id, len(prompt.token_ids)))
            if self._sampling.temperature:
                sequences.draw_uniforms(group_id)
            text = [token for token in prompt.token_ids if token not in self._sampling.banned_token_ids]
            self._drafter.add_group(group_id, text if self._budget.max_draft_tokens else [])
        sequence_ids = np.concatenate([sequences.get_sequence_ids(group_id) for group_id in group_ids])
        prompt_indices = sequences.group_ids[sequence_ids] - group_ids[0]
        token_ids, logprobs, sequences.next_positions[group_ids] = self._runner.run_prefill(
            prompts, np.concatenate(slots), prompt_indices, sequences.uniforms[sequence_ids, 0], sequence_ids
        )
        sequences.token_ids[sequence_ids, 0], sequences.logprobs[sequence_ids, 0] = token_ids, logprobs
        sequences.lengths[sequence_ids] = 1
        for sequence_id, token_id in zip(sequence_ids.tolist(), token_ids.tolist(), strict=True):
            max_tokens = sequences.max_tokens[sequence_id]
            self._drafter.add_sequence(sequence_id, sequences.group_ids[sequence_id], token_id, max_tokens)
            if token_id in self._sampling.stop_token_ids or max_tokens == 1:
                self._finish_sequence(sequence_id)
            else:
                self._ready_ids.append(sequence_id)

    def _run_decode_step(self) -> None:
        trees = self._propose_and_allocate()
        sequences, running_ids, row_ids = self._sequences, self._running_ids, trees.sequence_ids
        group_ids, lengths = sequences.group_ids[running_ids], sequences.lengths[running_ids]
        token_indices = sequences.lengths[row_ids] + trees.depths
        batch = DecodeBatch(
            trees,
            token_indices,
            positions=sequences.next_positions[sequences.group_ids[row_ids]] + token_indices - 1,
            uniforms=sequences.uniforms[row_ids, token_indices],
            prompts=BlockTables(
                self._prompt_blocks.block_ids[group_ids], sequences.prompt_lengths[group_ids]
            ),
            # A sequence's last token is its root row, and is not cached yet.
            responses=BlockTables(self._response_blocks.block_ids[running_ids], lengths - 1),
            moves=self._moves,
        )
        slots = self._runner.launch_decode(batch)
        if self._budget.max_draft_tokens:
            self._drafter.index_accepted_tokens()
        token_ids, logprobs = self._runner.wait_for_samples()

        rows = self._drafter.accept(token_ids, self._stop_token_ids)
        accepted_ids, accepted_indices = row_ids[rows], token_indices[rows]
        sequences.token_ids[accepted_ids, accepted_indices] = token_ids[rows]
        sequences.logprobs[accepted_ids, accepted_indices] = logprobs[rows]
        np.maximum.at(sequences.lengths, accepted_ids, accepted_indices + 1)
        steps, sequence_steps, decoded_tokens = self.stats
        self.stats = DecodeStats(steps + 1, sequence_steps + len(running_ids), decoded_tokens + len(rows))

        lengths = sequences.lengths[running_ids]
        is_finished = (sequences.token_ids[running_ids, lengths - 1, None] == self._stop_token_ids).any(1)
        is_finished |= lengths == sequences.max_tokens[running_ids]
        self._moves = _NO_MOVES
        if len(rows) > len(running_ids):
            # The key of the accepted row at depth d belongs in the slot of its tree's row d.
            tree_indices = running_ids.searchsorted(accepted_ids)
            destination_rows = trees.cu_rows[tree_indices] + trees.depths[rows]
            must_move = (rows != destination_rows) & ~is_finished[tree_indices]
            self._moves = SlotMoves(slots[rows[must_move]], slots[destination_rows[must_move]])
        for sequence_id in running_ids[is_finished].tolist():
            self._finish_sequence(sequence_id)
        self._running_ids = running_ids[~is_finished]

    def _propose_and_allocate(self) -> DraftTrees:
        """Drafts never cause a preemption: they are dropped first."""
        budget = self._budget
        while True:
            running_ids = self._running_ids
            trees = DraftTrees(*self._drafter.propose(running_ids, *budget))
            row_counts = trees.cu_rows[1:] - trees.cu_rows[:-1]
            required = self._blocks.count_blocks(self._sequences.lengths[running_ids] - 1 + row_counts)
            missing = np.maximum(0, required - self._response_blocks.block_counts[running_ids])
            if missing.sum() <= len(self._blocks.free_block_ids):
                break
            if budget is NO_DRAFTS:
                self._preempt()
            budget = NO_DRAFTS
        for index in missing.nonzero()[0]:
            self._response_blocks.grow(int(running_ids[index]), int(required[index]))
        return trees

    def _preempt(self) -> None:
        """Moves a prompt that no running sequence reads to host memory, or else the youngest response."""
        sequence_id = int(self._running_ids[-1])
        if not self._swap_out_idle_prompt(after_group_id=int(self._sequences.group_ids[sequence_id])):
            self._runner.move_slots(self._moves)
            self._moves = _NO_MOVES
            self._response_blocks.swap_out(sequence_id)
            self._running_ids = self._running_ids[:-1]
            self._ready_ids.appendleft(sequence_id)

    def _swap_out_idle_prompt(self, after_group_id: int) -> bool:
        group_id = int(self._prompt_blocks.block_counts.nonzero()[0][-1])
        if is_idle := bool(group_id > after_group_id):
            self._prompt_blocks.swap_out(group_id)
        return is_idle

    def _finish_sequence(self, sequence_id: int) -> None:
        group_id = int(self._sequences.group_ids[sequence_id])
        self._response_blocks.free(sequence_id)
        self._unfinished_counts[group_id] -= 1
        if not self._unfinished_counts[group_id]:
            self._prompt_blocks.free(group_id)
            self._drafter.remove_group(group_id)
