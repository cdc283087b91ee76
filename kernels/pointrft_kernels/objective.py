"""The fused head's middle step: from a chunk of logits to per-token terms and, in place, their gradient."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import jit, launch_kernel, uses_triton

ADVANTAGE_EPSILON = 1e-6
# exp() of a log-ratio past this would overflow sums; such a token gets no gradient from that ratio.
MAX_LOG_RATIO = 20.0
# Replaces minus infinity, which would turn 0 * log(0) into NaN.
_BANNED_LOGIT = -1e30

# The divisor of a reward minus its group's mean: the standard deviation (GRPO), 1 (Dr. GRPO), or
# (samples - 1) / samples, which makes the baseline the mean of the other rewards (RLOO).
Advantage = Literal["standardised", "centred", "leave_one_out"]
# PPO's clipped ratio for each token, the same for a whole response's mean log-ratio, or a clipped weight.
Objective = Literal["ppo", "gspo", "cispo"]


@dataclass(frozen=True)
class PolicyTerms:
    """GRPO's inputs. Every tensor but `rewards` has one entry per token."""

    rewards: Tensor  # (groups, samples), whole groups even when only some responses are present
    response: Tensor  # each token's index into the flattened rewards
    old_logprobs: Tensor | None = None  # None when on-policy: the ratio is then 1
    sampler_logprobs: Tensor | None = None  # turns on truncated importance weights
    reference_logprobs: Tensor | None = None  # turns on the KL term
    weights: Tensor | None = None  # scales each token's whole loss
    advantage: Advantage = "standardised"
    objective: Objective = "ppo"
    clip: float = 0.2
    clip_high: float | None = None  # None: the same as `clip`
    importance_cap: float = 2.0
    kl_weight: float = 0.0
    entropy_weight: float = 0.0

    @property
    def per_token(self) -> dict[str, Tensor | None]:
        names = "old_logprobs", "sampler_logprobs", "reference_logprobs", "weights"
        return {name: getattr(self, name) for name in names}

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        return 1 - self.clip, 1 + (self.clip if self.clip_high is None else self.clip_high)

    def slice_tokens(self, chunk: slice) -> Self:
        parts: dict[str, Any] = {
            n: x[chunk].float().contiguous() for n, x in self.per_token.items() if x is not None
        }
        return replace(
            self,
            rewards=self.rewards.float().contiguous(),
            response=self.response[chunk].contiguous(),
            **parts,
        )

    def with_sequence_ratio(self, logprobs: Tensor) -> Self:
        """GSPO as PPO: moves the old log-probs until each token's ratio is its whole response's."""
        assert self.old_logprobs is not None
        log_ratios = logprobs - self.old_logprobs
        sums = log_ratios.new_zeros(2, self.rewards.numel()).index_add_(
            1, self.response, torch.stack([log_ratios, torch.ones_like(log_ratios)])
        )
        shift = log_ratios - (sums[0] / sums[1])[self.response]
        sampler = None if self.sampler_logprobs is None else self.sampler_logprobs + shift
        return replace(self, old_logprobs=self.old_logprobs + shift, sampler_logprobs=sampler)


class TokenStats(NamedTuple):
    """fp32, one entry per token, without gradients."""

    loss: Tensor
    logprob: Tensor
    entropy: Tensor
    kl: Tensor
    clipped: Tensor  # 1 where the clip changed the policy gradient


def group_advantages(rewards: Tensor, kind: Advantage = "standardised") -> Tensor:
    """`rewards` and the result are (..., samples). The advantage is exactly 0 for equal rewards."""
    # The mean of equal numbers can round away from them. The mean of zeros cannot.
    shifted, samples = rewards - rewards[..., :1], rewards.shape[-1]
    centred = shifted - shifted.mean(-1, keepdim=True)
    if kind == "standardised":
        return centred / (shifted.std(-1, keepdim=True) + ADVANTAGE_EPSILON)
    return centred * samples / (samples - 1) if kind == "leave_one_out" else centred


