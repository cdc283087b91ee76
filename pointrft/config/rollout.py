"""The `rollout.*` and `memory.*` settings."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from .base import Fraction, Section


class MemorySettings(Section):
    """The memory plan chooses each value that is left unset."""

    token_budget: PositiveInt | None = Field(
        default=None, description="Tokens in a micro-batch. On a CPU it is 2,048, or 8,192 for a single group"
    )
    recompute: Fraction | None = Field(
        default=None, description="The fraction of layers whose activations are recomputed, from 0 to 1"
    )
    shard_size: PositiveInt | None = Field(default=None, description="Ranks that share one copy of the model")
    reshard: bool | None = Field(default=None, description="Frees each layer's gathered weights after use")
    defer_reduce_scatter: bool | None = Field(
        default=None,
        description="Keeps unsharded fp32 gradients, and reduces them once an update, not once a micro-batch",
    )
    offload_optimizer: bool | None = Field(
        default=None, description="Moves AdamW's state to the host during generation"
    )
    cache_tokens: PositiveInt | None = Field(
        default=None, description="The capacity of each inference engine's KV cache, in tokens"
    )
    gpu_gib: PositiveFloat | None = Field(
        default=None, description="Plans for this many GiB on each GPU, instead of the GPU's own size"
    )


class EngineSettings(Section):
    engine: Literal["auto", "builtin", "sglang"] = Field(
        default="auto", description="`builtin` or `sglang`. `auto` is SGLang on a GPU if it is installed"
    )
    layout: Literal["colocated", "separate"] = Field(
        default="colocated", description="`separate` gives each SGLang engine [its own GPU](gpu.md#sglang)"
    )
    max_batch: PositiveInt = Field(
        default=512, description="The maximum number of responses that one engine decodes at once"
    )
    timeout: PositiveFloat = Field(default=900.0, description="Seconds for one call to an SGLang engine")
    draft_tokens: NonNegativeInt | None = Field(
        default=None,
        description="The maximum number of draft tokens for one sequence in a step; 0 turns drafts off. "
        "Unset, they are on for the built-in engine and [off for SGLang](gpu.md#n-gram-drafts)",
    )


class RolloutSettings(EngineSettings):
    samples: int = Field(default=5, ge=2, description="Responses for each prompt, at least 2")
    temperature: PositiveFloat = Field(
        default=1.0,
        description="There is no top-k or top-p, and the model's `generation_config.json` is not used",
    )
    max_gap: PositiveFloat | None = Field(
        default=None,
        description="The largest [log-prob gap](training.md#guards) allowed: 0.1 in bf16, 0.001 in fp32",
    )
