"""Finds the runs, finished evaluations and SFT data under the paths given to `report`."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pointrft.data.tables import read_jsonl_records
from pointrft.evaluate.benchmarks import CUSTOM, get_dataset_name
from pointrft.evaluate.score import Result
from pointrft.evaluate.tables import ResultsTable, build_summary_table
from pointrft.recipe import Values, flatten_config
from pointrft.runs import evaluation_directory
from pointrft.runs.run_directory import CONFIG_FILE, METRICS_FILE, Metrics, read_metrics, read_saved_config
from pointrft.utils.errors import PointRftError
from pointrft.utils.json_files import Record, read_json

_MAX_DEPTH = 3


class Run(NamedTuple):
    name: str
    directory: Path
    settings: Values
    history: list[Metrics]


class BenchmarkResult(NamedTuple):
    figures: Result
    predictions_file: Path


class Evaluation(NamedTuple):
    name: str
    settings: Record
    benchmarks: dict[str, BenchmarkResult]  # a user's data set is under its own name
    out_of_domain: Result | None


@dataclass
class ReportInputs:
    runs: list[Run] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    demo_summaries: dict[str, ResultsTable] = field(default_factory=dict)
    sft_files: dict[str, Path] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.runs) + len(self.evaluations) + len(self.demo_summaries) + len(self.sft_files)


def find_inputs(paths: Sequence[Path]) -> ReportInputs:
    """Each input is named by its path relative to the common ancestor of `paths`."""
    root = Path(os.path.commonpath(map(os.path.abspath, paths)))

    def get_name(path: Path) -> str:
        return os.path.relpath(path, root) if path.resolve() != root.resolve() else root.name

    inputs, visited = ReportInputs(), set[str]()
    for path in paths:
        if not path.is_dir():
            inputs.sft_files[get_name(path)] = path
            continue
        if (name := get_name(path)) in visited:
            continue
        previous_count = len(inputs)
        if (table := build_summary_table(read_json(path / "summary.json", missing_ok=True))).rows:
            inputs.demo_summaries[name] = table
        for directory in _walk_directories(path, _MAX_DEPTH):
            if (name := get_name(directory)) not in visited:
                visited.add(name)
                _add_directory(inputs, name, directory)
        inputs.sft_files |= {get_name(file): file for file in sorted(path.glob("*.jsonl")) if _is_sft(file)}
        if len(inputs) == previous_count and not any(
            run.directory.is_relative_to(path) for run in inputs.runs
        ):
            raise PointRftError(f"{path} holds no run, finished evaluation or JSON Lines file with responses")
    return inputs


def _add_directory(inputs: ReportInputs, name: str, directory: Path) -> None:
    def has_files(*names: str) -> bool:
        return all((directory / name).exists() for name in names)

    if has_files(CONFIG_FILE, METRICS_FILE) and (history := read_metrics(directory)):
        settings = flatten_config(read_saved_config(directory))
        if not settings.get("grpo.kl_weight"):
            # Without a reference model KL is not measured, and is logged as 0.
            history = [{key: value for key, value in row.items() if key != "kl"} for row in history]
        inputs.runs.append(Run(name, directory, settings, history))
    if has_files(evaluation_directory.SETTINGS_FILE, evaluation_directory.RESULTS_FILE):
        inputs.evaluations.append(_read_evaluation(name, directory))


def _read_evaluation(name: str, directory: Path) -> Evaluation:
    results = read_json(directory / evaluation_directory.RESULTS_FILE)
    benchmarks = {}
    for benchmark, figures in results["benchmarks"].items():
        dataset_name = benchmark
        if benchmark == CUSTOM:
            # Results of format version 1 have no name.
            rows_file = evaluation_directory.get_rows_path(directory, benchmark)
            dataset_name = figures.get("name") or get_dataset_name(Path(read_json(rows_file)["data"]))
            if dataset_name in results["benchmarks"]:
                dataset_name += f" ({benchmark})"
        file = evaluation_directory.get_predictions_path(directory, benchmark)
        benchmarks[dataset_name] = BenchmarkResult(figures, file)
    settings = read_json(directory / evaluation_directory.SETTINGS_FILE)
    return Evaluation(name, settings, benchmarks, results.get("out_of_domain"))


def _walk_directories(directory: Path, max_depth: int) -> Iterator[Path]:
    yield directory
    if max_depth:
        for path in sorted(filter(Path.is_dir, directory.glob("[!.]*")), key=_get_sort_key):
            yield from _walk_directories(path, max_depth - 1)


def _get_sort_key(directory: Path) -> str:
    """Sorts by name, but with step-20 before step-100, and sft before rft."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), directory.name).replace("rft", "sft~")


def _is_sft(file: Path) -> bool:
    first = next(read_jsonl_records(file), None)
    if first is None or not isinstance(first.value, dict):
        return False
    return "response" in first.value and not first.value.keys().isdisjoint({"question", "messages"})
