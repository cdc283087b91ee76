"""Qwen3-VL's vision tower: learned positions, full attention in each block, and DeepStack features."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pointrft.model.config import VisionConfig
from pointrft.model.layers import Linear, run_residual_block
from pointrft.model.vision import PatchEmbedding, VisionAttention
from pointrft_kernels import ImagePlan, Rotation, Segments, vision_rotation

_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class DeepStackVisionConfig(VisionConfig):
    position_grid_size: int  # learned positions along each side
    deepstack_layers: tuple[int, ...]  # the blocks whose outputs also go to the text model


class InterpolatedPositionEmbedding(nn.Module):
    """A square grid of learned positions, resampled bilinearly to each image with aligned corners."""

    def __init__(self, grid_size: int, hidden_size: int) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.weight = nn.Parameter(torch.empty(grid_size**2, hidden_size))

    def forward(self, plan: ImagePlan) -> Tensor:
        """Returns (patches, hidden_size). The number of ops does not depend on the number of images."""
        positions, cu_seqlens, max_index = plan.positions, plan.images.cu_seqlens_q, self.grid_size - 1
        patch_indices = torch.arange(positions.shape[1], dtype=cu_seqlens.dtype, device=positions.device)
        # An image's last patch is its bottom-right one, so it has the largest row and column.
        last_patch_indices = cu_seqlens[torch.searchsorted(cu_seqlens, patch_indices, right=True)] - 1
        coordinates = positions * max_index / positions[:, last_patch_indices].clamp(min=1)
        lower = coordinates.long()
        fractions = coordinates - lower
        # Each of these four is (patches, 2), for the two neighbors along one axis.
        rows, columns = torch.stack([lower, (lower + 1).clamp(max=max_index)], 2)
        row_weights, column_weights = torch.stack([1 - fractions, fractions], 2)
        indices = (rows[:, :, None] * self.grid_size + columns[:, None]).flatten(1)
        weights = (row_weights[:, :, None] * column_weights[:, None]).flatten(1)
        # In fp32, because a learned position's gradient is a sum over many patches.
        embeddings = F.embedding_bag(indices, self.weight.float(), mode="sum", per_sample_weights=weights)
        return embeddings.to(self.weight.dtype)


class VisionMlp(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.linear_fc1 = Linear(config.hidden_size, config.intermediate_size)
        self.linear_fc2 = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        """`x` and the result are (patches, hidden_size)."""
        output: Tensor = self.linear_fc2(F.gelu(self.linear_fc1(x), approximate="tanh"))
        return output


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.hidden_size, _NORM_EPS)
        self.norm2 = nn.LayerNorm(config.hidden_size, _NORM_EPS)
        self.attn = VisionAttention(config)
        self.mlp = VisionMlp(config)

    def forward(
        self, hidden: Tensor, residual: Tensor | None, rotation: Rotation, segments: Segments, recompute: bool
    ) -> tuple[Tensor, Tensor]:
        """The block's input and output are each `hidden + residual`, of shape (patches, hidden_size)."""

        def run_block(hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            total = hidden if residual is None else hidden + residual
            total = total + self.attn(self.norm1(total), rotation, segments)
            return self.mlp(self.norm2(total)), total

        return run_residual_block(run_block, hidden, residual, recompute)


class PatchMerger(nn.Module):
    def __init__(self, config: VisionConfig, output_size: int, norm_after_merge: bool) -> None:
        super().__init__()
        self.merged_size = config.hidden_size * config.patch_config.merge_size**2
        self.norm_size = self.merged_size if norm_after_merge else config.hidden_size
        self.norm = nn.LayerNorm(self.norm_size, _NORM_EPS)
        self.linear_fc1 = Linear(self.merged_size, self.merged_size)
        self.linear_fc2 = Linear(self.merged_size, output_size)

    def forward(self, x: Tensor) -> Tensor:
        """From (patches, hidden_size) to (image tokens, output_size)."""
        merged = self.norm(x.view(-1, self.norm_size)).view(-1, self.merged_size)
        features: Tensor = self.linear_fc2(F.gelu(self.linear_fc1(merged)))
        return features


class VisionTower(nn.Module):
    def __init__(self, config: DeepStackVisionConfig, output_size: int) -> None:
        super().__init__()
        self.config = config
        self.patch_embed = PatchEmbedding(config, bias=True)
        self.pos_embed = InterpolatedPositionEmbedding(config.position_grid_size, config.hidden_size)
        self.blocks = nn.ModuleList(VisionBlock(config) for _ in range(config.num_hidden_layers))
        self.merger = PatchMerger(config, output_size, norm_after_merge=False)
        self.deepstack_merger_list = nn.ModuleList(
            PatchMerger(config, output_size, norm_after_merge=True) for _ in config.deepstack_layers
        )

    def forward(self, pixels: Tensor, plan: ImagePlan, recompute_fraction: float) -> list[Tensor]:
        """From the images' flat uint8 `pixels` to the final features, then those of each DeepStack layer.

        Each result is (image tokens, output_size).
        """
        config = self.config
        head_dim = config.hidden_size // config.num_attention_heads
        rotation = vision_rotation(plan.positions, head_dim, config.rope_theta)
        hidden, residual = self.patch_embed(pixels, plan) + self.pos_embed(plan), None
        deepstack_features = []
        for index, block in enumerate(self.blocks):
            recompute = index < recompute_fraction * config.num_hidden_layers
            hidden, residual = block(hidden, residual, rotation, plan.images, recompute)
            if index in config.deepstack_layers:
                # The next block takes the sum too, so that it is computed and saved once.
                hidden, residual = hidden + residual, None
                merger = self.deepstack_merger_list[config.deepstack_layers.index(index)]
                deepstack_features.append(merger(hidden))
        return [self.merger(hidden if residual is None else hidden + residual), *deepstack_features]
