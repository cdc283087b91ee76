"""Boxes in a model's text: `"bbox_2d": [x0, y0, x1, y1]` and `<|box_start|>(x0,y0),(x1,y1)<|box_end|>`."""

import re

from .frames import Box

NUMBER = re.compile(r"-?[0-9]{1,9}+(?:\.[0-9]*+)?+")

_COORDINATE = rf"\s*+({NUMBER.pattern})\s*+"
_PAIR = f"{_COORDINATE},{_COORDINATE}"
JSON_POINT = re.compile(rf"""["']point_2d["']\s*+:\s*+\[{_PAIR}\]""")
BOX = re.compile(
    rf"""["']bbox_2d["']\s*+:\s*+\[{_PAIR},{_PAIR}\]|<\|box_start\|>\s*+\({_PAIR}\)\s*+,\s*+\({_PAIR}\)"""
)


def read_boxes(text: str) -> list[Box]:
    return [parse_box(match) for match in BOX.finditer(text)]


def parse_box(match: re.Match[str]) -> Box:
    """`match` is a match of `BOX`."""
    x0, y0, x1, y1 = (float(value) for value in match.groups() if value)
    return x0, y0, x1, y1
