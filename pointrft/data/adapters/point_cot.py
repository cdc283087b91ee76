"""The released Point-CoT traces."""

from pointrft.data.cells import (
    convert_to_text,
    get_other_columns,
    parse_list,
    parse_numbers,
    parse_text,
    parse_text_list,
)
from pointrft.data.images import read_raw_size
from pointrft.data.records import Example
from pointrft.data.tables import Row
from pointrft.grounding.frames import Coordinates, Frame, Point
from pointrft.grounding.syntax import Syntax, Tag, write_tag

from .common import RowContext


def parse_point_cot_row(row: Row, context: RowContext) -> list[Example]:
    keys = ("steps_text", "steps_point", "steps_point_description")
    answer, name = parse_text(row, "original_answer"), parse_text(row, "image")
    steps, points, labels = parse_text_list(row, keys[0]), parse_list(row, keys[1]), parse_list(row, keys[2])
    if not len(steps) == len(points) == len(labels) > 0:
        raise ValueError(f"{', '.join(keys)} must each have one entry per step")
    # Rows come from several sources, whose images may share names.
    source_directory = context.get_image_directory() / parse_text(row, "source", required=False)
    image = (source_directory if source_directory.is_dir() else context.get_image_directory()) / name
    size = read_raw_size(image)
    to_raw = Coordinates(Frame.PERCENT, size, size).to_raw
    parts = []
    for step, pairs, label in zip(steps, points, labels, strict=True):
        if raw_points := [to_raw(Point(*parse_numbers(pair, 2, keys[1]))) for pair in pairs or ()]:
            rounded = tuple(Point(round(x), round(y)) for x, y in raw_points)
            parts.append(write_tag(Tag(rounded, convert_to_text(label, keys[2])), Syntax.XML))
        parts.append(step)
    response = f"<think> {' '.join(parts)} </think> <answer>{answer}</answer>"
    columns = get_other_columns(row, (*keys, "image", "question", "original_answer"))
    return [
        Example(
            context.source,
            (image,),
            parse_text(row, "question"),
            answer,
            response,
            (),
            columns,
            context.row_id,
            dataset="point-cot",
        )
    ]
