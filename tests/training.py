"""Starts, interrupts and compares training runs in the test's process."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from pointrft.config import CONFIG_CLASSES
from pointrft.recipe import build
from pointrft.train.engine import TrainEngine
from pointrft.train.run import train
from tests.support import drop_durations, read_jsonl

OFFSET_REWARD = {"reward.custom": "tests.rewards:score_with_offset", "reward.retries": 0}


class Crash(Exception):
    """An error that the trainer does not handle."""


def run_stage(stage, settings):
    return train(build(CONFIG_CLASSES[stage], settings))


@contextmanager
def call_before_each_update(callback):
    """Calls `callback(train_engine, step)` before each optimizer step."""
    original = TrainEngine.step

    def run_optimizer_step(train_engine, step):
        callback(train_engine, step)
        return original(train_engine, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainEngine, "step", run_optimizer_step)
        yield


def call_in_step(target_step, function):
    return call_before_each_update(lambda _, step: function() if step == target_step else None)


def run_until_crash(crash_step, stage, settings):
    def raise_crash():
        raise Crash

    with call_in_step(crash_step, raise_crash), pytest.raises(Crash):
        run_stage(stage, settings)


def read_files(directory):
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")
    }


def assert_same_weights(directory, expected_directory):
    weights = (load_file(path / "model.safetensors") for path in (directory, expected_directory))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def assert_same_run(output, expected_output):
    metrics, expected = (
        drop_durations(read_jsonl(path / "metrics.jsonl")) for path in (output, expected_output)
    )
    assert metrics == expected
    assert_same_weights(output / "model", expected_output / "model")
    for name in ("rollouts", "validation"):
        assert read_files(output / name) == read_files(expected_output / name)
