"""Layers that the vision towers of all families share."""

import torch.nn.functional as F
from torch import Tensor, nn

from pointrft_kernels import ImagePlan, Rotation, Segments, cut_patches, packed_attention, rotate

from .config import VisionConfig
from .layers import Linear


class PatchEmbedding(nn.Module):
    def __init__(self, config: VisionConfig, bias: bool) -> None:
        super().__init__()
        self.config = config
        patch_size = config.patch_config.patch_size
        kernel_size = (config.temporal_patch_size, patch_size, patch_size)
        self.proj = nn.Conv3d(3, config.hidden_size, kernel_size, stride=kernel_size, bias=bias)

    def forward(self, pixels: Tensor, plan: ImagePlan) -> Tensor:
        """From the images' flat uint8 `pixels` to (patches, hidden_size)."""
        # A still image is repeated in every frame, so the frames' weights can be summed.
        weight = self.proj.weight.sum(2).flatten(1)
        patches = cut_patches(pixels, plan, self.config.pixel_mean, self.config.pixel_std, weight.dtype)
        return F.linear(patches, weight, self.proj.bias)


class VisionAttention(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.num_heads = config.num_attention_heads
        self.qkv = Linear(config.hidden_size, 3 * config.hidden_size)
        self.proj = Linear(config.hidden_size, config.hidden_size)

    def forward(self, x: Tensor, rotation: Rotation, segments: Segments) -> Tensor:
        """`x` and the result are (patches, hidden_size)."""
        query, key, value = self.qkv(x).view(len(x), 3, self.num_heads, -1).unbind(1)
        attended = packed_attention(*rotate(query, key, rotation), value, segments, causal=False)
        output: Tensor = self.proj(attended.flatten(1))
        return output
