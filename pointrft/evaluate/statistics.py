"""Proportions with 95% confidence intervals, pass@k, and the paired test between two runs."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

Statistics = dict[str, float | list[float] | None]

_Z = NormalDist().inv_cdf(0.975)


def compute_proportion(name: str, outcomes: Sequence[float]) -> Statistics:
    """The mean of one outcome in [0, 1] per question, with its Wilson interval. Both are None if empty.

    For fractional outcomes the interval is conservative, since their variance is at most the binomial's.
    """
    if not outcomes:
        return {name: None, f"{name}_interval": None}
    count, total = len(outcomes), sum(outcomes)
    center, margin = total + _Z**2 / 2, _Z * math.sqrt(total * (count - total) / count + _Z**2 / 4)
    low = (center - margin) / (count + _Z**2) if total > 0 else 0.0
    high = (center + margin) / (count + _Z**2) if total < count else 1.0
    return {name: total / count, f"{name}_interval": [low, high]}


def compute_mean_proportion(
    name: str, proportions: Sequence[float], intervals: Sequence[Sequence[float]]
) -> Statistics:
    """The unweighted mean of independent proportions. On each side, their margins add in quadrature."""
    mean = fmean(proportions)
    lower_margin, upper_margin = (
        math.dist(proportions, bounds) / len(proportions) for bounds in zip(*intervals, strict=True)
    )
    return {name: mean, f"{name}_interval": [mean - lower_margin, mean + upper_margin]}


def estimate_pass_at_k(verdicts: Sequence[bool], k: int) -> float:
    """The probability that `k` of these samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(len(verdicts) - sum(verdicts), k) / math.comb(len(verdicts), k)


def compute_paired_test(first: Sequence[bool], second: Sequence[bool]) -> Statistics:
    """McNemar's exact test, which uses only the discordant pairs."""
    from scipy.stats import binomtest

    pairs = list(zip(first, second, strict=True))
    only_first, only_second = pairs.count((True, False)), pairs.count((False, True))
    discordant_count = only_first + only_second
    return {
        "difference": (only_second - only_first) / len(pairs),
        "only_first_right": only_first,
        "only_second_right": only_second,
        "p_value": float(binomtest(only_second, discordant_count).pvalue) if discordant_count else 1.0,
    }
