"""Groups of sampled responses, from a few of a run's rollout files."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pointrft.data.tables import Row
from pointrft.grounding.response import parse_response
from pointrft.grounding.steps import ReasoningStep, read_steps
from pointrft.runs.run_directory import list_rollout_files
from pointrft.utils.json_files import iter_jsonl

from .cards import get_answer_format, select_evenly

# These bound the page's size and the number of files read, for a run of any length.
_MAX_STEPS = 4
_GROUPS_PER_STEP = 2
_MAX_RESPONSES_PER_GROUP = 16
_REWARD_PART_PREFIX = "reward/"


class RolloutResponse(NamedTuple):
    steps: list[ReasoningStep]
    answer: str | None
    reward: float
    reward_parts: dict[str, float]
    advantage: float
    token_count: int
    truncated: bool


class RolloutGroup(NamedTuple):
    step: int
    images: tuple[Path, ...]
    question: str
    label: str
    response_count: int
    responses: list[RolloutResponse]  # by descending reward


def read_rollout_groups(run_directory: Path, last_step: int) -> list[RolloutGroup]:
    """Prefers groups whose rewards differ, since only those have a gradient."""
    files = list_rollout_files(run_directory)
    groups = []
    for step in select_evenly(sorted(step for step in files if step <= last_step), _MAX_STEPS):
        candidates = [
            _build_group(step, list(rows))
            for _, rows in itertools.groupby(iter_jsonl(files[step]), key=lambda row: row["group"])
        ]
        candidates.sort(key=lambda group: group.responses[0].reward == group.responses[-1].reward)
        groups += candidates[:_GROUPS_PER_STEP]
    return groups


def _build_group(step: int, rows: Sequence[Row]) -> RolloutGroup:
    ranked = sorted(rows, key=lambda row: row["reward"], reverse=True)
    return RolloutGroup(
        step,
        tuple(map(Path, rows[0]["image"])),
        rows[0]["question"],
        rows[0]["answer"],
        len(rows),
        list(map(_build_response, select_evenly(ranked, _MAX_RESPONSES_PER_GROUP))),
    )


def _build_response(row: Row) -> RolloutResponse:
    return RolloutResponse(
        read_steps(row["response"], get_answer_format(row)),
        parse_response(row["response"], get_answer_format(row)).answer,
        row["reward"],
        {
            key.removeprefix(_REWARD_PART_PREFIX): value
            for key, value in row.items()
            if key.startswith(_REWARD_PART_PREFIX)
        },
        row["advantage"],
        len(row["token_ids"]),
        row["finish_reason"] == "length",
    )
