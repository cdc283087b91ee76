"""Turns a schedule into this rank's packed micro-batches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pointrft.data.records import Group, Prompt
from pointrft.processing.packing import PackedBatch, load_pixels, pack_groups
from pointrft_kernels import PatchConfig
from pointrft_kernels.plan import TensorRecord

from .schedule import GroupSlice, Schedule


@dataclass(frozen=True)
class MicroBatch(TensorRecord):
    """The tensors have one entry per target token."""

    packed: PackedBatch
    response: Tensor  # indexes the responses of all groups of the step
    is_dummy: bool  # has a loss weight of 0, and only matches the other ranks' collectives
    sampler_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None


def build_micro_batches(
    groups: Sequence[Group], schedule: Schedule, rank: int, patch_config: PatchConfig
) -> list[MicroBatch]:
    group_offsets = [0, *itertools.accumulate(len(group.responses) for group in groups)]
    load_pixels(groups[group_slice.group].prompt for slices in schedule[rank] for group_slice in slices)
    require_image = len(schedule) > 1

    def build_micro_batch(slices: Sequence[GroupSlice]) -> MicroBatch:
        if not slices:
            return MicroBatch(
                pack_groups([(Prompt([0]), [[0]])], patch_config, require_image),
                torch.zeros(1).long(),
                is_dummy=True,
            )
        selected = [
            [groups[group_slice.group].responses[index] for index in group_slice.responses]
            for group_slice in slices
        ]
        pairs = [
            (groups[group_slice.group].prompt, [r.token_ids for r in responses])
            for group_slice, responses in zip(slices, selected, strict=True)
        ]
        packed = pack_groups(pairs, patch_config, require_image)
        response_indices = torch.tensor(
            [
                group_offsets[group_slice.group] + index
                for group_slice in slices
                for index in group_slice.responses
            ]
        )
        logprobs = [
            value for responses in selected for response in responses for value in response.logprobs or ()
        ]
        return MicroBatch(
            packed,
            response_indices[packed.text.response],
            False,
            torch.tensor(logprobs) if logprobs else None,
        )

    return [build_micro_batch(slices) for slices in schedule[rank]]
