"""The steps that follow every adapter, so that no layout loses an image, a video or a question's options."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

from pointrft.data.records import Example, Message

from .choices import apply_option_columns
from .common import IMAGE_PLACEHOLDER, RowContext
from .media import check_media

# `<image>` is the next image. `<image 2>`, as in MMMU, is the second.
_PLACEHOLDER = re.compile(r"(<image(?:[ _]?[1-9][0-9]?)?>)")


def complete_example(example: Example, context: RowContext) -> Example:
    if example.columns and not example.choices:
        example = apply_option_columns(example)
    check_media(example, context.get_image_directory())
    return _resolve_placeholders(example) if example.messages or "<image" in example.question else example


def _resolve_placeholders(example: Example) -> Example:
    """Puts each image at its placeholder. An image without one precedes the first user turn's text."""
    messages = example.messages or (Message("user", (example.question,)),)
    contents = _split_at_images(messages, example.images)
    placed = {part for content in contents for part in content if isinstance(part, int)}
    first_user_index = [message.role for message in messages].index("user")
    contents[first_user_index][:0] = (index for index in range(len(example.images)) if index not in placed)

    images = tuple(example.images[part] for content in contents for part in content if isinstance(part, int))
    indices = itertools.count()
    messages = tuple(
        Message(message.role, tuple(next(indices) if isinstance(part, int) else part for part in content))
        for message, content in zip(messages, contents, strict=True)
    )
    question = messages[-1].text.strip() if placed else messages[-1].text
    is_plain = not example.is_conversation and messages == (("user", (*range(len(images)), question)),)
    return replace(example, images=images, question=question, messages=() if is_plain else messages)


def _split_at_images(messages: tuple[Message, ...], images: tuple[Path, ...]) -> list[list[str | int]]:
    """Each message's text parts, and indices into `images`."""
    placeholder_count = sum(m.text.count(IMAGE_PLACEHOLDER) for m in messages if m.role == "user")
    if placeholder_count and not images:
        raise ValueError(f"the question has {IMAGE_PLACEHOLDER} but the row has no image")
    if placeholder_count not in (0, len(images)):
        raise ValueError(
            f"the number of {IMAGE_PLACEHOLDER} placeholders ({placeholder_count}) differs from "
            f"the number of images ({len(images)})"
        )
    indices = itertools.count()

    def resolve_part(part: str) -> str | int:
        if part == IMAGE_PLACEHOLDER:
            return next(indices)
        if not _PLACEHOLDER.fullmatch(part):
            return part
        if (number := int(part.strip("<image _>"))) > len(images):
            raise ValueError(f"the question has {part} but the number of images is {len(images)}")
        return number - 1

    return [
        list(map(resolve_part, filter(None, _PLACEHOLDER.split(message.text))))
        if message.role == "user"
        else [message.text]
        for message in messages
    ]
