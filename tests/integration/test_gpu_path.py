"""What a GPU would pay for, counted without one."""

import json
import re

import pytest

from tests.support import ROOT, run_module

MAX_SHARED_BYTES = {"80": 163 * 1024, "90": 227 * 1024}


@pytest.fixture(scope="module")
def counts():
    return json.loads(run_module("tests.trace_gpu_path", "count").splitlines()[-1])


def test_every_kernel_compiles_without_spills():
    usage = json.loads(run_module("tests.trace_gpu_path", "compile", *MAX_SHARED_BYTES).splitlines()[-1])
    source = "".join(file.read_text() for file in (ROOT / "kernels").rglob("*.py"))
    for capability, max_shared_bytes in MAX_SHARED_BYTES.items():
        assert {kernel["name"] for kernel in usage[capability]} == set(
            re.findall(r"def (_\w+_kernel)\(", source)
        )
        for kernel in usage[capability]:
            assert kernel["stack"] == kernel["local"] == 0 and kernel["shared"] <= max_shared_bytes, kernel


def test_a_decoded_layer_takes_ten_launches_and_no_synchronization(counts):
    assert set(counts["launches_per_layer"].values()) == {10}


def test_planned_activations_cover_what_the_gpu_path_saves(counts):
    for sizes in counts["activations"].values():
        assert sizes["saved"] <= sizes["planned"] <= 1.25 * sizes["saved"]
