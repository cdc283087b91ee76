"""A row's cells as text, lists, image files and boxes. A cell of another type raises ValueError."""

import ast
import json
import math
import re
import reprlib
import warnings
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import Any

from pointrft.grounding.frames import Box
from pointrft.utils.errors import find_closest_match

from .image_values import resolve_image
from .tables import Row

# A string literal, and the space that separates it from the next one in NumPy's repr of an array.
# An escape outside a literal is consumed too, which keeps the scan linear.
_STRING_LITERAL = re.compile(r"""(\\.|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(\s++(?=["']))?""")
_LIST_OF_IMAGES = re.compile(r"""\s*\[\s*["'{\]]""")


def find_key(row: Row, name: str) -> str | None:
    """The row's key for the column `name`, which may differ from it in case and surrounding space."""
    if name in row:
        return name
    return next((key for key in row if key.strip().casefold() == name.casefold()), None)


def find_cell(row: Row, name: str) -> tuple[bool, Any]:
    """Whether the column exists, and its value. `a.b` names a nested field, and `a.0` a list item."""
    if (key := find_key(row, name)) is not None:
        return True, row[key]
    parent_name, _, field = name.partition(".")
    if not field or (key := find_key(row, parent_name)) is None:
        return False, None
    parent = decode_literal(row[key])
    if isinstance(parent, list):
        parent = {str(index): item for index, item in enumerate(parent)}
    return find_cell(parent, field) if isinstance(parent, dict) else (False, None)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {} or (isinstance(value, float) and math.isnan(value))


def decode_literal(value: Any) -> Any:
    """A list or a dict that a text cell holds as JSON or as pandas writes it. Other values are unchanged."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            literal = ast.literal_eval(_STRING_LITERAL.sub(lambda m: m[1] + "," * bool(m[2]), text))
    except (MemoryError, SyntaxError, TypeError, ValueError):
        return value
    return literal if isinstance(literal, list | dict) else value


def parse_text(row: Row, key: str, required: bool = True) -> str:
    if text := convert_to_text(row.get(key), key):
        return text
    if not required:
        return ""
    closest_key = None if key in row else find_closest_match(key, row, cutoff=0.6)
    raise ValueError(
        f'"{key}" is missing or empty' + (f' (the row has "{closest_key}")' if closest_key else "")
    )


def convert_to_text(value: Any, key: str) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if is_empty(value):
        return ""
    if isinstance(value, str):
        return check_unicode(value).replace("\N{NO-BREAK SPACE}", " ")
    if not is_number(value):
        raise ValueError(f'"{key}" must be text or a number, not {_format_value(value)}')
    return f"{value:f}" if isinstance(value, Decimal) and abs(value.adjusted()) < 20 else str(value)


def check_unicode(text: str) -> str:
    """JSON can encode a lone surrogate, which no tokenizer accepts."""
    text.encode()
    return text


def parse_text_list(row: Row, key: str) -> tuple[str, ...]:
    return tuple(convert_to_text(value, key) for value in parse_list(row, key))


def parse_list(row: Row, key: str) -> list[Any]:
    value = decode_literal(row.get(key))
    if is_empty(value):
        return []
    if not isinstance(value, list):
        raise ValueError(f'"{key}" must be a list, not {_format_value(value)}')
    return value


def parse_images(row: Row, key: str, directory: Path) -> tuple[Path, ...]:
    value = row.get(key)
    if is_empty(value):
        return ()
    is_list = isinstance(value, list) or (isinstance(value, str) and _LIST_OF_IMAGES.match(value))
    items = parse_list(row, key) if is_list else [value]
    try:
        return tuple(resolve_image(item, directory) for item in items)
    except ValueError as error:
        raise ValueError(f'"{key}" {error}') from None


def parse_boxes(row: Row, key: str) -> tuple[Box, ...]:
    values = parse_list(row, key)
    boxes = []
    for box in [values] if values and is_number(values[0]) else values:
        x0, y0, x1, y1 = parse_numbers(box, 4, key)
        if x0 > x1 or y0 > y1:
            raise ValueError(
                f'"{key}" must hold [x0, y0, x1, y1] with x0 ≤ x1 and y0 ≤ y1, not {_format_value(box)}'
            )
        boxes.append((x0, y0, x1, y1))
    return tuple(boxes)


def parse_numbers(value: Any, count: int, key: str) -> list[float]:
    if not isinstance(value, list) or len(value) != count or not all(map(_is_coordinate, value)):
        raise ValueError(f'"{key}" must hold lists of {count} numbers, not {_format_value(value)}')
    return list(map(float, value))


def get_other_columns(row: Row, used_keys: Collection[str | None]) -> Row:
    return {key: replace_decimals(value) for key, value in row.items() if key not in used_keys}


def replace_decimals(value: Any) -> Any:
    """A copy with floats in place of Decimals."""
    if isinstance(value, dict):
        return get_other_columns(value, ())
    if isinstance(value, list):
        return list(map(replace_decimals, value))
    return float(value) if isinstance(value, Decimal) else value


def is_number(value: Any) -> bool:
    return type(value) in (int, float, Decimal)


def _is_coordinate(value: Any) -> bool:
    return is_number(value) and abs(value) < 1e9


def _format_value(value: Any) -> str:
    return reprlib.repr(replace_decimals(value))
