"""Image files to upright, resized RGB bytes. Sizes come from headers; pixels are read when needed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pointrft.grounding.frames import Size
from pointrft.utils.errors import PointRftError

if TYPE_CHECKING:
    from torch import Tensor

MAX_RAW_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200  # Qwen's own limit

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF")
_TIFF_SIGNED_FORMAT = 2


@dataclass
class ImageInput:
    """An image file and the size at which the model sees it."""

    path: Path
    raw_size: Size
    size: Size
    num_tokens: int
    decoded: "Tensor | None" = field(default=None, repr=False, compare=False)

    def load_pixels(self) -> "Tensor":
        """(height, width, 3) uint8, decoded and resized once."""
        import torch
        import torch.nn.functional as F

        if self.decoded is None:
            channels = torch.from_numpy(np.array(load_image(self.path))).permute(2, 0, 1)[None]
            # transformers' processor makes the same call, so the bytes are equal.
            channels = F.interpolate(channels, self.size[::-1], mode="bicubic", antialias=True)
            self.decoded = channels[0].permute(1, 2, 0).contiguous()
        return self.decoded


def read_raw_size(path: Path) -> Size:
    """The upright size, from the header."""
    with _open_image(path) as image:
        return Size(*image.size[::-1]) if _get_orientation(image) in (5, 6, 7, 8) else Size(*image.size)


def open_image_input(path: Path, pixels_per_token: int, min_pixels: int, max_pixels: int) -> ImageInput:
    """Reads the header only."""
    raw = read_raw_size(path)
    if max(raw) > MAX_ASPECT_RATIO * min(raw):
        raise PointRftError(
            f"{path} is {raw.width}×{raw.height}: the aspect ratio is over the limit of {MAX_ASPECT_RATIO}"
        )
    size = smart_resize(raw, pixels_per_token, min_pixels, max_pixels)
    return ImageInput(path, raw, size, size.width * size.height // pixels_per_token**2)


def smart_resize(raw: Size, pixels_per_token: int, min_pixels: int, max_pixels: int) -> Size:
    """Qwen's rule: whole tokens on each side, about the same aspect ratio, and an area within the limits."""
    sides = [round(side / pixels_per_token) for side in raw]
    area = math.prod(sides) * pixels_per_token**2
    if area > max_pixels:
        downscale = math.sqrt(math.prod(raw) / max_pixels)
        sides = [max(1, math.floor(side / downscale / pixels_per_token)) for side in raw]
    elif area < min_pixels:
        upscale = math.sqrt(min_pixels / math.prod(raw))
        sides = [math.ceil(side * upscale / pixels_per_token) for side in raw]
    return Size(sides[0] * pixels_per_token, sides[1] * pixels_per_token)


def load_image(path: Path) -> Image.Image:
    """Upright RGB, with transparency composited on white."""
    with _open_image(path) as stored:
        # An orientation that a PNG stores after its pixels is ignored, as it is by `read_raw_size`.
        image = stored if _get_orientation(stored) == 1 else ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            image = _reduce_bit_depth(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def verify_image(path: Path) -> None:
    """Detects a truncated or corrupt file at a fraction of the cost of decoding it."""
    with _open_image(path) as image:
        if image.format == "PNG":
            image.verify()
        else:
            image.draft(None, (1, 1))
            image.load()


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    """16-bit or 32-bit gray as 8-bit, which Pillow would clip to white.

    Such files often store data of fewer bits, so the scale is the smallest usual depth that holds the values.
    """
    levels = np.asarray(image).astype(np.int64)
    is_transparent = levels == image.info.get("transparency")
    if image.getexif().get(ExifTags.Base.SampleFormat) not in (_TIFF_SIGNED_FORMAT, (_TIFF_SIGNED_FORMAT,)):
        levels &= 0xFFFFFFFF  # Pillow reads unsigned 32-bit samples as signed
    levels -= min(int(levels.min()), 0)
    bit_length = 16 if is_transparent.any() else int(levels.max()).bit_length()
    bit_depth = next((depth for depth in (8, 12, 16) if depth >= bit_length), bit_length)
    return Image.fromarray(np.where(is_transparent, 255, levels >> (bit_depth - 8)).astype(np.uint8))


def _get_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself
        return 1
    # The base method reads only the header; PNG's override would decode the whole image.
    return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_RAW_PIXELS:
                raise ValueError(
                    f"{image.width}×{image.height} is over the limit of {MAX_RAW_PIXELS:,} pixels"
                )
            if image.mode == "F":
                raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise PointRftError(
            f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
