"""The commands of docs/easyr1.md, on geometry3k-shaped Parquet files and a reward file in EasyR1's form."""

import io
import json
import re
import shlex
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from pointrft.config import RunConfig
from pointrft.recipe import build
from pointrft.train.run import train
from tests.commands import run, run_json
from tests.support import ROOT, format_arguments, read_jsonl, write_jsonl

REWARD_FILE = r"""
import re

REWARD_NAME = "math"
REWARD_TYPE = "batch"


def compute_score(reward_inputs: list[dict], format_weight: float = 0.1) -> list[dict[str, float]]:
    scores = []
    for item in reward_inputs:
        match = re.search(r"\\boxed\{(.*)\}", item["response"])
        accuracy = float(bool(match) and match[1] == item["ground_truth"].replace(" ", ""))
        well_formed = float(bool(match) and item["response"].startswith("<think>"))
        overall = (1 - format_weight) * accuracy + format_weight * well_formed
        scores.append({"overall": overall, "format": well_formed, "accuracy": accuracy})
    return scores
"""
LABELS = [r"\sqrt { 2 }", r"\sqrt { 2 }", r"\sqrt { 2 }", "48"]


def write_split(file, shade):
    rows = []
    for index, label in enumerate(LABELS):
        Image.new("RGBA", (56, 28), (shade, 60 * index, 0, 255)).save(stream := io.BytesIO(), "PNG")
        image = {"bytes": stream.getvalue(), "path": None}
        rows.append({"images": [image], "problem": "<image>Find $x$.", "answer": label})
    pq.write_table(pa.Table.from_pylist(rows), file)


def train_initial_model(base, directory, prompt_settings):
    """A random model never writes a box, so it would earn no reward."""
    Image.new("RGB", (56, 28)).save(directory / "a.png")
    responses = [rf"<think></think>\boxed{{{answer}}}" for answer in (r"\sqrt{2}", r"\sqrt{2}", "48")]
    rows = [{"image": "a.png", "question": "Find $x$.", "response": response} for response in responses]
    settings = {
        "output": directory / "sft",
        "model.path": str(base),
        "model.freeze_vision": True,
        "data.train": write_jsonl(directory / "sft.jsonl", rows),
        "prompt.syntax": "none",
        "prompt.answer_format": "boxed",
        "train.steps": 60,
        "train.batch_size": 3,
        "train.lr": 1e-2,
        "train.save_every": 0,
    }
    train(build(RunConfig, settings | prompt_settings))
    return directory / "sft" / "model"


def test_the_documented_commands_train_validate_and_evaluate(untied_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(ROOT / "recipes", "recipes")
    for name in ("geometry3k", "reward_function"):
        (tmp_path / name).mkdir()
    for index, split in enumerate(("train", "validation", "test")):
        write_split(tmp_path / "geometry3k" / f"{split}.parquet", shade=index)
    (tmp_path / "reward_function" / "math.py").write_text(REWARD_FILE)
    pixel_limits = {"prompt.min_pixels": 784, "prompt.max_pixels": 3136}
    small_run = pixel_limits | {
        "model.path": train_initial_model(untied_model, tmp_path, pixel_limits),
        "data.max_response_tokens": 40,
        "train.epochs": 2,
        "train.batch_size": 4,
    }
    block = re.findall(r"(?s)```\n(.*?)```", (ROOT / "docs" / "easyr1.md").read_text())[0]
    rft_command, eval_command = (
        shlex.split(line.partition("pointrft ")[2]) for line in block.replace("\\\n", "").splitlines()
    )

    run(*rft_command, *format_arguments(small_run))
    metrics = read_jsonl(tmp_path / "runs/geometry3k/metrics.jsonl")
    assert [row["step"] for row in metrics] == [0, 1, 2]
    for row in metrics[1:]:
        format_part, accuracy = (row[f"reward/math:compute_score/{name}"] for name in ("format", "accuracy"))
        assert abs(row["reward"] - 0.1 * format_part - 0.9 * accuracy) < 1e-9
        assert 0 < accuracy < 1 and row["live_groups"] > 0 and row["grad_norm"] > 0
    for row in (metrics[0], metrics[2]):
        assert row["val/accuracy"] == row["val/reward/math:compute_score/accuracy"] == 0.75

    result = run_json(*eval_command, "--max-response-tokens=40")["benchmarks"]["custom"]
    assert (result["name"], result["rule"], result["format"]) == ("geometry3k/test", "math", 1)
    assert result["accuracy"] == result["reward/math:compute_score/accuracy"] == 0.75
    assert json.loads((tmp_path / "evals/geometry3k/evaluation.json").read_text())["answer_format"] == "boxed"
