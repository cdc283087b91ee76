"""Whole runs in this process."""

import gc
import math
import re
import shutil
import statistics
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from pointrft.config import TrainSettings
from pointrft.data import images
from pointrft.data.readers import read_examples
from pointrft.data.records import Response
from pointrft.model.files import PretrainedModelFiles
from pointrft.model.weights import write_weights
from pointrft.rollout.builtin.engine import BuiltinEngine
from pointrft.rollout.interface import DecodeStats
from pointrft.runs.run_directory import list_rollout_files, read_saved_config
from pointrft.synthetic import charts
from pointrft.train.checkpoints import list_checkpoints
from pointrft.train.engine import TrainEngine, compute_learning_rate
from pointrft.utils.errors import PointRftError
from tests.commands import run
from tests.oracle import Oracle
from tests.rewards import SEEDED
from tests.support import compute_relative_error, read_jsonl, write_jsonl
from tests.training import OFFSET_REWARD, assert_same_weights, call_before_each_update, run_stage


@pytest.fixture
def rft_settings(run_settings):
    return run_settings | {"data.max_response_tokens": 6, "train.steps": 2, "train.save_every": 0}


def patch_generate(monkeypatch, create_response):
    """Every prompt gets `create_response(sample_index)` in place of each sample."""

    def generate(_, requests, temperature):
        return [list(map(create_response, range(len(request.max_tokens)))) for request in requests]

    monkeypatch.setattr(BuiltinEngine, "generate", generate)


def test_a_run_directory_holds_config_log_metrics_checkpoints_and_models(rft_settings, chart_rows, capsys):
    output = rft_settings["output"]
    overrides = {
        "data.val": chart_rows,
        "data.val_rows": 3,
        "train.save_every": 1,
        "train.keep_checkpoints": 1,
    }
    run_stage("rft", rft_settings | SEEDED | overrides | {"log.profile_step": 2})
    rows = read_jsonl(output / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2] and "val/accuracy" in rows[-1]
    assert all(row["grad_norm"] > 0 and row["reward"] > 0 and row["logprob_gap"] < 1e-5 for row in rows)
    assert [path.name for path in (output / "checkpoints").iterdir()] == ["step-000002"]
    assert_same_weights(output / "best", output / "model")
    saved = read_saved_config(output)
    assert (saved.stage, saved.model.dtype, saved.rollout.engine) == ("rft", "float32", "builtin")
    trace = (output / "trace-rank0.json").read_text()
    assert "pointrft/generate" in trace and "pointrft/update" in trace
    for text in (capsys.readouterr().err, (output / "train.log").read_text()):
        assert re.search(
            "RFT for 2 steps; data.train rows: 24 rows, 24 images; data.val rows: 3 rows, 3 images; "
            "device 1 × CPU.*; dtype float32; engine builtin; accuracy rule exact; custom reward tests",
            text,
        )
        assert re.search("step 2/2.*reward/format.*reward/accuracy.*live_groups.*val/reward.*tokens/s", text)


def test_the_export_keeps_the_style_and_a_checkpoint_exports_the_same(run_settings, tmp_path, monkeypatch):
    shutil.copytree(run_settings["model.path"], base_model := tmp_path / "project" / "base")
    monkeypatch.chdir(base_model.parent)
    overrides = {"prompt.syntax": "json", "prompt.max_pixels": 6000, "data.max_response_tokens": 200}
    run_stage("sft", run_settings | overrides | {"model.path": "base", "train.steps": 1})
    output = run_settings["output"]
    style = PretrainedModelFiles.open(output / "model").style
    assert (style.syntax, style.max_pixels) == ("json", 6000) and "JSON" in style.instruction
    assert "lm_head.weight" not in load_file(output / "model" / "model.safetensors")

    monkeypatch.chdir(output / "checkpoints")
    run("export", "step-000001", "--output", tmp_path / "exported")
    assert_same_weights(tmp_path / "exported", output / "model")
    base_model.rename(tmp_path / "moved")
    with pytest.raises(PointRftError, match="--model"):
        run("export", "step-000001", "--output", tmp_path / "again")
    run("export", "step-000001", "--output", tmp_path / "again", "--model", tmp_path / "moved")
    assert_same_weights(tmp_path / "again", output / "model")


