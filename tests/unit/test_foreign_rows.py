"""Conventions of other data sets and trainers that would change a label or a target if misread."""

import time

import pytest

from pointrft.data.readers import read_rows
from pointrft.data.records import Example
from pointrft.scoring.responses import SampledResponse
from pointrft.scoring.reward_signatures import RewardBatch, select_convention
from tests.support import write_jsonl


def read_row(directory, row):
    return read_rows(write_jsonl(directory / "rows.jsonl", [row]), "train")


@pytest.mark.parametrize(
    ("options", "answer", "expected"),
    [
        ({"option1": "red", "option2": "blue"}, "1", "A"),
        ({"option_1": "red", "option_2": "blue"}, 2, "B"),
        ({"choice_0": "red", "choice_1": "blue"}, 1, "B"),
        ({"options": {"1": "red", "2": "blue", "3": "green"}}, 2, "B"),
        ({"option1": "red", "option2": "", "option3": "green"}, 3, "B"),
        ({"options": ["red", "blue"]}, 1, "B"),
    ],
)
def test_a_numeric_label_follows_the_numbers_of_the_options(tmp_path, options, answer, expected):
    examples, problems = read_row(tmp_path, {"question": "Which?", "answer": answer, **options})
    assert ([example.answer for example in examples], problems) == ([expected], [])


def test_ms_swift_box_placeholders_are_refused(tmp_path):
    messages = [{"role": "user", "content": "Find the dog."}, {"role": "assistant", "content": "<bbox>"}]
    examples, problems = read_row(tmp_path, {"messages": messages, "objects": {"bbox": [[1, 2, 3, 4]]}})
    assert not examples and "<bbox>" in problems[0]


@pytest.mark.parametrize("extra_info", [{"index": 3}, '{"index": 3}', "plain text"])
def test_verl_extra_info_is_passed_as_stored(extra_info):
    convention = select_convention("verl", lambda data_source, solution_str, ground_truth: 0, pytest)
    example = Example("", (), "q", "5", columns={"extra_info": extra_info})
    batch = RewardBatch([SampledResponse(None, None, (), False, "", 0)], [example], 0, 0, True, {})
    assert convention.build_arguments(batch)[1]["extra_info"] == extra_info


def test_options_that_the_question_lists_in_another_order_are_refused(tmp_path):
    row = {"question": "Which? A. blue B. red", "choices": ["red", "blue"], "answer": "red"}
    examples, problems = read_row(tmp_path, row)
    assert not examples and "another order" in problems[0]


def test_whitespace_in_an_options_cell_takes_linear_time(tmp_path):
    row = {"question": "Which?", "options": f"A. red{' ' * 8000}bar B. blue", "answer": "B"}
    start = time.process_time()
    assert read_row(tmp_path, row).examples[0].choices[1] == "blue"
    assert time.process_time() - start < 0.2
