"""Formats a study's results as Markdown."""

import itertools
import re
import statistics
from collections.abc import Sequence

from pointrft.evaluate.score import Result
from pointrft.evaluate.tables import build_results_table

_MEAN_COLUMN = "out-of-domain mean"
_LEGEND = (
    "Percentages. A summary gives the mean accuracy over seeds, and each seed's in brackets. The table under "
    "it gives 95% intervals, the difference from the reference model of the same seed, and McNemar's exact "
    "test. Intervals and tests cover the choice of test rows, not of seeds, and are not corrected for "
    "their number."
)


def format_page(comparisons: Sequence[Result]) -> str:
    parts = ["# Results", _LEGEND]
    for comparison in comparisons:
        parts += [
            f"## {comparison['title']}",
            format_summary(comparison),
            _format_details(comparison),
            _format_notes(comparison),
        ]
    return "\n\n".join(parts) + "\n"


def format_summary(comparison: Result) -> str:
    lines = []
    for model, rows in itertools.groupby(comparison["rows"], key=lambda row: row["model"]):
        seeds = [
            row["benchmarks"] | ({_MEAN_COLUMN: row["out_of_domain"]} if row["out_of_domain"] else {})
            for row in rows
        ]
        lines.append(
            {"Model": model}
            | {name: _format_seed_accuracies([seed[name] for seed in seeds]) for name in seeds[0]}
        )
    return _format_table(lines)


def _format_seed_accuracies(results: Sequence[Result]) -> str:
    percentages = [100 * result["accuracy"] for result in results]
    by_seed = (
        f" ({', '.join(f'{percentage:.1f}' for percentage in percentages)})" if len(percentages) > 1 else ""
    )
    return f"{statistics.fmean(percentages):.2f}{by_seed}"


def _format_details(comparison: Result) -> str:
    lines = []
    for row in comparison["rows"]:
        totals = {name: result | {"parts": {}} for name, result in row["benchmarks"].items()}
        header, cells, _ = build_results_table(totals, row["out_of_domain"])
        for name, *values in cells:
            line = {"Model": row["model"], "Seed": str(row["seed"]), "Benchmark": name}
            line |= dict(zip(header[1:], values, strict=True))
            if test := row["tests"].get(name):
                line[f"Minus {comparison['reference']}"] = f"{100 * test['difference']:+.2f}"
                line["p"] = f"{test['p_value']:.2g}"
            lines.append(line)
    return _format_table(lines)


def _format_notes(comparison: Result) -> str:
    return "\n".join(
        f"- {row['model']}, seed {row['seed']}, {_escape_markdown(note)}"
        for row in comparison["rows"]
        for note in build_results_table(row["benchmarks"]).notes
    )


def _format_table(lines: Sequence[dict[str, str]]) -> str:
    """A cell is empty if its line lacks the column."""
    header = list(dict.fromkeys(key for line in sorted(lines, key=len, reverse=True) for key in line))
    rows = [header, ["---"] * len(header), *([line.get(key, "") for key in header] for line in lines)]
    return "\n".join(f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<&|]", r"\\\g<0>", " ".join(text.split()))
