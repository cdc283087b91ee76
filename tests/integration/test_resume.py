"""Stopping, resuming and extending runs, and what a run's directory refuses."""

import errno
import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
from torch.distributed.checkpoint import filesystem as checkpoint_filesystem

from pointrft.rollout.builtin.engine import BuiltinEngine
from pointrft.runs.run_directory import read_metrics, read_saved_config
from pointrft.train import checkpoint_format
from pointrft.train.checkpoint_format import read_manifest
from pointrft.train.checkpoints import list_checkpoints
from pointrft.utils.errors import Interrupted, PointRftError
from pointrft.utils.filesystem import get_staging_path, lock_output_directory
from tests.commands import run
from tests.rewards import SEEDED
from tests.support import read_jsonl, write_noise_image
from tests.training import (
    OFFSET_REWARD,
    assert_same_run,
    assert_same_weights,
    call_before_each_update,
    call_in_step,
    read_files,
    run_stage,
    run_until_crash,
)

LORA_BF16 = {"lora.rank": 2, "model.dtype": "bfloat16"}


@pytest.fixture
def settings(run_settings):
    # A checkpoint's cost here is proportional to its tensor count.
    return run_settings | {"train.batch_size": 2, "model.freeze_vision": True}


@pytest.fixture
def rft_settings(settings):
    return settings | {"data.max_response_tokens": 6, "rollout.samples": 3}


@pytest.mark.parametrize(
    ("stage", "overrides", "signal_number"),
    [
        ("rft", {"model.freeze_vision": False}, signal.SIGHUP),
        ("sft", {"model.dtype": "bfloat16"}, signal.SIGINT),
        pytest.param("rft", LORA_BF16, signal.SIGTERM, marks=pytest.mark.soak),
        pytest.param("sft", LORA_BF16, signal.SIGTERM, marks=pytest.mark.soak),
    ],
)
def test_a_run_stopped_at_an_epoch_boundary_and_again_equals_an_uninterrupted_one(
    settings, rft_settings, tmp_path, stage, overrides, signal_number
):
    settings = (rft_settings | SEEDED if stage == "rft" else settings) | overrides
    settings |= {"data.train_rows": 4, "train.steps": 5, "train.schedule": "cosine"}
    output = settings["output"]
    run_stage(stage, settings | {"output": tmp_path / "uninterrupted", "train.save_every": 0})
    run_until_crash(4, stage, settings)
    assert list(list_checkpoints(output)) == [2]
    # As a kill during a save leaves it.
    shutil.copytree(list_checkpoints(output)[2], get_staging_path(output / "checkpoints" / "step-000004"))
    with call_in_step(3, lambda: signal.raise_signal(signal_number)), pytest.raises(Interrupted):
        run_stage(stage, settings)
    assert sorted(path.name for path in (output / "checkpoints").iterdir()) == ["step-000002", "step-000003"]
    run_stage(stage, settings)
    assert_same_run(output, tmp_path / "uninterrupted")


def test_qwen3_vl_resumes_and_exports_a_checkpoint(rft_settings, qwen3_model, tmp_path):
    settings = rft_settings | SEEDED | {"model.path": str(qwen3_model), "train.steps": 2}
    run_stage("rft", settings | {"output": tmp_path / "uninterrupted", "train.save_every": 0})
    run_stage("rft", settings | {"train.steps": 1})
    run_stage("rft", settings | {"train.save_every": 0})
    assert_same_run(settings["output"], tmp_path / "uninterrupted")
    run("export", list_checkpoints(settings["output"])[1], "--output", tmp_path / "exported")
    assert_same_weights(tmp_path / "exported", settings["output"] / "model-step-000001")


def test_the_engine_gets_the_response_history_after_each_step_and_after_a_resume(rft_settings, monkeypatch):
    histories = []
    monkeypatch.setattr(
        BuiltinEngine,
        "set_history",
        lambda _, history: histories.append([r.tolist() for r in history.responses]),
    )
    run_until_crash(4, "rft", rft_settings)
    run_stage("rft", rft_settings)
    files = sorted((rft_settings["output"] / "rollouts").iterdir())
    responses = [row["token_ids"] for file in files for row in read_jsonl(file)]
    assert histories == [responses[: 6 * step] for step in (1, 2, 3, 2, 3, 4)]