def compute_token_terms(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    banned: Tensor | None,
    policy: PolicyTerms | None,
    compute_grad: bool,
) -> Tensor:
    """Returns TokenStats' fields as (5, rows), for `logits` (rows, vocab_size) and `targets` (rows,).

    With `compute_grad`, `logits` is overwritten with the gradient of the summed loss.
    Without a policy the loss is cross-entropy. A row's own target is never banned, so its terms stay finite.
    """
    if not uses_triton(logits):
        return _token_terms_reference(logits, targets, temperature, banned, policy, compute_grad)
    row_count, vocab_size = logits.shape
    stats = logits.new_empty((len(TokenStats._fields), row_count), dtype=torch.float32)
    samples = policy.rewards.shape[1] if policy else 1
    launch_kernel(
        _token_terms_kernel,
        (row_count,),
        *(logits, targets, None if banned is None else banned.view(torch.uint8), stats),
        *((policy.rewards, policy.response, *policy.per_token.values()) if policy else [None] * 6),
        1 / temperature,
        *map(
            float,
            (*policy.ratio_bounds, policy.importance_cap, policy.kl_weight, policy.entropy_weight)
            if policy
            else [0] * 5,
        ),
        ADVANTAGE=policy.advantage if policy else None,
        CISPO=policy is not None and policy.objective == "cispo",
        VOCAB_SIZE=vocab_size,
        GROUP_SIZE=samples,
        COMPUTE_GRAD=compute_grad,
        EPSILON=ADVANTAGE_EPSILON,
        MAX_LOG_RATIO=MAX_LOG_RATIO,
        BANNED_LOGIT=_BANNED_LOGIT,
        BLOCK_SAMPLES=triton.next_power_of_2(samples),
        BLOCK_SIZE=min(4096, triton.next_power_of_2(vocab_size)),
        num_warps=16,
    )
    return stats


def _token_terms_reference(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    banned: Tensor | None,
    policy: PolicyTerms | None,
    compute_grad: bool,
) -> Tensor:
    target_index = targets.long()[:, None]
    scaled = logits.float()
    if temperature != 1:
        scaled /= temperature
    if banned is not None:
        target_logits = scaled.gather(1, target_index)
        scaled.masked_fill_(banned, _BANNED_LOGIT).scatter_(1, target_index, target_logits)
    logprobs = scaled.log_softmax(1)
    probabilities = logprobs.exp()
    logprob = logprobs.gather(1, target_index)[:, 0]
    entropy = -torch.linalg.vecdot(probabilities, logprobs)

    with torch.enable_grad():
        loss, kl, clipped = _loss_reference(logprob.requires_grad_(), entropy, policy)
        (grad_logprob,) = torch.autograd.grad(loss.sum(), logprob)
    if compute_grad:
        grad_logprob = grad_logprob[:, None] / temperature
        factor = -grad_logprob
        if policy and policy.entropy_weight:
            scale = 1 if policy.weights is None else policy.weights[:, None]
            factor = factor + scale * policy.entropy_weight / temperature * (logprobs + entropy[:, None])
        logits.copy_(probabilities.mul_(factor).scatter_add_(1, target_index, grad_logprob))
    return torch.stack([loss, logprob, entropy, kl, clipped]).detach()


