"""Converts settings between their typed form, TOML files and `key=value` arguments."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from pointrft.utils.errors import PointRftError, find_closest_match, raise_if_errors

# Values by dotted key, such as {"train.lr": 1e-6}.
Values = dict[str, Any]

# For these, "none" is a value of its own: no point tags, no instruction and no system message.
_KEYS_WITH_NONE_VALUE = ("prompt.syntax", "prompt.instruction", "prompt.system")


def read_arguments(arguments: Sequence[str]) -> Values:
    """An optional recipe file, then `key=value` pairs. A later value replaces an earlier one."""
    values: Values = {}
    for index, argument in enumerate(arguments):
        key, separator, value = argument.partition("=")
        if index == 0 and (not separator or Path(argument).is_file()):
            values = read_recipe(Path(argument))
        elif separator:
            # Values stay text: the setting's type decides whether "1e3" is a number or a directory.
            values[key] = value
            if key == "train.steps":
                values.pop("train.epochs", None)
        else:
            raise PointRftError(f"{argument!r} is not key=value; a recipe must come first")
    return values


def read_recipe(file: Path) -> Values:
    try:
        return dict(_flatten_table(tomllib.loads(file.read_text(encoding="utf-8-sig"))))
    except OSError as error:
        raise PointRftError(f"cannot read the recipe {file}: {error.strerror}") from None
    except ValueError as error:
        raise PointRftError(f"the recipe {file} is not UTF-8 TOML: {error}") from None


def build[Config: BaseModel](config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """Validates `values`. The text "none" unsets a setting whose default is unset or empty."""
    defaults = dict(iter_setting_defaults(config_class))
    if "stage" in defaults and values.get("stage", defaults["stage"]) != defaults["stage"]:
        raise PointRftError(
            f"the settings have stage={values['stage']}, but the command is {defaults['stage']}"
        )
    raise_if_errors(
        "settings",
        [
            f"unknown key {key}; did you mean {_find_closest_key(key, defaults)}?"
            for key in values
            if key not in defaults
        ],
    )
    tables: dict[str, Any] = {key.partition(".")[0]: {} for key in defaults if "." in key}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        if value != "none" or defaults[key] not in (None, ()) or key in _KEYS_WITH_NONE_VALUE:
            (tables[section] if section else tables)[name] = value
    try:
        return config_class.model_validate(tables)
    except ValidationError as error:
        raise_if_errors("settings", [_format_validation_error(details) for details in error.errors()])
        raise


def select_stage_values(values: Mapping[str, Any], config_class: type[BaseModel]) -> Values:
    """The values for the stage of `config_class`, from settings that are shared by both stages.

    `sft.KEY` or `rft.KEY` applies to that stage alone and overrides `KEY`. SFT ignores an unprefixed key
    that it does not have. RFT has every key, so `build` reports an unknown one there.
    """
    defaults = dict(iter_setting_defaults(config_class))
    stage = defaults["stage"]
    shared, prefixed = {}, {}
    for key, value in values.items():
        prefix, _, name = key.partition(".")
        if prefix == stage:
            prefixed[name] = value
        elif prefix not in ("sft", "rft") and (stage == "rft" or key in defaults):
            shared[key] = value
    return shared | prefixed


def flatten_config(config: BaseModel) -> Values:
    return dict(_flatten_table(config.model_dump(mode="json", exclude_none=True)))


def format_toml(config: BaseModel) -> str:
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))


def iter_setting_fields(config_class: type[BaseModel]) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in config_class.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from ((f"{name}.{key}", nested) for key, nested in iter_setting_fields(field.annotation))
        else:
            yield name, field


def iter_setting_defaults(config_class: type[BaseModel]) -> Iterator[tuple[str, Any]]:
    return ((key, field.default) for key, field in iter_setting_fields(config_class))


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _find_closest_key(key: str, known_keys: Iterable[str]) -> str | None:
    """Prefers the same name in another section to a similar name."""
    same_name = [known for known in known_keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return find_closest_match(key, same_name or known_keys)


def _format_validation_error(details: Mapping[str, Any]) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "missing":
        return f"{key} is required"
    message = str(details["msg"]).removeprefix("Value error, ")
    return message if isinstance(details["input"], dict) else f"{key}={details['input']}: {message}"
