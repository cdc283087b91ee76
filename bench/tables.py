"""python -m bench.tables: rewrites the tables in the docs from bench/results/*.json."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .results_file import RESULTS_DIRECTORY, ROOT, read_results

DOCUMENTS = (ROOT / "docs" / "performance.md",)
_TABLE = re.compile(r"<!-- table: (?P<name>\w+) -->\n.*?<!-- end -->", re.DOTALL)

type Rows = Iterator[Sequence[str]]  # the first is the header


class Entry(NamedTuple):
    """One benchmark in one result file."""

    label: str  # the hardware and the model
    name: str
    details: dict[str, Any]
    ratios: dict[str, float]  # of the whole file


def update_tables(text: str) -> str:
    def format_table(match: re.Match[str]) -> str:
        header, *rows = _TABLES[match["name"]]()
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([f"<!-- table: {match['name']} -->", *lines, "<!-- end -->"])

    return _TABLE.sub(format_table, text)


def _iter_entries(*names: str) -> Iterator[Entry]:
    """GPUs first."""
    for file in sorted(
        RESULTS_DIRECTORY.glob("*.json"), key=lambda file: (file.stem.startswith("cpu"), file.stem)
    ):
        results = read_results(file)
        hardware = "CPU" if file.stem.startswith("cpu") else results["setup"]["hardware"].split()[1]
        for name in filter(results["details"].__contains__, names):
            details = results["details"][name]
            depth = "" if details["depth"] == 1 else f", {details['depth']:.0%} of the layers"
            yield Entry(f"{hardware}, {results['setup']['model']}{depth}", name, details, results["ratios"])


def _find_fastest(timings: dict[str, Any], name_part: str = "") -> tuple[str, dict[str, Any]]:
    peers = {
        side: t for side, t in timings.items() if name_part in side and not side.startswith(("ours", "three"))
    }
    return min(peers.items(), key=lambda item: item[1]["median"])


def _format_seconds(timing: dict[str, Any]) -> str:
    spread = f" ({timing['min']:.3g}–{timing['max']:.3g})" if timing["min"] < timing["max"] else ""
    return f"{timing['median']:.3g}{spread}"


def _build_peer_rows() -> Rows:
    yield "On", "Name", "Ours, s", "Fastest peer", "Its seconds", "Peak MiB, ours and peer's", "Ratio"
    names = "step", "step_long_tail", "update", "sft", "generate", "loss", "packing", "sync"
    for label, name, details, ratios in _iter_entries(*names):
        timings = details["timings"]
        peer_name, peer = _find_fastest(timings, ", update," if name == "update" else "")
        peer_seconds = _format_seconds(peer)
        if name == "update":
            peer_seconds = f"{_find_fastest(timings, 'old policy')[1]['median']:.3g} + {peer_seconds}"
        for side in (side for side in timings if side.startswith("ours")):
            key, ours = side.partition(", ")[2] or name, timings[side]
            memory = f"{ours['peak_bytes'] / 2**20:,.0f}; {peer['peak_bytes'] / 2**20:,.0f}"
            peer_label = peer_name.replace(", update", "")
            yield (
                label,
                f"`{key}`",
                _format_seconds(ours),
                peer_label,
                peer_seconds,
                memory,
                f"**{ratios[key]:.2f}×**",
            )


def _build_profile_rows() -> Rows:
    yield "On", "Side", "Wall, ms", "Matmuls", "Attention", "Other kernels", "Fraction of the matmul ceiling"
    for label, name, details, _ in _iter_entries("update", "sft"):
        timings = details["timings"]
        sides = {
            "ours": (next(iter(timings.values())), ""),
            "peer": (_find_fastest(timings, ", update,")[1], "peer_"),
        }
        for side, (timing, prefix) in sides.items():
            profile = timing["profile"] or {}
            parts = [
                f"{1e3 * profile[key]:,.0f}" if profile else "" for key in ("matmul", "attention", "other")
            ]
            fraction = f"{details[f'{prefix}matmul_ceiling_fraction']:.0%}"
            yield label, f"`{name}`, {side}", f"{1e3 * timing['median']:,.0f}", *parts, fraction


def _build_rollout_rows() -> Rows:
    yield (
        *("On", "Case", "Seconds, plain and with drafts", "Of which prefill", "Decode steps", "Ratio"),
        *("ms per token of the longest", "Plain step and its bare matmuls, ms"),
    )
    for label, _, details, ratios in _iter_entries("rollout"):
        for case in (name for name in ratios if name.startswith("rollout")):
            values = {
                key.partition("/")[2]: value for key, value in details.items() if key.startswith(f"{case}/")
            }
            yield (
                *(label, f"`{case}`", f"{values['plain_seconds']:.3g}; {values['drafts_seconds']:.3g}"),
                f"{values['drafts_prefill_seconds']:.2g}",
                f"{values['plain_decode_steps']:,.0f}; {values['drafts_decode_steps']:,.0f}",
                f"**{ratios[case]:.2f}×**",
                "; ".join(f"{values[f'{side}_ms_per_token_of_longest']:.3g}" for side in ("plain", "drafts")),
                f"{values['plain_step_ms']:.3g}; {values['matmuls_ms']:.3g}",
            )


def _build_draft_rows() -> Rows:
    yield (
        "Times fewer steps at 128 rows",
        "At 64",
        "At 256",
        "Tokens a sequence gains in a step",
        "Drafting, ms a step",
    )
    for _, _, details, ratios in _iter_entries("drafts"):
        keys = "ratio_at_64_rows", "ratio_at_256_rows", "tokens_per_decode_step", "drafting_ms_per_step"
        yield f"**{ratios['drafts']:.2f}**", *(f"{details[key]:.2f}" for key in keys)


def _build_acceptance_rows() -> Rows:
    yield (
        *(
            "On",
            "Sequences and rows",
            "Decode steps, plain and with drafts",
            "Tokens a sequence gains in a step",
        ),
        *("Responses", "Same tokens", "Same tokens and log-prob bits at the default budget"),
    )
    for label, _, details, _ in _iter_entries("acceptance"):
        yield (
            *(label, f"{details['sequences']}; {details['rows']}"),
            f"{details['plain/decode_steps']}; {details['wide/decode_steps']}",
            f"{details['wide/decoded_tokens'] / details['wide/sequence_steps']:.2f}",
            *(str(details[key]) for key in ("responses", "wide/same_tokens", "default/same_bits")),
        )


def _build_sweep_rows() -> Rows:
    yield "On", "Shape", "Against two passes", "Against the update alone"
    for label, _, _, ratios in _iter_entries("sweep"):
        for key in (key for key in ratios if key.startswith("sweep/") and not key.endswith("_one_pass")):
            yield (
                label,
                key.removeprefix("sweep/"),
                f"{ratios[key]:.2f}×",
                f"{ratios[f'{key}_one_pass']:.2f}×",
            )


def _build_command_rows() -> Rows:
    columns = {
        "Seconds": "seconds",
        "To the first step": "start_seconds",
        "A step": "step_seconds",
        "Checkpoint stall": "checkpoint_stall_seconds",
        "Host GiB": "host_gib",
        "GPU GiB": "gpu_gib",
        "Planned": "planned_gib",
    }
    yield "On", "Command", *columns
    for label, name, details, _ in _iter_entries("recipes", "eval", "surroundings"):
        for command, usage in ({"eval/2500 rows": details} if name == "eval" else details).items():
            if isinstance(usage, dict) and "host_gib" in usage:
                yield (
                    label,
                    command,
                    *(f"{usage[key]:.3g}" if usage.get(key) else "" for key in columns.values()),
                )


def _build_scale_rows() -> Rows:
    phases = "sync", "prefill", "decode", "update", "step"
    yield "Seconds a step", *map(str.capitalize, phases)
    for _, _, details, _ in _iter_entries("scale"):
        for scenario, seconds in details["seconds"].items():
            yield scenario, *(f"{seconds[phase]:.1f}" for phase in phases)


_TABLES: dict[str, Callable[[], Rows]] = {
    "peers": _build_peer_rows,
    "profiles": _build_profile_rows,
    "rollout": _build_rollout_rows,
    "drafts": _build_draft_rows,
    "acceptance": _build_acceptance_rows,
    "sweep": _build_sweep_rows,
    "commands": _build_command_rows,
    "scale": _build_scale_rows,
}

if __name__ == "__main__":
    for document in DOCUMENTS:
        document.write_text(update_tables(document.read_text()))
