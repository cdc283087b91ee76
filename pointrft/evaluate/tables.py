"""Results as rows of text, for the console and the report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_COLUMN_TITLES = {
    "accuracy": "Overall",
    "format": "Format",
    "inner": "Inner",
    "strict": "Strict",
    "majority_vote": "Majority",
}


class ResultsTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def build_results_table(results: Mapping[str, Any], mean: Mapping[str, Any] | None = None) -> ResultsTable:
    """`results` is keyed by the names to show. Cells are percentages with their 95% intervals."""
    sample_counts = sorted({result["samples"] for result in results.values() if "samples" in result})
    titles = _COLUMN_TITLES | {f"pass@{k}": f"pass@{k}" for k in sample_counts} | {"reward": "Reward"}
    keys = [key for key in titles if any(result.get(key) is not None for result in results.values())]

    def format_row(name: str, statistics: Mapping[str, Any]) -> list[str]:
        return [name, str(statistics.get("rows", "")), *(_format_cell(statistics, key) for key in keys)]

    rows = []
    for name, result in results.items():
        rows.append(format_row(name, result))
        rows += [format_row(f"  {part}", statistics) for part, statistics in result["parts"].items()]
    if mean:
        rows.append(format_row("out-of-domain mean", mean))
    notes = [f"{name}: {_format_note(result)}" for name, result in results.items()]
    return ResultsTable(["", "Rows", *(titles[key] for key in keys)], rows, notes)


def build_summary_table(summary: Mapping[str, Any]) -> ResultsTable:
    """For the demo's summary.json, which has `accuracy` and `format` under each model's name."""
    rows = [
        [name, *(f"{100 * scores[key]:.2f}" for key in ("accuracy", "format"))]
        for name, scores in summary.items()
        if isinstance(scores, dict) and {"accuracy", "format"} <= set(scores)
    ]
    return ResultsTable(["", "Overall", "Format"], rows, [])


def _format_cell(statistics: Mapping[str, Any], key: str) -> str:
    if statistics.get(key) is None:
        return ""
    if key == "reward":
        return f"{statistics[key]:.4f}"
    low, high = statistics[f"{key}_interval"]
    return f"{100 * statistics[key]:.2f} ({100 * low:.1f}-{100 * high:.1f})"


def _format_note(result: Mapping[str, Any]) -> str:
    sentences = [result["rule"] + (f" (Strict: {result['strict_rule']})" if result["strict_rule"] else "")]
    if result.get("samples"):
        sentences.append(f"Responses per question: {result['samples']}")
    if parts := [f"{key} {value:.4f}" for key, value in result.items() if key.startswith("reward/")]:
        sentences.append(", ".join(parts))
    if result["truncated"]:
        sentences.append(f"Responses that reached the length limit: {result['truncated']}")
    if result.get("skipped"):
        sentences.append(f"Invalid rows skipped: {result['skipped']}")
    if pointing := result["pointing"]:
        sentences += [
            f"{pointing['accuracy']:.1%} of points were in a true region, "
            f"and {pointing['regions_found']:.1%} of regions were pointed at",
            f"Of the wrong answers, {pointing['looked_wrong']} missed a region, "
            f"{pointing['reasoned_wrong']} pointed into every region, "
            f"and {pointing['did_not_point']} did not point",
        ]
    return ". ".join(sentences) + "."
