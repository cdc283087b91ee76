"""The parts of transformers' configs that all families name alike."""

from collections.abc import Mapping
from typing import Any

from .config import CLIP_MEAN, CLIP_STD


def check_supported_settings(
    config: Any, preprocessor: Mapping[str, Any], is_unsupported: Mapping[str, object]
) -> None:
    """Raises ValueError for a setting that the layers would ignore. `is_unsupported` adds the family's."""
    text = config.text_config
    is_unsupported = {
        "rope_scaling": text.rope_parameters["rope_type"] != "default",
        "hidden_act": text.hidden_act != "silu",
        "attention_dropout": text.attention_dropout,
        "quantization_config": getattr(config, "quantization_config", None),
        "do_normalize": not preprocessor.get("do_normalize", True),
        "do_rescale": not preprocessor.get("do_rescale", True),
        **is_unsupported,
    }
    if names := [name for name, value in is_unsupported.items() if value]:
        raise ValueError(f"the model's setting of {', '.join(names)} is not supported")


def get_common_text_fields(config: Any) -> dict[str, Any]:
    """Keyword arguments of `TextConfig`."""
    text = config.text_config
    return {
        "vocab_size": text.vocab_size,
        "hidden_size": text.hidden_size,
        "intermediate_size": text.intermediate_size,
        "num_hidden_layers": text.num_hidden_layers,
        "num_attention_heads": text.num_attention_heads,
        "num_key_value_heads": text.num_key_value_heads,
        "rms_norm_eps": text.rms_norm_eps,
        "rope_theta": text.rope_parameters["rope_theta"],
        "tie_word_embeddings": config.tie_word_embeddings,
    }


def get_common_vision_fields(config: Any, preprocessor: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments of `VisionConfig`."""
    vision = config.vision_config
    return {
        "hidden_size": vision.hidden_size,
        "intermediate_size": vision.intermediate_size,
        "num_hidden_layers": vision.depth,
        "num_attention_heads": vision.num_heads,
        "rope_theta": vision.rope_parameters["rope_theta"],
        "temporal_patch_size": vision.temporal_patch_size,
        # The defaults are those of Qwen2VLImageProcessor, which both families use.
        "pixel_mean": tuple(preprocessor.get("image_mean", CLIP_MEAN)),
        "pixel_std": tuple(preprocessor.get("image_std", CLIP_STD)),
    }
