"""What distinguishes one model family from another. Nothing outside `pointrft.model` names a family."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import nn

from pointrft.grounding.frames import Frame

from .config import ModelConfig


class VisionMemoryTerms(NamedTuple):
    """Element counts of what a vision tower saves for the backward pass."""

    block_activations: int  # for each patch, in each block
    other_activations: int  # for each patch, outside the blocks
    weight_copies: int  # in all blocks together


class ModelSpec(ABC):
    """The text model, the FSDP units and the parameter names follow from the parsed `ModelConfig`."""

    model_type: ClassVar[str]  # as in config.json
    display_name: ClassVar[str]
    default_frame: ClassVar[Frame]  # the coordinates that the published models write
    processor_class: ClassVar[str]  # transformers' classes, which an export names
    image_processor_class: ClassVar[str] = "Qwen2VLImageProcessor"
    # What peft puts before `layers.N...` in the names of an adapter for transformers' model.
    peft_prefix: ClassVar[str] = "base_model.model.model.language_model."

    @abstractmethod
    def parse_config(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> ModelConfig:
        """From config.json and the image processor's settings. Raises ValueError for an unsupported one."""

    @abstractmethod
    def build_vision_tower(self, config: ModelConfig) -> nn.Module:
        """A module with the repeated layers in `blocks`, and `forward(pixels, plan, recompute_fraction)`.

        That returns a list of (image tokens, text hidden_size) features. The first replaces the image tokens'
        embeddings, and entry n is added to their hidden states before text layer n (DeepStack).
        """

    @abstractmethod
    def get_vision_memory_terms(self, config: ModelConfig) -> VisionMemoryTerms: ...

    def get_checkpoint_name(self, parameter_name: str) -> str:
        """The name of a parameter in the family's published weight files."""
        return parameter_name
