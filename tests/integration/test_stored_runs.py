"""Runs that were stored in format version 1."""

import pytest

from pointrft.recipe import read_recipe
from pointrft.runs.run_directory import read_metrics, read_saved_config
from pointrft.utils.errors import PointRftError
from tests.commands import run
from tests.stored_formats import copy_version_1_files
from tests.support import drop_durations
from tests.training import assert_same_weights, run_stage

STAGES_BY_RUN = {"sft": "sft", "rft": "rft", "rft-conversations": "rft"}


@pytest.fixture
def root(tmp_path, monkeypatch):
    return copy_version_1_files(tmp_path, monkeypatch)


@pytest.mark.parametrize("name", STAGES_BY_RUN)
def test_a_run_resumes_twice_with_the_rows_and_the_rule_that_it_had(root, name, capsys):
    stage, recipe = STAGES_BY_RUN[name], read_recipe(root / "recipes" / f"{name}.toml")
    # The second call resumes from a checkpoint of the current format.
    run_stage(stage, recipe | {"train.steps": 3})
    rows = run_stage(
        stage, recipe | {"prompt.instruction": read_saved_config(root / name).prompt.instruction}
    )
    expected_rows = drop_durations(read_metrics(root / "expected" / name))
    for row, expected in zip(rows, expected_rows, strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    saved = read_saved_config(root / name)
    assert (saved.stage, saved.reward.accuracy_rule, saved.reward.normalize_answers) == (
        stage,
        "relaxed",
        False,
    )
    assert capsys.readouterr().err.count("accuracy rule relaxed") == (2 if stage == "rft" else 0)


def test_another_rule_or_other_rows_are_refused(root):
    with pytest.raises(PointRftError, match="accuracy_rule was 'relaxed', and is now 'exact'"):
        run("rft", "recipes/rft.toml", "reward.accuracy_rule=exact")
    (file := root / "data" / "train.jsonl").write_text(file.read_text().replace("red", "orange"))
    with pytest.raises(PointRftError, match="contents of the data differ"):
        run("rft", "recipes/rft.toml")


@pytest.mark.parametrize("name", ["sft", "rft"])
def test_a_checkpoint_exports_from_another_directory(root, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("export", root / name / "checkpoints" / "step-000002", "--output", "exported")
    assert_same_weights(tmp_path / "exported", root / "expected" / name)


def test_a_damaged_checkpoint_is_named(root):
    with (root / "sft" / "checkpoints" / "step-000002" / "__0_0.distcp").open("ab") as stream:
        stream.write(b"\0")
    with pytest.raises(PointRftError, match="step-000002 is damaged"):
        run("sft", "recipes/sft.toml")


def test_the_report_shows_a_run_and_its_validation_rows(root):
    run("report", "rft", "--output", "report.html")
    page = (root / "report.html").read_text()
    assert "How tall is the" in page and "<svg" in page
