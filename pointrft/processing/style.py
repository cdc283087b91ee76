"""How a model is prompted and how it writes points. Saved with the model, so that later commands agree."""

from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from pointrft.config.data import PromptText
from pointrft.data.records import Example
from pointrft.grounding.frames import Frame
from pointrft.grounding.response import AnswerFormat
from pointrft.grounding.syntax import Syntax


def get_default_instruction(syntax: Syntax, answer_format: AnswerFormat = AnswerFormat.TAGS) -> str:
    """For XML and answer tags this is the paper's string, which the authors' checkpoints need unchanged."""
    syntax_name = "JSON" if syntax == Syntax.JSON else "XML"
    points = "" if syntax == Syntax.NONE else f" with related point(s) in {syntax_name} format"
    answer = (
        r"in \boxed{}" if answer_format == AnswerFormat.BOXED else "(one word) in <answer> </answer> tags"
    )
    return f"Output the thinking process in <think> </think>{points} and final answer {answer}."


class PromptStyle(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    syntax: Syntax = Syntax.XML
    frame: Frame = Frame.RESIZED
    answer_format: AnswerFormat = AnswerFormat.TAGS
    instruction: PromptText = Field(
        default_factory=lambda values: get_default_instruction(
            values.get("syntax", Syntax.XML), values.get("answer_format", AnswerFormat.TAGS)
        )
    )
    instruct_conversations: bool = False
    system: PromptText = ""
    min_pixels: PositiveInt
    max_pixels: PositiveInt

    @model_validator(mode="after")
    def _check_pixel_limits(self) -> Self:
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self

    def apply_overrides(self, changes: Mapping[str, object]) -> Self:
        """A default instruction follows a new syntax or answer format. A custom instruction is kept."""
        values = self.model_dump()
        if "instruction" in changes:
            values["instruct_conversations"] = True
        elif self.instruction == get_default_instruction(self.syntax, self.answer_format):
            del values["instruction"]
        return self.model_validate({**values, **changes})

    def get_instruction(self, example: Example) -> str:
        """The text that is appended to the example's last user turn."""
        return self.instruction if self.instruct_conversations or not example.is_conversation else ""
