"""Users' rows in our columns and in those of other trainers: nothing in them may be lost."""

import json
import shutil

import pytest

from pointrft.config import DataSettings
from pointrft.data.fingerprint import compute_rows_fingerprint, compute_rows_fingerprint_v1
from pointrft.data.readers import ReadOptions, read_examples
from pointrft.data.serialization import serialize_example
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.utils.errors import PointRftError
from tests.support import write_jsonl, write_noise_image

LETTER_QUESTION = "Which?\nOptions: (A) red (B) blue\nAnswer with the option's letter."


@pytest.fixture
def read_row(tmp_path):
    def read(row, **columns):
        file = write_jsonl(tmp_path / "rows.jsonl", [row])
        (example,) = read_examples(file, options=ReadOptions(columns=columns))
        return example

    return read


def create_turns(*contents, role="role", content="content", roles=("user", "assistant")):
    return [{role: roles[index % 2], content: text} for index, text in enumerate(contents)]


def create_sharegpt_turns(*contents):
    return create_turns(*contents, role="from", content="value", roles=("human", "gpt"))


def format_prompt(example):
    """Each turn as text, with an image as its file's stem in brackets."""
    return [
        (role, "".join(p if isinstance(p, str) else f"[{example.images[p].stem}]" for p in content))
        for role, content in example.get_messages()
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"file_name": "a.png", "question": "Q"}, "[a]Q"),
        ({"image": None, "image_path": "a.png", "image_url": "http://host/a.png", "question": "Q"}, "[a]Q"),
        ({"images": ["a.png"], "conversations": create_sharegpt_turns("Q", "A")}, "[a]Q"),
        ({"problem": "Q", "answer": 7, "file_name": "paper.pdf"}, "Q"),
        ({"question": "Name a file like a.png", "solution": "b.png"}, "Name a file like a.png"),
        ({"problem": "X <image> or <image>?", "images": ["a.png", "b.png"]}, "X [a] or [b]?"),
        ({"question": "Q", "image_2": "b.png", "image_1": "a.png", "image_3": None}, "[a][b]Q"),
        ({"question": "<image 2> or <image 1>?", "image_1": "a.png", "image_2": "b.png"}, "[b] or [a]?"),
        ({"imgname": "a.png", "query": "See <image> now", "label": "1"}, "See [a] now"),
        ({"image": {"image": "file://a.png"}, "question": "Q", "video": "clip-7"}, "[a]Q"),
        (
            {"messages": create_turns([{"type": "text", "text": "Q"}, {"type": "image", "image": "a.png"}])},
            "Q[a]",
        ),
        ({"messages": create_turns([{"type": "image_url", "image_url": {"url": "a.png"}}])}, "[a]"),
        ({"messages": {"role": ["user"], "content": ["<image>\nQ"]}, "image": "a.png"}, "[a]\nQ"),
        ({"prompt": json.dumps(create_turns("Q<image>")), "image": "a.png"}, "Q[a]"),
    ],
)
def test_each_image_is_read_and_stands_at_its_placeholder(read_row, row, expected):
    assert format_prompt(read_row(row)) == [("user", expected)]


