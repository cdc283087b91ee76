"""A sampled response, as rewards receive it."""

from dataclasses import dataclass

from pointrft.grounding.frames import Point, Size
from pointrft.grounding.response import ParsedResponse


@dataclass(frozen=True)
class SampledResponse(ParsedResponse):
    """`tags`, `points` and `boxes` are in raw pixels of the first image; `text` is in the model's frame."""

    text: str
    tokens: int
    token_ids: tuple[int, ...] = ()
    truncated: bool = False
    raw_sizes: tuple[Size, ...] = ()  # of each image
    resized_sizes: tuple[Size, ...] = ()

    @property
    def points(self) -> list[Point]:
        return [point for tag in self.tags for point in tag.points]