def test_a_model_trained_without_the_instruction_is_exported_without_it(run_settings, tmp_path):
    messages = [{"role": "user", "content": "Add"}, {"role": "assistant", "content": "7"}]
    rows = write_jsonl(tmp_path / "messages.jsonl", [{"messages": messages}])
    run_stage("sft", run_settings | {"data.train": rows, "train.steps": 1})
    run("export", list_checkpoints(run_settings["output"])[1], "--output", tmp_path / "exported")
    for directory in (run_settings["output"] / "model", tmp_path / "exported"):
        assert PretrainedModelFiles.open(directory).style.instruction == ""


def test_sft_averages_its_loss_over_every_assistant_turn(run_settings, tied_model, tmp_path):
    texts = ["Add the", "It shows 3.", "bars.", "7"]
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)
    ]
    rows = write_jsonl(tmp_path / "messages.jsonl", [{"messages": messages}])
    (metrics,) = run_stage("sft", run_settings | {"data.train": rows, "train.steps": 1})
    renderer, examples = PretrainedModelFiles.open(tied_model).load_renderer(), read_examples(rows)
    (prompt,) = renderer.render_prompts(examples)
    token_ids = torch.tensor([prompt.token_ids + renderer.render_target(examples[0], prompt).token_ids])
    labels = token_ids.clone()
    labels[0, sorted(set(range(len(prompt.token_ids))) - set(prompt.target_indices))] = -100
    assert prompt.target_indices
    assert metrics["loss"] == pytest.approx(
        Oracle(tied_model).model(token_ids, labels=labels).loss.item(), rel=1e-5
    )


def test_lora_exports_a_merged_model_and_an_adapter_that_peft_loads(rft_settings, family_model, chart_rows):
    from peft import PeftModel

    rft_settings |= {"model.path": str(family_model)}
    rows = run_stage("rft", rft_settings | SEEDED | {"lora.rank": 4, "train.lr": 1e-2})
    assert max(row["logprob_gap"] for row in rows) < 1e-5
    (prompt,) = (
        PretrainedModelFiles.open(family_model).load_renderer().render_prompts(read_examples(chart_rows)[:1])
    )
    oracle, merged_logits = (
        Oracle(family_model),
        Oracle(rft_settings["output"] / "model").logits(prompt, [1, 2]),
    )
    assert compute_relative_error(oracle.logits(prompt, [1, 2]), merged_logits) > 0.01
    PeftModel.from_pretrained(oracle.model, rft_settings["output"] / "adapter")
    assert compute_relative_error(oracle.logits(prompt, [1, 2]), merged_logits) < 1e-5


def test_epochs_set_the_step_count_and_each_image_is_decoded_once(rft_settings, monkeypatch):
    paths, load_image = [], images.load_image
    monkeypatch.setattr(images, "load_image", lambda path: paths.append(path) or load_image(path))
    rows = run_stage("rft", rft_settings | SEEDED | {"train.epochs": 0.6})
    assert len(rows) == read_saved_config(rft_settings["output"]).train.steps == 3
    assert len(paths) == len(set(paths)) == 18


