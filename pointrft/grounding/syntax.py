"""Point tags: written in one form per syntax, and read leniently in all of them, in linear time."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from .answer_spans import find_boxed_spans, find_tagged_spans
from .boxes import BOX, JSON_POINT, NUMBER
from .frames import Point

PointConverter = Callable[[Point], Point]


class Syntax(StrEnum):
    XML = "xml"  # <points x0="1" y0="2">label</points>
    XML1 = "xml1"  # the same, numbered from 1
    JSON = "json"  # [{"point_2d": [1, 2], "label": "label"}]
    NONE = "none"  # reasoning without points


class Tag(NamedTuple):
    points: tuple[Point, ...]
    label: str


class TextSegment(NamedTuple):
    text: str
    is_verbatim: bool = False  # JSON in an answer, whose coordinates are never converted


class BrokenTagError(ValueError):
    def __init__(self, text: str) -> None:
        super().__init__(f"broken point tag at {text[:60]!r}")


# Every repeat is possessive and stops where the next tag could begin, so no text is scanned many times.
_XML = r"<(?P<name>points?)(?P<attributes>\s[^<>]*+)>(?P<label>(?:[^<]|<(?!/?points?\b))*+)</(?P=name)\s*+>"
_OBJECT = r'\{(?:[^{}"\\]|"(?:[^"\\]|\\.)*+")*+\}'
_TAG = re.compile(rf"{_XML}|\[\s*+{_OBJECT}(?:\s*+,\s*+{_OBJECT})*+\s*+\]|{_OBJECT}")
_XML_TAG = re.compile(_XML)
_XML_MARKER = re.compile(r"</?points?\b")
_MARKER = re.compile(rf"{_XML_MARKER.pattern}|point_2d")
_ATTRIBUTE = re.compile(r"""\s*+,?\s*+(\w++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s"',]++))""")
_COORDINATE_NAME = re.compile(r"([xy])([0-9]{0,4})")


def read_tags(text: str) -> list[Tag]:
    """Raises BrokenTagError if a tag is incomplete or malformed."""
    return [segment for segment in split_tags(text) if isinstance(segment, Tag)]


def write_tag(tag: Tag, syntax: Syntax) -> str:
    points = [list(map(_drop_zero_fraction, point)) for point in tag.points]
    if syntax is Syntax.NONE:
        return ""
    if syntax is Syntax.JSON:
        return json.dumps([{"point_2d": point, "label": tag.label} for point in points], ensure_ascii=False)
    indexed_points = enumerate(points, start=int(syntax is Syntax.XML1))
    attributes = " ".join(f'x{index}="{x}" y{index}="{y}"' for index, (x, y) in indexed_points)
    return f"<points {attributes}>{tag.label}</points>"


def rewrite_tags(
    text: str, syntax: Syntax, convert: PointConverter, convert_corner: PointConverter | None = None
) -> str:
    """Writes each tag in `syntax` with its points converted. In other text, only coordinates change.

    `convert_corner` replaces `convert` for the corners of boxes.
    """
    parts = []
    follows_tag = False
    for segment in split_tags(text):
        if isinstance(segment, Tag):
            points = () if syntax is Syntax.NONE else tuple(map(convert, segment.points))
            parts.append(write_tag(Tag(points, segment.label), syntax))
        else:
            part = segment.text.removeprefix(" ") if follows_tag and syntax is Syntax.NONE else segment.text
            if not segment.is_verbatim:
                part = JSON_POINT.sub(lambda match: _convert_coordinates(match, convert), part)
                part = BOX.sub(lambda match: _convert_coordinates(match, convert_corner or convert), part)
            parts.append(part)
        follows_tag = isinstance(segment, Tag)
    return "".join(parts)


def split_tags(text: str) -> list[TextSegment | Tag]:
    """JSON is a tag only outside the answer, and only if it has no key but `point_2d` and `label`."""
    answer_bounds = [offset for span in find_tagged_spans(text) or find_boxed_spans(text) for offset in span]
    segments: list[TextSegment | Tag] = []
    for index, (start, end) in enumerate(itertools.pairwise([0, *answer_bounds, len(text)])):
        segments += _split_block(text[start:end], is_answer=index % 2 == 1)
    return segments


def _split_block(text: str, is_answer: bool) -> Iterator[TextSegment | Tag]:
    offset = 0
    for match, segments in _find_tags(text, is_answer):
        yield _create_text_segment(text[offset : match.start()], is_answer)
        yield from segments
        offset = match.end()
    yield _create_text_segment(text[offset:], is_answer)


