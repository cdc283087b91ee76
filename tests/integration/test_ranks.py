"""Runs of several ranks under torchrun: errors, kills, signals and two nodes."""

import random
import shutil
import socket
import subprocess
import time

import psutil
import pytest

from pointrft.runs.run_directory import read_metrics
from pointrft.train.checkpoints import list_checkpoints
from tests.rewards import SEEDED
from tests.support import (
    build_child_environment,
    build_python_command,
    format_arguments,
    read_jsonl,
    run_module,
)
from tests.training import OFFSET_REWARD, assert_same_run, run_stage

STAGE_SETTINGS = {"sft": {}, "rft": SEEDED | {"guard.enabled": False}}


def start_job(stage, settings):
    command = build_python_command("pointrft", stage, *format_arguments(settings), ranks=2)
    return subprocess.Popen(
        command, env=build_child_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_until(condition, job):
    while not condition():
        assert job.poll() is None, job.stdout.read()[-3000:]
        time.sleep(0.001)


def kill_job(job):
    for process in [*psutil.Process(job.pid).children(recursive=True), job]:
        process.kill()
    job.communicate()


def assert_same_gradients(rows, expected_rows):
    assert [row["tokens"] for row in rows] == [row["tokens"] for row in expected_rows]
    expected_norms = [row["grad_norm"] for row in expected_rows]
    assert [row["grad_norm"] for row in rows] == pytest.approx(expected_norms, rel=1e-3)


def test_an_error_on_one_rank_saves_on_both_or_ends_the_job_without_a_hang(
    run_settings, chart_rows, tmp_path
):
    settings = run_settings | OFFSET_REWARD | {"train.save_every": 0, "memory.offload_optimizer": True}
    settings |= {
        "train.batch_size": 3,
        "data.max_response_tokens": 6,
        "data.val": chart_rows,
        "data.val_rows": 3,
    }
    settings |= {"model.freeze_vision": True}
    output = run_module(
        "tests.two_rank_errors", tmp_path, *format_arguments(settings), ranks=2, succeeds=False, timeout=300
    )
    assert "rank 1: error: an error between two collectives" in output, output[-6000:]
    assert not list_checkpoints(tmp_path / "unsaved")
    assert list(list_checkpoints(tmp_path / "resumed")) == [2]
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")

    # One rank resumes from the checkpoint of two, and saves the same rows in the same order.
    shutil.copytree(tmp_path / "resumed", settings["output"], ignore=shutil.ignore_patterns("model"))
    assert_same_gradients(run_stage("rft", settings), read_metrics(tmp_path / "uninterrupted"))
    for name in ("rollouts/step-000004.jsonl", "validation/step-000004.jsonl"):
        assert read_jsonl(settings["output"] / name) == read_jsonl(tmp_path / "uninterrupted" / name)


@pytest.mark.soak
@pytest.mark.parametrize("stage", STAGE_SETTINGS)
def test_two_ranks_resume_bit_for_bit_after_kills(run_settings, tmp_path, stage):
    kill_count, kills_during_save, generator = 20, 0, random.Random(0)
    settings = (
        run_settings | STAGE_SETTINGS[stage] | {"train.steps": 6 * kill_count + 6, "train.save_every": 1}
    )
    output = settings["output"]
    run_module(
        "pointrft", stage, *format_arguments(settings | {"output": tmp_path / "uninterrupted"}), ranks=2
    )
    for index in range(kill_count):
        job, start_step = start_job(stage, settings), max(list_checkpoints(output), default=0)
        wait_until(lambda step=start_step: max(list_checkpoints(output), default=0) > step, job)
        if index % 2:
            time.sleep(generator.uniform(0, 0.3))
        else:
            wait_until(lambda: any(output.glob("checkpoints/.*.partial/*.distcp")), job)
        kill_job(job)
        kills_during_save += any((output / "checkpoints").glob(".*.partial"))
    run_module("pointrft", stage, *format_arguments(settings), ranks=2)
    assert_same_run(output, tmp_path / "uninterrupted")
    assert kills_during_save >= kill_count // 4


@pytest.mark.soak
@pytest.mark.parametrize("stage", STAGE_SETTINGS)
def test_sigterm_saves_on_two_ranks_and_one_or_three_resume(run_settings, tmp_path, stage):
    settings = run_settings | STAGE_SETTINGS[stage]
    settings |= {"train.steps": 100_000, "train.save_every": 0, "train.lr": 1e-4}
    output, job = settings["output"], start_job(stage, settings)
    wait_until(lambda: len(read_metrics(output)) > 1, job)
    job.terminate()
    console_output = job.communicate()[0]
    (step,) = list_checkpoints(output)
    assert console_output.count(f"stopped and saved after step {step};") == 2

    settings["train.steps"] = step + 3
    shutil.copytree(output, tmp_path / "three")
    run_module("pointrft", stage, *format_arguments(settings | {"output": tmp_path / "three"}), ranks=3)
    expected_rows = run_stage(stage, settings | {"output": tmp_path / "uninterrupted"})
    assert_same_gradients(run_stage(stage, settings), expected_rows)
    assert_same_gradients(read_metrics(tmp_path / "three"), expected_rows)


@pytest.mark.soak
def test_two_nodes_match_one_rank(run_settings, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    rendezvous = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    arguments = ["-m", "pointrft", "rft", *format_arguments(run_settings | SEEDED)]
    nodes = [
        subprocess.Popen(
            build_python_command(
                "torch.distributed.run", *rendezvous, f"--node-rank={node_rank}", *arguments
            ),
            env=build_child_environment(GLOO_SOCKET_IFNAME="lo"),
        )
        for node_rank in (0, 1)
    ]
    assert [node.wait(600) for node in nodes] == [0, 0]
    expected_rows = run_stage("rft", run_settings | SEEDED | {"output": tmp_path / "one_rank"})
    assert_same_gradients(read_metrics(run_settings["output"]), expected_rows)