def test_rollouts_are_saved_with_raw_points_rewards_and_advantages(rft_settings, tied_model, monkeypatch):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tied_model / "tokenizer.json"))
    texts = [
        f'<think> <points x0="50" y0="25">bar</points> </think> <answer>{n}</answer>' for n in range(1, 20)
    ]
    token_ids = [tokenizer.encode(text + "<|im_end|>" * (index > 0)).ids for index, text in enumerate(texts)]
    patch_generate(monkeypatch, lambda index: Response(token_ids[index], [-6.0] * len(token_ids[index])))
    monkeypatch.setattr(
        BuiltinEngine, "release_memory", lambda engine: setattr(engine, "decode_stats", DecodeStats(4, 8, 20))
    )
    overrides = {
        "prompt.frame": "percent",
        "rollout.max_gap": 99,
        "rollout.samples": 19,
        "train.batch_size": 2,
    }
    overrides |= {"reward.format": 0.5, "log.rollouts_every": 2, "data.max_response_tokens": 99}
    _, metrics = run_stage("rft", rft_settings | overrides)
    assert (metrics["decode_steps"], metrics["tokens_per_decode_step"]) == (4, 2.5)
    ((step, file),) = list_rollout_files(rft_settings["output"]).items()
    rows = read_jsonl(file)
    assert step == 2 and [row["group"] for row in rows] == [0] * 19 + [1] * 19
    for index, row in enumerate(rows):
        index %= 19
        is_correct = row["answer"] == str(index + 1)
        assert (row["token_ids"], row["generated"]) == (token_ids[index], texts[index])
        assert '<points x0="56" y0="21">' in row["response"] and Path(*row["image"]).is_file()
        assert (row["reward"], row["reward/format"], row["reward/accuracy"]) == (
            0.5 + is_correct,
            1,
            is_correct,
        )
        assert row["advantage"] == pytest.approx((is_correct - 1 / 19) * math.sqrt(19), rel=1e-4)
        assert row["finish_reason"] == ("stop" if index else "length")


def test_with_no_live_group_the_gap_is_measured_and_the_run_stops(rft_settings):
    output = rft_settings["output"]
    with pytest.raises(PointRftError, match="step 2: the run cannot learn"):
        run_stage("rft", rft_settings | {"train.steps": 9, "guard.patience": 2})
    rows = read_jsonl(output / "metrics.jsonl")
    assert [(row["grad_norm"], row["live_groups"]) for row in rows] == [(0, 0)] * 2
    assert all(row["logprob_gap"] > 0 and row["entropy"] > 1 for row in rows)
    assert "ERROR step 2: the run cannot learn" in (output / "train.log").read_text()


def test_a_collapse_names_the_best_model_and_keeps_the_checkpoint_before_it(
    rft_settings, chart_rows, monkeypatch
):
    overrides = {"train.steps": 9, "train.save_every": 1, "train.keep_checkpoints": 1, "guard.patience": 2}
    overrides |= {
        "model.freeze_vision": True,
        "data.val": chart_rows,
        "data.val_rows": 1,
        "train.val_every": 2,
    }
    with (
        call_before_each_update(
            lambda _, step: monkeypatch.setenv("TEST_REWARD_OFFSET", str(-100 * (step - 1)))
        ),
        pytest.raises(
            PointRftError, match=r"step 4: .* collapsed: the reward.*best.*before it is .*step-000002"
        ),
    ):
        run_stage("rft", rft_settings | OFFSET_REWARD | overrides)
    assert list(list_checkpoints(rft_settings["output"])) == [2, 3, 4]


@pytest.mark.soak
def test_a_high_learning_rate_is_detected_as_a_collapse(run_settings, tmp_path):
    run_stage("sft", run_settings | {"train.steps": 120, "train.lr": 1e-2, "train.save_every": 0})
    overrides = {"output": tmp_path / "rft", "model.path": str(run_settings["output"] / "model")}
    overrides |= {"train.steps": 60, "train.lr": 0.1, "train.warmup_steps": 60}
    with pytest.raises(PointRftError, match="has collapsed"):
        run_stage("rft", run_settings | overrides)


@pytest.mark.parametrize("rewards", [{}, SEEDED])
def test_an_engine_with_stale_weights_stops_the_run_before_the_update(rft_settings, monkeypatch, rewards):
    update_weights = BuiltinEngine.update_weights

    def scale_norm_weight(buckets):
        for bucket in buckets:
            if "model.norm.weight" in bucket.tensors:
                bucket.tensors["model.norm.weight"].mul_(1.5)
            yield bucket

    monkeypatch.setattr(
        BuiltinEngine,
        "update_weights",
        lambda engine, buckets: update_weights(engine, scale_norm_weight(buckets)),
    )
    monkeypatch.setattr(TrainEngine, "step", lambda *_: pytest.fail("updated"))
    with pytest.raises(PointRftError, match=r"step 1: .* rank 0 differ .* a weight that did not reach"):
        run_stage("rft", rft_settings | rewards)


