"""The parts of the SGLang integration that run without SGLang."""

import os
import pickle
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor

from pointrft.config import EngineSettings
from pointrft.model.files import PretrainedModelFiles
from pointrft.rollout import factory
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import DecodeStats, EngineLimits
from pointrft.rollout.sglang import engine as engine_module
from pointrft.rollout.sglang.engine import SglangEngine, compute_decode_stats
from pointrft.rollout.sglang.launch import build_environment, build_options
from pointrft.rollout.sglang.patches import PatchFormat, SharedPatches
from pointrft.rollout.sglang.rotary_hook import wrap_angles
from pointrft.rollout.sglang.toolkit import check_toolkit, find_cuda_home
from pointrft.rollout.sglang.worker import GenerateResult
from pointrft.rollout.sglang.worker_process import WorkerProcess
from pointrft.utils.errors import PointRftError

LIMITS = EngineLimits(torch.bfloat16, 4096, max_num_batched_tokens=2048, max_model_len=256, max_num_seqs=8)
PATCH_FORMAT = PatchFormat(14, 2, 2, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4), torch.float32)


@pytest.mark.parametrize(("patch_size", "row_count", "column_count"), [(14, 1, 1), (14, 2, 5), (16, 4, 3)])
def test_patches_equal_those_of_transformers(tied_model, patch_size, row_count, column_count):
    patch_format = PATCH_FORMAT._replace(patch_size=patch_size)
    shape = (2 * patch_size * row_count, 2 * patch_size * column_count, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    processor = AutoImageProcessor.from_pretrained(
        tied_model,
        patch_size=patch_size,
        image_mean=patch_format.pixel_mean,
        image_std=patch_format.pixel_std,
        do_resize=False,
    )
    expected = processor(images=[Image.fromarray(pixels)], return_tensors="pt")
    with closing(SharedPatches(pixels, patch_format)) as patches:
        torch.testing.assert_close(pickle.loads(pickle.dumps(patches)), expected["pixel_values"])
        assert [list(patches.grid_thw)] == expected["image_grid_thw"].tolist()


def test_a_sample_gets_a_private_mapping_instead_of_a_copy():
    pixels = np.full((560, 560, 3), 255, np.uint8)
    with closing(SharedPatches(pixels, PATCH_FORMAT._replace(dtype=torch.bfloat16))) as patches:
        message = pickle.dumps(patches)
        first, second = pickle.loads(message), pickle.loads(message)
    assert len(message) < 300 and first.nbytes == 1600 * 1176 * 2
    first.zero_()
    assert second.min() > 1


def test_the_content_hash_covers_the_grid():
    def compute_hash(height, width):
        with closing(SharedPatches(np.zeros((height, width, 3), np.uint8), PATCH_FORMAT)) as patches:
            return patches.content_hash

    assert compute_hash(28, 56) == compute_hash(28, 56) != compute_hash(56, 28)


def test_wrapped_rotary_angles_survive_bf16():
    # A 4 Mpx square image is 146 patches wide.
    angles = torch.arange(146)[:, None] * 10000 ** -torch.linspace(0, 0.95, 20)

    def measure_error(values):
        return (torch.polar(torch.ones(()), values.bfloat16().float()) - (1j * angles).exp()).abs().max()

    assert measure_error(angles) > 0.2
    assert measure_error(wrap_angles(None, (), angles)) < 0.008


def test_decode_steps_count_the_longest_sequence_or_the_queue():
    results = [
        GenerateResult([0] * length, [], 0, steps) for length, steps in [(11, 4), (7, 6), (1, 0), (4, 3)]
    ]
    assert compute_decode_stats(results, max_num_seqs=4) == DecodeStats(6, 13, 19)
    assert compute_decode_stats(results, max_num_seqs=2).decode_steps == 7
    assert compute_decode_stats([], max_num_seqs=2) == DecodeStats()


@pytest.mark.parametrize(("draft_tokens", "tree_size"), [(None, None), (0, None), (1, 2), (8, 9)])
def test_sglang_drafts_only_when_asked_to(tmp_path, draft_tokens, tree_size):
    settings = EngineSettings(draft_tokens=draft_tokens)
    options = build_options(tmp_path, settings, LIMITS, torch.device("cuda", 0), seed=0)
    assert options.get("speculative_num_draft_tokens") == tree_size


def test_sglang_drafts_are_refused_where_they_would_change_the_distribution(monkeypatch):
    monkeypatch.setattr(factory.importlib.util, "find_spec", lambda name: object())
    assert factory.choose_engine(EngineSettings(draft_tokens=8), on_gpu=False) == "builtin"
    assert factory.choose_engine(EngineSettings(engine="sglang", draft_tokens=0), on_gpu=False) == "sglang"
    with pytest.raises(PointRftError, match="needs an NVIDIA GPU"):
        factory.choose_engine(EngineSettings(engine="sglang", draft_tokens=8), on_gpu=False)


def write_script(file, body):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(0o755)


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A fake CUDA 13.0 toolkit, with a wrapper for its nvcc on PATH."""
    directory = tmp_path / "cuda"
    version_line = "Cuda compilation tools, release 13.0, V13.0.88"
    write_script(
        directory / "bin" / "nvcc",
        f"[ $1 = --version ] && echo '{version_line}' || echo '#$ _HERE_={directory}/bin' >&2",
    )
    write_script(tmp_path / "wrappers" / "nvcc", f'exec {directory}/bin/nvcc "$@"')
    (directory / "lib64").mkdir()
    library = directory / "lib64" / "libcudart.so"
    subprocess.run(["c++", "-shared", "-x", "c++", os.devnull, "-o", library], check=True)
    monkeypatch.setenv("PATH", f"{tmp_path / 'wrappers'}{os.pathsep}{Path(shutil.which('c++')).parent}")
    for name in ("CUDA_HOME", "CUDA_PATH", "LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    return directory


def test_the_engine_gets_the_toolkit_behind_a_wrapper(toolkit, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    environment = build_environment(on_gpu=True)
    assert environment["CUDA_HOME"] == str(toolkit) and "PYTORCH_ALLOC_CONF" not in environment
    assert check_toolkit(find_cuda_home(), "13.2") == "13.0"
    monkeypatch.setenv("CUDA_HOME", "/configured")
    assert find_cuda_home() == Path("/configured")


def test_an_unusable_toolkit_is_reported_with_the_remedy(toolkit):
    with pytest.raises(PointRftError, match=r"is CUDA 13\.0, and torch was built with CUDA 12\.8.*CUDA_HOME"):
        check_toolkit(toolkit, "12.8")
    with pytest.raises(PointRftError, match=re.escape("missing/bin/nvcc, which does not run")):
        check_toolkit(toolkit / "missing", "13.0")
    (toolkit / "lib64" / "libcudart.so").write_text("not a library")
    with pytest.raises(PointRftError, match=r"(?s)cannot be linked.*CUDA_HOME"):
        check_toolkit(toolkit, "13.0")


def test_an_engine_that_dies_during_the_update_fails_at_the_next_sync(tied_model, monkeypatch):
    # Only the sync is inside the block that propagates an error to all ranks.
    monkeypatch.setattr(engine_module, "WorkerProcess", create_autospec(WorkerProcess))
    model_files, settings = PretrainedModelFiles.open(tied_model), EngineSettings(draft_tokens=4)
    engine = SglangEngine(settings, model_files, None, LIMITS, torch.device("cpu"), 0, "the engine")
    engine.worker.call.side_effect = [PointRftError("the engine died")]
    engine.set_history(ResponseHistory())
    with pytest.raises(PointRftError, match="the engine died"):
        engine.update_weights([])
