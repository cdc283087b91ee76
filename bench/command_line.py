"""Whole commands, timed through the command line. These have no peer."""

import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pointrft.config import CONFIG_CLASSES
from pointrft.data.records import Example
from pointrft.memory.planner import GIB, plan_memory
from pointrft.recipe import build, read_recipe
from pointrft.runs.run_directory import read_metrics
from pointrft.train.run import detect_hardware

from .timing import BenchmarkResult
from .workload import Workload

_RECIPES = Path(__file__).parents[1] / "recipes"
_ONE_GPU_RECIPES = {
    "3b": ("rft-3b", "sft-3b"),
    "7b": ("rft-7b-lora",),
    "qwen3-2b": ("rft-qwen3-vl-2b", "sft-qwen3-vl-2b"),
}
_RESPONSE = "<think> So. </think> <answer>1</answer>"
# A process starts with its parent's peak memory as its own, so a small one runs in between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "pointrft", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""


class CommandUsage(NamedTuple):
    seconds: float
    host_gib: float
    gpu_gib: float  # as the driver reports it, so with the allocator's cache


def get_seeded_reward(response: Any, _: Example) -> float:
    """A random model earns no real reward. With this one, nearly every group is live."""
    return float(len(response.text) % 7)


def benchmark_surroundings(workload: Workload) -> BenchmarkResult:
    """Each command at two sizes, ten times apart."""
    metrics: dict[str, Any] = {
        "help_seconds": statistics.median(_run_command("--help").seconds for _ in range(5))
    }
    model_path, max_rows = workload.model_files.path, 100 if workload.model_name == "toy" else 70_000
    with tempfile.TemporaryDirectory(dir=workload.scratch_directory) as directory:
        examples = _link_examples(workload, max_rows, Path(directory))
        for row_count in (max_rows // 10, max_rows):
            file = workload.write_examples(examples[:row_count], "rows.jsonl")
            metrics[f"check/{row_count} rows"] = _run_command("check", file, "--model", model_path)._asdict()
        for stage, factor in itertools.product(("sft", "rft"), (1, 10)):
            batch_size = factor * workload.prompt_count
            settings = {"train.batch_size": batch_size, "train.save_every": 2}
            metrics[f"{stage}/batch {batch_size}"] = _measure_training(workload, stage, examples, settings)
        for row_count in (2 * workload.prompt_count, 20 * workload.prompt_count):
            metrics[f"eval/{row_count} rows"] = _measure_evaluation(workload, examples[:row_count])
    return BenchmarkResult({}, {}, metrics)


def benchmark_recipes(workload: Workload) -> BenchmarkResult:
    """Three steps of each one-GPU recipe for this model, with responses of the shape's mean length."""
    metrics = {}
    with tempfile.TemporaryDirectory(dir=workload.scratch_directory) as directory:
        examples = _link_examples(workload, 3 * 512, Path(directory))
        for name in _ONE_GPU_RECIPES[workload.model_name]:
            values = read_recipe(_RECIPES / f"{name}.toml")
            settings = {
                key: value for key, value in values.items() if not key.startswith(("data.", "output"))
            }
            metrics[name] = _measure_training(
                workload, values["stage"], examples, settings | {"train.save_every": 0}
            )
    return BenchmarkResult({}, {}, metrics)


def benchmark_eval(workload: Workload) -> BenchmarkResult:
    """As many rows as ChartQA's test split."""
    with tempfile.TemporaryDirectory(dir=workload.scratch_directory) as directory:
        return BenchmarkResult(
            {}, {}, _measure_evaluation(workload, _link_examples(workload, 2500, Path(directory)))
        )


def _link_examples(workload: Workload, count: int, directory: Path) -> list[Example]:
    """Each row has an image path of its own, as in a real data set."""
    sources = [
        (example, Path(shutil.copy(example.images[0], directory / f"source-{index}")))
        for index, example in enumerate(workload.sample_chartqa_examples())
    ]
    examples = []
    for index, (example, source) in zip(range(count), itertools.cycle(sources)):
        (link := directory / f"{index}.png").symlink_to(source)
        examples.append(replace(example, images=(link,), response=_RESPONSE))
    return examples


def _measure_training(
    workload: Workload, stage: str, examples: Sequence[Example], settings: Mapping[str, Any]
) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=workload.scratch_directory) as output:
        values = {
            **settings,
            "output": output,
            "model.path": str(workload.model_files.path),
            "data.train": workload.write_examples(examples[: 3 * 512], "rows.jsonl"),
            "data.max_response_tokens": max(len(_RESPONSE) + 2, workload.shape.response_tokens),
            "train.steps": 3,
        } | ({"reward.custom": f"{__name__}:get_seeded_reward"} if stage == "rft" else {})
        start = time.time()
        usage = _run_command(stage, *(f"{key}={value}" for key, value in values.items()))
        start_seconds = Path(output, "config.toml").stat().st_mtime - start
        # The first step's data cannot be prepared ahead, and the third step follows any checkpoint.
        first, second, third = read_metrics(Path(output))
    config, hardware = build(CONFIG_CLASSES[stage], values), detect_hardware(workload.distributed)
    plan = plan_memory(config, workload.model_files.model_config, hardware, 2048)
    return usage._asdict() | {
        "start_seconds": start_seconds,
        "first_step_seconds": first["seconds"],
        **{
            key.replace("seconds", "step_seconds"): value for key, value in second.items() if "seconds" in key
        },
        "data_wait_fraction": max(row["seconds/data"] / row["seconds"] for row in (second, third)),
        "checkpoint_stall_seconds": third.get("seconds/checkpoint", 0),
        "planned_gib": max((sum(parts.values()) for parts in (plan.phases or {}).values()), default=0) / GIB,
    }


def _measure_evaluation(workload: Workload, examples: Sequence[Example]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=workload.scratch_directory) as output:
        usage = _run_command(
            *("eval", "--model", workload.model_files.path, "--benchmark", "chartqa", "--output", output),
            *("--data", workload.write_examples(examples, "rows.jsonl")),
            *("--max-response-tokens", workload.shape.response_tokens),
        )
    return usage._asdict()


def _run_command(*arguments: object) -> CommandUsage:
    def get_gpu_bytes() -> int:
        free_bytes, total_bytes = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
        return total_bytes - free_bytes

    torch.cuda.empty_cache()
    baseline = peak = get_gpu_bytes()
    start = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCHER, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            time.sleep(0.02)
            peak = max(peak, get_gpu_bytes())
        output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command[3:])
    return CommandUsage(time.perf_counter() - start, json.loads(output), (peak - baseline) / GIB)
