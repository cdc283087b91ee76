"""ChartQA's own files at their real size, with Qwen's tokenizer, from SFT through RFT to transformers."""

import json
import math
import subprocess
import sys

import pytest
from PIL import Image

from pointrft.data.readers import read_examples
from pointrft.model.files import PretrainedModelFiles
from pointrft.runs.run_directory import read_metrics
from tests.rewards import SEEDED
from tests.support import build_child_environment, format_arguments, run_module, write_jsonl
from tests.training import run_stage

# Prints the prompt's token ids and the mean cross-entropy of the response, without importing pointrft.
OFFLINE_SCRIPT = """
import json, sys, torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
directory, image, question, response = sys.argv[1:]
processor = AutoProcessor.from_pretrained(directory)
model = AutoModelForImageTextToText.from_pretrained(directory)
content = [{"type": "image"}, {"type": "text", "text": question}]
prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
inputs = processor(text=[f"{prompt}{response}<|im_end|>"], images=[Image.open(image)], return_tensors="pt")
target_count = len(processor.tokenizer.encode(response)) + 1
logits = model(**inputs, logits_to_keep=target_count + 1).logits[0, :-1]
loss = torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -target_count:])
print(json.dumps([inputs["input_ids"][0, :-target_count].tolist(), loss.item()]))
"""


def run_on_ranks(rank_count, stage, settings):
    if rank_count == 1:
        return run_stage(stage, settings)
    run_module("pointrft", stage, *format_arguments(settings), ranks=rank_count)
    return read_metrics(settings["output"])


def write_sft_rows(file, examples, create_response):
    rows = [
        {"image": str(example.images[0]), "question": example.question, "response": create_response(example)}
        for example in examples
    ]
    return write_jsonl(file, rows)


@pytest.mark.parametrize("rank_count", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_sft_then_rft_give_an_export_that_transformers_scores_equally(
    shared_data, qwen_model, tmp_path, rank_count
):
    examples = read_examples(shared_data / "chartqa")
    template = '<think> <points x0="40" y0="30">chart</points> </think> <answer>{}</answer>'
    rows_file = write_sft_rows(
        tmp_path / "sft.jsonl", examples, lambda example: template.format(example.answer)
    )
    common = {"train.batch_size": rank_count, "train.save_every": 0}
    sft = {"output": tmp_path / "sft", "model.path": str(qwen_model), "data.train": rows_file}
    rows = run_on_ranks(rank_count, "sft", common | sft | {"train.lr": 1e-2, "train.steps": 3})
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.5

    # Three steps of SFT teach no format, so a seeded reward makes the groups live.
    rft = {
        "output": tmp_path / "rft",
        "model.path": str(sft["output"] / "model"),
        "data.train": shared_data / "chartqa",
    }
    rft |= SEEDED | {"data.max_response_tokens": 4, "train.steps": rank_count, "train.lr": 1e-3}
    for row in run_on_ranks(rank_count, "rft", common | rft):
        assert row["live_groups"] == 1 and row["grad_norm"] > 0 and row["logprob_gap"] < 1e-4

    # transformers does not composite a transparent image onto white.
    example = next(
        item for item in examples if Image.open(item.images[0]).convert("RGBA").getextrema()[3][0] == 255
    )
    export, response = rft["output"] / "model", "The chart shows it."
    command = [sys.executable, "-c", OFFLINE_SCRIPT, export, example.images[0], example.question, response]
    expected_token_ids, expected_loss = json.loads(
        subprocess.check_output(command, env=build_child_environment())
    )
    assert (
        PretrainedModelFiles.open(export).load_renderer().render_prompts([example])[0].token_ids
        == expected_token_ids
    )
    rows_file = write_sft_rows(tmp_path / "scored.jsonl", [example], lambda _: response)
    scoring = {
        "output": tmp_path / "scored",
        "model.path": str(export),
        "data.train": rows_file,
        "train.steps": 1,
    }
    (row,) = run_stage("sft", common | scoring)
    assert row["loss"] == pytest.approx(expected_loss, abs=1e-4)


@pytest.mark.soak
def test_one_step_through_the_triton_kernels(shared_data, qwen_model, tmp_path, request):
    # The interpreter's time grows with the number of patches.
    example = min(
        read_examples(shared_data / "chartqa"), key=lambda e: math.prod(Image.open(e.images[0]).size)
    )
    row = {"image": str(example.images[0]), "question": example.question, "answer": example.answer}
    rows_file = write_jsonl(tmp_path / "rows.jsonl", [row])
    settings = SEEDED | {"model.path": str(qwen_model), "data.train": rows_file}
    settings |= {"train.steps": 1, "train.batch_size": 1, "rollout.samples": 3, "data.max_response_tokens": 4}
    (expected,) = run_stage("rft", settings | {"output": tmp_path / "references"})
    request.getfixturevalue("triton")
    (row,) = run_stage("rft", settings | {"output": tmp_path / "kernels"})
    assert row["tokens"] > 200 and row["logprob_gap"] < 1e-4 and row["reward"] == expected["reward"]
    assert row["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4) and expected["grad_norm"] > 0
