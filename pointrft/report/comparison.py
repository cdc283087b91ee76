"""Compares runs and evaluations: overlaid curves, one results table, and the settings that differ."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pointrft.evaluate.tables import ResultsTable

from .curves import LineStyle, Plot, assign_line_styles, plot_comparison
from .discovery import Evaluation, Run

_IGNORED_SETTINGS = ("output",)


class RunComparison(NamedTuple):
    stage: str
    legend: dict[str, LineStyle]  # by run name
    plots: list[Plot]
    settings: ResultsTable  # a row for each run, and a column for each setting that differs


def compare_runs(runs: Sequence[Run]) -> list[RunComparison]:
    """One comparison for each stage that has several runs. SFT's and RFT's metrics are not comparable."""
    runs_by_stage = defaultdict(list)
    for run in runs:
        runs_by_stage[run.settings["stage"]].append(run)
    comparisons = []
    for stage, stage_runs in runs_by_stage.items():
        if len(stage_runs) > 1:
            legend = assign_line_styles([run.name for run in stage_runs])
            plots = plot_comparison({run.name: run.history for run in stage_runs}, legend)
            comparisons.append(RunComparison(stage, legend, plots, _build_settings_table(stage_runs)))
    return comparisons


def build_accuracy_table(runs: Sequence[Run], evaluations: Sequence[Evaluation]) -> ResultsTable:
    """A row for each model, with its last validation and its evaluations.

    The evaluations of a run's final model share the run's row, unless they were made with several prompts.
    """
    rows = {run.name: _get_last_validation(run) for run in runs}
    run_names = {Path(run.settings["output"]) / "model": run.name for run in runs}
    groups = defaultdict(list)
    for evaluation in evaluations:
        groups[evaluation.settings["model"], json.dumps(evaluation.settings, sort_keys=True)].append(
            evaluation
        )
    models = [model for model, _ in groups]
    for (model, _), group in groups.items():
        columns = [name for evaluation in group for name in evaluation.benchmarks]
        if len(set(columns)) < len(columns):
            rows |= {evaluation.name: _get_accuracies(evaluation) for evaluation in group}
            continue
        name = run_names.get(Path(model)) if models.count(model) == 1 else None
        names = [evaluation.name for evaluation in group]
        name = name or os.path.commonpath(names)
        if not name or (name in rows and name not in run_names.values()):
            name = ", ".join(names)
        for evaluation in group:
            rows[name] = rows.get(name, {}) | _get_accuracies(evaluation)
    return _build_table(rows)


def _get_last_validation(run: Run) -> dict[str, str]:
    cells = {"step": f"{run.history[-1]['step']:g}"}
    if last := next((row for row in reversed(run.history) if "val/accuracy" in row), None):
        suffix = "" if last["step"] == run.history[-1]["step"] else f" (step {last['step']:g})"
        for name, value in last.items():
            if name.startswith("val/") and name.endswith("/accuracy") and "/reward/" not in name:
                cells[name] = f"{100 * value:.2f}{suffix}"
    return cells


def _get_accuracies(evaluation: Evaluation) -> dict[str, str]:
    results = {name: result.figures for name, result in evaluation.benchmarks.items()}
    results["out-of-domain mean"] = evaluation.out_of_domain or {}
    return {
        name: f"{100 * figures['accuracy']:.2f}"
        for name, figures in results.items()
        if figures.get("accuracy") is not None
    }


def _build_settings_table(runs: Sequence[Run]) -> ResultsTable:
    keys = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.settings)
        if key not in _IGNORED_SETTINGS
        and any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)
    ]
    return _build_table(
        {run.name: {key: _format_setting(run.settings.get(key)) for key in keys} for run in runs}
    )


def _format_setting(value: object) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _build_table(rows: Mapping[str, Mapping[str, str]]) -> ResultsTable:
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    body = [[name, *(cells.get(column, "") for column in columns)] for name, cells in rows.items()]
    return ResultsTable(["", *columns], body, [])
