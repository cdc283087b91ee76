"""The memory plan: what each phase holds on a GPU, and the settings that follow from it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from pointrft.config import RunConfig
from pointrft.model.buckets import BUCKET_BYTES
from pointrft.model.config import ModelConfig, resolve_compute_dtype
from pointrft.rollout.builtin.engine import GPU_BLOCK_SIZE
from pointrft.rollout.builtin.graph_runner import MAX_DRAFT_ROWS
from pointrft.rollout.interface import EngineLimits
from pointrft.utils.errors import PointRftError
from pointrft_kernels.head import CHUNK_BYTES

from .estimator import MemoryEstimator, build_trainable_model

GIB = 1 << 30
# The CUDA context, NCCL's buffers and allocator fragmentation.
_RUNTIME_BYTES = 3 * GIB
# SGLang's CUDA contexts and static buffers, which a release does not free.
_SGLANG_RUNTIME_BYTES = 2 * GIB
# The fraction of a GPU that the KV cache leaves free. SGLang commits its whole cache at each resume.
_HEADROOM_FRACTION = 0.05
# Below the minimum, collectives take longer than the compute that overlaps them. Above the maximum,
# throughput no longer improves.
_MIN_TOKEN_BUDGET, _MAX_TOKEN_BUDGET = 4096, 16384
# Unsharded gradients may take the memory of activations down to this token budget.
_MIN_DEFERRING_TOKEN_BUDGET = 8192
# Small micro-batches suit a CPU's caches, but repeating a group's prompt costs more than a large one does.
_CPU_TOKEN_BUDGET, _CPU_GROUP_BUDGET = 2048, 8192
_CPU_CACHE_BYTES = 2 * GIB
# A smaller KV cache decodes so few sequences at once that offloading the optimizer state is faster.
_MIN_EFFICIENT_CACHE_TOKENS = 32768
# Validation may decode this many sequences at once, as far as the cache holds their actual lengths.
_VALIDATION_NUM_SEQS = 128
# An upper bound on the cache that a sequence takes beyond its tokens: partly filled blocks.
_SEQUENCE_PADDING_TOKENS = 2 * GPU_BLOCK_SIZE

type PhaseBytes = dict[str, float]  # component -> bytes on one GPU


class Hardware(NamedTuple):
    world_size: int
    local_world_size: int
    gpu_bytes: int | None  # None on a CPU, where nothing is planned or refused


@dataclass(frozen=True)
class MemoryPlan:
    estimator: MemoryEstimator
    dtype: torch.dtype
    shard_size: int
    reshard: bool
    token_budget: int
    group_budget: int
    cache_tokens: int
    max_num_seqs: int
    recompute: float | None = 0.0  # None: for each micro-batch, the smallest fraction that fits
    activation_bytes: float = 0.0
    defer_reduce_scatter: bool = False
    offload_optimizer: bool = False
    phases: dict[str, PhaseBytes] | None = None

    def get_engine_limits(self, max_model_len: int) -> EngineLimits:
        return EngineLimits(
            self.dtype, self.cache_tokens, self.token_budget, max_model_len, self.max_num_seqs
        )

    def get_recompute_fraction(self, token_count: int, image_token_count: int) -> float:
        """The fraction of layers that a micro-batch of this size must recompute."""
        if self.recompute is not None:
            return self.recompute
        max_bytes, min_bytes = (
            self.estimator.estimate_activations(token_count, image_token_count, fraction)
            for fraction in (0, 1)
        )
        return min(1.0, max(0.0, (max_bytes - self.activation_bytes) / max(1.0, max_bytes - min_bytes)))


def plan_memory(
    config: RunConfig, model_config: ModelConfig, hardware: Hardware, max_model_len: int
) -> MemoryPlan:
    """`max_model_len` counts one prompt and one response. Raises if the run cannot fit."""
    settings, (world_size, local_world_size, gpu_bytes) = config.memory, hardware
    dtype = resolve_compute_dtype(config.model.dtype, on_gpu=gpu_bytes is not None)
    estimator = MemoryEstimator.from_model(build_trainable_model(config, model_config), dtype)
    if settings.shard_size and world_size % settings.shard_size:
        raise PointRftError(f"memory.shard_size ({settings.shard_size}) must divide the {world_size} ranks")
    node_shard_size = local_world_size if world_size % local_world_size == 0 else world_size
    shard_sizes = [settings.shard_size] if settings.shard_size else sorted({node_shard_size, world_size})
    prompt_count, sequence_count = _count_step_sequences(config, world_size)
    candidates = [
        MemoryPlan(
            estimator,
            dtype,
            shard_size,
            reshard,
            token_budget=settings.token_budget or _CPU_TOKEN_BUDGET,
            group_budget=settings.token_budget or _CPU_GROUP_BUDGET,
            cache_tokens=settings.cache_tokens or _CPU_CACHE_BYTES // estimator.kv_bytes_per_token,
            max_num_seqs=min(max(sequence_count, _VALIDATION_NUM_SEQS), config.rollout.max_batch),
            recompute=settings.recompute or 0.0,
            defer_reduce_scatter=bool(settings.defer_reduce_scatter) and world_size > 1,
            offload_optimizer=bool(settings.offload_optimizer),
        )
        for shard_size in shard_sizes
        for reshard in ([False, True] if settings.reshard is None else [settings.reshard])
    ]
    if gpu_bytes is None:
        return candidates[0]

    capacity = settings.gpu_gib * GIB if settings.gpu_gib else gpu_bytes
    candidates = [_plan_update(plan, config, capacity, max_model_len, world_size) for plan in candidates]
    if _uses_engine(config):
        step_tokens = _count_step_tokens(config, prompt_count, sequence_count, max_model_len)
        candidates = [
            _plan_generation(plan, config, capacity, max_model_len, step_tokens) for plan in candidates
        ]
    feasible = [plan for plan in candidates if _find_peak_phase(plan)[1] <= capacity]
    if not feasible:
        raise PointRftError(_describe_shortfall(candidates[-1], capacity, max_model_len))
    if world_size == 1:
        # One rank needs FSDP, and its copies, only to reshard.
        return feasible[0]
    # Gathering weights again overlaps with compute, but recomputing activations does not.
    least_sharded = [plan for plan in feasible if plan.shard_size == feasible[0].shard_size]
    return min(
        least_sharded, key=lambda plan: plan.get_recompute_fraction(plan.token_budget, plan.token_budget // 2)
    )


def plan_inference_memory(
    estimator: MemoryEstimator,
    dtype: torch.dtype,
    free_bytes: int | None,
    max_model_len: int,
    max_num_seqs: int,
) -> EngineLimits:
    """For an engine without a trainer. `free_bytes` is None on a CPU."""
    if free_bytes is None:
        cache_tokens = max(max_model_len, _CPU_CACHE_BYTES // estimator.kv_bytes_per_token)
        return EngineLimits(dtype, cache_tokens, _CPU_TOKEN_BUDGET, max_model_len, max_num_seqs)
    workspace_bytes = estimator.estimate_workspace(max(max_model_len, _MAX_TOKEN_BUDGET), max_num_seqs)
    # The buckets are freed before the first prefill needs its workspace.
    temporary_bytes = max(workspace_bytes, _estimate_bucket_bytes(estimator))
    fixed_bytes = _RUNTIME_BYTES + _SGLANG_RUNTIME_BYTES + estimator.unsharded + temporary_bytes
    if (required_bytes := fixed_bytes + max_model_len * estimator.kv_bytes_per_token) > free_bytes:
        raise PointRftError(
            f"generating needs {required_bytes / GIB:.1f} GiB on the GPU, and {free_bytes / GIB:.1f} are free"
        )
    available_tokens = int(
        ((1 - _HEADROOM_FRACTION) * free_bytes - fixed_bytes) / estimator.kv_bytes_per_token
    )
    cache_tokens = min(available_tokens, max_num_seqs * (max_model_len + _SEQUENCE_PADDING_TOKENS))
    return EngineLimits(
        dtype, max(max_model_len, cache_tokens), _MAX_TOKEN_BUDGET, max_model_len, max_num_seqs
    )


def _uses_engine(config: RunConfig) -> bool:
    return config.rft is not None or bool(config.data.val)


def _count_step_sequences(config: RunConfig, world_size: int) -> tuple[int, int]:
    """The prompts and the sequences that one engine decodes at once in a training step."""
    if not (rft := config.rft):
        return 0, 0
    prompt_count = math.ceil(rft.train.batch_size / world_size)
    sequence_count = min(prompt_count * rft.rollout.samples, rft.rollout.max_batch)
    return math.ceil(sequence_count / rft.rollout.samples), sequence_count


def _count_step_tokens(config: RunConfig, prompt_count: int, sequence_count: int, max_model_len: int) -> int:
    """The cache that a step needs if every response reaches the limit. A group shares its prompt's cache."""
    response_tokens = min(config.data.max_response_tokens, max_model_len)
    extra_tokens = _SEQUENCE_PADDING_TOKENS + 2 * (config.rollout.draft_tokens or 0)
    return prompt_count * (max_model_len - response_tokens) + sequence_count * (
        response_tokens + extra_tokens
    )


