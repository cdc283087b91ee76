"""CharXiv. Its files hold question ids and answer categories, which are expanded to text here."""

from pathlib import Path

from pointrft.data.cells import get_other_columns, parse_images, parse_text, parse_text_list
from pointrft.data.records import Example
from pointrft.data.tables import Row

from .common import RowContext

# By `inst_category`: the sub-split, and what the official prompt tells the model about its answer.
_ANSWER_CATEGORIES = {
    "1": ("text-in-chart", "Answer with text written in the chart, in full, with commas between terms."),
    "2": ("text-in-general", "Answer with one of the question's options if it has any, or a short phrase."),
    "3": ("number-in-chart", "Answer with a number written in the chart."),
    "4": ("number-in-general", "Answer with {number}."),
}
_OR_NA = " If that does not apply, answer Not Applicable."
_SUBPLOT_QUESTIONS = {
    "1": f"which title is written on it? A lone letter is no title.{_OR_NA}",
    "2": f"which label is written on its x-axis?{_OR_NA}",
    "3": f"which label is written on its y-axis?{_OR_NA}",
    "4": "which tick label is furthest left on its x-axis?",
    "5": "which tick label is furthest right on its x-axis?",
    "6": "which tick label is at the bottom of its y-axis?",
    "7": "which tick label is at the top of its y-axis?",
    "8": f"by what constant step do the numbers on its x-axis go?{_OR_NA}",
    "9": f"by what constant step do the numbers on its y-axis go?{_OR_NA}",
    "10": f"how many data lines does it draw?{_OR_NA}",
    "11": f"do any of its data lines cross, Yes or No?{_OR_NA}",
    "12": f"how many entries does its legend have?{_OR_NA}",
    "13": f"what does its legend list, top to bottom and then left to right, with commas between?{_OR_NA}",
    "14": f"how far apart are the largest and smallest labels of its colour bar, without %?{_OR_NA}",
    "15": f"what is the largest label of its colour bar, without %?{_OR_NA}",
    "16": "in a few words, how do the data change from left to right?",
    "17": "how many ticks carry a label, on all its axes together?",
}
_FIGURE_QUESTIONS = {
    "18": 'How are the subplots laid out? Answer "n by m" for n rows and m columns; one plot is "1 by 1".',
    "19": "How many subplots does the figure have? One plot counts as 1.",
}


def parse_reasoning_row(row: Row, context: RowContext) -> list[Example]:
    return [
        _create_reasoning_example(row, context, _get_images(row, context), "query", "answer", "inst_category")
    ]


def parse_reasoning_hub_row(row: Row, context: RowContext) -> list[Example]:
    images = parse_images(row, "image", context.get_image_directory())
    return [_create_reasoning_example(row, context, images, "reasoning_q", "reasoning_a", "reasoning_a_type")]


def parse_descriptive_row(row: Row, context: RowContext) -> list[Example]:
    subplot = row["subplot_loc"]
    if not isinstance(subplot, str):
        subplot = f"the subplot in row {subplot[0]}, column {subplot[1]}" if subplot[0] else "this plot"
    return [
        Example(
            f"{context.source} (question {number})",
            _get_images(row, context),
            _FIGURE_QUESTIONS.get(question_id) or f"Looking at {subplot}, {_SUBPLOT_QUESTIONS[question_id]}",
            answer,
            id=f"{context.row_id}.{number}",
            part="descriptive",
            dataset="charxiv",
        )
        for number, (question_id, answer) in enumerate(
            zip(parse_text_list(row, "qids"), parse_text_list(row, "answers"), strict=True), 1
        )
    ]


def _create_reasoning_example(row: Row, context: RowContext, images: tuple[Path, ...], *keys: str) -> Example:
    question, answer = parse_text(row, keys[0]), parse_text(row, keys[1])
    part, instruction = _ANSWER_CATEGORIES.get(parse_text(row, keys[2], required=False), ("", ""))
    decimal_count = len(answer.partition(".")[2])
    instruction = instruction.format(
        number=f"a number with {decimal_count} decimal places" if decimal_count else "an integer"
    )
    columns = get_other_columns(row, (*keys, "image"))
    return Example(
        context.source,
        images,
        f"{question} {instruction}".strip(),
        answer,
        "",
        (),
        columns,
        context.row_id,
        part,
        dataset="charxiv",
    )


def _get_images(row: Row, context: RowContext) -> tuple[Path]:
    return (context.get_image_directory("..", "images") / f"{parse_text(row, 'figure_id')}.jpg",)
