"""The ways in which a cell holds or names an image: a path, bytes, base64 text or a record of those."""

import base64
import binascii
import re
from pathlib import Path
from typing import Any

from .image_cache import store_image

_IMAGE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL
)
_VIDEO_SIGNATURE = re.compile(rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)
_SIGNATURE_BYTES = 12
_IMAGE_NAME = re.compile(r"\w\.(png|jpe?g|jfif|webp|bmp|gif|tiff?|avif|heic|svg|dcm)(\?\S*)?\s*\Z", re.I)
_VIDEO_NAME = re.compile(r"\w\.(mp4|m4v|mov|avi|mkv|webm|flv|wmv|mpe?g)(\?\S*)?\s*\Z", re.I)
_DATA_URI = re.compile(r"data:image[\w/+.-]*;base64,")
_URL = re.compile(r"[a-z][a-z0-9]+://")
_MAX_PATH_CHARACTERS = 4096
_MIN_BASE64_CHARACTERS = 32
# How `datasets`, verl, transformers and the OpenAI API wrap an image.
_RECORD_KEYS = ("bytes", "path", "image", "image_url", "url", "base64")


def resolve_image(value: Any, directory: Path) -> Path:
    """A file with the image. A relative path is relative to `directory`."""
    value = unwrap_image_record(value)
    if isinstance(value, bytes):
        return store_image(value)
    if not isinstance(value, str) or not (text := value.strip()):
        raise ValueError("must be a path, a list of paths, an embedded image or null")
    if _is_base64_image(text):
        try:
            return store_image(base64.b64decode(text.rpartition(",")[2] + "=="))
        except binascii.Error as error:
            raise ValueError(f"is not valid base64 ({error})") from None
    if len(text) > _MAX_PATH_CHARACTERS:
        raise ValueError(f"has {len(text)} characters, and is neither a path nor a base64 image")
    if is_url(text):
        raise ValueError(f"is a URL ({text[:80]}); download the image and give its path")
    return directory / text.removeprefix("file://").replace("\\", "/")


def unwrap_image_record(value: Any) -> Any:
    """The bytes or text inside a record such as `{"bytes": ..., "path": ...}`, or None."""
    while isinstance(value, dict):
        value = next(filter(None, map(value.get, _RECORD_KEYS)), None)
    return value


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_URL.match(value)) and not value.startswith("file://")


def is_image_value(value: str | bytes, directory: Path) -> bool:
    if isinstance(value, bytes):
        return bool(_IMAGE_SIGNATURE.match(value))
    if _is_base64_image(value):
        return True
    return is_image_name(value) or (len(value) <= _MAX_PATH_CHARACTERS and _is_image_file(directory / value))


def is_image_name(value: Any) -> bool:
    is_one_line = isinstance(value, str) and len(value) <= _MAX_PATH_CHARACTERS and "\n" not in value
    return is_one_line and bool(_IMAGE_NAME.search(value))


def is_video_value(value: str | bytes) -> bool:
    if isinstance(value, bytes):
        return bool(_VIDEO_SIGNATURE.match(value))
    return value.startswith("data:video/") or (
        len(value) <= _MAX_PATH_CHARACTERS and bool(_VIDEO_NAME.search(value))
    )


def _is_base64_image(text: str) -> bool:
    if len(text) < _MIN_BASE64_CHARACTERS:
        return False
    try:
        return bool(
            _DATA_URI.match(text) or _IMAGE_SIGNATURE.match(base64.b64decode(text[:16], validate=True))
        )
    except ValueError:
        return False


def _is_image_file(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return bool(_IMAGE_SIGNATURE.match(stream.read(_SIGNATURE_BYTES)))
    except (OSError, ValueError):
        return False