def _estimate_resident_bytes(plan: MemoryPlan, config: RunConfig) -> PhaseBytes:
    """What a rank's GPU holds in every phase."""
    rollout, estimator = config.rollout, plan.estimator
    has_sglang = _uses_engine(config) and rollout.engine != "builtin" and rollout.layout == "colocated"
    has_reference = config.rft is not None and config.rft.grpo.kl_weight > 0 and not config.lora.rank
    return {
        "runtime": _RUNTIME_BYTES + has_sglang * _SGLANG_RUNTIME_BYTES,
        "weights": estimator.stored / plan.shard_size,
        "reference weights": has_reference * estimator.unsharded / plan.shard_size,
    }


def _estimate_optimizer_bytes(plan: MemoryPlan) -> float:
    """AdamW's two moments. The first update allocates them, so a run's peak comes at step 2."""
    return 2 * plan.estimator.gradients / plan.shard_size


def _estimate_bucket_bytes(estimator: MemoryEstimator) -> float:
    """The bucket being sent, the next one, and that one's all-gather buffer."""
    return 3 * max(BUCKET_BYTES, estimator.head)


def _plan_update(
    plan: MemoryPlan, config: RunConfig, capacity: float, max_model_len: int, world_size: int
) -> MemoryPlan:
    settings, estimator = config.memory, plan.estimator
    unsharded_bytes = estimator.root + 2 * estimator.layer if plan.reshard else estimator.unsharded
    if world_size == 1 and not plan.reshard:
        # Without FSDP, a frozen weight is stored in the compute dtype and has no second copy.
        unsharded_bytes -= estimator.stored - estimator.gradients
    update = _estimate_resident_bytes(plan, config) | {
        "optimizer state": _estimate_optimizer_bytes(plan),
        "gradients": estimator.gradients / plan.shard_size,
        "unsharded weights": unsharded_bytes,
        "head and other buffers": CHUNK_BYTES + estimator.gradient_buffers + estimator.vision_weight_copies,
    }
    free_bytes = capacity - sum(update.values())
    min_fraction, max_fraction = (0, 1) if settings.recompute is None else (settings.recompute,) * 2
    defer = plan.defer_reduce_scatter
    if settings.defer_reduce_scatter is None and plan.shard_size > 1:
        min_tokens = max(settings.token_budget or _MIN_DEFERRING_TOKEN_BUDGET, max_model_len)
        required_bytes = max(
            estimator.estimate_activations(min_tokens, min_tokens // 2, min_fraction),
            estimator.estimate_activations(min_tokens, min_tokens, max_fraction),
            estimator.late_buffers,
        )
        defer = estimator.gradients + required_bytes <= free_bytes
    update["unsharded gradients"] = defer * estimator.gradients
    free_bytes -= update["unsharded gradients"]
    # Half of the tokens are image tokens in the first estimate, and all of them in the second.
    tokens_without_recompute = int(2 * free_bytes / estimator.estimate_activations(2, 1, min_fraction))
    tokens_with_recompute = int(free_bytes / estimator.estimate_activations(1, 1, max_fraction))
    token_budget = settings.token_budget or max(
        1, min(_MAX_TOKEN_BUDGET, max(tokens_without_recompute, _MIN_TOKEN_BUDGET), tokens_with_recompute)
    )
    max_tokens = max(token_budget, max_model_len)
    min_bytes = estimator.estimate_activations(max_tokens, max_tokens, max_fraction)
    max_bytes = estimator.estimate_activations(max_tokens, max_tokens, min_fraction)
    update["activations"] = max(min_bytes, estimator.late_buffers, min(free_bytes, max_bytes))
    return replace(
        plan,
        token_budget=token_budget,
        group_budget=token_budget,
        recompute=settings.recompute,
        activation_bytes=free_bytes,
        defer_reduce_scatter=defer,
        phases={"update": update},
    )


def _plan_generation(
    plan: MemoryPlan, config: RunConfig, capacity: float, max_model_len: int, step_tokens: int
) -> MemoryPlan:
    settings, rollout, estimator = config.memory, config.rollout, plan.estimator
    is_colocated, resident = rollout.layout == "colocated", _estimate_resident_bytes(plan, config)
    # SGLang verifies a full tree for every sequence. The built-in engine drafts only into idle rows.
    tree_size = 1 + (rollout.engine != "builtin") * (rollout.draft_tokens or 0)
    row_count = max(plan.max_num_seqs * tree_size, MAX_DRAFT_ROWS)
    generate = (resident if is_colocated else {"runtime": _RUNTIME_BYTES}) | {
        "engine weights": estimator.unsharded,
        "engine workspace": estimator.estimate_workspace(max(plan.token_budget, max_model_len), row_count),
    }
    free_bytes = (1 - _HEADROOM_FRACTION) * capacity - sum(generate.values())
    optimizer_bytes = _estimate_optimizer_bytes(plan)
    efficient_tokens = min(_MIN_EFFICIENT_CACHE_TOKENS, plan.max_num_seqs * max_model_len)
    offload = settings.offload_optimizer
    if offload is None:
        required_tokens = max(max_model_len, settings.cache_tokens or efficient_tokens)
        offload = (
            is_colocated and optimizer_bytes + required_tokens * estimator.kv_bytes_per_token > free_bytes
        )
    optimizer = {"optimizer state": 0 if offload else optimizer_bytes}
    if is_colocated:
        generate |= optimizer
        free_bytes -= optimizer["optimizer state"]
    planned_tokens = min(max(step_tokens, efficient_tokens), int(free_bytes / estimator.kv_bytes_per_token))
    cache_tokens = max(max_model_len, settings.cache_tokens or planned_tokens)
    generate["KV cache"] = cache_tokens * estimator.kv_bytes_per_token
    sync = resident | optimizer
    sync |= {
        "engine weights": is_colocated * estimator.unsharded,
        "buckets": _estimate_bucket_bytes(estimator),
    }
    phases = (plan.phases or {}) | {"sync": sync, "generate": generate}
    return replace(plan, cache_tokens=cache_tokens, offload_optimizer=offload, phases=phases)


def _find_peak_phase(plan: MemoryPlan) -> tuple[str, int]:
    totals = [(phase, int(sum(components.values()))) for phase, components in (plan.phases or {}).items()]
    return max(totals, key=lambda total: total[1])


def _describe_shortfall(plan: MemoryPlan, capacity: float, max_model_len: int) -> str:
    phase, required_bytes = _find_peak_phase(plan)
    components = (plan.phases or {})[phase]
    breakdown = ", ".join(f"{name} {size / GIB:.1f}" for name, size in components.items() if size)
    return (
        f"this run cannot fit: its {phase} phase needs {required_bytes / GIB:.1f} GiB on each GPU "
        f"({breakdown}), and a GPU has {capacity / GIB:.1f}. Use more GPUs, set lora.rank or "
        "model.freeze_vision=true, remove any memory.* settings, or shorten the longest sequence "
        f"({max_model_len} tokens) with prompt.max_pixels or data.max_response_tokens."
    )
