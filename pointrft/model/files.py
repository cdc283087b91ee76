"""A Hugging Face model directory's config, tokenizer, chat template and prompt style, and their export."""

import copy
import functools
import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError

from pointrft.processing.chat import ChatRenderer
from pointrft.processing.export_template import build_export_template, strip_export_preamble
from pointrft.processing.style import PromptStyle
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import translate_read_errors
from pointrft.utils.json_files import read_json, write_json

from .config import ModelConfig
from .directory import CONFIG_FILE, find_model_directory
from .registry import get_model_spec
from .spec import ModelSpec
from .weights import Weights, write_weights

STYLE_FILE = "pointrft.json"
STYLE_FORMAT_VERSION = 2
DEFAULT_MAX_PIXELS = 4_194_304

_DEFAULT_MIN_PIXELS = 56 * 56  # Qwen2VLImageProcessor's
_PROCESSOR_FILE, _PREPROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"
_VIDEO_PREPROCESSOR_FILE = "video_preprocessor_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


@dataclass(frozen=True)
class PretrainedModelFiles:
    path: Path
    model_config: ModelConfig
    style: PromptStyle
    preprocessor: dict[str, Any]

    @classmethod
    def open(
        cls, name: str | Path, style_changes: dict[str, object] | None = None, weights: bool = True
    ) -> Self:
        """`name` is a directory or a hub id. A hub model's weights are downloaded only if `weights`."""
        path = find_model_directory(str(name), weights)
        model_config, preprocessor = _read_model_config(path)
        try:
            style = _read_style(path, preprocessor, model_config.spec).apply_overrides(style_changes or {})
        except ValidationError as error:
            details = error.errors()[0]
            location = "".join(f"{key}: " for key in details["loc"])
            raise PointRftError(f"prompt settings of {path}: {location}{details['msg']}") from None
        return cls(path, model_config, style, preprocessor)

    def load_renderer(self) -> ChatRenderer:
        """Renderers share one tokenizer. Loading it holds the GIL, which a background export must avoid."""
        return copy.copy(self._renderer)

    def compute_template_fingerprint(self) -> str:
        """A hash of the chat template, without the preamble that an export adds."""
        return hashlib.sha256(strip_export_preamble(self._read_chat_template()).encode()).hexdigest()

    def write_weights(self, weights: Weights, target: Path) -> None:
        """Writes parameters under the family's checkpoint names, which other libraries expect."""
        spec = self.model_config.spec
        write_weights(((spec.get_checkpoint_name(name), tensor) for name, tensor in weights), target)

    def write_settings(self, target: Path, dtype: torch.dtype) -> None:
        """Writes all files but the weights, so that transformers prompts and decodes as `eval` does."""
        config = read_json(self.path / CONFIG_FILE)
        for section in (config, config.get("text_config") or {}, config["vision_config"]):
            section.pop("torch_dtype", None)
            section["dtype"] = str(dtype).removeprefix("torch.")
        write_json(target / CONFIG_FILE, config)
        for name in _TOKENIZER_FILES:
            if (self.path / name).exists():
                shutil.copyfile(self.path / name, target / name)
        renderer = self.load_renderer()
        template = build_export_template(renderer.chat_template, self.style)
        (target / _TEMPLATE_FILE).write_text(template, encoding="utf-8")
        # The base model's sampling defaults, such as its repetition_penalty, would change the outputs.
        generation_config = {
            "do_sample": False,
            "eos_token_id": renderer.stop_token_ids,
            "pad_token_id": renderer.stop_token_ids[-1],
            "suppress_tokens": renderer.banned_token_ids,
        }
        write_json(target / "generation_config.json", generation_config)
        self._write_processor_settings(target)
        write_json(target / STYLE_FILE, {"format_version": STYLE_FORMAT_VERSION, **self.style.model_dump()})

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        pixels_per_token = self.model_config.vision.patch_config.pixels_per_token
        return ChatRenderer(self._load_tokenizer(), self._read_chat_template(), self.style, pixels_per_token)

    def _write_processor_settings(self, target: Path) -> None:
        spec, vision = self.model_config.spec, self.model_config.vision
        # The base model may name classes that transformers has since removed.
        class_names = {
            "processor_class": spec.processor_class,
            "image_processor_type": spec.image_processor_class,
        }
        sizes = {
            "patch_size": vision.patch_config.patch_size,
            "merge_size": vision.patch_config.merge_size,
            "temporal_patch_size": vision.temporal_patch_size,
            "min_pixels": self.style.min_pixels,
            "max_pixels": self.style.max_pixels,
            "size": {"shortest_edge": self.style.min_pixels, "longest_edge": self.style.max_pixels},
        }
        write_json(target / _PREPROCESSOR_FILE, self.preprocessor | class_names | sizes)
        if video := _read_processor_settings(self.path, "video_processor", _VIDEO_PREPROCESSOR_FILE):
            replaced_names = {key: name for key, name in class_names.items() if key in video}
            write_json(target / _VIDEO_PREPROCESSOR_FILE, video | replaced_names)

    def _load_tokenizer(self) -> Any:
        from transformers import Qwen2Tokenizer

        if not any((self.path / name).exists() for name in ("tokenizer.json", "vocab.json")):
            raise _create_missing_file_error(self.path, "tokenizer (tokenizer.json or vocab.json)")
        try:
            tokenizer = Qwen2Tokenizer.from_pretrained(self.path)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise PointRftError(
                f"cannot load the tokenizer in {self.path} ({error}). Copy the base model's tokenizer files"
            ) from None
        if len(tokenizer) > (vocab_size := self.model_config.text.vocab_size):
            raise PointRftError(
                f"{self.path}: the tokenizer has more tokens ({len(tokenizer)}) than the model has "
                f"embeddings (vocab_size is {vocab_size})"
            )
        return tokenizer

    def _read_chat_template(self) -> str:
        """The processor's files take precedence, because the tokenizer's template may be text-only."""
        for name in ("chat_template.json", _TEMPLATE_FILE, _PROCESSOR_FILE, "tokenizer_config.json"):
            if not (file := self.path / name).exists():
                continue
            if name == _TEMPLATE_FILE:
                with translate_read_errors(file):
                    return file.read_text(encoding="utf-8-sig", errors="replace")
            template = read_json(file).get("chat_template")
            if isinstance(template, list):
                template = next((item["template"] for item in template if item["name"] == "default"), None)
            if isinstance(template, str):
                return template
        raise _create_missing_file_error(self.path, f"chat template (chat_template.json or {_TEMPLATE_FILE})")


