"""Metrics as SVG plots. Titles and legends are HTML, so they wrap and never cover a curve."""

import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pointrft.runs.run_directory import Metrics

# The plots of one run: each title, with the prefixes of its metrics.
_RUN_PLOTS = {
    "Loss": ("loss",),
    "Reward": ("reward",),
    "KL": ("kl",),
    "Gradient norm": ("grad_norm",),
    "Response tokens": ("response_tokens",),
    "Entropy": ("entropy",),
    "Fractions": ("live_groups", "pointing", "truncated", "clipped"),
    "Log-prob gap": ("logprob_gap",),
    "Tokens per decode step": ("tokens_per_decode_step",),
}
_VALIDATION_PREFIX = "val/"
# A comparison has one plot for each metric with one of these prefixes.
_COMPARED_PREFIXES = (
    "reward",
    "val/",
    "kl",
    "entropy",
    "response_tokens",
    "live_groups",
    "loss",
    "grad_norm",
)
# Validation's built-in reward parts repeat its format and accuracy. Each set shows only accuracy and reward.
_REDUNDANT_METRIC = re.compile(r"val/(reward/(format|accuracy)|(?!reward/)[^/]+/(format|reward/.*))")
_COLORS = [to_hex(colormaps["tab10"](index)) for index in range(10)]
_DASH_PATTERNS = ((), (4, 2), (1, 1.5), (5, 1.5, 1, 1.5))
_MAX_POINTS_WITH_MARKERS = 40
_RC_PARAMS = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


class LineStyle(NamedTuple):
    color: str
    dashes: tuple[float, ...]  # in line widths


class Plot(NamedTuple):
    title: str
    svg: bytes
    legend: dict[str, LineStyle]  # empty if the plot needs no legend of its own


def assign_line_styles(labels: Sequence[str]) -> dict[str, LineStyle]:
    styles = (LineStyle(color, dashes) for dashes, color in itertools.product(_DASH_PATTERNS, _COLORS))
    return dict(zip(labels, itertools.cycle(styles), strict=False))


def plot_run(history: Sequence[Metrics]) -> list[Plot]:
    names = _list_metric_names([history])
    plots = []
    with rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        for title, metric_names in _group_metric_names(names):
            styles, axes = assign_line_styles(metric_names), _create_axes()
            for name, style in styles.items():
                _draw_line(axes, history, name, style)
            has_legend = len(styles) > 1 or "/" in metric_names[0]
            plots.append(Plot(title, _render_svg(axes), styles if has_legend else {}))
        if phases := [name for name in names if name.startswith("seconds/")]:
            plots.append(_plot_phase_durations(history, phases))
    return plots


def plot_comparison(
    histories: Mapping[str, Sequence[Metrics]], styles: Mapping[str, LineStyle]
) -> list[Plot]:
    """Overlays the runs. `histories` and `styles` are keyed by run name."""
    names = _list_metric_names(list(histories.values()))
    plots = []
    with rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        for name in (name for prefix in _COMPARED_PREFIXES for name in names if name.startswith(prefix)):
            axes = _create_axes()
            for run_name, history in histories.items():
                _draw_line(axes, history, name, styles[run_name])
            plots.append(Plot(name, _render_svg(axes), {}))
    return plots


def _list_metric_names(histories: Sequence[Sequence[Metrics]]) -> list[str]:
    names = dict.fromkeys(name for history in histories for row in history for name in row)
    return [name for name in names if not _REDUNDANT_METRIC.fullmatch(name)]


def _group_metric_names(names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Validation rewards have their own plot, since they are not on accuracy's scale."""
    groups = {title: [name for name in names if name.startswith(keys)] for title, keys in _RUN_PLOTS.items()}
    validation = [name for name in names if name.startswith(_VALIDATION_PREFIX)]
    rewards = [name for name in validation if "reward" in name.split("/")]
    ordered = {title: groups.pop(title) for title in ("Loss", "Reward")}
    ordered["Validation"] = [name for name in validation if name not in rewards]
    ordered["Validation reward"] = rewards
    return ((title, group) for title, group in (ordered | groups).items() if group)


def _create_axes() -> Axes:
    return Figure(figsize=(3.6, 2.1), layout="constrained").add_subplot()


def _draw_line(axes: Axes, history: Sequence[Metrics], name: str, style: LineStyle) -> None:
    """A NaN leaves a gap in the line."""
    steps, values = np.array([(row["step"], row[name]) for row in history if name in row]).reshape(-1, 2).T
    marker = "." if len(steps) < _MAX_POINTS_WITH_MARKERS else ""
    axes.plot(steps, values, color=style.color, dashes=style.dashes, linewidth=1.1, marker=marker)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _plot_phase_durations(history: Sequence[Metrics], names: Sequence[str]) -> Plot:
    totals = {name.removeprefix("seconds/"): sum(row.get(name, 0) for row in history) for name in names}
    phases = sorted(totals, key=totals.__getitem__)
    axes = _create_axes()
    axes.bar_label(axes.barh(phases, [totals[phase] for phase in phases]), fmt="{:,.1f}", padding=2)
    axes.margins(x=0.2)
    axes.set_xlabel("seconds, over all steps")
    return Plot("Time by phase", _render_svg(axes), {})


def _render_svg(axes: Axes) -> bytes:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer := io.BytesIO(), format="svg")
    return buffer.getvalue()