def test_placeholders_survive_a_column_mapping(read_row):
    row = {"data": {"files": ["a.png"], "texts": ["Q <image>"]}}
    assert format_prompt(read_row(row, image="data.files", question="data.texts.0")) == [("user", "Q [a]")]


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"chart": "a.PNG"}, "data.image_column=chart"),
        ({"chart": "extensionless"}, "data.image_column=chart"),
        ({"image": None, "meta": {"files": ["a.jpg"]}}, "data.image_column=meta.files"),
        ({"img": "a.png", "image_path": "b.png"}, "data.image_column=img"),
        ({"image_id": 12}, "data.image_column=image_id"),
        ({"image": "a.png", "images": ["b.png"]}, "different images"),
        ({"image": "https://host/a.png"}, "is a URL"),
        ({"problem": "<video>Q", "videos": ["v.mp4"]}, "has <video>"),
        ({"image": "a.png", "videos": ["v"]}, 'has "videos"'),
        ({"clip": "v.mp4"}, '"clip" holds a video'),
        ({"tools": '[{"name": "zoom"}]'}, 'has "tools"'),
        ({"problem": "<image>Q"}, "has <image> but the row has no image"),
        ({"problem": "<image>Q", "images": ["a.png", "b.png"]}, r"placeholders \(1\) .* images \(2\)"),
        ({"problem": create_turns([{"type": "video", "video": "v.mp4"}])}, "type 'video' is not supported"),
        ({"problem": create_turns([{"type": "text"}])}, 'has no "text"'),
        ({"problem": create_turns("Q", "A", roles=("user", "tool"))}, "message 2: the role 'tool'"),
        ({"problem": create_turns("Q", "S", roles=("user", "system"))}, "must come first"),
        ({"problem": create_turns("A", roles=("assistant",))}, "must end with a user message"),
        ({"choices": ["red", "blue"], "answer": "green"}, "not among the options"),
        ({"choices": [1, 2, 3], "answer": 2}, "both option B's text and option C's position"),
        ({"choices": ["a.png", "b.png"], "answer": "A"}, "options that are images"),
        ({"A": "red", "B": "blue", "D": "gray", "answer": "D"}, "consecutive letters"),
    ],
)
def test_a_row_that_would_lose_content_is_refused(read_row, tmp_path, cells, message, is_mapped):
    write_noise_image(tmp_path / "a.png", 4, 4).rename(tmp_path / "extensionless")
    with pytest.raises(PointRftError, match=f"line 1: .*{message}"):
        read_row({"problem": "Q"} | cells, **({"question": "problem"} if is_mapped else {}))


@pytest.mark.parametrize(
    "cells",
    [
        {"choices": ["red", "blue"], "answer": "B"},
        {"Options": "['red', 'blue']", "answer": "(B)"},
        {"options": ["A. red", "B. blue"], "answer": "B. blue"},
        {"options": "A. red\nB. blue", "answer": "<answer>B</answer>"},
        {"options": {"B": "blue", "A": "red", "C": None}, "answer": "Blue"},
        {"choices": {"text": ["red", "blue"], "label": ["A", "B"]}, "answer": 1},
        {"A": "red", "B": "blue", "C": "", "answer": "B"},
        {"option_a": "red", "option_b": "blue", "answer": "b"},
    ],
)
def test_options_reach_the_prompt_and_each_spelling_earns_the_reward(read_row, cells):
    example = read_row({"question": "Which?"} | cells)
    assert (example.question, example.answer, example.choices) == (LETTER_QUESTION, "B", ("red", "blue"))
    verdicts = [AnswerMatcher().is_correct(answer, example) for answer in ("B", "(B)", "B.", "blue", "A")]
    assert verdicts == [True, True, True, True, False]


def test_options_are_listed_once_and_agree_with_the_target(read_row):
    row = {"question": "Which? A. red B. blue", "choices": ["red", "blue"], "answer": "blue"}
    assert read_row(row).question == row["question"]
    spelled_out = read_row(row | {"question": "Which?", "response": "<answer>blue</answer>"})
    assert spelled_out.question == "Which?\nOptions: (A) red (B) blue"
    assert read_row({"question": "Sum?", "a": 1, "b": 2, "answer": 3}).question == "Sum?"


def test_options_that_are_images_are_told_apart(read_row):
    row = {"question": "Which?", "images": ["a.png", "b.png"], "choices": ["<image>"] * 2, "answer": "B"}
    example = read_row(row)
    assert "(A) [a] (B) [b]" in format_prompt(example)[0][1]
    assert [AnswerMatcher().is_correct(letter, example) for letter in "AB"] == [False, True]


@pytest.mark.parametrize(
    "cells",
    [
        {"conversations": create_sharegpt_turns("<image>Q1", "A1", "Q2<image>", "So <answer>7</answer>")},
        {"prompt": create_turns("<image>Q1", "A1", "Q2<image>"), "completion": "So <answer>7</answer>"},
        {"history": [["<image>Q1", "A1"]], "query": "Q2<image>", "response": "So <answer>7</answer>"},
    ],
)
def test_a_conversation_is_one_row_with_its_history(read_row, cells):
    example = read_row({"system": "S", "images": ["a.png", "b.png"]} | cells)
    assert format_prompt(example) == [
        ("system", "S"),
        ("user", "[a]Q1"),
        ("assistant", "A1"),
        ("user", "Q2[b]"),
    ]
    assert (example.question, example.answer, example.response) == ("Q2", "7", "So <answer>7</answer>")
    assert example.is_conversation


