"""The fused vocabulary head: the loss and its gradients in three matmuls, on a bounded chunk of logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .backend import uses_triton
from .linear import accumulate_product, get_main_grad
from .objective import PolicyTerms, TokenStats, compute_token_terms

# Logits held at once. Each chunk rereads the fp32 weight gradient, so a GPU needs few, large chunks.
CHUNK_BYTES = 5 << 28
# The reference makes fp32 copies of a chunk.
_REFERENCE_CHUNK_BYTES = 1 << 24
_MIN_CHUNK_ROWS = 64


class HeadOutput(NamedTuple):
    loss: Tensor  # the sum over tokens, differentiable in `hidden` and `weight`
    tokens: TokenStats


def cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, chunk_rows: int | None = None
) -> HeadOutput:
    """`hidden` is (tokens, hidden_size), `weight` is (vocab_size, hidden_size) and `targets` is (tokens,)."""
    return _run_head(hidden, weight, targets, 1.0, None, None, chunk_rows)


def policy_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    policy: PolicyTerms,
    *,
    temperature: float = 1.0,
    banned: Tensor | None = None,
    chunk_rows: int | None = None,
) -> HeadOutput:
    """GRPO's loss. Shapes are as in `cross_entropy`.

    `banned` is a (vocab_size,) mask of the tokens that the sampler could not draw.
    """
    if policy.rewards.ndim != 2 or policy.rewards.shape[1] < 2:
        raise ValueError("`rewards` must be (groups, samples), with at least 2 samples in a group")
    if any(x is not None and x.shape != targets.shape for x in (policy.response, *policy.per_token.values())):
        raise ValueError("`response`, the log-probs and `weights` need one entry per target")
    if policy.kl_weight and policy.reference_logprobs is None:
        raise ValueError("`kl_weight` needs `reference_logprobs`")
    if policy.objective == "gspo" and policy.old_logprobs is not None:
        # A response's ratio needs all its log-probs before any of its gradients: a fourth matmul.
        stats = score_tokens(
            hidden, weight, targets, temperature=temperature, banned=banned, chunk_rows=chunk_rows
        )
        policy = policy.with_sequence_ratio(stats.logprob)
    return _run_head(hidden, weight, targets, temperature, banned, policy, chunk_rows)


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    banned: Tensor | None = None,
    chunk_rows: int | None = None,
) -> TokenStats:
    """Log-probs and entropies alone, in one matmul. Shapes are as in `policy_loss`."""
    with torch.no_grad():
        return _run_head(hidden, weight, targets, temperature, banned, None, chunk_rows).tokens


def _run_head(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    banned: Tensor | None,
    policy: PolicyTerms | None,
    chunk_rows: int | None,
) -> HeadOutput:
    if hidden.ndim != 2 or targets.shape != hidden.shape[:1] or not len(targets):
        raise ValueError("`hidden` must be (tokens, hidden_size) with one target per token, and not empty")
    if banned is not None and (banned.dtype != torch.bool or banned.shape != weight.shape[:1]):
        raise ValueError("`banned` must be a boolean mask of shape (vocab_size,)")
    if not temperature > 0:
        raise ValueError(f"`temperature` must be above 0, not {temperature}")

    def compute_terms(logits: Tensor, chunk: slice, compute_grad: bool) -> Tensor:
        chunk_policy = policy.slice_tokens(chunk) if policy else None
        chunk_targets = targets[chunk].contiguous()
        return compute_token_terms(logits, chunk_targets, temperature, banned, chunk_policy, compute_grad)

    chunk_rows = chunk_rows or _choose_chunk_rows(hidden, weight)
    loss, stats = _FusedHead.apply(hidden, weight, compute_terms, chunk_rows, torch.is_grad_enabled())
    return HeadOutput(loss, TokenStats(*stats))


def _choose_chunk_rows(hidden: Tensor, weight: Tensor) -> int:
    row_bytes = len(weight) * weight.element_size()
    max_bytes = CHUNK_BYTES if uses_triton(hidden) else _REFERENCE_CHUNK_BYTES
    # A single chunk needs no fp32 sum of the weight's gradient, so its logits may use that memory too.
    sum_bytes = 4 * weight.numel() * (weight.requires_grad and torch.is_grad_enabled())
    if uses_triton(hidden) and len(hidden) * row_bytes <= max_bytes + sum_bytes:
        return len(hidden)
    chunk_count = triton.cdiv(len(hidden), max(_MIN_CHUNK_ROWS, max_bytes // row_bytes))
    return int(triton.cdiv(len(hidden), chunk_count))


class _FusedHead(torch.autograd.Function):
    """Computes the gradients during the forward pass, while each chunk's logits exist.

    With a single chunk, the weight's gradient is left to the backward pass, which knows the loss's scale.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        compute_terms: Callable[[Tensor, slice, bool], Tensor],
        chunk_rows: int,
        grad_enabled: bool,
    ) -> tuple[Tensor, Tensor]:
        """Returns the summed loss and the (5, tokens) statistics. Shapes are as in `cross_entropy`."""
        needs_hidden_grad, needs_weight_grad = (grad_enabled and flag for flag in ctx.needs_input_grad[:2])
        defers_weight_grad = needs_weight_grad and chunk_rows >= len(hidden)
        grad_hidden = hidden.new_empty(hidden.shape) if needs_hidden_grad else None
        grad_weight = None
        if needs_weight_grad and not defers_weight_grad:
            grad_weight = weight.new_zeros(weight.shape, dtype=torch.float32)
        buffer = hidden.new_empty((min(chunk_rows, len(hidden)), len(weight)))
        chunk_stats = []
        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            rows = hidden[chunk]
            logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
            chunk_stats.append(compute_terms(logits, chunk, needs_hidden_grad or needs_weight_grad))
            if grad_hidden is not None:
                torch.mm(logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None:
                accumulate_product(grad_weight, logits.T, rows)
        stats = torch.cat(chunk_stats, 1)
        ctx.save_for_backward(grad_hidden, grad_weight, *((buffer, hidden) if defers_weight_grad else ()))
        ctx.dtype, ctx.main_grad = weight.dtype, get_main_grad(weight)
        ctx.mark_non_differentiable(stats)
        return TokenStats(*stats).loss.sum(), stats

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        def apply_scale(tensor: Tensor) -> Tensor:
            # One-dimensional, so that type promotion keeps `scale` in fp32.
            factor = scale if tensor.dtype == torch.float32 else scale.view(1)
            return torch.mul(tensor, factor, out=torch.empty_like(tensor, dtype=ctx.dtype))

        grad_hidden, weight_grad_sum, *deferred = ctx.saved_tensors
        grad_weight = None
        if deferred:
            grad_logits, hidden = deferred
            if ctx.main_grad is None:
                grad_weight = grad_logits.T @ apply_scale(hidden)
            else:
                accumulate_product(ctx.main_grad, grad_logits.T, apply_scale(hidden))
        elif weight_grad_sum is not None:
            if ctx.main_grad is None:
                grad_weight = apply_scale(weight_grad_sum)
            else:
                ctx.main_grad.addcmul_(weight_grad_sum, scale)
        return None if grad_hidden is None else apply_scale(grad_hidden), grad_weight, None, None, None