def test_a_handled_error_saves_the_last_finished_step(rft_settings, chart_rows, tmp_path, monkeypatch):
    shutil.copytree(chart_rows.parent, data_directory := tmp_path / "data")
    settings = rft_settings | OFFSET_REWARD | {"data.train": data_directory / chart_rows.name}
    settings |= {"train.steps": 6, "train.save_every": 0, "memory.offload_optimizer": True, "grpo.updates": 2}
    settings |= {"data.val": chart_rows, "data.val_rows": 2, "train.val_every": 2}
    output = settings["output"]
    run_stage("rft", settings | {"output": tmp_path / "uninterrupted"})

    def raise_engine_error(*_, **__):
        raise PointRftError("the engine exited")

    def run_until_error(step, message, cause_error):
        """Returns the step that was saved."""
        with (
            monkeypatch.context() as patch,
            call_in_step(step, lambda: cause_error(patch)),
            pytest.raises(PointRftError, match=message),
        ):
            run_stage("rft", settings)
        assert max(list_checkpoints(output)) == len(read_metrics(output))
        return max(list_checkpoints(output))

    # The reward fails in step 2's rollout, and then in its validation.
    for step in (1, 2):
        assert (
            run_until_error(step, "ValueError", lambda patch: patch.setenv("TEST_REWARD_OFFSET", "x")) == step
        )
    assert (
        run_until_error(
            3, "exited", lambda patch: patch.setattr(BuiltinEngine, "generate", raise_engine_error)
        )
        == 3
    )
    # The images of step 5 may be decoded before they are deleted.
    assert run_until_error(4, "png", lambda _: shutil.rmtree(data_directory, ignore_errors=True)) in (4, 5)
    shutil.copytree(chart_rows.parent, data_directory)
    run_stage("rft", settings)
    assert_same_run(output, tmp_path / "uninterrupted")


def test_a_partly_applied_step_is_not_saved(rft_settings, capsys):
    steps = []

    def fail_in_second_update(_, step):
        steps.append(step)
        if steps.count(4) == 2:
            raise PointRftError("a failure between two updates")

    with call_before_each_update(fail_in_second_update), pytest.raises(PointRftError, match="between two"):
        run_stage("rft", rft_settings | SEEDED | {"grpo.updates": 2})
    assert list(list_checkpoints(rft_settings["output"])) == [2]
    assert "Step 4 is partly applied" in capsys.readouterr().err


def test_changes_that_would_alter_the_run_are_refused_without_a_write(settings, chart_rows, tmp_path):
    shutil.copytree(chart_rows.parent, data_directory := tmp_path / "data")
    shutil.copytree(base_model := settings["model.path"], model := tmp_path / "model")
    settings |= {
        "data.train": data_directory / chart_rows.name,
        "data.train_rows": 24,
        "model.path": str(model),
    }
    run_until_crash(4, "sft", settings)
    expected_files = read_files(settings["output"])

    def assert_refused(message, overrides, stage="sft"):
        with pytest.raises(PointRftError, match=message):
            run_stage(stage, settings | {"log.tensorboard": True} | overrides)
        assert read_files(settings["output"]) == expected_files

    def assert_edit_refused(file, content, message):
        original = file.read_bytes()
        file.write_bytes(content)
        assert_refused(message, {})
        file.write_bytes(original)

    assert_refused(r"train\.lr was 0\.001, and is now 0\.5", {"train.lr": 0.5})
    assert_refused("the other stage", {}, stage="rft")
    assert_refused("train.steps is 1, but .*step-000002 is at step 2", {"train.steps": 1})
    other_rows = chart_rows.read_bytes().replace(b"Add the", b"Sum the", 1)
    assert_edit_refused(settings["data.train"], other_rows, "contents of the data differ")
    other_image = write_noise_image(tmp_path / "other.png", 112, 84).read_bytes()
    assert_edit_refused(data_directory / "rows" / "3.png", other_image, "contents of the data differ")
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    assert_edit_refused(model / "model.safetensors", weights, "contents of model.path differ")
    other_template = b"Note. " + (model / "chat_template.jinja").read_bytes()
    assert_edit_refused(model / "chat_template.jinja", other_template, "chat template differ")

    allowed = {
        "data.train": chart_rows,
        "model.path": base_model,
        "memory.token_budget": 64,
        "train.steps": 3,
    }
    assert len(run_stage("sft", settings | allowed)) == 3