def test_an_engine_with_nan_log_probs_stops_the_run(rft_settings, monkeypatch):
    patch_generate(monkeypatch, lambda _: Response([1, 2], [-1.0, math.nan]))
    with pytest.raises(PointRftError, match="log-probs that are not finite"):
        run_stage("rft", rft_settings | {"grpo.importance_weights": False})


def test_image_pads_and_ids_past_the_tokenizer_in_a_response_complete_the_step(
    run_settings, tied_model, monkeypatch
):
    model_files = PretrainedModelFiles.open(tied_model)
    token_ids = [*model_files.load_renderer().banned_token_ids, model_files.model_config.text.vocab_size - 1]
    patch_generate(monkeypatch, lambda index: Response([*token_ids, index], [-6.0] * (len(token_ids) + 1)))
    rows = run_stage("rft", run_settings | SEEDED | {"rollout.max_gap": 9, "train.steps": 2})
    assert all(0 < row["grad_norm"] < math.inf for row in rows)


def test_non_finite_gradients_are_skipped_and_three_in_a_row_stop_the_run(run_settings):
    def corrupt_gradient(train_engine, step):
        if step in (2, 4, 5, 6):
            train_engine.trained["model.norm.weight"].grad[0] = math.inf

    with (
        call_before_each_update(corrupt_gradient),
        pytest.raises(PointRftError, match="step 6: the gradient was not finite in 3 steps"),
    ):
        run_stage("sft", run_settings | {"train.steps": 9, "train.save_every": 0})
    rows = read_jsonl(run_settings["output"] / "metrics.jsonl")
    assert [row["grad_norm"] is None for row in rows] == [False, True, False, True, True, True]
    assert all(math.isfinite(row["loss"]) for row in rows)


def test_resampling_replaces_dead_groups_without_changing_the_reported_reward(rft_settings, tmp_path):
    settings = rft_settings | {"reward.custom": "2*tests.rewards:score_even_answers", "train.steps": 1}
    (baseline,) = run_stage("rft", settings)
    (resampled,) = run_stage("rft", settings | {"output": tmp_path / "other", "grpo.resample_rounds": 9})
    assert baseline["live_groups"] < resampled["live_groups"] == 1
    expected = pytest.approx(2 * baseline["reward/tests.rewards:score_even_answers"])
    assert baseline["reward"] == resampled["reward"] == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "def score(response, row): return row.columns['absent']",
            r"rows.jsonl, line \d+: .*:score.* KeyError",
        ),
        ("def score(response, row): return float('nan')", r"rows.jsonl, line \d+: .*:score.* returned nan"),
        ("def score(response, row): return None", ":score.* returned None"),
        ("import absent", "cannot import .*:score"),
    ],
)
def test_a_failing_reward_is_named(rft_settings, tmp_path, source, message):
    (file := tmp_path / "reward.py").write_text(source)
    with pytest.raises(PointRftError, match=message):
        run_stage("rft", rft_settings | {"reward.custom": f"{file}:score", "reward.retries": 0})


@pytest.mark.parametrize("stage", ["sft", "rft"])
def test_decoded_images_are_freed_after_their_step(run_settings, chart_rows, monkeypatch, stage):
    references, live_counts, get_pixels = [], [], images.ImageInput.load_pixels

    def track_pixels(image):
        references.append(weakref.ref(pixels := get_pixels(image)))
        return pixels

    def count_live_images(*_):
        live_counts.append(
            len({id(pixels) for reference in references if (pixels := reference()) is not None})
        )

    monkeypatch.setattr(images.ImageInput, "load_pixels", track_pixels)
    overrides = {"train.steps": 8, "train.batch_size": 2, "data.val": chart_rows, "data.val_rows": 2}
    overrides |= {"train.val_every": 3, "train.save_every": 0}
    # A reference cycle would hold the images until a full collection, which is rare in a large process.
    gc.disable()
    try:
        with call_before_each_update(count_live_images):
            run_stage(stage, run_settings | overrides)
    finally:
        gc.enable()
    # This step's batch, and the prefetched one.
    assert len(references) >= 16 and max(live_counts) <= 4


