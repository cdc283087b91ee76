"""Selects what the report shows of its runs, evaluations and SFT data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pointrft.evaluate.tables import ResultsTable, build_results_table
from pointrft.runs.predictions import get_validation_path
from pointrft.scoring.matcher import AnswerMatcher

from .cards import (
    Card,
    Gallery,
    Timeline,
    build_gallery,
    build_timeline,
    read_prediction_cards,
    read_sft_cards,
    select_evenly,
)
from .comparison import RunComparison, build_accuracy_table, compare_runs
from .curves import Plot, plot_run
from .discovery import Evaluation, ReportInputs, Run
from .rollouts import RolloutGroup, read_rollout_groups

_MAX_TIMELINE_CHECKPOINTS = 4
_MAX_TIMELINE_QUESTIONS = 6


@dataclass
class ReportContents:
    accuracy_table: ResultsTable | None = None
    comparisons: list[RunComparison] = field(default_factory=list)
    tables: dict[str, ResultsTable] = field(default_factory=dict)
    plots: dict[str, list[Plot]] = field(default_factory=dict)  # by run name
    rollouts: dict[str, list[RolloutGroup]] = field(default_factory=dict)  # by run name
    timelines: list[Timeline] = field(default_factory=list)
    galleries: list[Gallery] = field(default_factory=list)

    def list_images(self) -> list[Path]:
        items: list[Card | RolloutGroup] = [card for gallery in self.galleries for card in gallery.cards]
        for timeline in self.timelines:
            items += [card for cards in timeline.questions for card in cards.values()]
        items += [group for groups in self.rollouts.values() for group in groups]
        return list(dict.fromkeys(file for item in items for file in item.images))


def build_contents(inputs: ReportInputs, max_cards: int, matcher: AnswerMatcher) -> ReportContents:
    """`max_cards` applies to each gallery. `matcher` scores SFT data; predictions have stored verdicts."""
    contents = ReportContents(comparisons=compare_runs(inputs.runs), tables=dict(inputs.demo_summaries))
    if len((table := build_accuracy_table(inputs.runs, inputs.evaluations)).rows) > 1:
        contents.accuracy_table = table
    for run in inputs.runs:
        _add_run(contents, run, max_cards)
    _add_evaluations(contents, inputs.evaluations, max_cards)
    for name, file in inputs.sft_files.items():
        contents.galleries.append(build_gallery(name, read_sft_cards(file, matcher), max_cards))
    return contents


def _add_run(contents: ReportContents, run: Run, max_cards: int) -> None:
    contents.plots[run.name] = plot_run(run.history)
    # A step that a resume discarded may have left files, but has no row in the metrics.
    steps = [int(row["step"]) for row in run.history]
    if groups := read_rollout_groups(run.directory, steps[-1]):
        contents.rollouts[run.name] = groups
    validated_steps = [step for step in steps if get_validation_path(run.directory, step).exists()]
    checkpoints_by_set: dict[str, dict[str, list[Card]]] = defaultdict(dict)
    for step in select_evenly(validated_steps, _MAX_TIMELINE_CHECKPOINTS):
        for set_name, cards in read_prediction_cards(get_validation_path(run.directory, step)).items():
            checkpoints_by_set[set_name][f"step {step}"] = cards
    for set_name, checkpoints in checkpoints_by_set.items():
        title = f"{run.name}: {set_name or 'validation'}"
        last_name, last_cards = list(checkpoints.items())[-1]
        contents.galleries.append(build_gallery(f"{title} at {last_name}", last_cards, max_cards))
        _add_timeline(contents, title, checkpoints)


def _add_evaluations(contents: ReportContents, evaluations: Sequence[Evaluation], max_cards: int) -> None:
    checkpoints_by_dataset: dict[str, dict[str, list[Card]]] = defaultdict(dict)
    for evaluation in evaluations:
        figures = {name: result.figures for name, result in evaluation.benchmarks.items()}
        contents.tables[evaluation.name] = build_results_table(figures, evaluation.out_of_domain)
        for name, result in evaluation.benchmarks.items():
            cards = read_prediction_cards(result.predictions_file)[""]
            contents.galleries.append(build_gallery(f"{evaluation.name}: {name}", cards, max_cards))
            checkpoints_by_dataset[name][evaluation.name] = cards
    for name, checkpoints in checkpoints_by_dataset.items():
        _add_timeline(contents, name, checkpoints)


def _add_timeline(contents: ReportContents, title: str, checkpoints: Mapping[str, list[Card]]) -> None:
    if len(checkpoints) > 1:
        timeline = build_timeline(title, checkpoints, _MAX_TIMELINE_QUESTIONS)
        contents.timelines += [timeline] if timeline.questions else []
