import os
import sys

# Triton reads its variable when a kernel is defined, which is before pytest parses options.
if "--gpu" in sys.argv:
    os.environ["POINTRFT_TEST_GPU"] = "1"
if "POINTRFT_TEST_GPU" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["HF_HUB_OFFLINE"] = "1"

import gc
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from pointrft.synthetic import charts
from pointrft.synthetic.random_model import write_random_model
from pointrft_kernels import backend as kernel_backend
from pointrft_kernels import references
from tests.support import ON_GPU, TINY

SHARED_DATA = Path(os.environ.get("POINTRFT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# The models are too small to gain from more threads.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/kernels and tests/gpu on a GPU, in bf16")


def pytest_collection_modifyitems(config, items):
    def is_runnable(item):
        return item.path.parent.name == "kernels" or bool(item.get_closest_marker("gpu")) == ON_GPU

    config.hook.pytest_deselected(items=[item for item in items if not is_runnable(item)])
    items[:] = filter(is_runnable, items)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


@pytest.fixture(scope="session", autouse=True)
def _disable_interpreter_by_default():
    """It is too slow for tests that do not ask for it, so those run the CPU's code path."""
    kernel_backend.INTERPRETED = False


@pytest.fixture(autouse=True)
def _free_gpu_memory():
    yield
    if ON_GPU and torch.cuda.memory_reserved() > 1 << 30:
        # Other test processes share the card.
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def triton(monkeypatch):
    """Runs the real kernels, in Triton's interpreter unless there is a GPU."""
    monkeypatch.setattr(kernel_backend, "INTERPRETED", not ON_GPU)


@pytest.fixture(params=["reference", "triton"])
def backend(request, triton):
    with references(request.param == "reference"):
        yield request.param


@pytest.fixture(params=["reference", "triton", *["cpu"] * (not ON_GPU)])
def any_backend(request, monkeypatch):
    """For the ops that also have a kernel for the CPU."""
    monkeypatch.setattr(kernel_backend, "INTERPRETED", request.param == "triton" and not ON_GPU)
    with references(request.param == "reference"):
        yield request.param


@pytest.fixture(scope="session")
def shared_data():
    """Samples of the real benchmarks and Qwen's tokenizer, which may not be redistributed."""
    if not SHARED_DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the real samples in POINTRFT_TEST_DATA")
    return SHARED_DATA


@pytest.fixture(scope="session")
def qwen_model(shared_data, tmp_path_factory):
    """A narrow random model with Qwen's real tokenizer, chat template and vocabulary size."""
    directory = tmp_path_factory.mktemp("qwen")
    for file in filter(Path.is_file, (shared_data / "qwen2.5-vl").iterdir()):
        shutil.copyfile(file, directory / file.name)
    write_random_model(directory, replace(TINY, vocab_size=151936), seed=0)
    return directory


@pytest.fixture
def run_settings(tied_model, chart_rows, tmp_path):
    """For a short run of either stage."""
    return {
        "output": tmp_path / "run",
        "model.path": str(tied_model),
        "data.train": chart_rows,
        "data.max_response_tokens": 24,
        "train.steps": 4,
        "train.batch_size": 6,
        "train.lr": 1e-3,
        "train.save_every": 2,
    }


@pytest.fixture(scope="session")
def chart_rows(tmp_path_factory):
    """A JSON Lines file of 24 synthetic charts."""
    file = tmp_path_factory.mktemp("charts") / "rows.jsonl"
    distinct_charts = charts.generate_distinct_charts(0)
    charts.write_rows(file, [next(distinct_charts) for _ in range(24)], seed=0)
    return file


pytest_plugins = ["tests.model_fixtures"]
