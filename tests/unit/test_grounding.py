"""Point tags, whole responses and coordinate frames."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointrft.grounding.frames import Coordinates, Frame, Point, Size
from pointrft.grounding.response import AnswerFormat, parse_response
from pointrft.grounding.steps import read_steps
from pointrft.grounding.syntax import BrokenTagError, Syntax, Tag, read_tags, rewrite_tags, write_tag
from pointrft.scoring.answers import Label
from pointrft.scoring.rules import COUNT, RELAXED, TABMWP

values = st.integers(0, 99_999).map(lambda tenths: tenths / 10)
points = st.builds(Point, values, values)
labels = st.text("ab \"'\\{}[]<>&é%\n", max_size=8).map(str.strip)
tags = st.builds(Tag, st.lists(points, min_size=1, max_size=12).map(tuple), labels)
syntaxes = st.sampled_from([Syntax.XML, Syntax.XML1, Syntax.JSON])
sizes = st.builds(Size, st.integers(1, 5000), st.integers(1, 5000))
FRAGMENTS = [
    "<think>",
    "</think>",
    "<answer>",
    "</answer>",
    "<points",
    ' x0="1"',
    ' y0="2"',
    ">",
    "</points>",
]
FRAGMENTS += ["\\boxed{", '"bbox_2d"', "[1, 2, 3, 4]"]
FRAGMENTS += ["[", "]", "{", "}", '"point_2d"', ":", "[1, 2]", ",", '"label"', '"', "a", " ", "\\"]


@given(st.lists(tags, max_size=3), syntaxes, syntaxes)
def test_tags_survive_writing_and_a_change_of_syntax(written, first, second):
    text = " step ".join(write_tag(tag, first) for tag in written)
    assert read_tags(text) == written
    assert read_tags(rewrite_tags(text, second, lambda point: point)) == written


@given(st.lists(tags, max_size=3), syntaxes)
def test_each_tag_begins_a_numbered_step(written, syntax):
    thinking = "".join(f"{write_tag(tag, syntax)} Step {n}. " for n, tag in enumerate(written, 1))
    assert read_steps(f"<think>Start. {thinking}</think><answer>1</answer>") == [
        (None, None, "Start."),
        *((n, tag, f"Step {n}.") for n, tag in enumerate(written, 1)),
    ]


@pytest.mark.parametrize(
    "text",
    [
        '<point x="1.5" y="2" alt="dot">dot</point>',
        "<points  x1 = '1.5',\ny1=2>\ndot </points >",
        '{"label": "dot", "point_2d": [1.5, 2]}',
    ],
)
def test_other_spellings_are_read(text):
    assert read_tags(f"See {text}.") == [Tag((Point(1.5, 2),), "dot")]


@pytest.mark.parametrize(
    "text",
    [
        '<points x0="1" y0="2">open',
        '<points x0="1">no y</points>',
        '<points x0="1" y1="2">unpaired</points>',
        '<points x0="1" y0="2" x0="3">twice</points>',
        '<points x0="nan" y0="2">no number</points>',
        "stray</points>",
        '[{"point_2d": [1], "label": "short"}]',
    ],
)
def test_a_broken_tag_fails_the_format_but_keeps_the_answer(text):
    with pytest.raises(BrokenTagError):
        read_tags(text)
    parsed = parse_response(f"<think>{text}</think><answer>7</answer>")
    assert (parsed.well_formed, parsed.answer, parsed.tags) == (False, "7", ())


@pytest.mark.parametrize(
    ("text", "well_formed", "answer"),
    [
        (" <think>a < b</think>\n<answer> 7 </answer>\n", True, "7"),
        ("<answer>7</answer>", False, "7"),
        ("<think>a</think><answer> </answer>", False, None),
        ("<think>a</think><answer>7", False, None),
        ("<think>a</think>so<answer>7</answer>", False, "7"),
        ("<think>a</think><answer>6</answer><answer>7</answer>", False, "7"),
    ],
)
def test_the_format_is_one_think_block_and_then_one_answer(text, well_formed, answer):
    parsed = parse_response(text)
    assert (parsed.well_formed, parsed.answer) == (well_formed, answer)


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join), st.sampled_from(AnswerFormat))
def test_no_text_breaks_the_parser(text, answer_format):
    parsed = parse_response(text, answer_format)
    assert not parsed.well_formed or (parsed.answer and parsed.thinking is not None)
    assert parsed.well_formed or bool(read_steps(text, answer_format)) == bool(text.strip())


@pytest.mark.parametrize(
    "fragment",
    [
        "<points ",
        '<points x0="1" y0="2">',
        "<think>",
        "[{",
        '{"',
        "{},",
        "$",
        " ",
        "\\boxed{",
        '"bbox_2d": [1,',
        "<answer>",
    ],
)
def test_a_megabyte_of_malformed_text_is_parsed_and_scored(fragment):
    """Any quadratic scan would take hours here."""
    text = f"[{fragment * (1_000_000 // len(fragment))}x"
    assert not any(parse_response(text, answer_format).well_formed for answer_format in AnswerFormat)
    assert not any(rule.match(text, Label("7")) for rule in (RELAXED, TABMWP, COUNT))


@given(st.sampled_from(Frame), sizes, sizes, st.floats(0, 1), st.floats(0, 1))
def test_a_point_round_trips_through_each_frame_within_rounding(frame, raw, resized, x_fraction, y_fraction):
    coordinates, point = (
        Coordinates(frame, raw, resized),
        Point(x_fraction * raw.width, y_fraction * raw.height),
    )
    steps = {Frame.RAW: raw, Frame.RESIZED: resized}.get(frame, (1000, 1000))
    restored = coordinates.to_raw(coordinates.to_model(point))
    for actual, expected, side, count in zip(restored, point, raw, steps, strict=True):
        assert abs(actual - expected) <= side / count / 2 + 1e-6


def test_a_tag_between_ordinary_braces_is_read():
    parsed = parse_response('<think> {a <points x0="1" y0="2">b</points> c} </think> <answer>1</answer>')
    assert parsed.well_formed and [tag.label for tag in parsed.tags] == ["b"]


@pytest.mark.parametrize(
    ("text", "well_formed", "answer"),
    [
        (r"<think>a</think> So \boxed{\frac{1}{2}}.", True, r"\frac{1}{2}"),
        (r"<think>\boxed{1}</think>\boxed{2} or \boxed{\{3\}}", True, r"\{3\}"),
        (r"<think>{ \boxed{7}</think> seven", False, "7"),
        (r"\boxed{7}", False, "7"),
        (r"so <think>a</think>\boxed{7}", False, "7"),
        (r"<think>a</think>\boxed{7", False, None),
        (r"<think>a</think>\boxed{ }", False, None),
        ("<think>a</think><answer>7</answer>", False, None),
        (r'<think><points x0="1">a</points></think>\boxed{7}', False, "7"),
    ],
)
def test_the_boxed_format_is_one_think_block_and_then_a_box(text, well_formed, answer):
    parsed = parse_response(text, AnswerFormat.BOXED)
    assert (parsed.well_formed, parsed.answer) == (well_formed, answer)


def test_boxes_are_parsed_in_both_forms():
    text = '<think><|box_start|>(1,2),(3,4)<|box_end|></think><answer>[{"bbox_2d": [5, 6.5, 7, 8]}]</answer>'
    assert parse_response(text).boxes == ((1, 2, 3, 4), (5, 6.5, 7, 8))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<answer>{"action": "type", "text": "hi", "point_2d": [1, 2]}</answer>', None),
        ('<answer>[{"point_2d": [1, 2], "label": "a"}]</answer>', None),
        ('<answer>{"do": {"point_2d": [1, 2]}, "bbox_2d": [1, 2, 3, 4]}</answer>', None),
        (r'\boxed{{"point_2d": [1, 2]}}', None),
        ('{"point_2d": [1, 2], "label": "a"}', '<points x0="2" y0="4">a</points>'),
        ('{"note":1.50, "point_2d":[1,2]}', '{"note":1.50, "point_2d":[2,4]}'),
        ('{"bbox_2d": [1, 2,3, 4], "text": "5"}', '{"bbox_2d": [2, 4,6, 8], "text": "5"}'),
        ('<answer>[{"bbox_2d": [1, 2, 3, 4]}]</answer>', '<answer>[{"bbox_2d": [2, 4, 6, 8]}]</answer>'),
        ("<|box_start|>(1,2),(3,4)<|box_end|>", "<|box_start|>(2,4),(6,8)<|box_end|>"),
    ],
)
def test_only_tags_are_rewritten_and_boxes_follow_the_points(text, expected):
    assert rewrite_tags(text, Syntax.XML, lambda point: Point(point.x * 2, point.y * 2)) == (expected or text)
