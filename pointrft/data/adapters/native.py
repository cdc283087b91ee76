"""Users' own rows: our columns, and those of EasyR1, verl, TRL, LLaMA-Factory, ms-swift and imagefolder."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

from pointrft.data.cells import (
    check_unicode,
    convert_to_text,
    decode_literal,
    find_cell,
    find_key,
    get_other_columns,
    is_empty,
    parse_boxes,
    parse_images,
    parse_list,
    parse_text,
    replace_decimals,
)
from pointrft.data.image_values import is_url
from pointrft.data.records import Example, Message
from pointrft.data.tables import DELIMITED_SUFFIXES, Row

from .common import IMAGE_PLACEHOLDER, NATIVE_COLUMNS, RowContext
from .conversations import Conversation, get_turns, parse_conversation
from .labels import extract_final_answer, parse_answers
from .media import IMAGE_KEY, holds_image

_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "prompt")
# Reward functions of other trainers read the label and the question under their own names, so those stay.
_CONSUMED_COLUMNS = frozenset((*NATIVE_COLUMNS, *_CONVERSATION_COLUMNS))
# Without a column mapping, the first of these that is not empty is used.
_COLUMN_ALIASES = {
    "question": ("question", "problem", "prompt", "query"),
    "answer": ("reward_model.ground_truth", "answer", "answers", "ground_truth", "solution", "label"),
    "response": ("response", "completion"),
    "regions": ("regions",),
    "system": ("system", "system_prompt"),
}
_NUMBERED_IMAGE_KEY = re.compile(r"(?:image|img)[ _-]?([0-9]{1,3})", re.IGNORECASE)
_FILE_NAME_KEY = re.compile(r"file[ _-]?(name|path)s?", re.IGNORECASE)


class _KeyClasses(NamedTuple):
    aliases: dict[str, list[str]]  # the entries of `_COLUMN_ALIASES` that the row has
    conversations: list[str]
    images: list[str]
    image_like: list[str]  # used as the image column if the value is an image
    numbered_images: list[str]


def parse_native_row(row: Row, context: RowContext) -> list[Example]:
    is_delimited = context.file.suffix.lower() in DELIMITED_SUFFIXES
    if is_delimited:
        row = {key: cell.strip() for key, cell in row.items()}
    key_classes = _classify_keys(tuple(row))
    names, cells = _select_cells(row, key_classes, context)
    conversation = _parse_prompt(row, names["question"], cells)
    messages, response = conversation.messages, _parse_response(cells["response"], names["response"])
    is_conversation = get_turns(cells["question"]) is not None or len(messages) > 2
    reply = messages.pop().text if messages[-1].role == "assistant" else ""
    if not messages or messages[-1].role != "user":
        raise ValueError("a conversation must end with a user message, or with one and its reply")

    label = _decode_label(cells["answer"]) if is_delimited else cells["answer"]
    answers = parse_answers(label)
    if names["answer"] == "solution":
        answers = tuple(map(extract_final_answer, answers))
    elif label is None and is_conversation:
        answers = (extract_final_answer(response or reply),)

    image_keys, images = _parse_image_columns(row, key_classes, context)
    # TRL's rows may name each image twice, in the content and in a column.
    if conversation.inline_images and len(images) != sum(m.text.count(IMAGE_PLACEHOLDER) for m in messages):
        if images:
            raise ValueError(f'has images both in its messages and in "{image_keys[0]}"; give them one way')
        images = parse_images(
            {"content": conversation.inline_images}, "content", context.get_image_directory()
        )
    used_keys = [
        find_key(row, name)
        for column, name in names.items()
        if name in _CONSUMED_COLUMNS and (cells[column] is not None or name in row)
    ]
    example = Example(
        context.source,
        images,
        messages[-1].text,
        answers[0] if answers else "",
        response or reply,
        parse_boxes({names["regions"]: cells["regions"]}, names["regions"]),
        get_other_columns(row, [*image_keys, *used_keys]),
        context.row_id,
        messages=tuple(messages) if is_conversation or len(messages) > 1 else (),
        is_conversation=is_conversation,
        other_answers=answers[1:],
        label=replace_decimals(label),
    )
    return [example]


@functools.lru_cache(maxsize=64)
def _classify_keys(keys: tuple[str, ...]) -> _KeyClasses:
    """Most rows of a file have the same keys, so this is cached."""
    names = {key.strip().casefold() for key in keys}
    numbers = {key: int(match[1]) for key in keys if (match := _NUMBERED_IMAGE_KEY.fullmatch(key))}
    return _KeyClasses(
        {
            column: [name for name in aliases if name.partition(".")[0] in names]
            for column, aliases in _COLUMN_ALIASES.items()
        },
        [name for name in _CONVERSATION_COLUMNS if name in names],
        [key for key in keys if key.strip().casefold() in ("image", "images")],
        [key for key in keys if IMAGE_KEY.fullmatch(key) or _FILE_NAME_KEY.fullmatch(key)],
        sorted(numbers, key=numbers.__getitem__),
    )


def _select_cells(
    row: Row, key_classes: _KeyClasses, context: RowContext
) -> tuple[dict[str, str], dict[str, Any]]:
    """For each key of `_COLUMN_ALIASES`, the name of the column that is used and its value or None."""
    names, cells = {}, dict.fromkeys(_COLUMN_ALIASES)
    for column, candidates in key_classes.aliases.items():
        if column in context.column_mapping:
            candidates = [context.column_mapping[column]]
        elif column == "question":
            chats = [name for name in key_classes.conversations if get_turns(find_cell(row, name)[1])]
            candidates = chats or candidates
        names[column] = candidates[0] if candidates else column
        for name in candidates:
            if not is_empty(value := find_cell(row, name)[1]):
                names[column], cells[column] = name, value
                break
    return names, cells


def _parse_prompt(row: Row, question_name: str, cells: dict[str, Any]) -> Conversation:
    if turns := get_turns(cells["question"]):
        conversation = parse_conversation(turns)
    else:
        if cells["question"] is None:
            parse_text(row, question_name)  # raises, and suggests a similar column
        history = [
            {"role": role, "content": text}
            for pair in parse_list(row, "history")
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        conversation = parse_conversation(history)
        conversation.messages.append(Message("user", (convert_to_text(cells["question"], question_name),)))
    if cells["system"] is not None and conversation.messages[0].role != "system":
        conversation.messages.insert(0, Message("system", (convert_to_text(cells["system"], "system"),)))
    return conversation


def _parse_response(value: Any, name: str) -> str:
    if isinstance(value, str):
        return check_unicode(value)
    if not (turns := get_turns(value)):
        return convert_to_text(value, name)
    messages = parse_conversation(turns).messages
    if [message.role for message in messages] != ["assistant"]:
        raise ValueError(f'"{name}" must be text or one assistant message')
    return messages[0].text


def _decode_label(cell: Any) -> Any:
    """In a CSV file, `["a", "b"]` and `[5]` are lists, while the interval `[1, 2]` stays text."""
    value = decode_literal(cell)
    is_list = isinstance(value, list) and (len(value) == 1 or any(isinstance(item, str) for item in value))
    return value if is_list else cell


def _parse_image_columns(
    row: Row, key_classes: _KeyClasses, context: RowContext
) -> tuple[list[str], tuple[Path, ...]]:
    """The keys of the image columns, and their images: the main column's, then `image_1`, `image_2`, ..."""
    directory = context.get_image_directory()
    if name := context.column_mapping.get("image"):
        keys, cells = [find_key(row, name) or name], {name: find_cell(row, name)[1]}
    else:
        keys = key_classes.images
        cells = {key: row[key] for key in keys if not is_empty(row[key])}
        if not cells:
            candidates = {
                key: row[key]
                for key in key_classes.image_like
                if not is_url(row[key]) and holds_image(row[key], directory)
            }
            # With several candidates none is read, and `check_media` asks the user to choose.
            if len(candidates) == 1:
                keys, cells = [*keys, *candidates], candidates
    images, *alternatives = [parse_images(cells, key, directory) for key in cells] or [()]
    if any(other != images for other in alternatives):
        raise ValueError(f'"{keys[0]}" and "{keys[1]}" hold different images; name one as the image column')
    for key in key_classes.numbered_images:
        if key not in keys:
            keys, images = [*keys, key], images + parse_images(row, key, directory)
    return keys, images
