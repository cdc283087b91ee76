"""Model directories of any size with random weights, for the demo, the benchmarks and the tests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from pointrft.model.config import CLIP_MEAN, CLIP_STD
from pointrft.model.files import DEFAULT_MAX_PIXELS, PretrainedModelFiles
from pointrft.model.registry import get_model_spec
from pointrft.model.vlm import VisionLanguageModel
from pointrft.utils.json_files import Record, write_json


@dataclass(frozen=True)
class ModelSizes:
    hidden_size: int = 96
    intermediate_size: int = 256
    num_hidden_layers: int = 3
    num_attention_heads: int = 6
    num_key_value_heads: int = 2
    vision_hidden_size: int = 64
    vision_intermediate_size: int = 128
    vision_depth: int = 2
    vision_num_heads: int = 4
    full_attention_every: int = 2  # Qwen2.5-VL only
    tie_word_embeddings: bool = True
    vocab_size: int | None = None  # None: the tokenizer's, rounded up
    rope_theta: float = 1e6
    model_type: str = "qwen2_5_vl"
    # The rest is for Qwen3-VL only.
    head_dim: int | None = None  # None: hidden_size / num_attention_heads
    position_grid_size: int = 8
    deepstack_layers: tuple[int, ...] = (0, 1)  # an index past the last block selects the last block


QWEN_3B = ModelSizes(
    2048, 11008, 36, 16, 2, 1280, 3420, 32, 16, 8, tie_word_embeddings=True, vocab_size=151936
)
QWEN_7B = ModelSizes(
    3584, 18944, 28, 28, 4, 1280, 3420, 32, 16, 8, tie_word_embeddings=False, vocab_size=152064
)
QWEN3_2B = ModelSizes(
    *(2048, 6144, 28, 16, 8, 1024, 4096, 24, 16),
    tie_word_embeddings=True,
    vocab_size=151936,
    rope_theta=5e6,
    model_type="qwen3_vl",
    head_dim=128,
    position_grid_size=48,
    deepstack_layers=(5, 11, 17),
)
QWEN3_4B = replace(
    QWEN3_2B, hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_attention_heads=32
)
QWEN3_8B = replace(
    QWEN3_4B,
    hidden_size=4096,
    intermediate_size=12288,
    vision_hidden_size=1152,
    vision_intermediate_size=4304,
    vision_depth=27,
    tie_word_embeddings=False,
    deepstack_layers=(8, 16, 24),
)


def write_settings(directory: Path, sizes: ModelSizes) -> PretrainedModelFiles:
    """`directory` already holds a tokenizer and a chat template."""
    from transformers import Qwen2Tokenizer

    tokenizer = Qwen2Tokenizer.from_pretrained(directory)
    get_id = tokenizer.convert_tokens_to_ids
    text = {
        "vocab_size": sizes.vocab_size or len(tokenizer) + -len(tokenizer) % 64,
        "hidden_size": sizes.hidden_size,
        "intermediate_size": sizes.intermediate_size,
        "num_hidden_layers": sizes.num_hidden_layers,
        "num_attention_heads": sizes.num_attention_heads,
        "num_key_value_heads": sizes.num_key_value_heads,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-6,
        "rope_theta": sizes.rope_theta,
        "tie_word_embeddings": sizes.tie_word_embeddings,
        "bos_token_id": get_id("<|endoftext|>"),
        "eos_token_id": get_id("<|im_end|>"),
    }
    vision = {
        "depth": sizes.vision_depth,
        "hidden_size": sizes.vision_hidden_size,
        "intermediate_size": sizes.vision_intermediate_size,
        "num_heads": sizes.vision_num_heads,
        "out_hidden_size": sizes.hidden_size,
    }
    config, preprocessor = _SETTINGS_BUILDERS[sizes.model_type](sizes, text, vision)
    config |= {
        "model_type": sizes.model_type,
        "vision_start_token_id": get_id("<|vision_start|>"),
        "vision_end_token_id": get_id("<|vision_end|>"),
        "image_token_id": get_id("<|image_pad|>"),
        "video_token_id": get_id("<|video_pad|>"),
    }
    spec = get_model_spec(sizes.model_type)
    preprocessor |= {
        "image_processor_type": spec.image_processor_class,
        "processor_class": spec.processor_class,
        "max_pixels": DEFAULT_MAX_PIXELS,
    }
    write_json(directory / "config.json", config)
    write_json(directory / "preprocessor_config.json", preprocessor)
    return PretrainedModelFiles.open(directory)


def write_random_model(
    directory: Path, sizes: ModelSizes, seed: int, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> PretrainedModelFiles:
    """Biases and norm weights are random too, so that a test fails if the code ignores one."""
    model_files = write_settings(directory, sizes)
    shapes = VisionLanguageModel.build_on_meta(model_files.model_config).get_weight_shapes()
    generator = torch.Generator(device).manual_seed(seed)

    def generate_weights() -> Iterator[tuple[str, Tensor]]:
        for name, shape in shapes.items():
            noise = torch.randn(shape, generator=generator, device=device)
            if len(shape) > 1:
                yield name, (noise * 0.5 * shape[1:].numel() ** -0.5).to(dtype)
            else:
                yield name, (0.02 * noise + name.endswith("weight")).to(dtype)

    model_files.write_weights(generate_weights(), directory)
    return model_files


def _build_qwen2_5_vl_settings(sizes: ModelSizes, text: Record, vision: Record) -> tuple[Record, Record]:
    """The family's keys of config.json and of preprocessor_config.json."""
    frequency_count = sizes.hidden_size // sizes.num_attention_heads // 2
    interval = sizes.full_attention_every
    full_attention_layers = list(range(interval - 1, sizes.vision_depth, interval))
    config = text | {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "rope_scaling": {"type": "mrope", "mrope_section": _split_frequencies(frequency_count, 24)},
        "vision_config": vision | {"fullatt_block_indexes": full_attention_layers, "tokens_per_second": 2},
    }
    return config, {"min_pixels": 56 * 56, "image_mean": CLIP_MEAN, "image_std": CLIP_STD}


def _build_qwen3_vl_settings(sizes: ModelSizes, text: Record, vision: Record) -> tuple[Record, Record]:
    """The family's keys of config.json and of preprocessor_config.json."""
    head_dim = sizes.head_dim or sizes.hidden_size // sizes.num_attention_heads
    sections = _split_frequencies(head_dim // 2, 20)
    rope_scaling = {"rope_type": "default", "mrope_section": sections, "mrope_interleaved": True}
    deepstack_layers = sorted({min(index, sizes.vision_depth - 1) for index in sizes.deepstack_layers})
    vision = vision | {
        "num_position_embeddings": sizes.position_grid_size**2,
        "deepstack_visual_indexes": deepstack_layers,
    }
    config = {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "tie_word_embeddings": sizes.tie_word_embeddings,
        "text_config": text | {"head_dim": head_dim, "rope_scaling": rope_scaling},
        "vision_config": vision,
    }
    return config, {"min_pixels": 64 * 64, "patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _split_frequencies(frequency_count: int, spatial_count_of_64: int) -> list[int]:
    """M-RoPE's time, height and width sections, in the proportions of a real model's 64 frequencies."""
    spatial_count = frequency_count * spatial_count_of_64 // 64
    return [frequency_count - 2 * spatial_count, spatial_count, spatial_count]


_SETTINGS_BUILDERS = {"qwen2_5_vl": _build_qwen2_5_vl_settings, "qwen3_vl": _build_qwen3_vl_settings}
