"""Users' rows as they were read for files of format version 1, so that a stored run resumes on its own rows.

Images precede the text, options are not listed, and each turn of a conversation is a row without history.
"""

import re
from dataclasses import replace
from pathlib import Path

from pointrft.data.cells import get_other_columns, parse_boxes, parse_images, parse_list, parse_text
from pointrft.data.records import Example
from pointrft.data.tables import RawRecord, Row

from .benchmarks import parse_chartqa_hub_row
from .common import IMAGE_PLACEHOLDER, NATIVE_COLUMNS, DatasetAdapter, RowContext
from .superclevr import parse_counting_row

_IMAGE_KEY = re.compile(r"\s*(image|img|picture)s?[ _-]?(path|file|name|filename|url)?s?\s*", re.IGNORECASE)


def detect_adapter(record: RawRecord) -> DatasetAdapter | None:
    keys = set(record.value) if isinstance(record.value, dict) else set()
    if keys >= {"image", "question"} and keys & {"answer", "response"}:
        return parse_native_row
    if keys >= {"image", "query", "label"}:
        return parse_chartqa_hub_row
    if keys >= {"image_path", "ground_truth"}:
        return parse_counting_row
    if "conversations" in keys:
        return _parse_conversation_row
    return _parse_easyr1_row if keys >= {"problem", "images"} else None


def parse_native_row(row: Row, context: RowContext) -> list[Example]:
    keys = [context.column_mapping.get(column, column) for column in NATIVE_COLUMNS]
    image, question, answer, response, regions = keys
    if row.get(image) == "" or (image not in row and any(map(_IMAGE_KEY.fullmatch, row))):
        raise ValueError(f'"{image}" is empty or misspelled')
    example = Example(
        context.source,
        parse_images(row, image, context.get_image_directory()),
        parse_text(row, question),
        parse_text(row, answer, required=False),
        parse_text(row, response, required=False),
        parse_boxes(row, regions),
        get_other_columns(row, keys),
        context.row_id,
    )
    return [example]


def _parse_easyr1_row(row: Row, context: RowContext) -> list[Example]:
    images = parse_images(row, "images", context.get_image_directory())
    example = _create_example(context, images, parse_text(row, "problem"), parse_text(row, "answer"))
    return [replace(example, columns=get_other_columns(row, ("problem", "images", "answer")))]


def _parse_conversation_row(row: Row, context: RowContext) -> list[Example]:
    turns = [turn for turn in parse_list(row, "conversations") if turn["from"] != "system"]
    if (
        not turns
        or row.get("video")
        or [turn["from"] for turn in turns] != ["human", "gpt"] * (len(turns) // 2)
    ):
        raise ValueError('"conversations" must alternate between "human" and "gpt", and have no video')
    images = parse_images(row, "image", context.get_image_directory())
    texts = [parse_text(turn, "value") for turn in turns]
    return [
        replace(
            _create_example(context, images, question, answer),
            columns=get_other_columns(row, ("image", "conversations")),
            id=f"{context.row_id}.{number}",
        )
        for number, (question, answer) in enumerate(zip(texts[0::2], texts[1::2], strict=True), 1)
    ]


def _create_example(context: RowContext, images: tuple[Path, ...], question: str, answer: str) -> Example:
    if IMAGE_PLACEHOLDER in question and not images:
        raise ValueError(f"the question has {IMAGE_PLACEHOLDER} but the row has no image")
    question = question.replace(IMAGE_PLACEHOLDER, "").strip()
    return Example(context.source, images, question, answer, id=context.row_id)