@pytest.mark.parametrize(
    ("label", "answers"),
    [
        (["blue", "navy", "blue"], ("blue", "navy")),
        (False, ("false",)),
        (0, ("0",)),
        ([10, 20, 30.5, 40], ()),
        ({"count": 2}, ()),
        (None, ()),
    ],
)
def test_a_label_gives_its_answers_and_stays_available_as_stored(read_row, label, answers):
    example = read_row({"question": "Q", "answer": label})
    assert (example.answers, example.label) == (answers, label)


def test_a_users_rows_are_not_detected_as_a_benchmarks(read_row):
    assert read_row({"image": "a.png", "query": "Q", "label": 60}).dataset == ""
    assert read_row({"image_path": "a.png", "question": "Q", "ground_truth": 60}).dataset == ""


@pytest.mark.parametrize("fragment", ['\\"', "[", " "])
def test_a_megabyte_cell_that_starts_like_a_list_is_read_in_linear_time(read_row, fragment):
    question = f"[x{fragment * (1_000_000 // len(fragment))}x"
    assert read_row({"question": question}).question == question


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": ["a", "b"]},
        {"question": "Q", "answer": {"count": 2}},
        {"system": "S", "question": "Q <image> now", "answer": "1"},
        {"question": "Q", "choices": ["B", "A"], "answer": "(A) B"},
        {"messages": create_turns("Q1", "A1", "<image>Q2", "A2")},
    ],
)
def test_a_serialized_example_reads_back_the_same(read_row, row):
    example = read_row(row | {"image": "a.png"})
    copy = read_row(serialize_example(example) | {"image": "a.png"})
    for field in ("question", "messages", "is_conversation", "answers", "choices"):
        assert getattr(copy, field) == getattr(example, field)


def test_version_1_rows_are_unchanged(tmp_path):
    rows = [
        {"image": "a.png", "conversations": create_sharegpt_turns("<image>\nQ1", "A1", "Q2", "A2")},
        {"images": ["a.png"], "problem": "Q3 <image>", "answer": "A3"},
        {"image": "a.png", "question": "<image>Q4", "answer": "A4", "choices": ["A4", "other"]},
    ]
    files = (write_jsonl(tmp_path / "rows.jsonl", [row]) for row in rows)
    examples = [example for file in files for example in read_examples(file, options=ReadOptions(version=1))]
    assert [(e.id, format_prompt(e), e.answer, e.is_conversation) for e in examples] == [
        ("1.1", [("user", "[a]Q1")], "A1", False),
        ("1.2", [("user", "[a]Q2")], "A2", False),
        ("1", [("user", "[a]Q3")], "A3", False),
        ("1", [("user", "[a]<image>Q4")], "A4", False),
    ]


def test_the_fingerprint_follows_contents_and_not_locations(read_row, tmp_path):
    shutil.copy(write_noise_image(tmp_path / "a.bmp", 200, 200), tmp_path / "b.bmp")
    row = {"image": "a.bmp", "question": "Q", "answer": "1"}
    original = [read_row(row)]
    fingerprint, old_fingerprint = compute_rows_fingerprint(original), compute_rows_fingerprint_v1(original)
    assert compute_rows_fingerprint([read_row(row | {"image": "b.bmp"})]) == fingerprint
    for change in ({"system": "S"}, {"question": "Q<image>"}, {"answer": ["1", "one"]}, {"weight": 2}):
        assert compute_rows_fingerprint([read_row(row | change)]) != fingerprint
    content = bytearray((tmp_path / "a.bmp").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "a.bmp").write_bytes(content)
    assert compute_rows_fingerprint(original) != fingerprint
    assert compute_rows_fingerprint_v1(original) == old_fingerprint


@pytest.mark.parametrize("value", ["a.csv,b.csv", "[a.csv, b.csv]", '["a.csv", "b.csv"]', ["a.csv", "b.csv"]])
def test_data_paths_may_be_lists(value):
    assert [path.name for path in DataSettings(train=value).get_paths("train")] == ["a.csv", "b.csv"]
