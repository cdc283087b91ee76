"""Totals of the saved rows, overall and by source."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from pointrft.data.tables import Row
from pointrft.utils.logging import print_lines, print_table

_COLUMNS = (
    "kept",
    "rejected",
    "steps",
    "points_per_step",
    "dropped_targets",
    "count_retries",
    "request_retries",
)


def compute_stats(rows: Iterable[Row]) -> dict[str, Any]:
    total_counts, reason_counts = Counter[str](), Counter[str]()
    counts_by_source: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for counts in (total_counts, counts_by_source[row["source"]]):
            counts.update(row["counts"], kept="reason" not in row, rejected="reason" in row)
        if "reason" in row:
            reason_counts[row["reason"]] += 1
    return {
        "total": _summarize_counts(total_counts),
        "by_source": {name: _summarize_counts(counts) for name, counts in sorted(counts_by_source.items())},
        "rejected_for": dict(reason_counts.most_common()),
    }


def print_stats(stats: dict[str, Any]) -> None:
    total = stats["total"]
    print_table(
        ["source", *(key.replace("_", " ") for key in _COLUMNS)],
        (
            [name, *(f"{round(summary[key], 2):,}" for key in _COLUMNS)]
            for name, summary in (*stats["by_source"].items(), ("all", total))
        ),
    )
    print_lines(*(f"rejected, {reason}: {count:,}" for reason, count in stats["rejected_for"].items()))
    if turn_count := total.get("dropped_turns"):
        print_lines(f"turns dropped from kept conversations: {turn_count:,}")
    for role in ("reasoner", "pointer"):
        input_count, output_count = (total.get(f"{role}_{kind}_tokens", 0) for kind in ("input", "output"))
        print_lines(f"{role} tokens: {input_count:,} in, {output_count:,} out")


def _summarize_counts(counts: Counter[str]) -> dict[str, float]:
    return {
        **dict.fromkeys(_COLUMNS, 0),
        **{name: int(count) for name, count in counts.items()},
        "points_per_step": counts["points"] / max(counts["steps"], 1),
    }
