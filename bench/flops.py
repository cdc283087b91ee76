"""The FLOPs of a forward pass, counted from shapes. A multiplication and its addition count as two."""

from collections.abc import Sequence
from typing import NamedTuple

from pointrft.data.records import Group
from pointrft.model.config import ModelConfig
from pointrft.model.vlm import VisionLanguageModel


class Flops(NamedTuple):
    matmuls: float
    attention: float  # over the pairs that the mask allows


class FlopCounter:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        shapes = VisionLanguageModel.build_on_meta(config).get_weight_shapes()

        def count_weights(*name_parts: str) -> int:
            """Each weight of a matrix is one multiplication for each row that it reads."""
            matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
            return sum(
                shape.numel() for name, shape in matrices.items() if any(p in name for p in name_parts)
            )

        self._layer_weights = count_weights("model.layers.0.")
        self._qkv_weights = count_weights(*(f"model.layers.0.self_attn.{x}_proj" for x in "qkv"))
        self._block_weights = count_weights("visual.blocks.")
        self._merger_weights = count_weights("merger")

    def count_forward(
        self, grid: tuple[int, int], prompt_length: int, response_lengths: Sequence[int]
    ) -> Flops:
        """One packed group. `grid` is the image's size in tokens, which `prompt_length` includes."""
        text, vision = self._config.text, self._config.vision
        patch_size, merge_size, window_size = vision.patch_config
        image_tokens, target_count = grid[0] * grid[1], sum(response_lengths)
        row_count, patch_count = (
            prompt_length + target_count - len(response_lengths),
            image_tokens * merge_size**2,
        )

        products = row_count * text.num_hidden_layers * self._layer_weights
        # After its attention, the last layer keeps only the rows that predict a target.
        products += (target_count - row_count) * (self._layer_weights - self._qkv_weights)
        products += target_count * text.hidden_size * text.vocab_size
        products += patch_count * (self._block_weights + 3 * patch_size**2 * vision.hidden_size)
        products += image_tokens * self._merger_weights

        text_pairs = prompt_length * (prompt_length + 1) / 2
        text_pairs += sum((length - 1) * (prompt_length + length / 2) for length in response_lengths)
        window = window_size or max(grid)
        heights, widths = ([min(window, side - start) for start in range(0, side, window)] for side in grid)
        window_pairs = sum((height * width * merge_size**2) ** 2 for height in heights for width in widths)
        full_count = len(getattr(vision, "full_attention_layers", ()))
        vision_pairs = full_count * patch_count**2 + (vision.num_hidden_layers - full_count) * window_pairs
        text_size = text.num_hidden_layers * text.num_attention_heads * text.head_dim
        return Flops(2 * products, 4 * (text_pairs * text_size + vision_pairs * vision.hidden_size))


def count_training_flops(config: ModelConfig, groups: Sequence[Group]) -> float:
    """The backward pass counts as twice the forward one. Recomputation is not counted."""
    counter, total = FlopCounter(config), 0.0
    for group in groups:
        width, height = (
            side // config.vision.patch_config.pixels_per_token for side in group.prompt.images[0].size
        )
        lengths = [len(response.token_ids) for response in group.responses]
        total += 3 * sum(counter.count_forward((height, width), len(group.prompt.token_ids), lengths))
    return total
