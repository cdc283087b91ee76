"""Qwen2.5-VL's `ModelSpec`."""

from typing import Any

from torch import nn

from pointrft.grounding.frames import Frame
from pointrft.model.config import ModelConfig, TextConfig
from pointrft.model.parsing import check_supported_settings, get_common_text_fields, get_common_vision_fields
from pointrft.model.spec import ModelSpec, VisionMemoryTerms
from pointrft_kernels import PatchConfig

from .vision import VisionTower, WindowedVisionConfig


class Qwen25VLSpec(ModelSpec):
    model_type = "qwen2_5_vl"
    display_name = "Qwen2.5-VL"
    default_frame = Frame.RESIZED
    processor_class = "Qwen2_5_VLProcessor"

    def parse_config(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> ModelConfig:
        from transformers import Qwen2_5_VLConfig

        parsed = Qwen2_5_VLConfig(**config)
        text, vision = parsed.text_config, parsed.vision_config
        is_unsupported = {
            "use_sliding_window": text.use_sliding_window,
            "vision_config.hidden_act": vision.hidden_act != "silu",
        }
        check_supported_settings(parsed, preprocessor, is_unsupported)
        window_size = vision.window_size // (vision.patch_size * vision.spatial_merge_size)
        return ModelConfig(
            self,
            TextConfig(
                **get_common_text_fields(parsed),
                head_dim=text.hidden_size // text.num_attention_heads,
                mrope_sections=tuple(text.rope_parameters.get("mrope_section", (16, 24, 24))),
                mrope_interleaved=False,
                qkv_bias=True,
                qk_norm=False,
            ),
            WindowedVisionConfig(
                **get_common_vision_fields(parsed, preprocessor),
                patch_config=PatchConfig(vision.patch_size, vision.spatial_merge_size, window_size),
                full_attention_layers=tuple(vision.fullatt_block_indexes),
            ),
        )

    def build_vision_tower(self, config: ModelConfig) -> nn.Module:
        assert isinstance(config.vision, WindowedVisionConfig)
        return VisionTower(config.vision, config.text.hidden_size)

    def get_vision_memory_terms(self, config: ModelConfig) -> VisionMemoryTerms:
        vision = config.vision
        return VisionMemoryTerms(
            block_activations=9 * vision.hidden_size + 2 * vision.intermediate_size,
            other_activations=5 * vision.hidden_size,
            # The MLP's weights, padded to an aligned size.
            weight_copies=vision.num_hidden_layers * 3 * vision.hidden_size * vision.intermediate_size,
        )
