"""Renders the report as one HTML file, with no script and no external resource."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from pointrft.data.images import load_image
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import write_atomically

from .contents import build_contents
from .discovery import find_inputs

_MAX_IMAGE_SIDE = 1000
# Smaller images are shown enlarged, where compression artifacts would be visible.
_MIN_LOSSY_SIDE = 400


class EmbeddedImage(NamedTuple):
    """An image that is stored in the page once, however many cards refer to it."""

    element_id: str
    width: int  # in raw pixels
    height: int
    data_url: str


def write_report(paths: Sequence[Path], output: Path, max_cards: int, matcher: AnswerMatcher) -> None:
    contents = build_contents(find_inputs(paths), max_cards, matcher)
    images, image_errors = {}, {}
    for index, file in enumerate(contents.list_images()):
        try:
            images[file] = _embed_image(file, f"image-{index}")
        except PointRftError as error:
            image_errors[file] = str(error)
    environment = Environment(
        loader=PackageLoader("pointrft.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html.jinja").render(
        title=", ".join(path.resolve().name for path in paths),
        contents=contents,
        images=images,
        image_errors=image_errors,
        build_data_url=_build_data_url,
    )
    write_atomically(output, page)


def _embed_image(file: Path, element_id: str) -> EmbeddedImage:
    image = load_image(file)
    width, height = image.size
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    image.save(buffer := io.BytesIO(), "WEBP", quality=85, lossless=max(image.size) < _MIN_LOSSY_SIDE)
    return EmbeddedImage(element_id, width, height, _build_data_url(buffer.getvalue(), "image/webp"))


def _build_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