def _find_tags(text: str, is_answer: bool) -> Iterator[tuple[re.Match[str], Sequence[TextSegment | Tag]]]:
    for match in _TAG.finditer(text):
        if match["name"]:
            yield match, [_parse_xml_tag(match)]
            continue
        items = _parse_json_items(match[0])
        if is_answer and _has_only_key(items, "bbox_2d"):
            # A plain list of boxes is a detection result, which follows the frame wherever it stands.
            yield match, [TextSegment(match[0])]
        elif not is_answer and _has_only_key(items, "point_2d"):
            yield match, _parse_json_tags(items, match[0])
        elif not is_answer and items:
            # Other JSON with coordinates, such as an action, keeps its keys.
            yield match, [TextSegment(match[0])]
        else:
            # Ordinary braces, which may enclose XML tags.
            yield from ((tag, [_parse_xml_tag(tag)]) for tag in _XML_TAG.finditer(text, *match.span()))


def _create_text_segment(text: str, is_answer: bool) -> TextSegment:
    if marker := (_XML_MARKER if is_answer else _MARKER).search(text):
        raise BrokenTagError(text[marker.start() :])
    return TextSegment(text, is_verbatim=is_answer and "{" in text)


def _convert_coordinates(match: re.Match[str], convert: PointConverter) -> str:
    """Replaces the numbers that `match` captures, and keeps every other character."""
    groups = [index for index, value in enumerate(match.groups(), 1) if value]
    points = (Point(float(match[x]), float(match[y])) for x, y in itertools.batched(groups, 2))
    parts, offset = [], match.start()
    for group, value in zip(groups, itertools.chain.from_iterable(map(convert, points)), strict=True):
        parts += [match.string[offset : match.start(group)], str(_drop_zero_fraction(value))]
        offset = match.end(group)
    return "".join(parts) + match.string[offset : match.end()]


def _drop_zero_fraction(value: float) -> float:
    return int(value) if value == int(value) else value


def _parse_xml_tag(match: re.Match[str]) -> Tag:
    attributes, offset = match["attributes"].rstrip(), 0
    axes: dict[str, dict[int, float]] = {"x": {}, "y": {}}
    while offset < len(attributes):
        if not (attribute := _ATTRIBUTE.match(attributes, offset)):
            raise BrokenTagError(match[0])
        offset = attribute.end()
        if name := _COORDINATE_NAME.fullmatch(attribute[1]):
            value = (attribute[2] or attribute[3] or attribute[4] or "").strip()
            axis, index = axes[name[1]], int(name[2] or 0)
            if index in axis or not NUMBER.fullmatch(value):
                raise BrokenTagError(match[0])
            axis[index] = float(value)
    if not axes["x"] or axes["x"].keys() != axes["y"].keys():
        raise BrokenTagError(match[0])
    points = tuple(Point(x, axes["y"][index]) for index, x in sorted(axes["x"].items()))
    return Tag(points, match["label"].strip())


def _parse_json_items(text: str) -> list[dict[str, Any]]:
    """The objects in `text`, with numbers as strings. Empty unless it is valid JSON with coordinates."""
    if "point_2d" not in text and "bbox_2d" not in text:
        return []
    try:
        return list(json.loads(text if text.startswith("[") else f"[{text}]", parse_int=str, parse_float=str))
    except (RecursionError, ValueError):
        return []


def _has_only_key(items: Sequence[dict[str, Any]], key: str) -> bool:
    """Whether each item has `key`, and at most a label besides."""
    return bool(items) and all(item.keys() - {"label"} == {key} for item in items)


def _parse_json_tags(items: Sequence[dict[str, Any]], text: str) -> list[Tag]:
    try:
        pairs = [(item.get("label", "").strip(), _parse_json_point(item["point_2d"])) for item in items]
    except (AttributeError, TypeError, ValueError):
        raise BrokenTagError(text) from None
    groups = itertools.groupby(pairs, key=lambda pair: pair[0])
    return [Tag(tuple(point for _, point in group), label) for label, group in groups]


def _parse_json_point(pair: Sequence[str]) -> Point:
    if not isinstance(pair, list) or not all(map(NUMBER.fullmatch, pair)):
        raise ValueError(pair)
    return Point(*map(float, pair))
