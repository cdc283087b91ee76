"""The `prompt.*` and `data.*` settings."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from pointrft.grounding.frames import Frame
from pointrft.grounding.response import AnswerFormat
from pointrft.grounding.syntax import Syntax

from .base import Section, UserPath


def _parse_paths(value: object) -> object:
    """Splits `a,b` or `[a, b]`, unless a path of that name exists. A list of one path becomes that path."""
    if isinstance(value, str) and not Path(value).expanduser().exists():
        names = (name.strip(" \"'") for name in value.removeprefix("[").removesuffix("]").split(","))
        value = list(filter(None, names))
    if isinstance(value, list | tuple):
        if not value or len(set(map(str, value))) < len(value):
            raise ValueError("expected one path, or a list of different paths")
        return value[0] if len(value) == 1 else value
    return value


DataPaths = Annotated[UserPath | tuple[UserPath, ...], BeforeValidator(_parse_paths)]
PromptText = Annotated[str, AfterValidator(lambda text: "" if text.strip().lower() == "none" else text)]


class PromptSettings(Section):
    """An unset value comes from the model."""

    syntax: Syntax | None = Field(
        default=None, description="How points are written: `xml`, `xml1`, `json` or `none`"
    )
    frame: Frame | None = Field(
        default=None, description="The model's coordinates: `resized`, `raw`, `percent` or `normalized_1000`"
    )
    answer_format: AnswerFormat | None = Field(
        default=None, description=r"`tags` for `<answer>7</answer>`, or `boxed` for `\boxed{7}`"
    )
    instruction: PromptText | None = Field(
        default=None,
        description="Appended to the question. The default follows `syntax` and `answer_format`; "
        "`none` appends nothing",
    )
    instruct_conversations: bool | None = Field(
        default=None,
        description="Also append the instruction to rows that have their own messages. "
        "True if you set `instruction`",
    )
    system: PromptText | None = Field(
        default=None,
        description="The system message of rows that have none. `none` uses the chat template's default",
    )
    min_pixels: PositiveInt | None = Field(
        default=None, description="Smaller images are enlarged to this area"
    )
    max_pixels: PositiveInt | None = Field(default=None, description="Larger images are reduced to this area")


class DataSettings(Section):
    train: DataPaths = Field(description="A file, a directory or a hub id, or a list of them")
    val: DataPaths | None = Field(
        default=None, description="Validation data, likewise. Each set is reported by name"
    )
    train_rows: PositiveInt | None = Field(
        default=None, description="Train on a seeded subset of this many rows"
    )
    val_rows: PositiveInt | None = Field(default=None, description="Validate on this many rows of each set")
    max_prompt_tokens: PositiveInt = Field(
        default=8192, description="A row with a longer prompt, counting image tokens, is a bad row"
    )
    max_response_tokens: PositiveInt = Field(
        default=2048, description="The limit for generation. A row with a longer SFT target is a bad row"
    )
    train_images: UserPath | None = Field(
        default=None, description="The directory of the training images, if it is not the layout's default"
    )
    val_images: UserPath | None = Field(default=None, description="Likewise, for the validation images")
    image_column: str | None = Field(
        default=None, description="The column of images. `a.b` names a nested field"
    )
    question_column: str | None = Field(
        default=None, description="The column with the question or the messages"
    )
    answer_column: str | None = Field(default=None, description="The column with the label")
    response_column: str | None = Field(default=None, description="The column with the SFT target")
    regions_column: str | None = Field(default=None, description="The column with the evidence boxes")
    skip_bad_rows: bool = Field(default=False, description="Skip bad rows and list them, instead of stopping")

    def get_paths(self, split: str) -> tuple[Path, ...]:
        """`split` is "train" or "val"."""
        paths = self.train if split == "train" else self.val
        return (paths,) if isinstance(paths, Path) else paths or ()
