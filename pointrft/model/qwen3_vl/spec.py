"""Qwen3-VL's `ModelSpec`."""

import math
from typing import Any

from torch import nn

from pointrft.grounding.frames import Frame
from pointrft.model.config import ModelConfig, TextConfig
from pointrft.model.parsing import check_supported_settings, get_common_text_fields, get_common_vision_fields
from pointrft.model.spec import ModelSpec, VisionMemoryTerms
from pointrft.model.weights import get_nested_name
from pointrft_kernels import PatchConfig

from .vision import DeepStackVisionConfig, VisionTower


class Qwen3VLSpec(ModelSpec):
    model_type = "qwen3_vl"
    display_name = "dense Qwen3-VL"
    default_frame = Frame.NORMALIZED_1000
    processor_class = "Qwen3VLProcessor"

    def parse_config(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> ModelConfig:
        from transformers import Qwen3VLConfig

        parsed = Qwen3VLConfig(**config)
        text, vision = parsed.text_config, parsed.vision_config
        is_unsupported = {
            "attention_bias": text.attention_bias,
            "mrope_interleaved": not text.rope_parameters.get("mrope_interleaved", True),
            "vision_config.hidden_act": vision.hidden_act != "gelu_pytorch_tanh",
        }
        check_supported_settings(parsed, preprocessor, is_unsupported)
        return ModelConfig(
            self,
            TextConfig(
                **get_common_text_fields(parsed),
                head_dim=text.head_dim,
                mrope_sections=tuple(text.rope_parameters.get("mrope_section", (24, 20, 20))),
                mrope_interleaved=True,
                qkv_bias=False,
                qk_norm=True,
            ),
            DeepStackVisionConfig(
                **get_common_vision_fields(parsed, preprocessor),
                patch_config=PatchConfig(vision.patch_size, vision.spatial_merge_size, window_size=0),
                position_grid_size=math.isqrt(vision.num_position_embeddings),
                deepstack_layers=tuple(vision.deepstack_visual_indexes),
            ),
        )

    def build_vision_tower(self, config: ModelConfig) -> nn.Module:
        assert isinstance(config.vision, DeepStackVisionConfig)
        return VisionTower(config.vision, config.text.hidden_size)

    def get_vision_memory_terms(self, config: ModelConfig) -> VisionMemoryTerms:
        vision = config.vision
        assert isinstance(vision, DeepStackVisionConfig)
        # A merger saves the inputs of its norm, its two linear layers and its GELU.
        merger_activations = 4 * vision.hidden_size * (1 + len(vision.deepstack_layers))
        return VisionMemoryTerms(
            block_activations=9 * vision.hidden_size + 2 * vision.intermediate_size,
            other_activations=merger_activations + 3 * vision.patch_config.patch_size**2,
            weight_copies=0,
        )

    def get_checkpoint_name(self, parameter_name: str) -> str:
        return get_nested_name(parameter_name)
