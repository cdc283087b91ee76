"""Requests a target's location from the pointer, and converts its points to raw pixels."""

import base64
import io
import json
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from pointrft.data.images import load_image, open_image_input
from pointrft.grounding.frames import Coordinates, Frame, Point, Size
from pointrft.grounding.syntax import BrokenTagError, read_tags
from pointrft.utils.errors import PointRftError
from pointrft.utils.openai_client import ChatCompletion, Endpoint, TokenUsage, build_user_message

from .rejection import reject_incomplete_reply
from .settings import PointerStyle
from .trace import Target

_MAX_COUNT_RETRIES = 8
_MAX_INCOMPLETE_REPLIES = 3  # for one target
_STYLE_MISMATCH_THRESHOLD = 20
_JSON_PROMPT = (
    "Point to everything in the image that fits {quoted_description}. "
    'Reply only with JSON like [{{"point_2d": [x, y], "label": "name"}}], or [] if there is none. '
    "The top left corner is [0, 0] and the bottom right is [{width}, {height}]."
)


class _StyleSpec(NamedTuple):
    frame: Frame
    pixels_per_token: int = 1  # the server resizes an image whose sides are not multiples of this
    prompt: str = _JSON_PROMPT
    retry_top_k: int | None = None  # OpenAI's own API refuses this parameter


_STYLE_SPECS = {
    PointerStyle.MOLMO: _StyleSpec(Frame.PERCENT, prompt="Point to {description}"),
    # Servers take defaults from generation_config.json, whose top_k of 1 would make every retry identical.
    PointerStyle.QWEN2_5_VL: _StyleSpec(Frame.RESIZED, 28, retry_top_k=50),
    PointerStyle.QWEN3_VL: _StyleSpec(Frame.NORMALIZED_1000, 32),
    PointerStyle.PIXELS: _StyleSpec(Frame.RESIZED),
    PointerStyle.PERCENT: _StyleSpec(Frame.PERCENT),
    PointerStyle.THOUSANDTHS: _StyleSpec(Frame.NORMALIZED_1000),
}


class EncodedImage(NamedTuple):
    data_url: str
    coordinates: Coordinates  # between raw pixels and the pointer's frame


class PointerResult(NamedTuple):
    points: tuple[Point, ...]  # in raw pixels; empty if their number never equalled the target's count
    retry_count: int


def encode_image(path: Path, style: PointerStyle, max_pixels: int) -> EncodedImage:
    """Encodes the upright image at a size that the pointer's server does not change."""
    spec = _STYLE_SPECS[style]
    sizes = open_image_input(path, spec.pixels_per_token, 4 * spec.pixels_per_token**2, max_pixels)
    image = load_image(path).resize(sizes.size, Image.Resampling.BICUBIC)
    image.save(buffer := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    data_url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return EncodedImage(data_url, Coordinates(spec.frame, sizes.raw_size, sizes.size))


class Pointer:
    def __init__(self, endpoint: Endpoint, style: PointerStyle, max_tokens: int) -> None:
        self._endpoint, self._style, self._max_tokens = endpoint, style, max_tokens
        self._spec = _STYLE_SPECS[style]
        self._valid_reply_count = self._out_of_frame_count = self._dropped_target_count = 0

    async def locate_target(self, target: Target, image: EncodedImage, usage: TokenUsage) -> PointerResult:
        coordinates = image.coordinates
        frame_size = Size(*map(round, coordinates.to_model(Point(*coordinates.raw))))
        prompt = self._spec.prompt.format(
            description=target.description,
            quoted_description=json.dumps(target.description, ensure_ascii=False),
            **frame_size._asdict(),
        )
        messages, incomplete_count = [build_user_message([image.data_url], prompt)], 0
        for retry_count in range(_MAX_COUNT_RETRIES + 1):
            max_tokens = self._max_tokens * (2 if incomplete_count else 1)
            reply = await self._endpoint.request_completion(
                messages, usage, max_completion_tokens=max_tokens, **self._get_sampling_params(retry_count)
            )
            incomplete_count += reply.is_incomplete
            if incomplete_count == _MAX_INCOMPLETE_REPLIES:
                raise reject_incomplete_reply(self._endpoint, reply, max_tokens)
            if len(points := self._parse_points(reply, frame_size)) == target.expected_count:
                raw_points = (Point(round(x), round(y)) for x, y in map(coordinates.to_raw, points))
                return PointerResult(tuple(raw_points), retry_count)
        self._dropped_target_count += 1
        if self._dropped_target_count >= _STYLE_MISMATCH_THRESHOLD and not self._valid_reply_count:
            raise self._build_style_error(
                f"gave no point for {self._dropped_target_count} targets, and replied {reply.text[:100]!r}"
            )
        return PointerResult((), _MAX_COUNT_RETRIES)

    def _get_sampling_params(self, retry_count: int) -> dict[str, float]:
        params = {"temperature": float(retry_count > 0), "top_p": 1.0}
        return params | ({"top_k": self._spec.retry_top_k} if retry_count and self._spec.retry_top_k else {})

    def _parse_points(self, reply: ChatCompletion, frame_size: Size) -> list[Point]:
        if reply.refused or reply.truncated:
            return []
        try:
            points = [point for tag in read_tags(reply.final_text) for point in tag.points]
        except BrokenTagError:
            return []
        if all(map(frame_size.contains, points)):
            self._valid_reply_count += bool(points)
            return list(dict.fromkeys(points))
        self._out_of_frame_count += 1
        if self._out_of_frame_count >= max(_STYLE_MISMATCH_THRESHOLD, self._valid_reply_count):
            raise self._build_style_error(
                f"mostly points outside 0 to {frame_size.width}, 0 to {frame_size.height}"
            )
        return []

    def _build_style_error(self, symptom: str) -> PointRftError:
        return PointRftError(
            f"{self._endpoint} {symptom}: --pointer-style {self._style} does not match it. "
            "Choose another style, and a new --output."
        )