@pytest.mark.soak
@pytest.mark.parametrize("stage", ["sft", "rft"])
def test_memory_and_open_files_level_off(run_settings, tmp_path, stage):
    step_count, distinct_charts = 500, charts.generate_distinct_charts(1)
    charts.write_rows(
        rows := tmp_path / "rows.jsonl", [next(distinct_charts) for _ in range(2 * step_count)], 1
    )
    overrides = {"data.train": rows, "train.steps": step_count, "train.batch_size": 2, "train.save_every": 10}
    # Large enough that keeping each step's images would exceed the limit below.
    overrides |= {"prompt.min_pixels": 300_000, "prompt.frame": "raw"}
    overrides |= SEEDED | {"guard.enabled": False} if stage == "rft" else {}
    samples, process = [], psutil.Process()
    with call_before_each_update(lambda *_: samples.append((process.memory_info().rss, process.num_fds()))):
        run_stage(stage, run_settings | overrides)
    (early_bytes, early_files), (late_bytes, late_files) = (
        map(statistics.median, zip(*window, strict=True))
        for window in (samples[step_count // 4 : step_count // 2], samples[-step_count // 4 :])
    )
    assert late_bytes - early_bytes < 60 << 20 and late_files <= early_files + 2


def test_weights_written_to_several_files_load_in_transformers(tied_model, tmp_path):
    shutil.copytree(
        tied_model, directory := tmp_path / "split", ignore=shutil.ignore_patterns("*.safetensors")
    )
    weights = load_file(tied_model / "model.safetensors")
    write_weights(weights.items(), directory, file_bytes=100_000)
    assert len(list(directory.glob("model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(Oracle(directory).parameters, weights, rtol=0, atol=0)


def test_warm_up_and_cosine_follow_torchs_schedulers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8), [0.25, 0.5, 0.75, 1]
    for _ in range(8):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    settings = TrainSettings(lr=1, steps=12, warmup_steps=4, schedule="cosine")
    assert [compute_learning_rate(settings, step) for step in range(1, 13)] == pytest.approx(expected)


def test_trackers_get_metrics_and_marked_images(run_settings, monkeypatch, tmp_path):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    rows = run_stage("rft", run_settings | SEEDED | {"log.tensorboard": True, "log.wandb_project": "test"})
    wandb.teardown()
    events = EventAccumulator(str(run_settings["output"] / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward")] == pytest.approx(
        [row["reward"] for row in rows]
    )
    assert events.Images("samples/0")[0].step == 4
    (offline_run,) = (run_settings["output"] / "wandb").glob("offline-*")
    assert (
        len(list(offline_run.rglob("*.png"))) == 4
        and b"logprob_gap" in next(offline_run.glob("*.wandb")).read_bytes()
    )


def test_weights_that_do_not_fit_the_config_are_named(run_settings, tied_model, untied_model, tmp_path):
    shutil.copytree(untied_model, mixed := tmp_path / "mixed")
    shutil.copy(tied_model / "model.safetensors", mixed)
    with pytest.raises(PointRftError, match=r"lm_head\.weight is missing"):
        run_stage("sft", run_settings | {"model.path": str(mixed)})


def test_a_model_that_transformers_saved_in_several_files_trains_identically(
    run_settings, tied_model, tmp_path
):
    shutil.copytree(tied_model, saved := tmp_path / "saved", ignore=shutil.ignore_patterns("*.safetensors"))
    Oracle(tied_model).model.save_pretrained(saved, max_shard_size="100KB")
    assert len(list(saved.glob("*.safetensors"))) > 2
    run_settings |= {"train.steps": 2, "train.save_every": 0}
    other = run_stage("sft", run_settings | {"model.path": str(saved), "output": tmp_path / "other"})
    assert [row["loss"] for row in other] == [row["loss"] for row in run_stage("sft", run_settings)]
