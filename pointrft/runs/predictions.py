"""Saved predictions: one row per response, with `prediction` and `answer`, and points in raw pixels."""

import re
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from pointrft.data.cells import parse_boxes, parse_text, parse_text_list
from pointrft.data.records import Box
from pointrft.data.tables import Row, read_text_records
from pointrft.grounding.frames import Point
from pointrft.grounding.response import AnswerFormat, parse_response
from pointrft.scoring.answers import Label
from pointrft.utils.errors import PointRftError, raise_if_errors

_BLOCK_MARKER = re.compile(r"</?(?:think|answer)>")


class SavedPrediction(NamedTuple):
    """The fields of a saved row that scoring uses."""

    id: str
    part: str
    question: str
    label: Label  # its text is empty if only a custom reward can score the row
    answer: str | None
    well_formed: bool | None  # None for a bare answer, which has no format
    points: tuple[Point, ...]
    regions: tuple[Box, ...]
    truncated: bool
    sample: int = 0  # the index among the question's responses


def get_validation_path(run_directory: Path, step: int) -> Path:
    return run_directory / "validation" / f"step-{step:06d}.jsonl"


def read_saved_predictions(file: Path, accept_indices: bool = False) -> list[SavedPrediction]:
    """With `accept_indices`, a choice may also be its index from 0, as in IconQA's own files."""
    predictions, problems = [], []
    for record in read_text_records(file):
        try:
            predictions.append(_parse_row(record.row, accept_indices))
        except ValueError as error:
            problems.append(f"{record.source}: {error}")
    raise_if_errors(str(file), problems)
    if not predictions:
        raise PointRftError(f"{file} has no rows")
    return predictions


def _parse_row(row: Row, accept_indices: bool) -> SavedPrediction:
    def get_optional_text(column: str) -> str:
        return parse_text(row, column, required=False)

    # An empty prediction is valid, but a missing column is not.
    text = parse_text(row, "prediction", required="prediction" not in row)
    choices = parse_text_list(row, "choices")
    if isinstance(row.get("answer"), list) and row["answer"]:
        label, *alternatives = parse_text_list(row, "answer")
    else:
        label = parse_text(row, "answer", required=row.get("unlabeled") is not True)
        alternatives = list(parse_text_list(row, "other_answers"))
    if accept_indices and (index := _parse_choice_index(row.get("answer"), choices)) is not None:
        label = choices[index]
        if (index := _parse_choice_index(row["prediction"], choices)) is not None:
            text = ascii_uppercase[index]
    if choices and label and label not in choices:
        raise ValueError(f'"answer" is {label!r}, which is not among the "choices"')
    answer_format = AnswerFormat(get_optional_text("answer_format") or AnswerFormat.TAGS)
    parsed = parse_response(text, answer_format)
    is_whole_response = bool(parsed.answer or _BLOCK_MARKER.search(text)) or row.get("bare") is False
    sample = get_optional_text("sample")
    return SavedPrediction(
        id=get_optional_text("id"),
        part=get_optional_text("part") or get_optional_text("split"),
        question=get_optional_text("question"),
        label=Label(
            label, choices, get_optional_text("unit"), tuple(alternatives), get_optional_text("dataset")
        ),
        answer=parsed.answer if is_whole_response else text.strip() or None,
        well_formed=parsed.well_formed if is_whole_response and row.get("bare") is not True else None,
        points=tuple(point for tag in parsed.tags for point in tag.points),
        regions=parse_boxes(row, "regions"),
        truncated=row.get("truncated") is True,
        sample=int(sample) if sample.isdecimal() and get_optional_text("id") else 0,
    )


def _parse_choice_index(value: object, choices: Sequence[str]) -> int | None:
    """Text that is itself a choice is not an index."""
    indices = {str(index): index for index in range(len(choices[: len(ascii_uppercase)]))}
    return None if value in choices else indices.get(str(value))
