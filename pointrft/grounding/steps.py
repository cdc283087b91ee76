"""A response's reasoning, split into the steps that its point tags begin."""

from typing import NamedTuple

from .response import AnswerFormat, parse_response
from .syntax import BrokenTagError, Tag, TextSegment, split_tags


class ReasoningStep(NamedTuple):
    number: int | None  # of its markers on the image; None, like `tag`, for text before the first tag
    tag: Tag | None
    text: str


def read_steps(response: str, answer_format: AnswerFormat = AnswerFormat.TAGS) -> list[ReasoningStep]:
    """All the text of a malformed response is kept, so that its error is visible."""
    parsed = parse_response(response, answer_format)
    text = (parsed.thinking or "") if parsed.well_formed else response
    try:
        segments = split_tags(text)
    except BrokenTagError:
        segments = [TextSegment(text)]
    tags: list[Tag] = []
    step_parts: list[list[str]] = [[]]
    for segment in segments:
        if isinstance(segment, Tag):
            tags.append(segment)
            step_parts.append([])
        else:
            step_parts[-1].append(segment.text)
    preamble, *texts = ("".join(parts).strip() for parts in step_parts)
    steps = [ReasoningStep(number, *pair) for number, pair in enumerate(zip(tags, texts, strict=True), 1)]
    return [ReasoningStep(None, None, preamble), *steps] if preamble else steps
