"""How many bytes a model's parts take, counted from its shapes."""

from dataclasses import dataclass
from typing import Self

import torch

from pointrft.config import RunConfig
from pointrft.model.config import ModelConfig
from pointrft.model.lora import add_adapters
from pointrft.model.spec import VisionMemoryTerms
from pointrft.model.vlm import VisionLanguageModel

_FP32_BYTES = 4


def build_trainable_model(config: RunConfig, model_config: ModelConfig) -> VisionLanguageModel:
    """On the meta device. The parameters that the run trains, and only those, require gradients."""
    model = VisionLanguageModel.build_on_meta(model_config)
    if config.lora.rank:
        add_adapters(model, config.lora.rank, config.lora.scale)
    elif config.model.freeze_vision:
        model.freeze_vision_tower()
    return model


@dataclass(frozen=True)
class MemoryEstimator:
    """All sizes are in bytes, for the whole model before sharding."""

    model_config: ModelConfig
    element_size: int  # of the compute dtype
    trains_vision: bool
    stored: int  # fp32 master weights, and frozen weights in the compute dtype
    gradients: int
    unsharded: int  # all parameters in the compute dtype, as are the next three
    root: int  # the parameters outside all layers
    layer: int
    head: int
    gradient_buffers: int  # at the peak of the activations
    late_buffers: int  # in addition, once the activations are freed
    image_cost: float  # the vision tower's FLOPs per image token, over the text model's per token

    @classmethod
    def from_model(cls, model: VisionLanguageModel, dtype: torch.dtype) -> Self:
        config, element_size = model.model_config, dtype.itemsize
        counts, trainable = model.count_parameters(), model.count_parameters(trainable_only=True)
        layer_count, trains_vision = config.text.num_hidden_layers, trainable.vision_blocks > 0
        trainable_root = trainable.total - trainable.text_layers - trainable.vision_blocks
        # A frozen tower has no backward pass, which would cost twice the forward one.
        vision_cost = (
            counts.vision_blocks * config.vision.patch_config.merge_size**2 / (1 if trains_vision else 3)
        )
        return cls(
            config,
            element_size,
            trains_vision,
            stored=_FP32_BYTES * trainable.total + element_size * (counts.total - trainable.total),
            gradients=_FP32_BYTES * trainable.total,
            unsharded=element_size * counts.total,
            root=element_size * (counts.total - counts.text_layers - counts.vision_blocks),
            layer=element_size * counts.text_layers // layer_count,
            head=element_size * counts.head,
            # A gradient is held in the compute dtype, and in fp32 while it is summed or reduced.
            gradient_buffers=(element_size + _FP32_BYTES)
            * (trainable.head + trainable.text_layers // layer_count),
            late_buffers=(element_size + _FP32_BYTES) * (trainable_root - trainable.head),
            image_cost=vision_cost / counts.text_layers,
        )

    @property
    def kv_bytes_per_token(self) -> int:
        """One token in the KV cache."""
        text = self.model_config.text
        return 2 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim * self.element_size

    @property
    def vision_weight_copies(self) -> int:
        """Copies of the vision tower's weights that the backward pass reads."""
        return self.trains_vision * self._vision_terms.weight_copies * self.element_size

    def estimate_activations(
        self, token_count: int, image_token_count: int, recompute_fraction: float
    ) -> float:
        """What the forward pass saves for the backward pass, plus the temporaries of one layer."""
        text, vision, terms = self.model_config.text, self.model_config.vision, self._vision_terms

        def count_saved(layer_count: int, hidden_size: int, layer_activations: int) -> float:
            return layer_count * (
                recompute_fraction * hidden_size + (1 - recompute_fraction) * layer_activations
            )

        patch_count = image_token_count * vision.patch_config.merge_size**2
        text_saved = token_count * count_saved(
            text.num_hidden_layers, text.hidden_size, self._text_activations
        )
        vision_saved = count_saved(vision.num_hidden_layers, vision.hidden_size, terms.block_activations)
        vision_saved = self.trains_vision * patch_count * (vision_saved + terms.other_activations)
        # The vision tower runs before the text's activations exist, and again after they are freed.
        peak = max(text_saved + token_count * self._text_temporaries, patch_count * self._vision_temporaries)
        return self.element_size * (vision_saved + peak)

    def estimate_workspace(self, prefill_tokens: int, row_count: int) -> float:
        """An engine's largest temporaries: one layer of a prefill, or a few fp32 copies of the logits."""
        patches_per_token = self.model_config.vision.patch_config.merge_size**2
        token_elements = max(self._text_temporaries, patches_per_token * self._vision_temporaries) / 2
        logits_bytes = _FP32_BYTES * row_count * self.model_config.text.vocab_size
        return max(self.element_size * prefill_tokens * token_elements, 4 * logits_bytes)

    @property
    def _text_activations(self) -> int:
        """Elements saved per token and layer. Keys and values count three times, for a prompt's copies."""
        text = self.model_config.text
        query_size, key_size = (
            n * text.head_dim for n in (text.num_attention_heads, text.num_key_value_heads)
        )
        attention = 2 * query_size + 3 * 2 * key_size + text.qk_norm * (query_size + key_size)
        return 4 * text.hidden_size + attention + 2 * text.intermediate_size

    @property
    def _text_temporaries(self) -> int:
        """Elements per token in a recomputed layer's backward pass: activations, gradients and SwiGLU."""
        return 2 * (self._text_activations + self.model_config.text.intermediate_size)

    @property
    def _vision_temporaries(self) -> int:
        return 2 * (self._vision_terms.block_activations + self.model_config.vision.intermediate_size)

    @property
    def _vision_terms(self) -> VisionMemoryTerms:
        return self.model_config.spec.get_vision_memory_terms(self.model_config)
