"""The base class and the field types of all settings."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


def split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def copy_field(parent: type[Section], name: str, default: object) -> Any:
    """For a subclass that changes the default of a field of `parent` and keeps its description."""
    return Field(default=default, description=parent.model_fields[name].description)
