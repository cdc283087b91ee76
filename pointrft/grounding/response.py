r"""A whole response: a think block with point tags, then `<answer>...</answer>` or `\boxed{...}`."""

import re
from dataclasses import dataclass, field
from enum import StrEnum

from .answer_spans import find_boxed_spans
from .boxes import read_boxes
from .frames import Box
from .syntax import BrokenTagError, Tag, read_tags

_BLOCK_MARKER = re.compile(r"(</?(?:think|answer)>)")
_THINK_MARKER = re.compile(r"(</?think>)")


class AnswerFormat(StrEnum):
    TAGS = "tags"  # <answer>7</answer>
    BOXED = "boxed"  # \boxed{7}


@dataclass(frozen=True)
class ParsedResponse:
    thinking: str | None
    answer: str | None  # the last answer, which is read even when the format is wrong
    tags: tuple[Tag, ...]  # in the model's frame; empty if any tag is broken
    well_formed: bool
    boxes: tuple[Box, ...] = field(default=(), kw_only=True)  # in the model's frame


def parse_response(text: str, answer_format: AnswerFormat = AnswerFormat.TAGS) -> ParsedResponse:
    r"""A well-formed response starts with its only think block, and has no broken tag.

    With `TAGS`, one answer block and nothing else follows. With `BOXED`, any text with a `\boxed{}` follows.
    """
    is_boxed = answer_format == AnswerFormat.BOXED
    parts = (_THINK_MARKER if is_boxed else _BLOCK_MARKER).split(text)
    bodies, markers = parts[0::2], parts[1::2]

    def get_last_block(name: str) -> str | None:
        triples = zip(markers, markers[1:], bodies[1:], strict=False)
        blocks = [body.strip() for start, end, body in triples if (start, end) == (f"<{name}>", f"</{name}>")]
        return blocks[-1] if blocks else None

    if is_boxed:
        final_answer = _get_last_boxed(bodies[-1])
        answer = final_answer or _get_last_boxed(text)
        is_ordered = markers == ["<think>", "</think>"] and not bodies[0].strip() and bool(final_answer)
    else:
        answer = get_last_block("answer") or None
        is_ordered = (
            markers == ["<think>", "</think>", "<answer>", "</answer>"] and not "".join(bodies[0::2]).strip()
        )
    try:
        tags, has_broken_tag = tuple(read_tags(text)), False
    except BrokenTagError:
        tags, has_broken_tag = (), True
    # A tag that spans the end of a block is unclosed within it.
    if any(_BLOCK_MARKER.search(tag.label) for tag in tags):
        tags, has_broken_tag = (), True
    well_formed = is_ordered and not has_broken_tag and answer is not None
    return ParsedResponse(get_last_block("think"), answer, tags, well_formed, boxes=tuple(read_boxes(text)))


def _get_last_boxed(text: str) -> str | None:
    spans = find_boxed_spans(text)
    return (text[slice(*spans[-1])].strip() or None) if spans else None
