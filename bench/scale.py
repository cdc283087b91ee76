"""A projection, not a measurement: a 7B step on many GPUs, from counted work at stated rates."""

import math
from typing import Any, NamedTuple

import torch

from pointrft.memory.estimator import MemoryEstimator
from pointrft.model.vlm import VisionLanguageModel
from pointrft.synthetic.random_model import QWEN_7B, write_settings
from pointrft.synthetic.tokenizer import write_tokenizer

from .flops import FlopCounter
from .timing import BenchmarkResult
from .workload import GroupShape, Workload


class GpuRates(NamedTuple):
    """Assumed, per second: half the bf16 peak, 70% of the memory bandwidth, and all-gather bus rates."""

    flops: float
    memory_bytes: float
    intra_node_bytes: float
    inter_node_bytes: float


class Scenario(NamedTuple):
    rates: GpuRates
    gpu_count: int
    prompt_count: int
    shape: GroupShape
    decode_steps: float  # of the slowest engine
    is_easyr1: bool = False


A100 = GpuRates(0.5 * 312e12, 0.7 * 2.04e12, 230e9, 20e9)
H100 = GpuRates(0.5 * 989e12, 0.7 * 3.35e12, 360e9, 40e9)
_GPUS_PER_NODE, _TOKEN_BUDGET = 8, 4096
# Point-CoT's ChartQA traces: their mean length, and the longest of a step's 280.
_CHARTQA, _CHARTQA_LONGEST = GroupShape(response_tokens=179), 1200
# What `drafts` gives on those traces at least.
_DRAFT_GAIN = 3.3
# EasyR1 publishes its time but not its lengths, so these are assumed.
_GEOMETRY3K = GroupShape(image_grid=(18, 20), text_tokens=100, response_tokens=400)
_EASYR1_PUBLISHED_SECONDS = 120.0
_SCENARIOS = {
    "8 A100, 56 prompts": Scenario(A100, 8, 56, _CHARTQA, _CHARTQA_LONGEST),
    "8 A100, 56 prompts, drafts": Scenario(A100, 8, 56, _CHARTQA, _CHARTQA_LONGEST / _DRAFT_GAIN),
    "8 A100, 56 prompts, EasyR1": Scenario(A100, 8, 56, _CHARTQA, _CHARTQA_LONGEST, is_easyr1=True),
    "8 A100, 512 prompts": Scenario(A100, 8, 512, _CHARTQA, _CHARTQA_LONGEST),
    "64 A100, 512 prompts": Scenario(A100, 64, 512, _CHARTQA, _CHARTQA_LONGEST),
    "8 H100, Geometry3k": Scenario(H100, 8, 512, _GEOMETRY3K, 2048),
    "8 H100, Geometry3k, EasyR1": Scenario(H100, 8, 512, _GEOMETRY3K, 2048, is_easyr1=True),
}


def project_step(sizes: MemoryEstimator, scenario: Scenario) -> dict[str, float]:
    """Seconds by phase, with all groups live."""
    rates, gpu_count, prompt_count, shape, decode_steps, is_easyr1 = scenario
    counter, group_count = FlopCounter(sizes.model_config), math.ceil(prompt_count / gpu_count)
    prompt_length, length = shape.image_tokens + shape.text_tokens, shape.response_tokens

    def compute_forward_seconds(*response_lengths: int) -> float:
        return sum(counter.count_forward(shape.image_grid, prompt_length, response_lengths)) / rates.flops

    weight_bytes = sizes.layer * sizes.model_config.text.num_hidden_layers + sizes.head
    token_count = group_count * shape.samples * length
    cache_bytes = token_count * (prompt_length + length / 2) * sizes.kv_bytes_per_token
    decode = max(
        (decode_steps * weight_bytes + cache_bytes) / rates.memory_bytes,
        token_count * weight_bytes / rates.flops,
    )
    if is_easyr1:
        # Per response: the old policy, the reference, forward, recomputation, and a backward pass of two.
        compute, communication = 6 * group_count * shape.samples * compute_forward_seconds(length), 0.0
    else:
        compute = 3 * group_count * compute_forward_seconds(*[length] * shape.samples)
        micro_batch_count = math.ceil((group_count * prompt_length + token_count) / _TOKEN_BUDGET)
        communication = (sizes.unsharded + micro_batch_count * sizes.gradients) / rates.intra_node_bytes
    shard_bytes = sizes.gradients / _GPUS_PER_NODE
    all_reduce = (gpu_count > _GPUS_PER_NODE) * 2 * shard_bytes / rates.inter_node_bytes
    phases = {
        "sync": sizes.unsharded / rates.intra_node_bytes + 4 * sizes.unsharded / rates.memory_bytes,
        "prefill": group_count * compute_forward_seconds(1),
        "decode": decode,
        # Reductions within a node overlap the compute. AdamW reads four fp32 copies and writes three.
        "update": max(compute, communication) + all_reduce + 7 * shard_bytes / rates.memory_bytes,
    }
    return phases | {"step": sum(phases.values())}


def benchmark_scale(workload: Workload) -> BenchmarkResult:
    write_tokenizer(directory := workload.scratch_directory / "7b-shapes")
    model = VisionLanguageModel.build_on_meta(write_settings(directory, QWEN_7B).model_config)
    sizes = MemoryEstimator.from_model(model, torch.bfloat16)
    metrics: dict[str, Any] = {
        "kind": "a projection, not a measurement",
        "seconds": {label: project_step(sizes, scenario) for label, scenario in _SCENARIOS.items()},
        "easyr1_published_seconds": _EASYR1_PUBLISHED_SECONDS,
    }
    return BenchmarkResult({}, {}, metrics)
