"""The fused head against the published GRPO losses, and against three bare matmuls."""

import functools
import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from pointrft_kernels import PolicyTerms, group_advantages, policy_loss

from .timing import BenchmarkResult, Outcome, Run, compare_sides
from .workload import MODELS, Workload

_RESPONSE_COUNT, _RESPONSE_TOKENS = 32, 256
# A run takes 40 ms on a GPU, and its time varies with the card's temperature.
_GPU_REPEAT_FACTOR = 5


def benchmark_loss(workload: Workload) -> BenchmarkResult:
    sizes, device = MODELS["7b" if workload.on_gpu else workload.model_name], workload.device
    batch_shape = (_RESPONSE_COUNT, _RESPONSE_TOKENS if workload.model_name != "toy" else 4)
    token_count, vocab_size = batch_shape[0] * batch_shape[1], sizes.vocab_size or 512
    torch.manual_seed(0)
    hidden = torch.randn(token_count, sizes.hidden_size, device=device, dtype=workload.dtype).requires_grad_()
    weight = (hidden.new_empty(vocab_size, sizes.hidden_size).normal_() * 0.02).requires_grad_()
    targets = torch.randint(vocab_size, (token_count,), device=device)
    rewards = torch.rand(_RESPONSE_COUNT // 4, 4, device=device)
    response = torch.arange(token_count, device=device) // batch_shape[1]
    advantages = group_advantages(rewards).flatten()
    mask = torch.ones(batch_shape, device=device, dtype=torch.int32)

    def compute_ours() -> Tensor:
        return policy_loss(hidden, weight, targets, PolicyTerms(rewards, response)).loss / token_count

    def compute_liger_chunked(chunk_size: int) -> Tensor:
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        op = LigerFusedLinearGRPOLoss(0.0, compiled=False, use_ref_model=False, chunk_size=chunk_size)
        loss: Tensor = op(hidden.view(*batch_shape, -1), weight, targets.view(batch_shape), mask, advantages)[
            0
        ]
        return loss

    def compute_liger_triton() -> Tensor:
        from liger_kernel.transformers.grpo_loss import triton_grpo_loss

        # It expects one more position than there are targets.
        logits = torch.nn.functional.pad(hidden.view(*batch_shape, -1), (0, 0, 0, 1)) @ weight.T
        output = triton_grpo_loss(
            logits, None, None, targets.view(batch_shape), advantages, mask, 1.0, beta=0.0
        )
        loss: Tensor = output[0].sum() / token_count
        return loss

    def compute_trl() -> Tensor:
        from trl.kernels.chunked_logprob import ChunkedLogProbFunction

        arguments = hidden, weight, None, targets, 1.0, 32768, None, 1.0, ("entropy",)
        logprobs = ChunkedLogProbFunction.apply(*arguments)[0]
        loss: Tensor = -((logprobs - logprobs.detach()).exp() * advantages[response]).mean()
        return loss

    def run_backward(compute_loss: Callable[[], Tensor]) -> Outcome:
        gradients = torch.autograd.grad(compute_loss(), (hidden, weight))
        return Outcome(torch.cat([gradient[::61].flatten() for gradient in gradients]))

    @torch.no_grad()
    def run_matmuls() -> Outcome:
        logits = hidden @ weight.T
        torch.mm(logits, weight)
        torch.mm(logits.T, hidden)
        return Outcome()

    # Liger's Triton loss needs a GPU, where its chunked loss takes ten times as long.
    peers: dict[str, Callable[[], Tensor]] = (
        {"liger, triton": compute_liger_triton}
        if workload.on_gpu
        else {f"liger, chunks of {size}": functools.partial(compute_liger_chunked, size) for size in (1, 8)}
    )
    if importlib.util.find_spec("trl"):
        peers["trl"] = compute_trl
    losses = {"ours": compute_ours, **peers}
    runs: dict[str, Run] = {name: functools.partial(run_backward, loss) for name, loss in losses.items()}
    runs["three matmuls"] = run_matmuls
    if workload.on_gpu:
        workload = replace(workload, repeat_count=_GPU_REPEAT_FACTOR * workload.repeat_count)
    timings = compare_sides(workload, [lambda: nullcontext(runs)], profile=True)
    seconds = timings["ours"].median
    metrics = {"over_three_matmuls": seconds / timings["three matmuls"].median}
    return BenchmarkResult({"loss": min(timings[name].median for name in peers) / seconds}, timings, metrics)
