"""Points against an image's ground-truth regions. Both are in raw pixels, and a box includes its edges."""

from collections.abc import Sequence

from pointrft.data.records import Box
from pointrft.grounding.frames import Point


def compute_point_precision(points: Sequence[Point], regions: Sequence[Box]) -> float:
    """The fraction of `points` that lie in some region, or 0 without points."""
    return sum(any(_contains_point(box, point) for box in regions) for point in points) / max(1, len(points))


def compute_region_recall(points: Sequence[Point], regions: Sequence[Box]) -> float:
    """The fraction of `regions` that contain some point, or 0 without regions."""
    return sum(any(_contains_point(box, point) for point in points) for box in regions) / max(1, len(regions))


def _contains_point(box: Box, point: Point) -> bool:
    return box[0] <= point.x <= box[2] and box[1] <= point.y <= box[3]
