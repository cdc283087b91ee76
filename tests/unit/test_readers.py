"""Our own rows, and the file formats that can hold them."""

import base64
import csv
import io
import json
import pickle
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pointrft.data.delimited import DelimitedFileError, iter_delimited_rows
from pointrft.data.image_cache import is_cached_image
from pointrft.data.order import get_batch_indices, sample_subset
from pointrft.data.readers import ReadOptions, read_examples, read_rows
from pointrft.data.sources import is_test_split
from pointrft.utils.errors import PointRftError
from tests.support import write_jsonl, write_noise_image

ROWS = [
    {"image": "a.png", "question": 'Which, "exactly", is größer?', "answer": "1.50"},
    {"image": "b.png", "question": "Two\nlines?", "answer": "None"},
    {"image": "c.png", "question": "Code?", "answer": "007"},
]
CSV = 'image,question,answer\na.png,"Which, ""exactly"", is größer?",1.50\n'
CSV += 'b.png,"Two\nlines?",None\nc.png,Code?,007\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def format_delimited(delimiter, rows=ROWS):
    writer = csv.DictWriter(buffer := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def get_cells(examples):
    return [{"image": e.images[0].name, "question": e.question, "answer": e.answer} for e in examples]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def create_png_record(color):
    Image.new("RGB", (30, 20), color).save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", LINES),
        ("rows.jsonl", "\ufeff" + LINES),
        ("rows.jsonl", LINES.replace("\n", "\r\n")),
        ("rows.jsonl", "\n" + LINES.replace("\n", "\n \n").rstrip()),
        ("rows.jsonl", LINES.replace('"1.50"', "1.50")),
        ("rows.jsonl", LINES.replace('"1.50"', '["1.50"]').replace('"b.png"', '["b.png"]')),
        ("rows.jsonl", LINES.replace(" is ", "\xa0is ")),
        ("rows.json", json.dumps(ROWS)),
        ("rows.json", "\ufeff" + json.dumps(ROWS, indent=1, ensure_ascii=False).replace("\n", "\r\n")),
        ("rows.json", json.dumps(ROWS).replace('"1.50"', "1.50")),
        ("rows.json", json.dumps(dict(zip("xyz", ROWS, strict=True)))),
        ("rows.jsonl", LINES.replace('"question"', '"Question"').replace('"image"', '"img"')),
        ("rows.csv", CSV),
        (
            "rows.csv",
            "Chart questions,,\n\n" + CSV.replace("image,question,answer", "Image, Question ,ANSWER"),
        ),
        ("rows.csv", "sep=;\n" + format_delimited(";").replace("1.50", "1,50")),
        ("rows.csv", format_delimited("\t")),
        ("rows.tsv", format_delimited("\t")),
        ("rows.csv", CSV.replace(".png,", ".png, ")),
        ("rows.CSV", "\ufeff\n" + CSV.replace("answer\n", "answer\r\n") + ",,\n"),
    ],
)
def test_files_as_people_save_them_give_the_clean_rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert get_cells(read_examples(tmp_path / name)) == ROWS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("rows.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        ("rows.json", json.dumps(ROWS, ensure_ascii=False).encode("cp1252"), "not UTF-8"),
        ("rows.jsonl", b"\n", "no rows"),
        ("rows.jsonl", LINES[:-9].encode(), "line 3: not one JSON object per line"),
        ("rows.jsonl", b"[1]", "line 1: a row must be one JSON object"),
        ("rows.jsonl", b'{"qestion": "q"}', 'the row has "qestion"'),
        ("rows.jsonl", json.dumps(ROWS, indent=1).encode(), "must end in .json"),
        ("rows.jsonl", b'{"question": "\\ud83d"}', "surrogate"),
        ("rows.jsonl", b'{"question": "q", "regions": [[9, 0, 1, 5]]}', "x0 ≤ x1"),
        ("rows.jsonl", b'{"question": "q", "regions": [[9, 0, NaN, 5]]}', "lists of 4 numbers"),
        ("rows.json", b'[{"question": "q", "answer": NaN}]', "no NaN"),
        ("rows.json", LINES.encode(), "must end in .jsonl"),
        ("rows.json", json.dumps(ROWS)[:-9].encode(), "not valid JSON after row 2"),
        ("rows.csv", b"image;question;answer\na.png;q;1,500\n", "line 2: 1,500 is ambiguous"),
        ("rows.csv", b"image question answer\n", "line 1: expected two or more column names"),
        ("rows.csv", b"question,answer,answer\nq,1,2\n", "line 1: a column name appears twice"),
        ("rows.csv", b'question,answer\nq,1\n"Open,5\nq,6\n', "line 3: .*quotes"),
        ("rows.csv", b'question,answer\n"Open,5\nq,6\nIs it 12",7\n', "line 2: .* only on line 4"),
        ("rows.tsv", b'question\tanswer\n"Open\t5\nq\t6\nIs it 12"\t7\n', "line 2: .* only on line 4"),
        ("rows.arrow", b"ARROW", "cannot load"),
        ("rows.csv", b"image,question,answer\na.png,q,1,500\n", "line 2: has 4 cells under 3"),
        ("rows.parquet", b"PAR1", "cannot load"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(PointRftError, match=message) as error:
        read_examples(tmp_path / name)
    assert name in str(error.value)


def test_regions_and_other_columns_reach_the_example(tmp_path):
    row = ROWS[0] | {"regions": [[1, 2, 3.5, 4]], "weight": 0.25, "more": {"list": [1, 1.5]}}
    (example,) = read_examples(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert example.regions == ((1, 2, 3.5, 4),)
    assert json.dumps(example.columns) == '{"weight": 0.25, "more": {"list": [1, 1.5]}}'
    assert {pickle.loads(pickle.dumps(example))} == {example}


def test_every_bad_row_is_listed_and_the_rest_keep_their_ids(tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [ROWS[0], {"question": " "}, ROWS[1], {"answer": 1}])
    examples, problems = read_rows(file, "train")
    assert [example.id for example in examples] == ["1", "3"]
    assert [problem.partition(":")[0] for problem in problems] == [f"{file}, line 2", f"{file}, line 4"]


def test_columns_are_mapped_and_a_mistyped_one_is_refused(tmp_path):
    (file := tmp_path / "rows.tsv").write_text(
        "file\tq\tanswer\tgold\tbox\nsub\\a.png\tWhy?\t1\t2\t[1, 2, 3, 4]\n"
    )
    columns = {"image": "file", "question": "q", "answer": "gold", "regions": "box"}
    (example,) = read_examples(file, options=ReadOptions(images=Path("/images"), columns=columns))
    assert (example.images, example.question, example.answer) == ((Path("/images/sub/a.png"),), "Why?", "2")
    assert example.regions == ((1, 2, 3, 4),)
    assert example.columns.items() >= {"answer": "1", "gold": "2"}.items() and "file" not in example.columns
    with pytest.raises(PointRftError, match='no column "gould"'):
        read_examples(file, options=ReadOptions(columns=columns | {"answer": "gould"}))


def test_easyr1_parquet_keeps_each_rows_own_images(tmp_path, datasets):
    rows = {
        "problem": ["<image>One?", "None?", "<image><image>\nTwo?"],
        "images": [[create_png_record("red")], [], [create_png_record("blue"), create_png_record("red")]],
        "answer": ["1", "0", "2"],
    }
    table = datasets.Dataset.from_dict(rows).cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "train-00000-of-00001.parquet")
    examples = read_examples(tmp_path)
    assert [example.question for example in examples] == ["One?", "None?", "Two?"]
    stored = [[path.read_bytes() for path in example.images] for example in examples]
    assert stored == [[image["bytes"] for image in images] for images in rows["images"]]


def test_an_embedded_image_under_another_name_is_not_dropped(tmp_path, datasets):
    rows = {"figure": [create_png_record("red")], "question": ["q"], "answer": [3]}
    datasets.Dataset.from_dict(rows).to_parquet(file := tmp_path / "rows.parquet")
    with pytest.raises(PointRftError, match="image_column=figure"):
        read_examples(file)
    (example,) = read_examples(file, options=ReadOptions(columns={"image": "figure"}))
    assert (Image.open(example.images[0]).size, example.answer) == ((30, 20), "3")


def test_a_hub_id_is_loaded_by_split(tmp_path, datasets, monkeypatch):
    def create_split(label):
        rows = {
            "image": [create_png_record("red")],
            "query": ["q"],
            "label": [[label]],
            "human_or_machine": [1],
        }
        table = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
        return table.cast_column("human_or_machine", datasets.ClassLabel(names=["human", "machine"]))

    hub = {("owner/charts", None): datasets.DatasetDict(validation=create_split("v"), test=create_split("t"))}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    (example,) = read_examples(Path("owner/charts"), "val")
    assert (example.answer, example.part, example.source) == (
        "v",
        "augmented",
        "owner/charts@validation, row 1",
    )
    assert read_examples(Path("owner/charts@test"))[0].answer == "t"
    assert is_test_split(Path("owner/charts@test"), "val")
    with pytest.raises(PointRftError, match="no split train; add @ and one of validation, test"):
        read_examples(Path("owner/charts"))
    with pytest.raises(PointRftError, match="No such file"):
        read_examples(Path("owner/charts.jsonl"))


def test_unquoted_tsv_keeps_its_quotes_and_its_rows(tmp_path):
    questions = ['"Other" is how tall?', 'Is it 12"?', '"Never closed', "Plain?"]
    (file := tmp_path / "rows.tsv").write_text("question\tanswer\n" + "".join(f"{q}\t1\n" for q in questions))
    examples = read_examples(file)
    assert [(e.question, e.source) for e in examples] == [
        (question, f"{file}, line {number}") for number, question in enumerate(questions, 2)
    ]


@given(
    st.lists(st.tuples(*[st.text('ab ,;\t"\n', min_size=1, max_size=6).map("x{}x".format)] * 2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_is_read_back_or_refused_by_line(pairs, delimiter):
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    try:
        result = [
            row for _, row in iter_delimited_rows(io.StringIO(format_delimited(delimiter, rows), newline=""))
        ]
    except DelimitedFileError as error:
        assert "looks like another row" in str(error) and any("\n" in cell for pair in pairs for cell in pair)
    else:
        assert result == rows


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["blue"]', ("blue",)),
        ("['blue', \"it's navy\"]", ("blue", "it's navy")),
        ("['blue' 'navy']", ("blue", "navy")),
        ("[5]", ("5",)),
        ("[2014, 2016]", ("[2014, 2016]",)),
        ("TRUE", ("TRUE",)),
    ],
)
def test_list_cells_in_csv_are_lists(tmp_path, cell, expected):
    rows = [{"image": "['a.png', 'b.png']", "question": "q", "answer": cell}, {"question": "q", "answer": 1}]
    (file := tmp_path / "rows.csv").write_text(format_delimited(",", rows))
    first, text_only = read_examples(file)
    assert (first.answers, [path.name for path in first.images]) == (expected, ["a.png", "b.png"])
    assert text_only.images == ()


def test_a_large_base64_image_in_tsv_is_read_and_other_long_text_is_not_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    content = write_noise_image(tmp_path / "a.png", 300, 300).read_bytes()
    cells = [encoded := base64.b64encode(content).decode(), f"data:image/png;base64,{encoded}", "A" * 200_000]
    rows = [{"image": cell, "question": "q"} for cell in cells]
    (file := tmp_path / "rows.tsv").write_text(format_delimited("\t", rows))
    examples, (problem,) = read_rows(file, "train")
    assert [example.images[0].read_bytes() for example in examples] == [content, content]
    assert is_cached_image(examples[0].images[0]) and not is_cached_image(tmp_path / "a.png")
    assert "line 4" in problem and "neither a path nor a base64 image" in problem and len(problem) < 300


def test_save_to_disk_directories_are_read_by_split(tmp_path, datasets):
    def create_split(colors):
        rows = {"image": list(map(create_png_record, colors)), "question": ["q"] * len(colors)}
        table = datasets.Dataset.from_dict(rows | {"label": range(len(colors))})
        return table.cast_column("image", datasets.Image()).cast_column(
            "label", datasets.ClassLabel(names=colors)
        )

    splits = datasets.DatasetDict(train=create_split(["red", "blue"]), validation=create_split(["green"]))
    splits.save_to_disk(tmp_path / "set", num_shards={"train": 2, "validation": 1})
    (tmp_path / "set" / "train" / "cache-1.arrow").write_text("not data")
    for path, split, colors in (
        ("set", "train", ["red", "blue"]),
        ("set", "val", ["green"]),
        ("set/validation", "train", ["green"]),
    ):
        assert [(e.answer, e.images[0].read_bytes()) for e in read_examples(tmp_path / path, split)] == [
            (color, create_png_record(color)["bytes"]) for color in colors
        ]


@pytest.mark.parametrize(("subdirectory", "name"), [("", "metadata.jsonl"), ("train", "metadata.csv")])
def test_an_imagefolder_is_read(tmp_path, subdirectory, name):
    (directory := tmp_path / subdirectory).mkdir(exist_ok=True)
    rows = [{"file_name": "a.png", "question": "q", "answer": "1"}]
    (directory / name).write_text(
        format_delimited(",", rows) if name.endswith("csv") else json.dumps(rows[0])
    )
    assert read_examples(tmp_path)[0].images == (directory / "a.png",)


def test_verl_parquet_is_read_and_its_test_file_may_validate(tmp_path, datasets):
    content = [{"type": "image", "text": None}, {"type": "text", "text": "Which?"}]
    row = {
        "data_source": "bars",
        "prompt": [{"role": "user", "content": content}],
        "images": [create_png_record("red")],
        "answer": "A worked solution.",
        "reward_model": {"style": "rule", "ground_truth": "red"},
        "extra_info": {"index": 0, "gold": "crimson"},
    }
    datasets.Dataset.from_list([row]).to_parquet(file := tmp_path / "test.parquet")
    (example,) = read_examples(file)
    assert (example.messages, example.answer, example.is_conversation) == (
        (("user", (0, "Which?")),),
        "red",
        True,
    )
    assert example.columns == {
        key: row[key] for key in ("data_source", "answer", "reward_model", "extra_info")
    }
    assert (
        read_examples(file, options=ReadOptions(columns={"answer": "extra_info.gold"}))[0].answer == "crimson"
    )
    assert not is_test_split(file, "val")
    benchmark_row = {"image": create_png_record("red"), "query": "q", "label": ["1"], "human_or_machine": 0}
    datasets.Dataset.from_list([benchmark_row]).to_parquet(file)
    assert is_test_split(file, "val")


def test_point_cot_percentages_become_pixels(tmp_path, shared_data):
    write_noise_image(tmp_path / "15751.png", 800, 557)
    file = shared_data / "point-cot" / "Point-CoT.reconstructed.json"
    (example,), (problem,) = read_rows(file, "train", ReadOptions(images=tmp_path))
    # 7.9% of 800 and 73.1% of 557
    assert example.response.startswith(
        '<think> <points x0="63" y0="407">Bar labeled 2015/16</points> Identify'
    )
    assert example.response.endswith("8.4% on the chart. </think> <answer>8.4</answer>")
    assert example.response.count("<points") == 1
    assert "row 2: cannot read the image" in problem


def test_sampling_holds_only_the_sampled_rows(tmp_path):
    row = {"image_index": 1, "question_string": "x" * 500, "type": "line"}
    (file := tmp_path / "qa_pairs_v1.json").write_text(
        json.dumps({"qa_pairs": [row | {"answer": number} for number in range(1, 20_001)]})
    )
    tracemalloc.start()
    examples = read_examples(file, options=ReadOptions(rows=50))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(examples) == 50 and all(example.id == example.answer for example in examples)
    assert peak < file.stat().st_size / 10


@given(st.integers(0, 200), st.integers(1, 250), st.integers(0, 2**32))
def test_a_subset_is_ordered_repeatable_and_part_of_every_larger_one(rows, count, seed):
    sample = sample_subset(range(rows), count, seed)
    assert len(sample) == min(rows, count) and sample == sorted(set(sample))
    assert sample == sample_subset(iter(range(rows)), count, seed)
    assert set(sample) <= set(sample_subset(range(rows), count + 5, seed))


def test_a_subset_favors_no_row():
    from scipy.stats import chisquare

    sample = [row for seed in range(2000) for row in sample_subset(range(20), 5, seed)]
    assert chisquare([sample.count(row) for row in range(20)]).pvalue > 0.01


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 99))
def test_each_epoch_takes_every_row_once(rows, batch_size, seed):
    indices = [
        row for step in range(1, 2 * rows + 1) for row in get_batch_indices(rows, batch_size, step, seed)
    ]
    assert sorted(indices[:rows]) == sorted(indices[rows : 2 * rows]) == list(range(rows))