def test_a_finished_run_is_extended_and_its_earlier_model_is_kept(settings, tmp_path):
    output = settings["output"]
    run_stage("sft", settings | {"output": tmp_path / "uninterrupted"})
    run_stage("sft", settings | {"train.steps": 1})
    shutil.copytree(output / "model", tmp_path / "first")
    with pytest.raises(PointRftError, match=r"finished run of 1 steps; raise train\.steps"):
        run_stage("sft", settings | {"train.steps": 1})
    run_until_crash(3, "sft", settings)
    assert not (output / "model").exists()
    run_stage("sft", settings | {"train.save_every": 0})
    assert_same_run(output, tmp_path / "uninterrupted")
    assert_same_weights(output / "model-step-000001", tmp_path / "first")
    with pytest.raises(PointRftError, match="no checkpoint of the last step"):
        run_stage("sft", settings | {"train.steps": 9})


def test_a_cosine_schedule_is_lengthened_only_when_the_run_has_finished(settings):
    settings |= {"train.schedule": "cosine", "train.steps": 2, "train.save_every": 1}
    run_until_crash(2, "sft", settings)
    with pytest.raises(PointRftError, match=r"train\.steps was 2, and is now 4"):
        run_stage("sft", settings | {"train.steps": 4})
    run_stage("sft", settings)
    rates = [row["lr"] for row in run_stage("sft", settings | {"train.steps": 4})]
    assert rates == pytest.approx([1e-3, 5e-4, 5e-4, 1.4645e-4], rel=1e-4)


def test_a_changed_reward_is_reported_and_can_be_accepted(rft_settings, chart_rows, tmp_path):
    (source := tmp_path / "reward.py").write_text("def score(response, row):\n    return 9\n")
    settings = rft_settings | {"reward.custom": f"{source}:score", "data.val": chart_rows, "data.val_rows": 2}
    settings |= {"train.val_every": 2}
    output = settings["output"]
    run_until_crash(3, "rft", settings)
    source.write_text("def score(response, row):\n    return 1\n")
    with pytest.raises(
        PointRftError, match=r"(?s)train\.accept_reward_change=true.*source fingerprint changed"
    ):
        run_stage("rft", settings)
    settings |= {"reward.format": 2}
    rows = run_stage("rft", settings | {"train.accept_reward_change": True})
    assert [row["reward"] for row in rows] == [9, 9, 1, 1]
    # Scores under the two rewards are not comparable.
    for name, step in (("best-step-000002", 2), ("best", 4)):
        assert json.loads((output / name / "validation.json").read_text())["step"] == step
    assert not read_saved_config(output).train.accept_reward_change
    assert len(run_stage("rft", settings | {"train.steps": 5})) == 5


def test_an_accepted_change_outlasts_a_crash_and_no_archive_is_replaced(rft_settings, chart_rows):
    settings = rft_settings | {"data.val": chart_rows, "data.val_rows": 2, "train.val_every": 2}
    run_until_crash(3, "rft", settings)
    (archive := settings["output"] / "best-step-000002").mkdir()
    run_until_crash(3, "rft", settings | {"reward.format": 2, "train.accept_reward_change": True})
    assert not any(archive.iterdir()) and archive.with_name("best-step-000002-2").is_dir()
    assert read_manifest(settings["output"] / "checkpoints" / "step-000002").reward_change_step == 2


