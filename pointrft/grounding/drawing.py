"""An image with a response's points on it, numbered by the step that they support."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from .syntax import Tag

# Smaller images are enlarged, so that the markers do not cover their targets.
_MIN_SIDE = 448


def draw_points(image: Image.Image, tags: Sequence[Tag]) -> Image.Image:
    """`tags` are in raw pixels."""
    scale = max(1, _MIN_SIDE // max(image.size))
    image = image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)
    radius = max(11, max(image.size) // 70)
    draw = ImageDraw.Draw(image)
    for number, tag in enumerate(tags, 1):
        for point in tag.points:
            center = point.x * scale, point.y * scale
            draw.circle(center, radius, fill="black", outline="white", width=2)
            draw.text(center, str(number), "white", anchor="mm", font_size=radius * 1.2)
    return image
