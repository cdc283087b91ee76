"""`pointrft doctor`, with the built-in engine. test_sglang.py runs it with SGLang."""

import re
import tempfile
from dataclasses import replace

import pytest
import torch

from pointrft.distributed import cuda
from pointrft.distributed.context import init_distributed
from pointrft.doctor import run as doctor
from pointrft.rollout.builtin.engine import BuiltinEngine
from pointrft.synthetic.random_model import QWEN_7B, write_settings
from pointrft.synthetic.tokenizer import write_tokenizer
from pointrft.utils.errors import PointRftError
from tests.commands import run
from tests.support import ROOT

RECIPE = ROOT / "recipes" / "rft-7b.toml"


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def test_doctor_checks_the_kernels_and_plans_for_another_machine(triton, tmp_path):
    write_tokenizer(tmp_path)
    write_settings(tmp_path, QWEN_7B)
    output = run("doctor", RECIPE, f"model.path={tmp_path}", "--gpus", 8, "--gpu-gib", 79)
    assert output.count(": ok, relative error") >= 10 and "FAILED" not in output
    assert f"torch {torch.__version__.split('+')[0]}" in output and "RFT on 8 × 79.0 GiB" in output
    assert re.search(r"KV cache +\d+\.\d", output) and "memory.token_budget=" in output
    assert "Trial run" not in output


def test_doctor_takes_the_longest_sequence_from_the_data(tied_model, chart_rows):
    settings = [f"model.path={tied_model}", f"data.train={chart_rows}", "rollout.samples=4"]
    output = run("doctor", *settings, "data.max_response_tokens=1000", "--gpu-gib", 40)
    assert re.search(r"Longest sequence: 1,[0-4]\d\d tokens, from the data", output)


def test_the_trial_run_passes_and_leaves_no_files(family_model, temporary_directory):
    output = run("doctor", RECIPE, f"model.path={family_model}")
    assert 0 < float(re.search(r"Trial run: ok, world size 1, log-prob gap (\S+)", output)[1]) < 1e-4
    assert not list(temporary_directory.glob("pointrft-*"))


def test_the_trial_run_fails_with_an_engine_whose_logprobs_are_wrong(tied_model, monkeypatch):
    generate = BuiltinEngine.generate

    def generate_with_offset(*arguments):
        return [
            [replace(response, logprobs=[value - 1 for value in response.logprobs]) for response in group]
            for group in generate(*arguments)
        ]

    monkeypatch.setattr(BuiltinEngine, "generate", generate_with_offset)
    with pytest.raises(PointRftError, match=r"the trial run in .* failed: step 1: the log-probs"):
        run("doctor", RECIPE, f"model.path={tied_model}")


def test_doctor_names_an_old_driver(monkeypatch, capsys):
    def fail_with_old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cuda, "_count_nvidia_gpus", lambda: 8)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail_with_old_driver)
    monkeypatch.setattr(doctor, "_read_driver_version", lambda: "535.54.03")
    monkeypatch.setattr(doctor, "init_distributed", init_distributed.__wrapped__)
    with pytest.raises(PointRftError, match="driver on your system is too old"):
        doctor.run_doctor({}, None, None)
    assert "NVIDIA driver 535.54.03; torch was built for CUDA 13.0" in capsys.readouterr().out
