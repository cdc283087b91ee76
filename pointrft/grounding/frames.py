"""Coordinate frames. Files and users see pixels of the upright raw image; only a model's text differs."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

Box = tuple[float, float, float, float]  # x0, y0, x1, y1


class Point(NamedTuple):
    x: float
    y: float


class Size(NamedTuple):
    width: int
    height: int

    def contains(self, point: Point) -> bool:
        return 0 <= point.x <= self.width and 0 <= point.y <= self.height


class Frame(StrEnum):
    RESIZED = "resized"  # pixels of the resized image, as Qwen2.5-VL was trained
    RAW = "raw"  # pixels of the image file, as in the paper
    PERCENT = "percent"  # 0 to 100, as Molmo writes them
    NORMALIZED_1000 = "normalized_1000"  # 0 to 1000, as Qwen3-VL was trained


@dataclass(frozen=True)
class Coordinates:
    """Converts points between one image's raw pixels and a model's frame."""

    frame: Frame
    raw: Size
    resized: Size

    def to_model(self, point: Point) -> Point:
        x, y = _rescale_point(point, self.raw, self._frame_size)
        digit_count = 1 if self.frame is Frame.PERCENT else 0
        return Point(round(x, digit_count), round(y, digit_count))

    def to_raw(self, point: Point) -> Point:
        return _rescale_point(point, self._frame_size, self.raw)

    @property
    def _frame_size(self) -> Size:
        return {
            Frame.RESIZED: self.resized,
            Frame.RAW: self.raw,
            Frame.PERCENT: Size(100, 100),
            Frame.NORMALIZED_1000: Size(1000, 1000),
        }[self.frame]


def get_box_center(box: Box) -> Point:
    return Point((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)


def _rescale_point(point: Point, source: Size, target: Size) -> Point:
    return Point(point.x * target.width / source.width, point.y * target.height / source.height)
