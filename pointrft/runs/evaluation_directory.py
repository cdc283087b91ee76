"""The files of an evaluation: one model and prompt, and each benchmark's rows, predictions and results."""

from pathlib import Path

SETTINGS_FILE, RESULTS_FILE = "evaluation.json", "results.json"


def get_predictions_path(output: Path, benchmark: str) -> Path:
    return output / f"{benchmark}.jsonl"


def get_rows_path(output: Path, benchmark: str) -> Path:
    return output / f"{benchmark}.rows.json"


def get_verdicts_path(predictions_file: Path) -> Path:
    """The cache of a judge's verdicts. An evaluation has one for all its files."""
    is_in_evaluation = predictions_file.with_name(SETTINGS_FILE).exists()
    return predictions_file.with_name(
        "judge.jsonl" if is_in_evaluation else f"{predictions_file.stem}.judge.jsonl"
    )
