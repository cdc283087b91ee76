"""Finds the final answers in a response, in linear time."""

import itertools
import re

Span = tuple[int, int]  # start and end offsets

_ANSWER_MARKER = re.compile(r"</?answer>")
_BRACE = re.compile(r"(?P<boxed>\\boxed\s*+\{)|\\.|[{}]")


def find_tagged_spans(text: str) -> list[Span]:
    """The contents of each `<answer>...</answer>`."""
    pairs = itertools.pairwise(_ANSWER_MARKER.finditer(text))
    return [(start.end(), end.start()) for start, end in pairs if start[0] + end[0] == "<answer></answer>"]


def find_boxed_spans(text: str) -> list[Span]:
    r"""The contents of each outermost `\boxed{...}` whose braces are balanced."""
    spans: list[Span] = []
    open_braces: list[re.Match[str]] = []
    for match in _BRACE.finditer(text) if "\\boxed" in text else ():
        if match["boxed"] or match[0] == "{":
            open_braces.append(match)
        elif match[0] == "}" and open_braces and (opening := open_braces.pop())["boxed"]:
            while spans and spans[-1][0] > opening.end():
                spans.pop()
            spans.append((opening.end(), match.start()))
    return spans
