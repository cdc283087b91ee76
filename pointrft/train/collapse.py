"""Detects a collapsed RFT run from its metrics alone, so a resumed run is treated as an uninterrupted one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pointrft.runs.run_directory import Metrics


def detect_collapse(history: Sequence[Metrics], step_count: int, window_size: int) -> str | None:
    """Describes a metric that was far from its baseline in each of the last `step_count` steps.

    The baselines are moving averages over `window_size` of the earlier steps.
    """
    if len(history) <= step_count:
        return None

    def split_series(name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Returns the baselines and the recent values."""
        values = np.array([row.get(name, np.nan) for row in history], dtype=np.float64)
        earlier = values[:-step_count]
        size = min(window_size, len(earlier))
        return np.convolve(earlier, np.ones(size) / size, "valid"), values[-step_count:]

    def describe_change(subject: str, baseline: float, recent: NDArray[np.float64]) -> str:
        return f"{subject} went from {baseline:.3g} to {recent.mean():.3g} for {step_count} steps"

    for name, subject in (
        ("reward/format", "the format rate"),
        ("pointing", "the fraction of responses that point"),
    ):
        baselines, recent = split_series(name)
        if baselines.max() >= 0.5 and (recent < baselines.max() / 2).all():
            return describe_change(subject, baselines.max(), recent)

    baselines, recent = split_series("truncated")
    if baselines.min() < 0.1 and (recent > 0.5).all():
        return describe_change(
            "the fraction of responses that reach the length limit", baselines.min(), recent
        )
    was_rarely_truncated = baselines[0] < 0.1
    baselines, recent = split_series("response_tokens")
    if was_rarely_truncated and (recent < baselines[0] / 4).all():
        return describe_change("the response length", baselines[0], recent)

    baselines, recent = split_series("entropy")
    if (recent > max(3 * baselines.min(), baselines.min() + 1)).all():
        return describe_change("entropy", baselines.min(), recent)
    # Entropy also falls in a healthy run. It is a collapse only with low accuracy and no live group.
    has_no_live_group = (split_series("live_groups")[1] == 0).all()
    is_inaccurate = (split_series("reward/accuracy")[1] < 0.5).all()
    if has_no_live_group and is_inaccurate and (recent < baselines[0] / 10).all():
        return describe_change("entropy", baselines[0], recent)

    baselines, recent = split_series("reward")
    earlier_rewards = [row["reward"] for row in history[:-step_count]]
    noise = np.abs(np.diff(earlier_rewards)).sum() / len(earlier_rewards)
    if (recent < baselines.max() - max(abs(baselines.max()) / 2, 3 * noise, 0.1)).all():
        return describe_change("the reward", baselines.max(), recent)
    return None
