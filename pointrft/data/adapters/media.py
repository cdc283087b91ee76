"""Refuses a row whose image, video or tools the model would not be given."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pointrft.data.cells import decode_literal, is_empty
from pointrft.data.image_values import is_image_value, is_video_value
from pointrft.data.records import Example

IMAGE_KEY = re.compile(
    r"\s*(image|img|picture)s?[ _-]?(path|file|name|file_?name|url|id|bytes|base64)?s?\s*", re.IGNORECASE
)

_UNSUPPORTED_KEY = re.compile(r"\s*(video|audio)s?\s*", re.IGNORECASE)
_UNSUPPORTED_PLACEHOLDER = re.compile(r"<(video|audio)>")
_OBJECT_PLACEHOLDER = re.compile(r"<bbox>|<ref-object>")  # ms-swift fills these from `objects`


def check_media(example: Example, directory: Path) -> None:
    for message in example.get_messages():
        if message.role == "user" and (match := _UNSUPPORTED_PLACEHOLDER.search(message.text)):
            raise ValueError(f"has {match[0]}, but only images and text are supported")
    for key, value in example.columns.items():
        # Beside an image, a `video` that is a plain name only says where the image came from.
        is_provenance = example.images and isinstance(value, str) and not is_video_value(value)
        if _UNSUPPORTED_KEY.fullmatch(key) and not is_empty(decode_literal(value)) and not is_provenance:
            raise ValueError(f'has "{key}", but only images and text are supported')
    if not is_empty(example.columns.get("objects")):
        texts = (example.response, *(message.text for message in example.get_messages()))
        if match := _OBJECT_PLACEHOLDER.search("\n".join(texts)):
            raise ValueError(
                f'has {match[0]}, which is not filled from "objects"; write its value in the text'
            )
    tools = decode_literal(example.columns.get("tools"))
    if isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools):
        raise ValueError('has "tools", but tool calls are not supported')
    if example.images:
        return
    for name, value in _iter_leaves(dict(example.columns), ""):
        is_text = isinstance(value, str | bytes)
        if is_text and value in (example.question, *example.answers):
            continue
        if is_text and is_video_value(value):
            raise ValueError(f'"{name}" holds a video, but only images and text are supported')
        if (
            (is_text and is_image_value(value, directory))
            or IMAGE_KEY.fullmatch(name)
            or name.endswith(".bytes")
        ):
            column = name.removesuffix(".bytes")
            raise ValueError(
                f'has no image, but "{column}" holds or names one. Name it as the image column '
                f"(data.image_column={column} or --column image={column}), or remove it from text-only rows"
            )


def holds_image(value: Any, directory: Path) -> bool:
    leaves = (leaf for _, leaf in _iter_leaves(value, ""))
    return any(isinstance(leaf, str | bytes) and is_image_value(leaf, directory) for leaf in leaves)


def _iter_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each non-empty scalar inside `value`, with its dotted column name."""
    value = decode_literal(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_leaves(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_leaves(item, name)
    elif not is_empty(value):
        yield name, value
