"""Chat messages as TRL, verl, LLaMA-Factory, ms-swift and ShareGPT store them."""

from typing import Any, NamedTuple

from pointrft.data.cells import check_unicode, convert_to_text, decode_literal, is_empty
from pointrft.data.image_values import unwrap_image_record
from pointrft.data.records import Message, Role

from .common import IMAGE_PLACEHOLDER

_ROLES: dict[str, Role] = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}


class Conversation(NamedTuple):
    messages: list[Message]  # each has one text part, with a placeholder for each image
    inline_images: list[Any]  # the images that typed content holds or names, in order


def get_turns(value: Any) -> list[Any] | None:
    """The turns in a cell, or None if the cell is not a conversation."""
    value = decode_literal(value)
    if isinstance(value, dict) and isinstance(value.get("role", value.get("from")), list):
        # `datasets` stores a Sequence of records as a record of lists.
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    is_conversation = isinstance(value, list) and any(
        isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in value
    )
    return value if is_conversation else None


def parse_conversation(turns: list[Any]) -> Conversation:
    conversation = Conversation([], [])
    for number, turn in enumerate(turns, 1):
        try:
            conversation.messages.append(_parse_turn(turn, number == 1, conversation.inline_images))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return conversation


def _parse_turn(turn: Any, is_first: bool, inline_images: list[Any]) -> Message:
    if not isinstance(turn, dict):
        raise ValueError('must be an object with "role" and "content"')
    role_name = turn.get("role") or turn.get("from")
    if not (role := _ROLES.get(str(role_name).strip().lower())):
        raise ValueError(f"the role {role_name!r} is not supported; expected system, user or assistant")
    if role == "system" and not is_first:
        raise ValueError("a system message must come first")
    if turn.get("tool_calls"):
        raise ValueError("tool calls are not supported")
    if role == "assistant" and (turn.get("loss") is False or turn.get("weight") == 0):
        raise ValueError("is excluded from the loss, but every assistant turn is trained")
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    parts = content if isinstance(content, list) else [content]
    text = "".join(_parse_content_part(part, role, inline_images) for part in parts)
    if role == "assistant" and (thinking := turn.get("reasoning_content")):
        text = f"<think>\n{thinking}\n</think>\n\n{text}"
    if is_empty(text) and role != "system":
        raise ValueError("the content is missing or empty")
    return Message(role, (check_unicode(text),))


def _parse_content_part(part: Any, role: Role, inline_images: list[Any]) -> str:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else convert_to_text(part, "content")
    # In Parquet every part has every key, with null for those of other types.
    source = unwrap_image_record(part)
    part_type = part.get("type") or ("image" if source else "video" if part.get("video") else "text")
    if part_type == "text":
        if part.get("text") is None:
            raise ValueError('content of type "text" has no "text"')
        return _parse_content_part(part["text"], role, inline_images)
    if part_type not in ("image", "image_url"):
        raise ValueError(f"content of type {part_type!r} is not supported; expected text or image")
    if role != "user":
        raise ValueError(f"only a user message can have an image, but the role is {role!r}")
    if source:
        inline_images.append(source)
    return IMAGE_PLACEHOLDER
