"""The hyperparameters of a vision-language model. A family's `ModelSpec` parses them from config.json."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from pointrft_kernels import PatchConfig

if TYPE_CHECKING:
    from .spec import ModelSpec

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    mrope_sections: tuple[int, ...]
    mrope_interleaved: bool
    qkv_bias: bool
    qk_norm: bool
    tie_word_embeddings: bool


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """What all vision towers have. A family's subclass adds the rest."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    rope_theta: float
    patch_config: PatchConfig
    temporal_patch_size: int
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]


@dataclass(frozen=True)
class ModelConfig:
    spec: "ModelSpec"
    text: TextConfig
    vision: VisionConfig


def resolve_compute_dtype(name: str, on_gpu: bool) -> torch.dtype:
    """The dtype for the value `name` of the `model.dtype` setting."""
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and on_gpu) else torch.float32
