"""Stops a run whose gradients are not finite, that cannot learn, or that has collapsed."""

import logging
import math
import statistics
from collections.abc import Sequence

from pointrft.config import RftConfig, RunConfig
from pointrft.runs.run_directory import Metrics
from pointrft.utils.errors import PointRftError

from .checkpoints import list_checkpoints
from .collapse import detect_collapse

logger = logging.getLogger(__name__)

_MAX_NON_FINITE_STEPS = 3
# Rewards for the form of a response, which say nothing about its answer.
_FORM_PARTS = ("format", "overlong")


def check_gradients(history: Sequence[Metrics]) -> None:
    step = history[-1]["step"]
    is_skipped = [not math.isfinite(row["grad_norm"]) for row in history[-_MAX_NON_FINITE_STEPS:]]
    if sum(is_skipped) == _MAX_NON_FINITE_STEPS:
        raise PointRftError(f"step {step}: the gradient was not finite in {len(is_skipped)} steps in a row")
    if is_skipped[-1]:
        logger.info(f"Step {step}: the gradient was not finite, so no rank applied it.")


def check_learning_signal(config: RftConfig, history: Sequence[Metrics]) -> None:
    """`history` starts at the first step that used the present reward."""
    if len(history) < config.guard.patience:
        return
    if not any(row["live_groups"] for row in history):
        mean_reward = statistics.fmean(row["reward"] for row in history)
        cause = f"the responses of every group had equal rewards (mean {mean_reward:.3g})"
    else:
        earned = {key for row in history for key, value in row.items() if value}
        answer_parts = _get_answer_parts(config, {key for row in history for key in row})
        if not answer_parts or earned & answer_parts:
            if len(history) == config.guard.patience and "reward/accuracy" in answer_parts - earned:
                logger.info(
                    f"No response has earned reward/accuracy in {len(history)} steps. Check the labels and "
                    "reward.accuracy_rule, or set reward.accuracy=0 if a custom reward replaces it."
                )
            return
        cause = f"no response earned {' or '.join(sorted(answer_parts))}, so only the format is trained"
    raise PointRftError(
        f"step {history[-1]['step']}: the run cannot learn: in {len(history)} steps {cause}. "
        f"Compare the responses in {config.output / 'rollouts'} with the labels, and check "
        "reward.accuracy_rule, the prompt's instruction and data.max_response_tokens. "
        "guard.enabled=false continues regardless."
    )


def _get_answer_parts(config: RftConfig, metric_names: set[str]) -> set[str]:
    """The reward metrics that depend on the answer. A reward that reports its accuracy is judged by that."""
    rewards = {name for name in metric_names if name.startswith("reward/") and name.count("/") == 1}
    rewards -= {f"reward/{name}" for name in _FORM_PARTS}
    # TRL's users list a format reward, such as think_format_reward, as a function of its own.
    rewards = {name for name in rewards if "format" not in name.rpartition(":")[2]}
    if not config.reward.accuracy:
        rewards.discard("reward/accuracy")
    return {f"{name}/accuracy" if f"{name}/accuracy" in metric_names else name for name in rewards}


def describe_collapse(config: RftConfig, step: int, symptom: str) -> str:
    best_directory = config.output / "best"
    checkpoints = list_checkpoints(config.output)
    remedies = [f"The best validated model is {best_directory}."] if best_directory.exists() else []
    if earlier := [path for index, path in checkpoints.items() if index <= step - config.guard.patience]:
        remedies.append(f"The last checkpoint before it is {earlier[-1]} (see `pointrft export`).")
    return (
        f"step {step}: the run has collapsed: {symptom}. "
        f"{' '.join(remedies) or 'Nothing was saved before it.'} "
        "Try a lower train.lr or a grpo.kl_weight, or continue regardless with guard.enabled=false."
    )


def is_collapse_suspected(config: RunConfig, history: Sequence[Metrics]) -> bool:
    """Whether the last step shows a symptom that stops the run if it lasts."""
    rft = config.rft
    return bool(rft and rft.guard.enabled and detect_collapse(history, 1, rft.guard.patience))
