"""Triton ops for packed vision-language batches, each with a PyTorch reference. See docs/kernels.md."""

from ._decoding import Drafter
from .activation import swiglu
from .attention import get_attention_backend, packed_attention
from .backend import references, uses_triton
from .decode import decode_attention
from .decode_plan import BlockTables, DecodePlan, TaskLayout, plan_decode
from .gather import gather_rows
from .head import HeadOutput, cross_entropy, policy_loss, score_tokens
from .kv_cache import SharedCache, move_cache_slots, rotate_and_cache
from .linear import fused_linear
from .norm import QueryKeyNorm, add_rms_norm, rms_norm
from .objective import PolicyTerms, TokenStats, group_advantages
from .patches import cut_patches
from .plan import ImagePlan, PatchConfig, PromptGroup, RowMap, Segments, TextPlan, plan_batch
from .rotary import Rotation, mrope_rotation, rotate, vision_rotation
from .sampling import sample_tokens

__all__ = [
    "BlockTables",
    "DecodePlan",
    "Drafter",
    "HeadOutput",
    "ImagePlan",
    "PatchConfig",
    "PolicyTerms",
    "PromptGroup",
    "QueryKeyNorm",
    "Rotation",
    "RowMap",
    "Segments",
    "SharedCache",
    "TaskLayout",
    "TextPlan",
    "TokenStats",
    "add_rms_norm",
    "cross_entropy",
    "cut_patches",
    "decode_attention",
    "fused_linear",
    "gather_rows",
    "get_attention_backend",
    "group_advantages",
    "move_cache_slots",
    "mrope_rotation",
    "packed_attention",
    "plan_batch",
    "plan_decode",
    "policy_loss",
    "references",
    "rms_norm",
    "rotate",
    "rotate_and_cache",
    "sample_tokens",
    "score_tokens",
    "swiglu",
    "uses_triton",
    "vision_rotation",
]
