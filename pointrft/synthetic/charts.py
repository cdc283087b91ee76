"""Bar charts whose bar positions are known, with a question and a grounded response for each."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from pointrft.data.records import Box
from pointrft.grounding.frames import Point, Size
from pointrft.grounding.syntax import Syntax, Tag, write_tag
from pointrft.processing.style import get_default_instruction

SIZE = Size(112, 84)
COLORS = {"red": "#d62728", "green": "#2ca02c", "blue": "#1f77b4", "orange": "#ffa51e"}
VALUES = range(1, 10)
_COLUMN_WIDTH, _BAR_HALF_WIDTH, _BASELINE_Y, _PIXELS_PER_UNIT = 28, 9, 80, 8

PHRASES = (
    *("Add the ", " and ", " bars. ", get_default_instruction(Syntax.XML)),
    *("<think> ", '<points x0="', '" y0="', '">the ', " bar</points> It shows ", ". "),
    *("</think> <answer>", "</answer>", *COLORS, *map(str, range(10, SIZE.width + 1))),
)


class Bar(NamedTuple):
    color: str
    column: int
    value: int

    @property
    def top(self) -> Point:
        return Point(
            _COLUMN_WIDTH * self.column + _COLUMN_WIDTH // 2, _BASELINE_Y - _PIXELS_PER_UNIT * self.value
        )

    @property
    def box(self) -> Box:
        return self.top.x - _BAR_HALF_WIDTH, self.top.y, self.top.x + _BAR_HALF_WIDTH, _BASELINE_Y


Chart = tuple[Bar, ...]


def generate_distinct_charts(seed: int) -> Iterator[Chart]:
    """Every possible chart once, shuffled, so that no held-out chart was trained on."""
    heights = list(itertools.product(VALUES, repeat=len(COLORS)))
    random.Random(seed).shuffle(heights)
    return (tuple(map(Bar, COLORS, itertools.count(), values)) for values in heights)


def draw_chart(chart: Chart) -> Image.Image:
    image = Image.new("RGB", SIZE, "white")
    canvas = ImageDraw.Draw(image)
    for value in VALUES:
        canvas.line(
            [0, _BASELINE_Y - _PIXELS_PER_UNIT * value, SIZE.width, _BASELINE_Y - _PIXELS_PER_UNIT * value],
            "#e4e4e4",
        )
    for bar in chart:
        canvas.rectangle(bar.box, COLORS[bar.color])
    canvas.line([0, _BASELINE_Y, SIZE.width, _BASELINE_Y], "black")
    return image


def write_rows(file: Path, charts: Sequence[Chart], seed: int) -> None:
    """Writes JSON Lines, with the images in a directory of the same name."""
    (file.parent / file.stem).mkdir(parents=True, exist_ok=True)
    sample_bars = random.Random(f"{seed} {file.stem}").sample
    with file.open("w", encoding="utf-8") as stream:
        for index, chart in enumerate(charts):
            draw_chart(chart).save(file.parent / (image := f"{file.stem}/{index}.png"))
            stream.write(json.dumps({"image": image, **_build_question(*sample_bars(chart, 2))}) + "\n")


def _build_question(*bars: Bar) -> dict[str, Any]:
    answer = sum(bar.value for bar in bars)
    steps = [
        f"{write_tag(Tag((bar.top,), f'the {bar.color} bar'), Syntax.XML)} It shows {bar.value}. "
        for bar in bars
    ]
    return {
        "question": f"Add the {bars[0].color} and {bars[1].color} bars.",
        "answer": str(answer),
        "response": f"<think> {''.join(steps)}</think> <answer>{answer}</answer>",
        "regions": [bar.box for bar in bars],
    }
