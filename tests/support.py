"""Helpers that many tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from pointrft.synthetic.random_model import ModelSizes

ROOT = Path(__file__).parents[1]
ON_GPU = "POINTRFT_TEST_GPU" in os.environ
# Irregular on purpose: three query heads per key head, and a vision MLP size that is no multiple of 8.
TINY = ModelSizes(
    hidden_size=48,
    intermediate_size=72,
    num_hidden_layers=2,
    num_attention_heads=3,
    num_key_value_heads=1,
    vision_hidden_size=32,
    vision_intermediate_size=44,
    vision_depth=2,
    vision_num_heads=2,
)


def write_noise_image(path, width, height, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(path)
    return path


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_jsonl(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def drop_durations(rows):
    return [{name: value for name, value in row.items() if not name.startswith("seconds")} for row in rows]


def format_arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def build_child_environment(**changes):
    """Without the interpreter, which would make every op slow."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return (
        inherited | {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"} | changes
    )


def build_python_command(module, *arguments, ranks=None):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    return [sys.executable, *(torchrun if ranks else []), "-m", module, *map(str, arguments)]


def run_module(module, *arguments, ranks=None, succeeds=True, timeout=900, **environment):
    """Runs `python -m module`, under torchrun if `ranks` is given, and returns all that it printed."""
    process = subprocess.run(
        build_python_command(module, *arguments, ranks=ranks),
        env=build_child_environment(**environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert (process.returncode == 0) == succeeds, process.stdout[-6000:]
    return process.stdout
