"""The settings of an annotation run. docs/annotate.md explains them."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from pointrft.config.reward import AccuracyRule


class PointerStyle(StrEnum):
    """Selects the pointer's prompt and the coordinate frame of its replies."""

    MOLMO = "molmo"
    QWEN2_5_VL = "qwen2.5-vl"
    QWEN3_VL = "qwen3-vl"
    PIXELS = "pixels"
    PERCENT = "percent"
    THOUSANDTHS = "thousandths"

    @classmethod
    def from_model_name(cls, name: str) -> "PointerStyle":
        return next((style for style in (cls.QWEN2_5_VL, cls.QWEN3_VL) if style in name.lower()), cls.MOLMO)


@dataclass(frozen=True, kw_only=True)
class AnnotateSettings:
    output: Path
    reasoner_url: str
    reasoner_model: str
    pointer_url: str
    pointer_model: str
    pointer_style: PointerStyle | None = None  # None: inferred from `pointer_model`
    rule: AccuracyRule = AccuracyRule.AUTO
    concurrency: int = 16
    timeout: float = 120.0
    retries: int = 8
    max_tokens: int = 1024
    max_pixels: int = 2048 * 28 * 28

    @property
    def style(self) -> PointerStyle:
        return self.pointer_style or PointerStyle.from_model_name(self.pointer_model)

    @property
    def provenance(self) -> dict[str, str]:
        """Saved in every row as `labels`."""
        return {
            "kind": "model-labelled",
            "reasoner": self.reasoner_model,
            "pointer": self.pointer_model,
            "pointer_style": self.style.value,
        }
