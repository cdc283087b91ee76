"""Parses the reasoner's text into steps, and formats steps with their points as an SFT response."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pointrft.grounding.frames import Point
from pointrft.grounding.response import parse_response
from pointrft.grounding.syntax import Syntax, Tag, write_tag

_ANSWER = re.compile(r"<answer>((?:[^<]|<(?!/?answer>))*+)</answer>")
_TARGET = re.compile(
    r"<point>((?:[^<]|<(?!/?point))*+)</point>\s*+<point_result>\s*+([0-9]{1,4})\s*+</point_result>"
)
_RESERVED_TAG = re.compile(r"</?(?:points?|point_result|think|answer)\b|point_2d")
# A line that contains only a code fence or a heading for the answer.
_IGNORED_LINE = re.compile(r"```\w*|[*\s]*+(?:final )?answer[*:\s]*+", re.IGNORECASE)


class MalformedTraceError(ValueError):
    pass


class Target(NamedTuple):
    """An object that a step refers to, and the number of instances that the reasoner reports."""

    description: str
    expected_count: int


class TraceStep(NamedTuple):
    targets: tuple[Target, ...]
    text: str


class Trace(NamedTuple):
    steps: tuple[TraceStep, ...]
    answer: str

    @property
    def targets(self) -> list[Target]:
        """The distinct targets whose count is not 0."""
        return list(
            dict.fromkeys(target for step in self.steps for target in step.targets if target.expected_count)
        )


def parse_trace(text: str) -> Trace:
    reasoning, *remainder = _ANSWER.split(text)
    if len(remainder) != 2 or not remainder[0].strip() or remainder[1].strip("`*. \r\n"):
        raise MalformedTraceError("it must end with one <answer>")
    steps, targets = [], list[Target]()
    for line in reasoning.splitlines():
        targets += [Target(" ".join(name.split()), int(count)) for name, count in _TARGET.findall(line)]
        step_text = " ".join(_TARGET.sub(" ", line).split())
        # Tags on a line of their own belong to the next step.
        if step_text and not _IGNORED_LINE.fullmatch(step_text):
            steps.append(TraceStep(tuple(targets), step_text))
            targets = []
    if targets and steps:
        steps[-1] = TraceStep((*steps[-1].targets, *targets), steps[-1].text)
    if not steps:
        raise MalformedTraceError("it has no steps")
    trace = Trace(tuple(steps), remainder[0].strip())
    descriptions = [target.description for step in steps for target in step.targets]
    if not all(descriptions):
        raise MalformedTraceError("a <point> is empty")
    if any(map(_RESERVED_TAG.search, [*descriptions, *(step.text for step in steps), trace.answer])):
        raise MalformedTraceError("a tag is misplaced, or a <point> lacks its <point_result>")
    if not parse_response(format_response(trace, dict.fromkeys(trace.targets, (Point(0, 0),)))).well_formed:
        raise MalformedTraceError("it would not be a well-formed response")
    return trace


def format_response(trace: Trace, target_points: Mapping[Target, tuple[Point, ...]]) -> str:
    """One step per line, after its tags. A target that was not located gets no tag."""

    def format_step(step: TraceStep) -> str:
        tags = [
            write_tag(Tag(target_points[target], target.description), Syntax.XML)
            for target in step.targets
            if target in target_points
        ]
        return " ".join([*tags, step.text])

    thinking = "\n".join(map(format_step, trace.steps))
    return f"<think> {thinking} </think> <answer>{trace.answer}</answer>"
