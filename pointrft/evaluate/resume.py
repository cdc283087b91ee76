"""Records what an evaluation's predictions depend on, and checks it before more are added."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pointrft.data.fingerprint import compute_rows_fingerprint, compute_rows_fingerprint_v1
from pointrft.model.config import resolve_compute_dtype
from pointrft.model.files import PretrainedModelFiles
from pointrft.model.weights import compute_weights_fingerprint, compute_weights_fingerprint_v1
from pointrft.processing.validation import ValidatedRows
from pointrft.runs.evaluation_directory import (
    RESULTS_FILE,
    SETTINGS_FILE,
    get_predictions_path,
    get_rows_path,
)
from pointrft.utils.errors import PointRftError, raise_if_changed
from pointrft.utils.filesystem import write_atomically
from pointrft.utils.json_files import read_json, repair_and_read_jsonl, write_json, write_jsonl

from .benchmarks import BENCHMARKS
from .settings import EvalSettings, Mode

FORMAT_VERSION = 2
# The same weights and rows may be at another path.
_NOT_COMPARED = ("format_version", "model", "data")
_VERSION_1_DEFAULTS = {"answer_format": "tags", "system": "", "samples": 1, "temperature": 0}


class BenchmarkData(NamedTuple):
    path: Path
    rows: ValidatedRows
    version: int  # the format version that started this benchmark, whose reader and rule it keeps


def read_benchmark_version(output: Path, name: str) -> int:
    if not get_predictions_path(output, name).exists():
        return FORMAT_VERSION
    stored = _read_record(get_rows_path(output, name))
    return int(stored.get("reader_version", 1 if stored else FORMAT_VERSION))


def prepare_output_directory(
    settings: EvalSettings, model_files: PretrainedModelFiles, data: Mapping[str, BenchmarkData], on_gpu: bool
) -> dict[str, int]:
    """Returns each benchmark's number of finished rows. Writes nothing if a record does not match."""
    output = settings.output
    started = [name for name in BENCHMARKS if get_predictions_path(output, name).exists()]
    records = {output / SETTINGS_FILE: _build_settings_record(settings, model_files, on_gpu)}
    if started:
        _check_settings_record(output / SETTINGS_FILE, records[output / SETTINGS_FILE], model_files.path)
    for name, benchmark in data.items():
        records[file := get_rows_path(output, name)] = _build_rows_record(benchmark)
        if name in started:
            _check_rows_record(file, records[file], benchmark)
    finished_counts = {
        name: _count_finished_rows(
            output, name, records[get_rows_path(output, name)]["ids"], settings.samples
        )
        for name in data
    }

    # A result whose predictions were deleted may be of other weights or rows.
    scores = read_json(output / RESULTS_FILE, missing_ok=True).get("benchmarks", {})
    if scores.keys() - started:
        if remaining := {name: scores[name] for name in started if name in scores}:
            write_json(output / RESULTS_FILE, {"benchmarks": remaining})
        else:
            (output / RESULTS_FILE).unlink()
    for file, record in records.items():
        write_json(file, record)
    for name, benchmark in data.items():
        skipped_file = output / f"{name}.skipped.txt"
        if benchmark.rows.problems:
            write_atomically(skipped_file, "".join(f"{line}\n" for line in benchmark.rows.problems))
        else:
            skipped_file.unlink(missing_ok=True)
    return finished_counts


def _build_settings_record(
    settings: EvalSettings, model_files: PretrainedModelFiles, on_gpu: bool
) -> dict[str, Any]:
    temperature = settings.resolve_temperature()
    return {
        "format_version": FORMAT_VERSION,
        "model": settings.model,
        "weights_fingerprint": compute_weights_fingerprint(model_files.path),
        "chat_template_fingerprint": model_files.compute_template_fingerprint(),
        "dtype": str(resolve_compute_dtype(settings.dtype, on_gpu)).removeprefix("torch."),
        **model_files.style.model_dump(mode="json"),
        "direct": settings.mode is Mode.DIRECT,
        "max_response_tokens": settings.max_response_tokens,
        "samples": settings.samples,
        "temperature": temperature,
        "sampling_seed": settings.seed if temperature else None,
    }


def _build_rows_record(benchmark: BenchmarkData) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "data": str(benchmark.path),
        "reader_version": benchmark.version,
        "rows_fingerprint": compute_rows_fingerprint(benchmark.rows.examples),
        "ids": [example.id for example in benchmark.rows.examples],
    }


def _check_settings_record(file: Path, current: dict[str, Any], model_path: Path) -> None:
    stored = _read_record(file)
    if stored and "format_version" not in stored:
        stored = _VERSION_1_DEFAULTS | stored
        current = current | {"weights_fingerprint": compute_weights_fingerprint_v1(model_path)}
        # Version 1 did not record its template, and its reader makes no conversations.
        stored |= {key: current[key] for key in ("chat_template_fingerprint", "instruct_conversations")}
    _raise_if_record_changed(file, stored, current)


def _check_rows_record(file: Path, current: dict[str, Any], benchmark: BenchmarkData) -> None:
    stored = _read_record(file)
    if stored and "format_version" not in stored:
        stored["reader_version"] = 1
        current = current | {"rows_fingerprint": compute_rows_fingerprint_v1(benchmark.rows.examples)}
    _raise_if_record_changed(file, stored, current)


def _read_record(file: Path) -> dict[str, Any]:
    record = read_json(file, missing_ok=True)
    if (version := record.get("format_version", 1)) not in (1, FORMAT_VERSION):
        raise PointRftError(f"{file} has format version {version}; this release reads 1 and {FORMAT_VERSION}")
    return record


def _raise_if_record_changed(file: Path, stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    if not stored:
        raise PointRftError(
            f"{file} is missing, so the saved predictions cannot be checked; choose another output"
        )
    stored, current = (
        {key: value for key, value in record.items() if key not in _NOT_COMPARED}
        for record in (stored, current)
    )
    raise_if_changed(f"{file} records other settings; restore them or choose another output", stored, current)


def _count_finished_rows(output: Path, name: str, ids: list[str], samples: int) -> int:
    """Also removes the samples of a question whose write was interrupted."""
    rows = repair_and_read_jsonl(file := get_predictions_path(output, name))
    if [row.get("id") for row in rows] != [key for key in ids for _ in range(samples)][: len(rows)]:
        raise PointRftError(f"{file} was edited: its ids are not the first of {get_rows_path(output, name)}")
    finished_count, extra_count = divmod(len(rows), samples)
    if extra_count:
        write_jsonl(file, rows[:-extra_count])
    return finished_count