def _loss_reference(
    logprob: Tensor, entropy: Tensor, policy: PolicyTerms | None
) -> tuple[Tensor, Tensor, Tensor]:
    kl = torch.zeros_like(logprob)
    if policy is None:
        return -logprob, kl, kl
    advantage = group_advantages(policy.rewards, policy.advantage).flatten()[policy.response]
    old = logprob.detach() if policy.old_logprobs is None else policy.old_logprobs
    ratio = (logprob - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    bounded = ratio.clamp(*policy.ratio_bounds)
    if policy.objective == "cispo":
        clipped, loss = bounded != ratio, -advantage * bounded.detach() * logprob
    else:
        clipped = advantage * bounded < advantage * ratio
        loss = -advantage * torch.where(clipped, bounded, ratio)
    if policy.sampler_logprobs is not None:
        loss = loss * (old - policy.sampler_logprobs).exp().clamp(max=policy.importance_cap)
    if policy.reference_logprobs is not None:
        log_ratio = (policy.reference_logprobs - logprob).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        kl = log_ratio.exp() - log_ratio - 1
    loss = loss + policy.kl_weight * kl - policy.entropy_weight * entropy
    return loss if policy.weights is None else loss * policy.weights, kl, clipped.float()


@jit
def _load_scaled_logits(
    logits_ptr: tl.tensor,
    banned_ptr: tl.tensor,
    column: tl.tensor,
    target: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BANNED_LOGIT: tl.constexpr,
) -> tl.tensor:
    mask = column < VOCAB_SIZE
    scaled = tl.load(logits_ptr + column, mask=mask, other=0).to(tl.float32) * inverse_temperature
    if banned_ptr is not None:
        mask &= (tl.load(banned_ptr + column, mask=mask, other=0) == 0) | (column == target)
    return tl.where(mask, scaled, BANNED_LOGIT)


@jit
def _compute_advantage(
    rewards_ptr: tl.tensor,
    response: tl.tensor,
    KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    group_ptr = rewards_ptr + response // GROUP_SIZE * GROUP_SIZE
    sample = tl.arange(0, BLOCK_SIZE)
    first = tl.load(group_ptr)
    shifted = tl.where(
        sample < GROUP_SIZE, tl.load(group_ptr + sample, mask=sample < GROUP_SIZE, other=0) - first, 0.0
    )
    mean = tl.sum(shifted) / GROUP_SIZE
    advantage = tl.load(rewards_ptr + response) - first - mean
    if KIND == "standardised":
        centred = tl.where(sample < GROUP_SIZE, shifted - mean, 0.0)
        advantage /= tl.sqrt(tl.sum(centred * centred) / (GROUP_SIZE - 1)) + EPSILON
    elif KIND == "leave_one_out":
        advantage *= GROUP_SIZE / (GROUP_SIZE - 1)
    return advantage


@jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    # Unlike tl.minimum and tl.maximum on a GPU, this propagates NaN.
    return tl.where(x < low, low, tl.where(x > high, high, x))


@jit
def _token_terms_kernel(
    logits_ptr: tl.tensor,  # (rows, VOCAB_SIZE); overwritten with the gradient if COMPUTE_GRAD
    targets_ptr: tl.tensor,  # (rows,)
    banned_ptr: tl.tensor,  # (VOCAB_SIZE,) uint8, or None
    stats_ptr: tl.tensor,  # (5, rows): the fields of TokenStats
    rewards_ptr: tl.tensor,  # (groups, GROUP_SIZE), or None for cross-entropy
    responses_ptr: tl.tensor,  # (rows,), or None, as are the next four
    old_logprobs_ptr: tl.tensor,
    sampler_logprobs_ptr: tl.tensor,
    reference_logprobs_ptr: tl.tensor,
    token_weights_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    min_ratio: tl.tensor,
    max_ratio: tl.tensor,
    importance_cap: tl.tensor,
    kl_weight: tl.tensor,
    entropy_weight: tl.tensor,
    ADVANTAGE: tl.constexpr,
    CISPO: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    COMPUTE_GRAD: tl.constexpr,
    EPSILON: tl.constexpr,
    MAX_LOG_RATIO: tl.constexpr,
    BANNED_LOGIT: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row, row_count = tl.program_id(0), tl.num_programs(0)
    logits_ptr += row.to(tl.int64) * VOCAB_SIZE
    target = tl.load(targets_ptr + row)
    is_valid_target = (target >= 0) & (target < VOCAB_SIZE)
    target_logit = (
        tl.load(logits_ptr + target, mask=is_valid_target, other=float("nan")).to(tl.float32)
        * inverse_temperature
    )

    # One pass gives the softmax's normaliser and, from the same exponentials, the entropy.
    running_max = tl.full((), BANNED_LOGIT, tl.float32)
    running_sums = tl.zeros((BLOCK_SIZE,), tl.float32)
    weighted_logit_sums = tl.zeros((BLOCK_SIZE,), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        column = start + tl.arange(0, BLOCK_SIZE)
        scaled = _load_scaled_logits(
            logits_ptr, banned_ptr, column, target, inverse_temperature, VOCAB_SIZE, BANNED_LOGIT
        )
        new_max = tl.maximum(running_max, tl.max(scaled))
        rescale = tl.exp(running_max - new_max)
        weights = tl.exp(scaled - new_max)
        weighted_logit_sums = rescale * (
            weighted_logit_sums + (running_max - new_max) * running_sums
        ) + weights * (scaled - new_max)
        running_sums = rescale * running_sums + weights
        running_max = new_max
    exp_sum = tl.sum(running_sums)
    log_exp_sum = tl.log(exp_sum)
    entropy = log_exp_sum - tl.sum(weighted_logit_sums) / exp_sum
    logprob = target_logit - running_max - log_exp_sum

    kl = tl.zeros((), tl.float32)
    clipped = tl.zeros((), tl.float32)
    if rewards_ptr is None:
        loss = -logprob
        grad_logprob = tl.full((), -1.0, tl.float32)
    else:
        advantage = _compute_advantage(
            rewards_ptr, tl.load(responses_ptr + row), ADVANTAGE, GROUP_SIZE, EPSILON, BLOCK_SAMPLES
        )
        old = logprob
        if old_logprobs_ptr is not None:
            old = tl.load(old_logprobs_ptr + row)
        ratio = tl.exp(_clamp(logprob - old, -MAX_LOG_RATIO, MAX_LOG_RATIO))
        bounded = _clamp(ratio, min_ratio, max_ratio)
        if CISPO:
            clipped = (bounded != ratio).to(tl.float32)
            grad_logprob = -advantage * bounded
            loss = grad_logprob * logprob
        else:
            clipped = (advantage * bounded < advantage * ratio).to(tl.float32)
            loss = -advantage * tl.where(clipped > 0, bounded, ratio)
            grad_logprob = tl.where((clipped > 0) | (tl.abs(logprob - old) > MAX_LOG_RATIO), 0.0, loss)
        if sampler_logprobs_ptr is not None:
            importance = _clamp(tl.exp(old - tl.load(sampler_logprobs_ptr + row)), 0.0, importance_cap)
            loss *= importance
            grad_logprob *= importance
        if reference_logprobs_ptr is not None:
            unclamped_log_ratio = tl.load(reference_logprobs_ptr + row) - logprob
            log_ratio = _clamp(unclamped_log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)
            kl = tl.exp(log_ratio) - log_ratio - 1
            grad_logprob += tl.where(
                tl.abs(unclamped_log_ratio) > MAX_LOG_RATIO, 0.0, kl_weight * (1 - tl.exp(log_ratio))
            )
        loss += kl_weight * kl - entropy_weight * entropy
        if token_weights_ptr is not None:
            token_weight = tl.load(token_weights_ptr + row)
            loss *= token_weight
            grad_logprob *= token_weight
            entropy_weight *= token_weight

    tl.store(stats_ptr + row, loss)
    tl.store(stats_ptr + row_count + row, logprob)
    tl.store(stats_ptr + 2 * row_count + row, entropy)
    tl.store(stats_ptr + 3 * row_count + row, kl)
    tl.store(stats_ptr + 4 * row_count + row, clipped)

    if COMPUTE_GRAD:
        # Every thread has read the target's logit before any overwrites it.
        tl.debug_barrier()
        for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
            column = start + tl.arange(0, BLOCK_SIZE)
            scaled = _load_scaled_logits(
                logits_ptr, banned_ptr, column, target, inverse_temperature, VOCAB_SIZE, BANNED_LOGIT
            )
            logprobs = scaled - running_max - log_exp_sum
            grad = tl.exp(logprobs) * (entropy_weight * (logprobs + entropy) - grad_logprob)
            grad += tl.where(column == target, grad_logprob, 0.0)
            tl.store(logits_ptr + column, grad * inverse_temperature, mask=column < VOCAB_SIZE)
