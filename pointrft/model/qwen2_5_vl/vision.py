"""Qwen2.5-VL's vision tower. Patches stay in window order from the image to the merged features."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pointrft.model.config import VisionConfig
from pointrft.model.layers import GatedMlp, RmsNorm, run_residual_block
from pointrft.model.vision import PatchEmbedding, VisionAttention
from pointrft_kernels import ImagePlan, Rotation, Segments, fused_linear, uses_triton, vision_rotation

_NORM_EPS = 1e-6
# In elements. cuBLAS uses its fastest bf16 kernels only when every row is a multiple of 16 bytes.
_ALIGNMENT = 8


@dataclass(frozen=True, kw_only=True)
class WindowedVisionConfig(VisionConfig):
    full_attention_layers: tuple[int, ...]


class PaddedGatedMlp(GatedMlp):
    """Pads the intermediate size of 3420 with zeros on a GPU, which changes no result."""

    def forward(self, x: Tensor) -> Tensor:
        """`x` and the result are (patches, hidden_size)."""
        padding = -self.down_proj.in_features % _ALIGNMENT
        if not (padding and uses_triton(x)):
            return super().forward(x)

        def concatenate_padded(gate: Tensor, up: Tensor) -> Tensor:
            zeros = gate.new_zeros(padding, *gate.shape[1:])
            return torch.cat([gate, zeros, up, zeros])

        weight = concatenate_padded(self.gate_proj.weight, self.up_proj.weight)
        gate_up = fused_linear(x, [weight], [concatenate_padded(self.gate_proj.bias, self.up_proj.bias)])
        down_weight = F.pad(self.down_proj.weight, (0, padding))
        return fused_linear(gate_up, [down_weight], [self.down_proj.bias], swiglu_input=True)


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.norm1 = RmsNorm(config.hidden_size, _NORM_EPS)
        self.norm2 = RmsNorm(config.hidden_size, _NORM_EPS)
        self.attn = VisionAttention(config)
        self.mlp = PaddedGatedMlp(config.hidden_size, config.intermediate_size, bias=True)

    def forward(
        self, hidden: Tensor, residual: Tensor | None, rotation: Rotation, segments: Segments, recompute: bool
    ) -> tuple[Tensor, Tensor]:
        """The block's input and output are each `hidden + residual`, of shape (patches, hidden_size)."""

        def run_block(hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            hidden, residual = self.norm1(hidden, residual)
            hidden, total = self.norm2(self.attn(hidden, rotation, segments), residual)
            return self.mlp(hidden), total

        return run_residual_block(run_block, hidden, residual, recompute)


class PatchMerger(nn.Module):
    def __init__(self, config: VisionConfig, output_size: int) -> None:
        super().__init__()
        self.merged_size = config.hidden_size * config.patch_config.merge_size**2
        self.ln_q = RmsNorm(config.hidden_size, _NORM_EPS)
        self.mlp = nn.Sequential(
            nn.Linear(self.merged_size, self.merged_size), nn.GELU(), nn.Linear(self.merged_size, output_size)
        )

    def forward(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        """From (patches, hidden_size) to (image tokens, output_size)."""
        features: Tensor = self.mlp(self.ln_q(hidden, residual)[0].view(-1, self.merged_size))
        return features


class VisionTower(nn.Module):
    def __init__(self, config: WindowedVisionConfig, output_size: int) -> None:
        super().__init__()
        self.config = config
        self.patch_embed = PatchEmbedding(config, bias=False)
        self.blocks = nn.ModuleList(VisionBlock(config) for _ in range(config.num_hidden_layers))
        self.merger = PatchMerger(config, output_size)

    def forward(self, pixels: Tensor, plan: ImagePlan, recompute_fraction: float) -> list[Tensor]:
        """From the images' flat uint8 `pixels` to one tensor of shape (image tokens, output_size)."""
        config = self.config
        head_dim = config.hidden_size // config.num_attention_heads
        rotation = vision_rotation(plan.positions, head_dim, config.rope_theta)
        hidden, residual = self.patch_embed(pixels, plan), None
        for index, block in enumerate(self.blocks):
            segments = plan.images if index in config.full_attention_layers else plan.windows
            recompute = index < recompute_fraction * config.num_hidden_layers
            hidden, residual = block(hidden, residual, rotation, segments, recompute)
        return [self.merger(hidden, residual)]
