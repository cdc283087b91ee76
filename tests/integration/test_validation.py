"""Validation during a run, and `best/`."""

import json

import pytest

from pointrft.train import validation
from pointrft.train.checkpoints import list_checkpoints
from pointrft.utils.errors import PointRftError
from tests.commands import run
from tests.support import read_jsonl, write_jsonl
from tests.training import (
    OFFSET_REWARD,
    assert_same_weights,
    call_before_each_update,
    run_stage,
    run_until_crash,
)


@pytest.fixture
def settings(run_settings, chart_rows):
    overrides = {"data.val": chart_rows, "data.val_rows": 2, "train.val_every": 1, "train.batch_size": 2}
    return (
        run_settings
        | overrides
        | {"train.save_every": 1, "train.keep_checkpoints": 9, "model.freeze_vision": True}
    )


def assert_best_is_step(output, step):
    assert json.loads((output / "best" / "validation.json").read_text())["step"] == step
    run("export", list_checkpoints(output)[step], "--output", output.parent / "expected")
    assert_same_weights(output / "best", output.parent / "expected")


@pytest.mark.parametrize(("best_metric", "expected_step"), [("none", 2), ("val/format", 1)])
def test_best_keeps_the_first_maximum_across_a_resume(settings, monkeypatch, best_metric, expected_step):
    scores = iter([(0.2, 0.9), (0.7, 0.1), (0.7, 0.2), (0.3, 0.5)])
    monkeypatch.setattr(
        validation,
        "summarize_scored_rows",
        lambda _: dict(zip(("accuracy", "format"), next(scores), strict=True)),
    )
    settings |= {"train.best_metric": best_metric}
    run_until_crash(4, "sft", settings)
    run_stage("sft", settings)
    assert_best_is_step(settings["output"], expected_step)


def test_best_follows_a_custom_reward(settings, monkeypatch):
    offsets = {1: -9, 2: -5, 3: -3, 4: -7}
    with call_before_each_update(
        lambda _, step: monkeypatch.setenv("TEST_REWARD_OFFSET", str(offsets[step]))
    ):
        rows = run_stage("rft", settings | OFFSET_REWARD | {"data.max_response_tokens": 6})
    assert [row["val/reward"] // 1 for row in rows] == list(offsets.values())
    assert_best_is_step(settings["output"], 3)


def test_sets_are_reported_by_name_from_step_0(settings, tmp_path, monkeypatch):
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": name, "answer": answer} for answer in answers])
        for name, answers in (("mixed", "1222"), ("ones", "1"))
    ]
    monkeypatch.setattr(validation.AnswerMatcher, "is_correct", lambda _, __, example: example.answer == "1")
    settings |= {"data.val": files, "data.val_rows": "none", "train.val_at_start": True, "train.steps": 1}
    with pytest.raises(PointRftError, match=r"val/other/accuracy, which is not one of .*val/ones/accuracy"):
        run_stage("sft", settings | {"train.best_metric": "val/other/accuracy"})
    first, second = run_stage("sft", settings | {"train.best_metric": "val/ones/accuracy"})
    assert (first["step"], second["step"]) == (0, 1) and "loss" not in first
    assert (first["val/mixed/accuracy"], first["val/ones/accuracy"], first["val/accuracy"]) == (
        0.25,
        1,
        0.625,
    )
    saved_rows = read_jsonl(settings["output"] / "validation" / "step-000000.jsonl")
    expected = [("mixed", True), *[("mixed", False)] * 3, ("ones", True)]
    assert [(row["set"], row["correct"]) for row in saved_rows] == expected
    assert [row["step"] for row in run_stage("sft", settings | {"train.steps": 2})] == [0, 1, 2]


def test_a_line_shows_only_the_validation_of_its_own_step(settings, capsys):
    settings |= {"train.val_every": 2, "train.save_every": 2}
    run_until_crash(3, "sft", settings)
    run_stage("sft", settings)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step ")]
    assert ["val/accuracy" in line for line in lines] == [False, True, False, True]


def test_a_run_stops_at_a_validation_accuracy(settings, capsys):
    settings |= {"train.val_every": 3, "train.stop_accuracy": 0}
    assert len(run_stage("sft", settings)) == 3 and "Stopped early at step 3" in capsys.readouterr().err
    with pytest.raises(PointRftError, match=r"reached train\.stop_accuracy"):
        run_stage("sft", settings)
