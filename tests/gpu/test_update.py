"""Whole updates and runs on a card, in bf16."""

import shutil
import socket
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from pointrft.config import RftConfig
from pointrft.demo.run import run_demo
from pointrft.memory.planner import GIB
from pointrft.model.files import PretrainedModelFiles
from pointrft.recipe import build
from pointrft.runs.run_directory import read_metrics
from pointrft.train.checkpoints import list_checkpoints
from pointrft.train.run import train
from pointrft_kernels import references
from tests.gpu.gradients import build_groups, compute_gradients
from tests.gpu.support import MODEL_NAMES, write_shallow_model
from tests.support import (
    build_child_environment,
    build_python_command,
    format_arguments,
)

pytestmark = pytest.mark.gpu
RESUME_SETTINGS = {
    "train.steps": 3,
    "train.save_every": 1,
    "rollout.engine": "builtin",
    "rollout.samples": 2,
    "grpo.updates": 2,
    "grpo.kl_weight": 0.1,
    "grpo.entropy_weight": 0.1,
    "guard.enabled": False,
}


def compute_worst_error(actual, expected):
    return max(
        ((actual[name].cuda() - gradient).norm() / gradient.norm()).item()
        for name, gradient in ((name, gradient.cuda()) for name, gradient in expected.items())
    )


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_an_update_is_as_near_fp32_as_plain_bf16_and_fits_its_plan(name, tmp_path, record_property):
    model_files = write_shallow_model(tmp_path / "model", name)
    groups = build_groups(model_files, tmp_path)
    baseline = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kernels, plan = compute_gradients(model_files, groups, {})
    peak_bytes = torch.cuda.max_memory_allocated() - baseline
    with references():
        expected, _ = compute_gradients(model_files, groups, {"model.dtype": "float32"})
        plain, _ = compute_gradients(model_files, groups, {})
    recomputed, _ = compute_gradients(model_files, groups, {"memory.recompute": 1, "memory.reshard": True})
    errors = [compute_worst_error(gradients, expected) for gradients in (kernels, recomputed, plain)]
    record_property("worst_errors_kernels_recomputed_plain", " ".join(f"{error:.3g}" for error in errors))
    assert max(errors) <= 2 * errors[-1]

    token_count = sum(len(g.prompt.token_ids) + sum(len(r.token_ids) for r in g.responses) for g in groups)
    unused = ("runtime", "optimizer state", "activations")
    planned_bytes = sum(size for part, size in plan.phases["update"].items() if part not in unused)
    planned_bytes += plan.estimator.estimate_activations(
        token_count, sum(g.prompt.image_tokens for g in groups), 0
    )
    record_property("peak_and_planned_gib", f"{peak_bytes / GIB:.1f} {planned_bytes / GIB:.1f}")
    assert peak_bytes <= planned_bytes + GIB


def read_weights(directory):
    return torch.cat(
        [x.flatten().float() for _, x in sorted(load_file(directory / "model.safetensors").items())]
    )


def assert_resume_repeats(run_training, settings):
    final_weights = []
    for _ in range(2):
        run_training()
        final_weights.append(read_weights(settings["output"] / "model"))
        shutil.rmtree(settings["output"] / "model")
        shutil.rmtree(list_checkpoints(settings["output"])[3])
    uninterrupted, resumed = final_weights
    # Flash attention's backward pass adds in no fixed order.
    change = uninterrupted - read_weights(settings["model.path"])
    assert (resumed - uninterrupted).norm() < 0.1 * change.norm()


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_a_resumed_run_repeats_an_uninterrupted_one(run_settings, tied_model, lora_rank):
    settings = run_settings | RESUME_SETTINGS | {"lora.rank": lora_rank, "memory.offload_optimizer": True}
    assert_resume_repeats(lambda: train(build(RftConfig, settings)), settings | {"model.path": tied_model})


def run_two_ranks(module, *arguments):
    """NCCL refuses two ranks on one GPU of one host, so with a single GPU each rank claims its own host."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    processes = []
    for rank in range(2):
        variables = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        variables |= {"LOCAL_RANK": rank, "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        if torch.cuda.device_count() < 2:
            variables |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"pointrft-{rank}"}
            variables |= {"NCCL_IB_DISABLE": 1}
        environment = build_child_environment(**{name: str(value) for name, value in variables.items()})
        processes.append(subprocess.Popen(build_python_command(module, *arguments), env=environment))
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_two_nccl_ranks_give_the_gradients_of_one(tied_model, tmp_path, record_property):
    model_files = PretrainedModelFiles.open(tied_model)
    groups = build_groups(model_files, tmp_path)
    run_two_ranks("tests.gpu.gradients", tied_model, tmp_path)
    for dtype, tolerance in (("float32", 1e-3), ("bfloat16", 0.05)):
        expected, _ = compute_gradients(model_files, groups, {"model.dtype": dtype})
        error = compute_worst_error(load_file(tmp_path / f"{dtype}.safetensors"), expected)
        record_property(f"worst_error_{dtype}", f"{error:.2g}")
        assert error < tolerance


def test_two_nccl_ranks_checkpoint_and_resume(run_settings, tied_model):
    settings = run_settings | RESUME_SETTINGS | {"memory.shard_size": 2, "model.path": tied_model}
    assert_resume_repeats(lambda: run_two_ranks("pointrft", "rft", *format_arguments(settings)), settings)


def test_a_short_demo_learns_the_format(tmp_path, record_property):
    settings = {
        "sft.train.steps": 100,
        "rft.train.steps": 5,
        "rollout.engine": "builtin",
        "train.val_every": 100,
    }
    summary = run_demo(tmp_path / "demo", settings | {"data.train_rows": 500, "data.val_rows": 32})
    rows = [row for row in read_metrics(tmp_path / "demo" / "rft") if row["step"]]
    record_property("tokens_per_decode_step", f"{rows[-1]['tokens_per_decode_step']:.2f}")
    assert summary["rft"]["format"] > 0.8 and all(row["grad_norm"] > 0 for row in rows)