def _read_model_config(path: Path) -> tuple[ModelConfig, dict[str, Any]]:
    """Also returns the image processor's settings."""
    config = read_json(path / CONFIG_FILE)
    preprocessor = _read_processor_settings(path, "image_processor", _PREPROCESSOR_FILE)
    try:
        model_config = get_model_spec(config.get("model_type")).parse_config(config, preprocessor)
    except Exception as error:  # transformers' config classes raise several unrelated types
        raise PointRftError(f"{path / CONFIG_FILE}: {error}") from None
    if not preprocessor:
        raise _create_missing_file_error(path, _PREPROCESSOR_FILE)
    return model_config, preprocessor


def _read_processor_settings(path: Path, key: str, file_name: str) -> dict[str, Any]:
    """transformers 5 nests the settings under `key` in the processor's file, which it reads first."""
    nested = read_json(path / _PROCESSOR_FILE, missing_ok=True).get(key)
    return nested or read_json(path / file_name, missing_ok=True)


def _read_style(path: Path, preprocessor: dict[str, Any], spec: ModelSpec) -> PromptStyle:
    if (file := path / STYLE_FILE).exists():
        stored = read_json(file)
        # Version 1 lacks some keys, whose defaults are the behavior that it had.
        if (version := stored.pop("format_version", None)) not in (1, STYLE_FORMAT_VERSION):
            raise PointRftError(
                f"{file} has format version {version}; this release reads 1 and {STYLE_FORMAT_VERSION}"
            )
        return PromptStyle.model_validate({"frame": spec.default_frame} | stored)
    size = preprocessor.get("size") or {}
    min_pixels = preprocessor.get("min_pixels") or size.get("shortest_edge") or _DEFAULT_MIN_PIXELS
    max_pixels = preprocessor.get("max_pixels") or size.get("longest_edge") or DEFAULT_MAX_PIXELS
    return PromptStyle(
        frame=spec.default_frame, min_pixels=min_pixels, max_pixels=min(max_pixels, DEFAULT_MAX_PIXELS)
    )


def _create_missing_file_error(path: Path, description: str) -> PointRftError:
    return PointRftError(f"{path} has no {description}. Copy it from the base model's directory")
