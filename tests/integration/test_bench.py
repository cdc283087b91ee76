"""The benchmarks and the GPU check at toy sizes. Their times are never asserted."""

import json
import math
import random
import subprocess
import sys
import time
from contextlib import nullcontext

import pytest
import torch
from tokenizers import Tokenizer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench import gpu_jobs, tables
from bench.drafts import replay_batches
from bench.flops import FlopCounter
from bench.replay import load_traces
from bench.results_file import read_results, record_result
from bench.timing import Outcome, compare_sides
from bench.workload import GroupShape, Workload
from pointrft.model.vlm import VisionLanguageModel
from pointrft.processing.packing import pack_groups
from tests.support import ROOT, build_child_environment, run_module, write_jsonl


def test_every_benchmark_runs_and_its_sides_agree(tmp_path, tied_model):
    generator = random.Random(0)
    rows = [{"question": "Why?", "response": "So. " * generator.randint(1, 5)} for _ in range(70)]
    traces = f"--traces={write_jsonl(tmp_path / 'traces.jsonl', rows)}", f"--tokenizer={tied_model}"
    names = ["step", "update_sparse", "sft", "generate", "packing", "loss", "sync", "drafts", "rollout"]
    names += ["acceptance"]
    options = "--model=toy", "--repeats=1", "--prompts=2", "--trace-batches=1", "--commit=abc"
    run_module("bench", *names, "scale", *traces, *options, "--json", tmp_path / "results.json")
    results = read_results(tmp_path / "results.json")
    assert all(0 < results["ratios"][name] < math.inf for name in [*names, "update", "update_one_pass"])
    rollout = results["details"]["rollout"]
    tokenizer = Tokenizer.from_file(str(tied_model / "tokenizer.json"))
    longest = max(len(tokenizer.encode(row["response"]).ids) for row in rows[35:])
    assert rollout["commit"] == "abc" and rollout["rollout/plain_decode_steps"] == longest
    acceptance = results["details"]["acceptance"]
    assert acceptance["default/same_bits"] == acceptance["responses"] == 4
    assert "projection" in results["details"]["scale"]["kind"]


def test_drafts_save_at_least_3_3_times_the_steps_on_point_cot(shared_data, tmp_path):
    files = {"traces_file": shared_data / "point-cot" / "chartqa_traces.jsonl"}
    workload = Workload(
        "toy", tmp_path, 1, 1, GroupShape(), tokenizer_directory=shared_data / "qwen2.5-vl", **files
    )
    assert replay_batches(*load_traces(workload), batch_count=12, row_count=128)[0] >= 3.3


@pytest.mark.soak
def test_commands_are_timed_through_the_command_line(tmp_path):
    run_module("bench", "surroundings", "--model=toy", "--prompts=1", "--json", tmp_path / "results.json")
    details = read_results(tmp_path / "results.json")["details"]["surroundings"]
    assert details["check/100 rows"]["host_gib"] > 0 and details["eval/20 rows"]["seconds"] > 0
    assert 0 < details["rft/batch 10"]["data_wait_fraction"] < 1


def test_sides_that_disagree_are_not_timed(tmp_path):
    runs = {str(value): lambda value=value: Outcome(torch.tensor([value])) for value in (1.0, 1.1)}
    with pytest.raises(AssertionError, match="disagree"):
        compare_sides(Workload("toy", tmp_path, 1, 1, GroupShape()), [lambda: nullcontext(runs)])


@pytest.mark.parametrize("model_name", ["toy", "qwen3-narrow"])
def test_flops_equal_torchs_counter(tmp_path, model_name):
    shape = GroupShape(image_grid=(9, 8), text_tokens=30, samples=3, response_tokens=9)
    workload = Workload(model_name, tmp_path, 1, 1, shape, depth=0)
    (group,), config = workload.build_groups(), workload.model_files.model_config
    batch = pack_groups([(group.prompt, [r.token_ids for r in group.responses])], config.vision.patch_config)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        VisionLanguageModel(config)(batch, torch.nn.functional.linear)
    expected = {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    flops = FlopCounter(config).count_forward(
        shape.image_grid, len(group.prompt.token_ids), shape.draw_lengths(0)
    )
    assert flops.matmuls == expected["aten.mm"] + expected["aten.addmm"]
    # The counter also counts the pairs that the causal mask hides.
    masked_pairs = sum(length * (length - 1) // 2 for length in batch.text.segments.query_lengths)
    masked_flops = 4 * masked_pairs * config.text.num_hidden_layers * config.text.hidden_size
    assert flops.attention + masked_flops == expected["aten.bmm"]


def test_gpu_check_records_each_job_and_skips_it_for_the_same_commit(tmp_path, monkeypatch):
    started = []

    def run_job(arguments, _):
        started.append(arguments[1])
        if arguments[1] == "sft":
            return "failed"
        options = dict(argument.split("=") for argument in arguments[2:])
        record_result(tmp_path / "cpu-toy.json", arguments[1], {}, {}, {"commit": options["--commit"]})
        return "passed"

    monkeypatch.setattr(gpu_jobs, "run_module", run_job)
    monkeypatch.setattr(gpu_jobs, "prepare_checkout", lambda *_: None)
    for commit in ("a", "a", "b"):
        assert (
            gpu_jobs.main(["3b/sft", "3b/loss", "--cpu", f"--results={tmp_path}", f"--commit={commit}"]) == 1
        )
    assert started == ["sft", "loss", "sft", "sft", "loss"]


def test_a_job_that_hangs_is_killed_at_the_deadline():
    hanging = ["timeit", "-n1", "import time; time.sleep(60)"]
    assert gpu_jobs.run_module(hanging, time.monotonic() + 0.3) == "timed out"
    assert gpu_jobs.run_module(hanging, time.monotonic()) == "not started"


@pytest.mark.soak
def test_gpu_check_in_its_cpu_mode(tmp_path):
    command = [sys.executable, ROOT / "bench" / "gpu_check", "--cpu", "--json", tmp_path / "results.json"]
    process = subprocess.run(command, env=build_child_environment(), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert (
        results["tests"]["details"]["pytest"]["passed"] > 50 and "step_long_tail" in results["toy"]["ratios"]
    )


def test_the_tables_in_the_docs_are_those_of_the_result_files():
    for file in tables.DOCUMENTS:
        assert tables.update_tables(file.read_text()) == file.read_text(), "run `python -m bench.tables`"
