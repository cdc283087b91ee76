"""Token statistics summed for each response of a step, over all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pointrft.distributed.context import DistributedContext
from pointrft_kernels import TokenStats

from .microbatch import MicroBatch

_FIELDS = (*TokenStats._fields, "gap", "tokens")


@dataclass(frozen=True)
class TokenMetricSums:
    sums: Tensor  # (fields, responses); zero for a response that was not scored

    @classmethod
    def from_batches(
        cls,
        response_count: int,
        batches: Sequence[MicroBatch],
        stats: Sequence[TokenStats],
        distributed: DistributedContext,
    ) -> Self:
        """Collective."""
        sums = torch.zeros(len(_FIELDS), response_count, dtype=torch.float64)
        for batch, tokens in zip(batches, stats, strict=True):
            if batch.sampler_logprobs is not None:
                tokens = TokenStats(*torch.stack(tokens).cpu())
                gap = (tokens.logprob - batch.sampler_logprobs).abs()
                sums.index_add_(1, batch.response, torch.stack([*tokens, gap, torch.ones_like(gap)]).double())
        return cls(distributed.all_reduce_sum(sums))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.sums + other.sums)

    def get_sum(self, field: str, responses: Tensor | slice = slice(None)) -> float:
        return self.sums[_FIELDS.index(field), responses].sum().item()

    def compute_mean(self, field: str, responses: Tensor | slice = slice(None)) -> float:
        """Per scored token, and 0 if there is none."""
        return self.get_sum(field, responses) / max(1.0, self.get_sum("tokens", responses))
