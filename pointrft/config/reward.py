"""The `reward.*` settings."""

from enum import StrEnum
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .base import Section, split_commas


class AccuracyRule(StrEnum):
    AUTO = "auto"
    EXACT = "exact"
    RELAXED = "relaxed"
    MATH = "math"


class AccuracySettings(Section):
    """Also used by SFT, whose validation matches answers."""

    accuracy_rule: AccuracyRule = Field(
        default=AccuracyRule.AUTO,
        description="`exact`, `relaxed` (numbers within 5%) or `math`. `auto` is a published data set's own "
        "tolerance, and `exact` on other data",
    )
    exact_years: bool = Field(
        default=True, description="The 5% tolerance does not apply to a label that is a year"
    )
    normalize_answers: bool = Field(
        default=True,
        description="Allows for separators, units, `%` and the forms of a choice. `false` compares the text "
        "as written, as ChartQA's official scorer does",
    )


class RewardSettings(AccuracySettings):
    format: float = Field(default=1.0, description="Weight of the format reward")
    accuracy: float = Field(default=1.0, description="Weight of the accuracy reward")
    grounding: float = Field(
        default=0.0, description="Weight of the reward for pointing into the row's regions"
    )
    overlong: NonNegativeFloat = Field(default=0.0, description="Weight of DAPO's length penalty")
    overlong_tokens: PositiveInt = Field(
        default=512,
        description="The length penalty starts this many tokens before `data.max_response_tokens`",
    )
    custom: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = Field(
        default=(),
        description="Your own [rewards](rewards.md), each as `[WEIGHT*]MODULE_OR_FILE:function`, "
        "followed by `@easyr1`, `@verl` or `@trl` if it has that trainer's signature",
    )
    custom_kwargs: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = Field(
        default=(),
        description="Keyword arguments for the custom rewards that accept them, each as `name=value`",
    )
    concurrency: PositiveInt = Field(
        default=64, description="The maximum number of concurrent calls of a slow custom reward on one rank"
    )
    timeout: PositiveFloat = Field(
        default=120.0, description="Seconds that a custom reward may take per response"
    )
    retries: NonNegativeInt = Field(
        default=2, description="Retries of a custom reward that raises or times out"
    )
