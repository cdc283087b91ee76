"""Forward and backward passes against transformers'. Neither side steps an optimizer."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pointrft.config import RftConfig, RunConfig
from pointrft.data.records import Group
from pointrft.memory.estimator import MemoryEstimator, build_trainable_model
from pointrft.memory.planner import GIB, plan_memory
from pointrft.train.engine import TrainEngine, compute_supervised_loss
from pointrft.train.grpo import Grpo
from pointrft.train.run import detect_hardware
from pointrft.train.schedule import GroupSlice
from pointrft.train.sharding import get_local_shard
from pointrft.train.timer import PhaseTimer
from pointrft_kernels import group_advantages

from . import peer
from .flops import count_training_flops
from .timing import BenchmarkResult, Outcome, Run, Timing, compare_sides, compute_roofline_fraction
from .workload import GroupShape, Workload

SWEEP_SHAPES = {
    "84 image tokens": GroupShape(image_grid=(7, 12)),
    "1,856 image tokens": GroupShape(image_grid=(32, 58)),
    "responses of 20": GroupShape(response_tokens=20),
    "responses of 2,048": GroupShape(response_tokens=2048, samples=2),
    "a long tail, mean 400": GroupShape(response_tokens=400, long_tail=True),
    "groups of 2": GroupShape(samples=2),
    "groups of 16": GroupShape(samples=16),
}
# Sequences in one of the peer's passes. One wastes nothing on padding, but leaves a GPU idle.
_CPU_BATCH_SIZES, _GPU_BATCH_SIZES, _GPU_SFT_BATCH_SIZE = (1,), (5, 10), 8


def pop_gradient_norms(parameters: Iterable[Tensor]) -> Tensor:
    """Also frees the gradients. Sorted, since the sides name and order their parameters differently."""
    gradients = []
    for parameter in parameters:
        assert parameter.grad is not None
        gradients.append(get_local_shard(parameter.grad))
        parameter.grad = None
    return torch.stack(torch._foreach_norm(gradients)).sort().values


class GradientEngine(TrainEngine):
    """Records the gradients' norms instead of stepping the optimizer."""

    def __init__(self, workload: Workload, config: RunConfig, groups: Sequence[Group]) -> None:
        max_model_len = max(len(g.prompt.token_ids) + len(r.token_ids) for g in groups for r in g.responses)
        hardware, model_config = detect_hardware(workload.distributed), workload.model_files.model_config
        if hardware.gpu_bytes:
            # The plan reserves memory for an optimizer state that is never created here.
            estimator = MemoryEstimator.from_model(
                build_trainable_model(config, model_config), workload.dtype
            )
            gpu_gib = (hardware.gpu_bytes + 2 * estimator.gradients) / GIB
            config = config.model_copy(
                update={"memory": config.memory.model_copy(update={"gpu_gib": gpu_gib})}
            )
        plan = plan_memory(config, model_config, hardware, max_model_len)
        super().__init__(config, workload.model_files, plan, workload.distributed)

    def step(self, step: int) -> float:
        self.gradient_norms = pop_gradient_norms(self.trained.values())
        return 0.0


def benchmark_update(workload: Workload) -> BenchmarkResult:
    """The peer's work does not depend on the rewards, so one measurement of it serves both ratios."""
    return _benchmark_grpo(workload, {"update": 1.0, "update_sparse": 0.5})


def benchmark_sweep(workload: Workload) -> BenchmarkResult:
    ratios: dict[str, float] = {}
    timings: dict[str, Timing] = {}
    for label, shape in SWEEP_SHAPES.items():
        variant = replace(workload, shape=shape, prompt_count=max(1, workload.prompt_count // 4))
        result = _benchmark_grpo(variant, {f"sweep/{label}": 1.0})
        ratios |= result.ratios
        timings |= {f"{label}: {side}": timing for side, timing in result.timings.items()}
    return BenchmarkResult(ratios, timings, {})


def benchmark_sft(workload: Workload) -> BenchmarkResult:
    groups = replace(workload, prompt_count=2 * workload.prompt_count).build_groups()
    groups = [replace(group, responses=group.responses[:1], rewards=()) for group in groups]
    batch_size = _GPU_SFT_BATCH_SIZE if workload.on_gpu else 1
    max_length = max(len(group.prompt.token_ids) + len(group.responses[0].token_ids) for group in groups)

    @contextmanager
    def open_ours() -> Iterator[Mapping[str, Run]]:
        # On a GPU both sides have the same tokens in a pass, so that their peak memory is comparable.
        settings = {"memory.token_budget": batch_size * max_length} if workload.on_gpu else {}
        engine = GradientEngine(workload, workload.build_config(RunConfig, settings), groups)

        def run_update() -> Outcome:
            schedule = engine.build_schedule(
                groups, [GroupSlice(index, (0,)) for index in range(len(groups))]
            )
            engine.accumulate_gradients(
                engine.build_micro_batches(groups, schedule), compute_supervised_loss, _count_tokens(groups)
            )
            engine.step(1)
            return Outcome(engine.gradient_norms)

        yield {"ours": run_update}

    open_peer = functools.partial(
        _open_peer, workload, groups, {"update": torch.ones(len(groups))}, [batch_size]
    )
    timings = compare_sides(workload, [open_ours, open_peer], profile=True)
    flops = count_training_flops(workload.model_files.model_config, groups)
    seconds, peer_seconds = timings["ours"].median, _get_fastest(timings, "update")
    metrics = {
        "matmul_ceiling_fraction": compute_roofline_fraction(workload, seconds, flops),
        "peer_matmul_ceiling_fraction": compute_roofline_fraction(workload, peer_seconds, flops),
    }
    return BenchmarkResult({"sft": peer_seconds / seconds}, timings, metrics)


def _benchmark_grpo(workload: Workload, live_fractions: Mapping[str, float]) -> BenchmarkResult:
    """The first entry of `live_fractions` is 1, and its gradients are compared with the peer's."""
    cases = {name: workload.build_groups(fraction) for name, fraction in live_fractions.items()}
    first_name, groups = next(iter(cases.items()))
    model_config = workload.model_files.model_config

    @contextmanager
    def open_ours() -> Iterator[Mapping[str, Run]]:
        # No engine sampled these responses, so there are no log-probs to compare with.
        config = workload.build_config(RftConfig, {"grpo.importance_weights": False, "rollout.max_gap": 1e9})
        engine = GradientEngine(workload, config, groups)
        banned = torch.zeros(model_config.text.vocab_size, dtype=torch.bool, device=workload.device)
        grpo = Grpo(config, engine, banned, PhaseTimer(workload.device))

        def run_update(name: str) -> Outcome:
            assert grpo.update(1, cases[name])["live_groups"] == live_fractions[name]
            return Outcome(engine.gradient_norms if name == first_name else None)

        yield {f"ours, {name}": functools.partial(run_update, name) for name in cases}

    phases = {
        "old policy": None,
        "update": group_advantages(torch.tensor([g.rewards for g in groups])).flatten(),
    }
    batch_sizes = _GPU_BATCH_SIZES if workload.on_gpu else _CPU_BATCH_SIZES
    open_peer = functools.partial(_open_peer, workload, groups, phases, batch_sizes)
    timings = compare_sides(workload, [open_ours, open_peer], profile=True)
    ratios, peer_seconds = {}, _get_fastest(timings, "update")
    for name in cases:
        seconds = timings[f"ours, {name}"].median
        ratios[name] = (_get_fastest(timings, "old policy") + peer_seconds) / seconds
        ratios[f"{name}_one_pass"] = peer_seconds / seconds
    ours = timings[f"ours, {first_name}"]
    unshared = [replace(group, responses=(response,)) for group in groups for response in group.responses]
    flops, peer_flops = (count_training_flops(model_config, rows) for rows in (groups, unshared))
    metrics = {
        "matmul_ceiling_fraction": compute_roofline_fraction(workload, ours.median, flops),
        "peer_matmul_ceiling_fraction": compute_roofline_fraction(workload, peer_seconds, peer_flops),
    }
    if ours.profile:
        metrics["matmul_time_fraction"] = ours.profile["matmul"] / ours.median
    return BenchmarkResult(ratios, timings, metrics)


@contextmanager
def _open_peer(
    workload: Workload,
    groups: Sequence[Group],
    phases: Mapping[str, Tensor | None],
    batch_sizes: Sequence[int],
) -> Iterator[Mapping[str, Run]]:
    """A phase has a weight for each response, or None for a forward pass alone.

    On-policy, a token's gradient is that of its log-prob times its response's weight.
    """
    rows = [(group.prompt, response.token_ids) for group in groups for response in group.responses]
    model: Any = peer.load_trainable_model(workload)
    # After a pass the modules hold FSDP's unsharded copies, which get no gradients.
    parameters = list(model.parameters())

    def run_passes(batches: Mapping[int, peer.PaddedBatch], scales: Tensor | None) -> Outcome:
        # A side that ran out of memory leaves its gradients behind.
        for parameter in parameters:
            parameter.grad = None
        for start, batch in batches.items():
            with torch.set_grad_enabled(scales is not None):
                logprobs = batch.compute_logprobs(model)
            if scales is not None:
                (logprobs * scales[start : start + len(logprobs)]).sum().backward()
        return Outcome(None if scales is None else pop_gradient_norms(parameters))

    runs = {}
    for size in batch_sizes:
        batches = {
            start: peer.PaddedBatch(workload, model.config.image_token_id, rows[start : start + size])
            for start in range(0, len(rows), size)
        }
        for phase, weights in phases.items():
            scales = (
                None if weights is None else -weights.to(workload.device)[:, None] / _count_tokens(groups)
            )
            runs[f"transformers, {phase}, {size} a pass"] = functools.partial(run_passes, batches, scales)
    yield runs


def _get_fastest(timings: Mapping[str, Timing], phase: str) -> float:
    return min(
        timing.median for name, timing in timings.items() if name.startswith(f"transformers, {phase},")
    )


def _count_tokens(groups: Sequence[Group]) -> int:
    return sum(len(response.token_ids) for group in groups for response in group.responses)
