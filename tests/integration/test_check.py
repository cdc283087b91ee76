"""`pointrft check`, and the same check before training."""

import shutil

import pytest
from PIL import ImageFile

from pointrft.config import RftConfig
from pointrft.data.records import Example
from pointrft.distributed.context import init_distributed
from pointrft.model.files import PretrainedModelFiles
from pointrft.processing.validation import TokenLimits, validate_rows
from pointrft.recipe import build
from pointrft.train.dataset import Dataset
from pointrft.utils.errors import PointRftError
from tests.commands import run, run_json
from tests.support import write_jsonl, write_noise_image

VALID_ROW = {
    "image": "good.png",
    "question": "q",
    "answer": "1",
    "response": '<points x0="5" y0="5">a</points>',
}
INVALID_CHANGES = {
    "No such file": {"image": "gone.png"},
    "truncated.png": {"image": "truncated.png"},
    "truncated.jpg": {"image": "truncated.jpg"},
    "cannot identify": {"image": "rows.jsonl"},
    "4096×18": {"image": "thin.png"},
    "1600 of them for images": {"image": "large.png"},
    "characters, far over": {"question": "why " * 100_000},
    '"question" is missing': {"question": ""},
    "the region [90, 0, 99, 9] is outside the 84×56 image": {"regions": [[90, 0, 99, 9]]},
    '"response" is missing or empty': {"response": " "},
    "raise data.max_response_tokens": {"response": "a" * 300},
    "broken point tag": {"response": '<points x0="5">a</points>'},
    "the point (85, 5) is outside the 84×56 image": {"response": '<points x0="85" y0="5">a</points>'},
    "has points but the row has no image": {"image": None},
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    for name, *size in (("good.png", 84, 56), ("thin.png", 4096, 18), ("large.png", 1120, 1120)):
        write_noise_image(directory / name, *size)
    for file in (directory / "truncated.png", directory / "truncated.jpg"):
        file.write_bytes(write_noise_image(file, 200, 200).read_bytes()[:-2000])
    return write_jsonl(
        directory / "rows.jsonl",
        [VALID_ROW, *(VALID_ROW | change for change in INVALID_CHANGES.values()), VALID_ROW],
    )


def test_every_bad_row_is_named_with_its_line_and_cause(rows, tied_model):
    limits = "--max-prompt-tokens", 256, "--max-response-tokens", 256
    stats = run_json("check", rows, "--model", tied_model, *limits, status=1)
    assert (stats["rows"], stats["good_rows"], stats["image_tokens"]) == (len(INVALID_CHANGES) + 2, 2, 2 * 6)
    assert len(stats["problems"]) == len(INVALID_CHANGES)
    for line, cause in enumerate(INVALID_CHANGES, 2):
        assert any(text.startswith(f"{rows}, line {line}: ") and cause in text for text in stats["problems"])
    assert f"Bad rows: {len(INVALID_CHANGES)}" in run("check", rows, "--model", tied_model, *limits, status=1)


def test_real_charts_are_counted(shared_data, tied_model):
    stats = run_json("check", shared_data / "chartqa" / "test", "--model", tied_model)
    assert (stats["rows"], stats["images"], stats["problems"], stats["stage"]) == (100, 64, [], "rft")
    lengths = stats["lengths"]["image_tokens"]
    assert lengths["median"] == 580 and sum(part["rows"] for part in lengths["histogram"]) == 100
    assert lengths["histogram"][-1]["from"] <= lengths["max"] <= lengths["histogram"][-1]["to"]


def test_a_shared_image_is_found_under_another_name(chart_rows, tied_model, tmp_path):
    shutil.copy(trained := chart_rows.parent / "rows" / "3.png", tmp_path / "copy.png")
    (tmp_path / "same_size.png").write_bytes(trained.read_bytes()[::-1])
    held_out = write_jsonl(
        tmp_path / "test.jsonl", [VALID_ROW | {"image": n} for n in ("same_size.png", "copy.png")]
    )
    stats = run_json("check", chart_rows, "--model", tied_model, "--against", held_out)
    assert stats["shared_images"] == [[str(trained), str(tmp_path / "copy.png")]]


def test_against_uses_the_image_directory_and_reports_unreadable_images(chart_rows, tied_model, tmp_path):
    training = write_jsonl(tmp_path / "train.jsonl", [{"image": "3.png", "question": "q", "answer": 1}])
    held_out = write_jsonl(tmp_path / "test.jsonl", [VALID_ROW | {"image": n} for n in ("3.png", "gone.png")])
    images = chart_rows.parent / "rows"
    arguments = "check", training, "--model", tied_model, "--images", images, "--against"
    stats = run_json(*arguments, held_out, status=1)
    assert (stats["shared_images"], stats["problems"]) == ([[str(images / "3.png")] * 2], [])
    assert ["gone.png" in problem for problem in stats["not_compared"]] == [True]
    assert "could not be compared: 1" in run(*arguments, held_out, status=1)
    # These evaluation rows find their images without the directory.
    assert len(run_json(*arguments, chart_rows)["shared_images"]) == 1


def test_a_hub_models_weights_are_not_downloaded(chart_rows, tied_model, monkeypatch):
    patterns = []

    def download(name, allow_patterns):
        patterns.extend(allow_patterns)
        return tied_model

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert run_json("check", chart_rows, "--model", "Qwen/Qwen2.5-VL-7B-Instruct")["good_rows"] == 24
    assert "*.json" in patterns and "*.safetensors" not in patterns


def test_token_counts_need_no_pixels(chart_rows, tied_model, monkeypatch):
    """Decoding would make the check of 70,000 rows before every run too slow."""
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    examples = [
        Example("", (chart_rows.parent / "rows" / f"{n % 24}.png",), f"q{n}", "1") for n in range(7000)
    ]
    checks = validate_rows(
        examples,
        PretrainedModelFiles.open(tied_model).load_renderer(),
        TokenLimits(256, 256),
        supervised=False,
    )
    assert {(check.problem, check.image_tokens) for check in checks} == {(None, 12)}


def load_dataset(model, output, settings=None, **data):
    values = {"output": output, "model.path": str(model)} | {
        f"data.{key}": value for key, value in data.items()
    }
    config = build(RftConfig, values | (settings or {}))
    dataset = Dataset.load(config, PretrainedModelFiles.open(model).load_renderer(), init_distributed())
    dataset.write_row_lists(output)
    return dataset


def test_bad_rows_stop_training_or_are_left_out_and_listed(rows, tied_model, tmp_path):
    with pytest.raises(PointRftError, match=r"data.skip_bad_rows=true.*: 9 problems"):
        load_dataset(tied_model, tmp_path, train=rows, max_prompt_tokens=256)
    data = load_dataset(tied_model, tmp_path, train=rows, max_prompt_tokens=256, skip_bad_rows=True)
    assert [example.id for example in data.train] == ["1", *map(str, range(11, 17))]
    assert len((tmp_path / "skipped_rows.txt").read_text().splitlines()) == 9
    with pytest.raises(PointRftError, match="16 problems"):
        load_dataset(tied_model, tmp_path, train=rows, max_prompt_tokens=1, skip_bad_rows=True)


def test_training_maps_columns_and_lists_its_subset_and_shared_images(chart_rows, tied_model, tmp_path):
    rows = [{"file": f"{n}.png", "question": "q", "gold": n} for n in range(1, 9)]
    file, images = write_jsonl(tmp_path / "rows.jsonl", rows), chart_rows.parent / "rows"
    names = {"image_column": "file", "answer_column": "gold", "train_images": images, "val_images": images}
    data = load_dataset(tied_model, tmp_path, train=file, val=file, train_rows=3, **names)
    assert (tmp_path / "train_ids.txt").read_text().split() == [example.answer for example in data.train]
    assert len(data.train) == len((tmp_path / "shared_images.txt").read_text().splitlines()) == 3


def test_training_refuses_to_validate_on_a_test_split(shared_data, tied_model, tmp_path):
    with pytest.raises(PointRftError, match="names a test split"):
        load_dataset(
            tied_model, tmp_path, train=shared_data / "chartqa", val=shared_data / "chartqa" / "test"
        )


def test_several_sets_are_named_and_counted(chart_rows, tied_model, tmp_path):
    files = []
    for name, row_count in (("geo/train", 3), ("bars/train", 4), ("geo/test", 3), ("bars/test", 1)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        rows = [{"image": f"{index % 2}.png", "question": "q", "answer": 1} for index in range(row_count)]
        files.append(write_jsonl(tmp_path / f"{name}.jsonl", rows))
    images = chart_rows.parent / "rows"
    data = {"train": files[:2], "val": files[2:], "train_images": images, "val_images": images}
    dataset = load_dataset(tied_model, tmp_path, val_rows=2, **data)
    assert dataset.summaries == [
        ("train", "geo-train", 3, 2),
        ("train", "bars-train", 4, 2),
        ("val", "geo-test", 2, len({row.images for row in dataset.val_sets["geo-test"]})),
        ("val", "bars-test", 1, 1),
    ]
    assert len({example.id for example in dataset.train}) == 7
    assert len(load_dataset(tied_model, tmp_path, train_rows=5, **data).train) == 5
    write_jsonl(files[3], [{"qestion": "q"}])
    with pytest.raises(PointRftError, match="bars-test has no good row"):
        load_dataset(tied_model, tmp_path, skip_bad_rows=True, **data)


def test_labels_are_optional_only_without_the_accuracy_reward(tied_model, tmp_path):
    file = write_jsonl(
        tmp_path / "rows.jsonl", [{"question": "q", "answer": [1, 2, 3, 4]}, {"question": "q"}]
    )
    with pytest.raises(PointRftError, match=r"(?s)2 problems.*is structured.*reward\.accuracy=0"):
        load_dataset(tied_model, tmp_path, train=file)
    dataset = load_dataset(tied_model, tmp_path, {"reward.accuracy": 0}, train=file)
    assert [example.label for example in dataset.train] == [[1, 2, 3, 4], None]
    assert run_json("check", file, "--model", tied_model, "--allow-unlabeled")["good_rows"] == 2
