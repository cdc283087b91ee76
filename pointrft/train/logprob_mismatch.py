"""Compares the engines' log-probs with the trainer's, which exposes stale weights and wrong pixels."""

import math
from collections.abc import Sequence

import torch

from pointrft.data.records import Group
from pointrft.utils.errors import PointRftError

from .schedule import GroupSlice
from .token_metrics import TokenMetricSums

# Mean absolute gaps, in nats a token. Rounding alone gives about 1e-6 in fp32 and 0.04 in bf16.
_DEFAULT_MAX_GAPS = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def select_check_responses(groups: Sequence[Group], trained: Sequence[GroupSlice]) -> list[GroupSlice]:
    """One response from each engine that the first update would otherwise leave unchecked."""
    checked = {groups[group_slice.group].origin for group_slice in trained if group_slice.responses}
    group_by_origin: dict[int, int] = {}
    for index in sorted(range(len(groups)), key=lambda index: not groups[index].prompt.images):
        if groups[index].origin not in checked:
            group_by_origin.setdefault(groups[index].origin, index)
    return [GroupSlice(index, (0,)) for index in group_by_origin.values()]


class LogprobMismatchChecker:
    def __init__(self, max_gap: float | None, dtype: torch.dtype) -> None:
        self._max_gap = max_gap or _DEFAULT_MAX_GAPS[dtype]
        self._has_passed = False

    def check_step(self, step: int, groups: Sequence[Group], metric_sums: TokenMetricSums) -> None:
        """Each rank's engine is checked separately, so that an average cannot hide a faulty one."""
        for group in groups:
            if not math.isfinite(sum(sum(response.logprobs or ()) for response in group.responses)):
                raise PointRftError(
                    f"step {step}: the engine on rank {group.origin} gave log-probs that are not finite. "
                    "This step's update was not applied."
                )
        origin = torch.tensor([group.origin for group in groups for _ in group.responses])
        gaps = {index: metric_sums.compute_mean("gap", origin == index) for index in origin.unique().tolist()}
        if not (failing := [index for index, gap in gaps.items() if gap > self._max_gap]):
            self._has_passed = True
            return
        text_only = torch.tensor([not group.prompt.images for group in groups for _ in group.responses])
        text_agrees = (
            metric_sums.get_sum("tokens", text_only) > 0
            and metric_sums.compute_mean("gap", text_only) <= self._max_gap
        )
        if self._has_passed:
            cause = "image features cached from before an update" + (
                "" if text_agrees else ", or stale weights"
            )
        else:
            cause = (
                "different pixels" if text_agrees else "a weight that did not reach it, or different pixels"
            )
        raise PointRftError(
            f"step {step}: the log-probs of the engine on rank {', '.join(map(str, failing))} differ "
            f"from the trainer's by {max(gaps[index] for index in failing):.3g} a token, and "
            f"rollout.max_gap is {self._max_gap:g}. Likely cause: {cause}. "
            "This step's update was not applied."
        )
