"""The demo's charts in styles that no model trains on. The bars keep their positions and heights."""

from collections.abc import Callable

from PIL import Image, ImageDraw

from .charts import COLORS, SIZE, Chart, draw_chart


def draw_striped(chart: Chart) -> Image.Image:
    """Outlined, striped bars on tinted paper, with no grid."""
    image = Image.new("RGB", SIZE, "#f7f1e1")
    canvas = ImageDraw.Draw(image)
    for bar in chart:
        left, top, right, bottom = bar.box
        canvas.rectangle(bar.box, COLORS[bar.color], outline="#333333")
        for x in range(int(left) + 4, int(right), 5):
            canvas.line([x, top + 1, x, bottom - 1], "white")
    return image


def draw_lollipops(chart: Chart) -> Image.Image:
    """A thin stem under a round head."""
    image = draw_chart(())
    canvas = ImageDraw.Draw(image)
    for bar in chart:
        (x, top), bottom = bar.top, bar.box[3]
        canvas.line([x, top, x, bottom], COLORS[bar.color], width=5)
        canvas.ellipse([x - 7, top, x + 7, top + 8], COLORS[bar.color])
    return image


STYLES: dict[str, Callable[[Chart], Image.Image]] = {"striped": draw_striped, "lollipops": draw_lollipops}
