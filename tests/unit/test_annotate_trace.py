import email.utils
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointrft.annotate.reasoner import INSTRUCTIONS
from pointrft.annotate.trace import (
    MalformedTraceError,
    Target,
    Trace,
    TraceStep,
    format_response,
    parse_trace,
)
from pointrft.grounding.frames import Point
from pointrft.grounding.response import parse_response
from pointrft.grounding.syntax import Tag
from pointrft.utils.openai_client import parse_retry_after

BAR = "<point>bar</point><point_result>1</point_result>"
words = st.lists(st.text("xyz5é<&\"'", min_size=1) | st.just("{x}"), min_size=1, max_size=3).map(" ".join)
targets = st.builds(Target, words, st.integers(1, 3))
steps = st.builds(TraceStep, st.lists(targets, max_size=2).map(tuple), words)
traces = st.builds(Trace, st.lists(steps, min_size=1, max_size=3).map(tuple), words)


@given(traces, st.sampled_from(["\n", "\r\n", "\n\n"]), st.randoms(use_true_random=False))
def test_a_trace_round_trips_and_only_located_targets_leave_tags(trace, newline, random):
    lines = [
        "".join(f"<point>{name}</point> <point_result>{n}</point_result>" for name, n in step.targets)
        + step.text
        for step in trace.steps
    ]
    assert parse_trace(newline.join([*lines, f"<answer>{trace.answer}</answer>"])) == trace
    target_points = {
        target: tuple(Point(n, 7) for n in range(target.expected_count))
        for target in trace.targets
        if random.random() < 0.7
    }
    parsed = parse_response(format_response(trace, target_points))
    assert parsed.well_formed and parsed.answer == trace.answer
    expected = [
        Tag(target_points[t], t.description)
        for step in trace.steps
        for t in step.targets
        if t in target_points
    ]
    assert list(parsed.tags) == expected
    assert all(map(str.endswith, parsed.thinking.split("\n"), (step.text for step in trace.steps)))


FRAGMENTS = [
    BAR,
    "<point>",
    "</point>",
    "<think>",
    "<",
    "answer>",
    "point_2d",
    '<points x0="1" y0="2">',
    "a",
    "\n",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join))
def test_any_reply_is_refused_or_gives_a_well_formed_response_without_points_of_its_own(text):
    try:
        trace = parse_trace(f"{text}<answer>1</answer>")
    except MalformedTraceError:
        return
    parsed = parse_response(format_response(trace, {}))
    assert parsed.well_formed and not parsed.tags


def test_the_example_in_the_instructions_is_a_trace():
    trace = parse_trace(INSTRUCTIONS.partition("For example:")[2])
    assert [[target.expected_count for target in step.targets] for step in trace.steps] == [[1], [2], []]


@pytest.mark.parametrize(
    "text",
    [
        f"```text\n{BAR} It is 3.\n<answer>3</answer>\n```",
        f"{BAR}\nIt is 3.\n**Final answer:** <answer> 3 </answer>.",
        f"It is 3.\n{BAR}\n<answer>3</answer>",
        f"It is {BAR} 3. <answer>3</answer>",
    ],
)
def test_layout_variants_give_the_same_trace(text):
    assert parse_trace(text) == Trace((TraceStep((Target("bar", 1),), "It is 3."),), "3")


@pytest.mark.parametrize(
    "text",
    [
        "It is 3.",
        "<answer>3</answer>",
        "It is 3.<answer> </answer>",
        "It is 3.<answer>3</answer><answer>4</answer>",
        "It is 3.<answer>3</answer> No, it is 4.",
        "<point>bar</point> It is 3.<answer>3</answer>",
        "<point> </point><point_result>1</point_result> It is 3.<answer>3</answer>",
        "<point>bar</point><point_result>one</point_result> It is 3.<answer>3</answer>",
        pytest.param("<point>" * 150_000 + "<answer>3</answer>", id="a megabyte of open points"),
        pytest.param("<answer>" * 150_000, id="a megabyte of open answers"),
    ],
)
def test_malformed_traces_are_refused(text):
    with pytest.raises(MalformedTraceError):
        parse_trace(text)


def test_retry_after_in_each_form():
    def parse_headers(**headers):
        return parse_retry_after({name.replace("_", "-"): value for name, value in headers.items()})

    assert parse_headers(retry_after="90") == 90
    assert parse_headers(retry_after="1", retry_after_ms="250.0") == 0.25
    assert 90 < parse_headers(retry_after=email.utils.formatdate(time.time() + 120, usegmt=True)) <= 120
    assert parse_headers() == parse_headers(retry_after="nan") == parse_headers(retry_after="-3") == 0
