"""The six benchmarks, read from their real samples."""

import json
import re
from collections import Counter

import pytest

from pointrft.data.readers import read_examples, read_rows
from pointrft.data.sources import is_test_split
from pointrft.utils.errors import PointRftError
from tests.support import write_jsonl


def index_by_id(examples):
    assert len({example.id for example in examples}) == len(examples)
    return {example.id: example for example in examples}


@pytest.mark.parametrize(
    ("path", "split", "parts"),
    [
        ("chartqa", "train", {"human": 100, "augmented": 200}),
        ("chartqa", "test", {"human": 50, "augmented": 50}),
        ("chartqa@test", "train", {"human": 50, "augmented": 50}),
        ("chartqa/test", "train", {"human": 50, "augmented": 50}),
        ("chartqa/test/test_human.json", "train", {"human": 50}),
        ("plotqa", "test", {"line": 2, "vbar_categorical": 1, "dot_line": 1}),
        ("iconqa", "test", {"choose_img": 10, "choose_txt": 10, "fill_in_blank": 10}),
        ("tabmwp", "test", {"free_text": 26, "multi_choice": 4}),
        ("superclevr/demo_counting_derived.jsonl", "test", {"": 4}),
    ],
)
def test_every_row_is_read_with_its_images(shared_data, path, split, parts):
    examples = index_by_id(read_examples(shared_data / path, split)).values()
    assert Counter(example.part for example in examples) == parts
    assert all(e.answer and e.images and all(image.is_file() for image in e.images) for e in examples)
    assert {example.dataset for example in examples} == {re.match("[a-z]+", path)[0]}


def test_chartqa_rows_are_the_logged_ones(shared_data):
    logged = json.loads((shared_data / "chartqa/model_outputs/qwen2.5-vl-7b_direct.json").read_text())
    examples = read_examples(shared_data / "chartqa", "test")
    assert [(e.images[0].name, e.question, e.answer, f"test_{e.part}") for e in examples] == [
        (row["imgname"], row["query"], row["answer"], row["split"]) for row in logged
    ]


def test_test_splits_are_recognized_and_never_used_as_validation(shared_data):
    for path in ("chartqa/test", "plotqa/test", "iconqa@test", "tabmwp/problems_test1k.json"):
        assert is_test_split(shared_data / path, "val")
    assert not is_test_split(shared_data / "chartqa/train", "val")
    with pytest.raises(PointRftError, match="holds no val split"):
        read_examples(shared_data / "chartqa", "val")


def test_plotqa_numbers_become_text(shared_data, tmp_path):
    assert [e.answer for e in read_examples(shared_data / "plotqa", "test")] == [
        "0.15",
        "2",
        "90000.0",
        "Yes",
    ]
    (tmp_path / "qa_pairs_v1.json").write_text('[{"image_index": 7, "question_string": "q", "answer": 9e+4}]')
    (example,) = read_examples(tmp_path)
    assert (example.answer, example.images) == ("90000", (tmp_path / "png" / "7.png",))


def test_iconqa_indices_become_letters_in_each_task(shared_data):
    rows = index_by_id(read_examples(shared_data / "iconqa", "test"))
    image_choice, text_choice, blank = (
        rows["choose_img/104"],
        rows["choose_txt/18"],
        rows["fill_in_blank/1451"],
    )
    assert [path.stem for path in image_choice.images] == ["image", *(f"choice_{n}" for n in range(4))]
    assert image_choice.answer == "C" and "(C) image 4" in image_choice.question
    assert (
        text_choice.answer == "B"
        and "(A) yes (B) no" in text_choice.question
        and len(text_choice.images) == 1
    )
    assert blank.answer == "3" and blank.question.endswith("The bottom row has one less.")


def test_iconqa_hub_rows_need_every_choice_image(tmp_path):
    row = {"question": "q", "ques_type": "choose_img", "query_image": "q.png", "answer": "choice_1.png"}
    row |= {"choice_image_0": "0.png", "choice_image_1": "1.png", "choices": "choice_0.png,choice_1.png"}
    text_choice = row | {"ques_type": "choose_txt", "choices": "7,8", "answer": "7"}
    three = row | {"choices": "choice_0.png,choice_1.png,choice_2.png"}
    examples, (problem,) = read_rows(write_jsonl(tmp_path / "rows.jsonl", [row, text_choice, three]), "test")
    assert [(len(example.images), example.answer) for example in examples] == [(3, "B"), (1, "A")]
    assert '"choice_image_2" is missing' in problem


def test_tabmwp_questions_carry_their_unit_and_options(shared_data):
    rows = index_by_id(read_examples(shared_data / "tabmwp", "test"))
    assert (rows["123"].answer, rows["123"].unit) == ("4,656", "$")
    assert rows["123"].question.endswith("(Unit: $)")
    assert rows["1247"].answer == "C" and "(C) Luna" in rows["1247"].question


def test_charxiv_reasoning_is_the_default_and_descriptive_is_named(shared_data, tmp_path):
    rows = index_by_id(read_examples(shared_data / "charxiv", "val"))
    assert (
        len(rows) == 30 and rows["62"].images[0].resolve() == shared_data.resolve() / "charxiv/images/62.jpg"
    )
    assert (rows["62"].answer, rows["62"].part) == ("4", "number-in-general")
    assert rows["62"].question.endswith("phase? Answer with an integer.")
    rows = index_by_id(read_examples(shared_data / "charxiv/data/descriptive_val.json"))
    assert len(rows) == 120 and "the bottom subplot" in rows["62.1"].question and rows["62.1"].answer == "10"
    assert "row 4, column 1" in rows["153.1"].question
    hub = {"image": "a.jpg", "reasoning_q": "Mean?", "reasoning_a": "38.92", "reasoning_a_type": 4}
    (example,) = read_examples(write_jsonl(tmp_path / "hub.jsonl", [hub]))
    assert example.question == "Mean? Answer with a number with 2 decimal places."


def test_counting_rows_have_a_region_for_each_object(shared_data):
    assert [e.answer for e in read_examples(shared_data / "superclevr", "test")[:3]] == ["4", "9", "10"]
    examples = read_examples(shared_data / "superclevr/demo_counting_derived.jsonl")
    assert [len(example.regions) for example in examples] == [7, 9, 5, 3]
    x0, y0, x1, y1 = examples[3].regions[0]
    assert ((x0 + x1) / 2, (y0 + y1) / 2) == (525, 181)


def test_a_bad_first_row_does_not_hide_the_layout(tmp_path):
    row = {"image_path": "superCLEVR_0.png", "question": "How many?", "ground_truth": 2}
    examples, problems = read_rows(write_jsonl(tmp_path / "rows.jsonl", ["comment", row]), "test")
    assert [example.dataset for example in examples] == ["superclevr"] and len(problems) == 1


def test_counting_takes_mask_boxes_from_the_whole_scene_file(tmp_path):
    masks = {"0": {"obj": [[10, 20, 30, 40], "1,2"]}, "1": {"obj": [[0, 0, 0, 0], "3"]}}
    scenes = {
        "info": {"split": "new"},
        "scenes": [{"image_filename": "superCLEVR_0.png", "obj_mask_box": masks}],
    }
    (tmp_path / "superCLEVR_scenes.json").write_text(json.dumps(scenes))
    row = {"image_path": "./images/superCLEVR_0.png", "question": "How many?", "ground_truth": 2}
    assert read_examples(write_jsonl(tmp_path / "rows.jsonl", [row]))[0].regions == ((10, 20, 40, 60),)