def test_a_best_model_chosen_by_another_metric_is_archived(rft_settings, chart_rows):
    settings = rft_settings | {"data.val": chart_rows, "data.val_rows": 2, "train.val_every": 2}
    run_until_crash(3, "rft", settings)
    (settings["output"] / "best" / "validation.json").write_text('{"step": 2, "accuracy": 1}')
    run_stage("rft", settings | {"train.best_metric": "val/reward"})
    assert (settings["output"] / "best-step-000002" / "model.safetensors").exists()


def test_a_run_that_restarts_from_step_0_uses_nothing_of_the_abandoned_one(rft_settings, chart_rows):
    settings = rft_settings | {"train.save_every": 0, "data.val": chart_rows, "data.val_rows": 2}
    output = settings["output"]
    run_until_crash(4, "rft", settings | {"train.val_every": 3})
    assert json.loads((output / "best" / "validation.json").read_text())["step"] == 3
    run_stage("rft", settings | {"train.steps": 1})
    assert json.loads((output / "best" / "validation.json").read_text())["step"] == 1
    assert (output / "best-step-000003").is_dir()
    assert [path.name for path in output.glob("*/step-*")] == ["step-000001.jsonl"] * 2


def test_a_directory_in_use_or_without_the_marker_is_refused(settings, tmp_path):
    with lock_output_directory(settings["output"], "run"), pytest.raises(PointRftError, match="another run"):
        run_stage("sft", settings)
    (foreign := tmp_path / "foreign" / "best").mkdir(parents=True)
    (foreign.parent / "config.toml").write_text("owner = 'another program'\n")
    expected_files = read_files(foreign.parent)
    with pytest.raises(PointRftError, match="files that no run wrote"):
        run_stage("sft", settings | {"output": foreign.parent})
    assert read_files(foreign.parent) == expected_files


def test_a_damaged_checkpoint_is_named_and_the_earlier_one_still_resumes(rft_settings, monkeypatch):
    monkeypatch.setattr(checkpoint_format, "_CHUNK_BYTES", 100_000)
    settings = rft_settings | {"train.steps": 3, "train.save_every": 1}
    run_until_crash(3, "rft", settings)
    newest = list_checkpoints(settings["output"])[2]
    files = sorted(newest.iterdir())
    assert [file.name for file in files] == [
        ".metadata",
        "__0_0.distcp",
        "checkpoint.json",
        "response_history.npz",
    ]
    for file in files:
        content = file.read_bytes()
        file.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
        with pytest.raises(PointRftError, match="step-000002 is damaged"):
            run_stage("rft", settings)
        file.write_bytes(content)
    shutil.rmtree(newest)
    assert [row["step"] for row in run_stage("rft", settings)] == [1, 2, 3]


def test_checkpoint_metadata_cannot_call_a_function(settings, tmp_path):
    class TouchOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    run_stage("sft", settings | {"train.steps": 1})
    checkpoint = list_checkpoints(settings["output"])[1]
    (checkpoint / ".metadata").write_bytes(pickle.dumps(TouchOnLoad()))
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    manifest["files"][".metadata"] = checkpoint_format.compute_checksums(checkpoint / ".metadata")
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(PointRftError, match=r"\.metadata: it refers to pathlib.*touch"):
        run("export", checkpoint, "--output", tmp_path / "exported")
    assert not (tmp_path / "touched").exists()


def test_a_full_disk_is_a_clear_error_that_keeps_the_earlier_checkpoint(settings, monkeypatch):
    settings |= {"train.keep_checkpoints": 1}
    run_until_crash(3, "sft", settings)

    def raise_no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_filesystem, "_write_item", raise_no_space)
        with pytest.raises(PointRftError, match=r"cannot write .*step-000004.*No space"):
            run_stage("sft", settings)
    assert [path.name for path in (settings["output"] / "checkpoints").iterdir()] == ["step-000002"]
    assert len(run_stage("sft", settings)) == 4
