"""ChartQA, PlotQA, IconQA and TabMWP, in their official layouts and hub forms."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pointrft.data.cells import get_other_columns, parse_images, parse_text, parse_text_list
from pointrft.data.records import Example
from pointrft.data.tables import Row

from .choices import append_choices
from .common import RowContext

_CHARTQA_HUB_PARTS = {"human": "human", "0": "human", "machine": "augmented", "1": "augmented"}


def parse_chartqa_row(row: Row, context: RowContext) -> list[Example]:
    image = context.get_image_directory("png") / parse_text(row, "imgname")
    part = next((part for part in ("human", "augmented") if context.file.stem.endswith(part)), "")
    example = _create_example(row, context, (image,), "query", "label", "imgname")
    return [replace(example, part=part, dataset="chartqa")]


def parse_chartqa_hub_row(row: Row, context: RowContext) -> list[Example]:
    example = _create_example(
        row, context, parse_images(row, "image", context.get_image_directory()), "query", "label", "image"
    )
    part = _CHARTQA_HUB_PARTS.get(parse_text(row, "human_or_machine", required=False), "")
    return [replace(example, part=part, dataset="chartqa")]


def parse_plotqa_row(row: Row, context: RowContext) -> list[Example]:
    image = context.get_image_directory("png") / f"{parse_text(row, 'image_index')}.png"
    example = _create_example(row, context, (image,), "question_string", "answer")
    return [replace(example, part=parse_text(row, "type", required=False), dataset="plotqa")]


def parse_tabmwp_row(row: Row, context: RowContext) -> list[Example]:
    example = _create_example(
        row, context, (context.get_image_directory("tables") / f"{context.row_id}.png",), "question", "answer"
    )
    unit, choices = parse_text(row, "unit", required=False), parse_text_list(row, "choices")
    question = example.question + f" (Unit: {unit})" * bool(unit)
    example = replace(
        example, question=question, unit=unit, part=parse_text(row, "ques_type"), dataset="tabmwp"
    )
    return [append_choices(example, choices) if choices else example]


def parse_iconqa_row(row: Row, context: RowContext) -> list[Example]:
    """`context.file` is the split's directory, and the row's id is `<task>/<id>`."""
    directory = context.file / context.row_id
    choices, answer = parse_text_list(row, "choices"), parse_text(row, "answer")
    if choices:
        if not answer.isdecimal() or int(answer) >= len(choices):
            raise ValueError(f'"answer" must be the index of a choice, from 0, not {answer!r}')
        answer = choices[int(answer)]
    images = [
        directory / "image.png",
        *(directory / name for name in choices if row["ques_type"] == "choose_img"),
    ]
    return [_create_iconqa_example(row | {"answer": answer}, context, images, choices)]


def parse_iconqa_hub_row(row: Row, context: RowContext) -> list[Example]:
    choices_text = parse_text(row, "choices", required=False) if row["ques_type"] != "fill_in_blank" else ""
    choices = [choice.strip() for choice in choices_text.split(",")] if choices_text else []
    keys = [
        "query_image",
        *(f"choice_image_{index}" for index in range(len(choices)) if row["ques_type"] == "choose_img"),
    ]
    if missing_keys := [key for key in keys if not row.get(key)]:
        raise ValueError(f'"{missing_keys[0]}" is missing; the official download has every image')
    images = [image for key in keys for image in parse_images(row, key, context.get_image_directory())]
    without_images = {key: value for key, value in row.items() if "image" not in key} | {"choices": choices}
    return [_create_iconqa_example(without_images, context, images, choices)]


def _create_iconqa_example(
    row: Row, context: RowContext, images: Sequence[Path], choices: Sequence[str]
) -> Example:
    example = _create_example(row, context, tuple(images), "question", "answer")
    question = f"{example.question} {parse_text(row, 'hint', required=False)}".strip()
    example = replace(example, question=question, part=parse_text(row, "ques_type"), dataset="iconqa")
    if len(images) > 1:
        names = {choice: f"image {number}" for number, choice in enumerate(choices, 2)}
        example = replace(example, answer=names.get(example.answer, example.answer))
        choices = list(names.values())
    return append_choices(example, choices) if choices else example


def _create_example(
    row: Row,
    context: RowContext,
    images: tuple[Path, ...],
    question_key: str,
    answer_key: str,
    *used_keys: str,
) -> Example:
    columns = get_other_columns(row, (question_key, answer_key, *used_keys))
    return Example(
        context.source,
        images,
        parse_text(row, question_key),
        parse_text(row, answer_key),
        columns=columns,
        id=context.row_id,
    )
