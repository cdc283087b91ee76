"""The settings of an evaluation. docs/evaluation.md explains each one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from pointrft.config.reward import AccuracyRule


class Mode(StrEnum):
    SAVED = "saved"  # the prompt that was saved with the model
    POINTS = "points"
    TEXT = "text"  # reasoning without points
    DIRECT = "direct"  # the answer alone


@dataclass(frozen=True, kw_only=True)
class Scoring:
    rule: AccuracyRule = AccuracyRule.AUTO  # any other value replaces a benchmark's official rule
    paper_rule: bool = False  # ChartQA's official rule on every benchmark
    judge_url: str | None = None
    judge_model: str | None = None


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    model: str
    benchmark: str  # or "all"
    data: Path
    output: Path
    mode: Mode = Mode.SAVED
    scoring: Scoring = Scoring()
    rewards: tuple[str, ...] = ()  # entries as in `reward.custom`
    reward_kwargs: tuple[str, ...] = ()  # entries as in `reward.custom_kwargs`
    samples: int = 1  # responses per question
    temperature: float | None = None  # None: greedy for one sample, and 1 for several
    rows: int | None = None  # None: as in the paper; 0: all
    seed: int = 0
    images: Path | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    skip_bad_rows: bool = False
    prompt: Mapping[str, object] = field(default_factory=dict)  # overrides of the model's PromptStyle
    max_prompt_tokens: int = 8192
    max_response_tokens: int = 2048
    engine: str = "auto"
    dtype: str = "auto"
    batch_size: int = 256  # rows per rank between two saves

    def resolve_temperature(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature
