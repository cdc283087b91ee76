import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointrft.config import RftConfig
from pointrft.recipe import build
from pointrft.train.collapse import detect_collapse
from pointrft.train.guards import check_learning_signal
from pointrft.utils.errors import PointRftError
from pointrft.utils.logging import configure_logging

HEALTHY = {
    "reward": 1.7,
    "reward/format": 0.98,
    "reward/accuracy": 0.7,
    "pointing": 0.95,
    "entropy": 0.5,
    "response_tokens": 200,
    "truncated": 0.01,
    "live_groups": 0.6,
}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"reward": 0.6}, "the reward went from 1.7 to 0.6"),
        ({"reward/format": 0.2}, "format rate"),
        ({"pointing": 0.1}, "responses that point"),
        ({"entropy": 4}, "entropy"),
        ({"entropy": 0.001, "live_groups": 0, "reward/accuracy": 0.1}, "entropy"),
        ({"response_tokens": 12}, "response length"),
        ({"truncated": 0.9}, "length limit"),
    ],
)
def test_each_persistent_symptom_is_named_and_a_transient_one_is_not(change, name):
    unhealthy = HEALTHY | change
    assert name in detect_collapse([HEALTHY] * 20 + [unhealthy] * 10, 10, 10)
    assert detect_collapse([HEALTHY] * 20 + [unhealthy] * 9, 10, 10) is None
    assert detect_collapse([HEALTHY] * 20 + [unhealthy] * 8 + [HEALTHY] + [unhealthy] * 8, 10, 10) is None


@given(st.integers(0, 10**6))
def test_noisy_learning_that_ends_with_low_entropy_and_high_accuracy_is_no_collapse(seed):
    generator, history = random.Random(seed), []
    for step in range(60):
        accuracy = sum(generator.random() < min(1, 0.3 + step / 50) for _ in range(8)) / 8
        changes = {
            "entropy": 0.5 * 0.9**step,
            "live_groups": float(accuracy < 1),
            "response_tokens": 200 + 9 * step,
        }
        history.append(HEALTHY | changes | {"reward": 1 + accuracy, "reward/accuracy": accuracy})
        assert detect_collapse(history, 10, 10) is None


def check_rows(rows, overrides=None):
    values = {"output": "run", "model.path": "model", "data.train": "rows"} | (overrides or {})
    check_learning_signal(
        build(RftConfig, values), [row | {"step": step} for step, row in enumerate(rows, 1)]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"live_groups": 0}, "every group had equal rewards"),
        ({"reward/accuracy": 0}, "no response earned reward/accuracy"),
        ({"reward/accuracy": 0, "reward/m:think_format_reward": 1}, "no response earned reward/accuracy"),
        (
            {"reward/accuracy": 0, "reward/m:f": 0.1, "reward/m:f/format": 1, "reward/m:f/accuracy": 0},
            "no response earned reward/accuracy or reward/m:f/accuracy",
        ),
    ],
)
def test_a_run_that_cannot_learn_stops_after_the_configured_step_count(change, message):
    unhealthy = HEALTHY | change
    check_rows([unhealthy] * 9)
    check_rows([HEALTHY] + [unhealthy] * 20)
    with pytest.raises(PointRftError, match=f"step 10: the run cannot learn.*{message}"):
        check_rows([unhealthy] * 10)


def test_a_run_that_learns_from_another_reward_continues(capsys):
    configure_logging()
    row = HEALTHY | {"reward/accuracy": 0}
    check_rows([row] * 10, {"reward.accuracy": 0})
    check_rows([row | {"reward/m:f": 0.5}] * 10, {"reward.accuracy": 0})
    assert capsys.readouterr().err == ""
    check_rows([row | {"reward/m:f": 0.5}] * 10)
    assert "No response has earned reward/accuracy" in capsys.readouterr().err
