"""The supported model families, by the `model_type` in config.json."""

from .qwen2_5_vl.spec import Qwen25VLSpec
from .qwen3_vl.spec import Qwen3VLSpec
from .spec import ModelSpec

MODEL_SPECS: dict[str, ModelSpec] = {spec.model_type: spec for spec in (Qwen25VLSpec(), Qwen3VLSpec())}


def get_model_spec(model_type: object) -> ModelSpec:
    """Raises ValueError, with the supported types, for any other value."""
    if isinstance(model_type, str) and model_type in MODEL_SPECS:
        return MODEL_SPECS[model_type]
    supported = ", ".join(f"{name} ({spec.display_name})" for name, spec in MODEL_SPECS.items())
    raise ValueError(f"model_type {model_type!r} is not supported. The supported types are {supported}")
