"""SFT targets, from the text in a data file to the text that the model is trained to write."""

from pointrft.grounding.boxes import read_boxes
from pointrft.grounding.frames import Coordinates, Point
from pointrft.grounding.syntax import BrokenTagError, Syntax, rewrite_tags
from pointrft.utils.errors import PointRftError

_MAX_OVERHANG = 1.05


def convert_target(text: str, syntax: Syntax, coordinates: Coordinates | None) -> str:
    """Converts points and boxes from raw pixels. `coordinates` is None for a row without an image."""

    def convert_point(point: Point) -> Point:
        if coordinates is None:
            raise PointRftError("the response has points but the row has no image")
        if not coordinates.raw.contains(point):
            width, height = coordinates.raw
            raise PointRftError(f"the point ({point.x:g}, {point.y:g}) is outside the {width}×{height} image")
        return coordinates.to_model(point)

    def convert_corner(corner: Point) -> Point:
        if coordinates is None:
            return corner
        if any(0 < value < 1 for value in corner) and _has_normalized_box(text):
            raise PointRftError("the response has a box with coordinates from 0 to 1; write boxes in pixels")
        # Annotated boxes often overhang the image by a few pixels.
        width, height = coordinates.raw
        if corner.x > width * _MAX_OVERHANG or corner.y > height * _MAX_OVERHANG:
            raise PointRftError(
                f"the box corner ({corner.x:g}, {corner.y:g}) is outside the {width}×{height} image"
            )
        return coordinates.to_model(corner)

    try:
        return rewrite_tags(text, syntax, convert_point, convert_corner)
    except BrokenTagError as error:
        raise PointRftError(str(error)) from None


def remove_prefill(text: str, prefill: str) -> str:
    """The continuation of a prompt that ends with `prefill`, which is an open `<think>` or empty."""
    if not prefill:
        return text
    if text.lstrip().startswith("<think>"):
        continuation = text.lstrip().removeprefix("<think>")
        return continuation.lstrip() if prefill[-1].isspace() else continuation
    return text if "</think>" in text else f"\n</think>\n\n{text}"


def _has_normalized_box(text: str) -> bool:
    return any(max(box) <= 1 for box in read_boxes(text))
