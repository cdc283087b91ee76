"""Examples to token ids and back. One class owns the chat template, the SFT target and decoding."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from pointrft.data.images import ImageInput, open_image_input
from pointrft.data.records import Example, Message, Prompt, Response
from pointrft.grounding.frames import Box, Coordinates, Point
from pointrft.grounding.syntax import Tag
from pointrft.utils.errors import PointRftError

from .export_template import strip_export_preamble
from .style import PromptStyle
from .targets import convert_target, remove_prefill

_IMAGE_PAD, _TURN_START = "<|image_pad|>", "<|im_start|>"
_VISION_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", _IMAGE_PAD, "<|video_pad|>")
_STOP_TOKENS = ("<|im_end|>", "<|endoftext|>")
# Only the template may produce these ids. In a row's text they are encoded as ordinary characters.
_CONTROL_TOKENS = (_TURN_START, *_STOP_TOKENS, *_VISION_TOKENS)
_CONTROL_TOKEN = re.compile(f"({'|'.join(map(re.escape, _CONTROL_TOKENS))})")
_ASSISTANT_HEADER = "assistant\n"
# The template is rendered with numbered slots, which are filled after it is split at its control tokens.
_SLOT = re.compile("\0([0-9]+)\0")
_UNSAFE_IN_TEMPLATE = re.compile(f"{_CONTROL_TOKEN.pattern}|\0")
_OPEN_THINK = re.compile(r"<think>\s*\Z")
_CACHE_SIZE = 256


class ChatRenderer:
    def __init__(self, tokenizer: Any, chat_template: str, style: PromptStyle, pixels_per_token: int) -> None:
        self.style = style
        self._tokenizer = tokenizer
        self.chat_template = strip_export_preamble(chat_template)
        self._pixels_per_token = pixels_per_token
        self._text_tokenizer, self._control_ids = _create_text_tokenizer(tokenizer)
        self.stop_token_ids = tuple(self._control_ids[name] for name in _STOP_TOKENS)
        self.banned_token_ids = tuple(self._control_ids[name] for name in _VISION_TOKENS)
        self._render_segments = functools.lru_cache(_CACHE_SIZE)(self._apply_template)
        self._encode_constant = functools.lru_cache(_CACHE_SIZE)(self._encode_text)
        generation_prompt = self._render_segments((Message("user", (0, _format_slot(0))),))[-1]
        # The start of the response that the template writes itself: an open `<think>`, or nothing.
        self.prefill = match[0] if (match := _OPEN_THINK.search(generation_prompt)) else ""

    def render_prompts(self, examples: Sequence[Example]) -> list[Prompt]:
        """Prompts that show the same file share one ImageInput."""
        image_inputs: dict[Path, ImageInput] = {}
        return [self.render_prompt(example, image_inputs) for example in examples]

    def render_prompt(self, example: Example, image_inputs: dict[Path, ImageInput]) -> Prompt:
        """`image_inputs` caches the ImageInput of each path."""
        for path in example.images:
            if path not in image_inputs:
                image_inputs[path] = open_image_input(
                    path, self._pixels_per_token, self.style.min_pixels, self.style.max_pixels
                )
        images = tuple(image_inputs[path] for path in example.images)
        messages, slot_texts = self._build_slotted_messages(example, images)
        segments = self._render_segments(messages)
        token_ids: list[int] = []
        image_offsets: list[int] = []
        target_indices: list[int] = []
        for index, segment in enumerate(segments):
            if segment == _IMAGE_PAD:
                image_offsets.append(len(token_ids))
                token_ids += [self._control_ids[segment]] * images[len(image_offsets) - 1].num_tokens
            elif segment in self._control_ids:
                token_ids.append(self._control_ids[segment])
            elif segment.startswith(_ASSISTANT_HEADER) and _is_complete_turn(segments, index):
                encoding = self._text_tokenizer.encode(
                    _fill_slots(segment, slot_texts), add_special_tokens=False
                )
                header_length = sum(start < len(_ASSISTANT_HEADER) for start, _ in encoding.offsets)
                # The turn's end token, which is the next segment, is trained too.
                target_indices += range(len(token_ids) + header_length, len(token_ids) + len(encoding) + 1)
                token_ids += encoding.ids
            elif "\0" in segment:
                token_ids += self._encode_text(_fill_slots(segment, slot_texts))
            else:
                token_ids += self._encode_constant(segment)
        return Prompt(token_ids, images, tuple(image_offsets), tuple(target_indices))

    def render_target(self, example: Example, prompt: Prompt) -> Response:
        """The row's response in the model's syntax and frame, with the end token."""
        text = remove_prefill(self._convert_target(example.response, prompt.images), self.prefill)
        return Response([*self._encode_text(text), self.stop_token_ids[0]])

    def build_banned_mask(self, vocab_size: int, device: torch.device) -> Tensor:
        """(vocab_size,) bool: tokens that are never sampled, and that the loss excludes from its softmax."""
        mask = torch.zeros(vocab_size, dtype=torch.bool)
        mask[list(self.banned_token_ids)] = True
        return mask.to(device)

    def get_coordinates(self, prompt: Prompt) -> Coordinates:
        """Points and boxes refer to a prompt's first image."""
        return self._get_image_coordinates(prompt.images[0])

    def convert_tags_to_raw(self, tags: Sequence[Tag], prompt: Prompt) -> tuple[Tag, ...]:
        """A model's tags in raw pixels. Empty if the prompt has no image."""
        if not prompt.images:
            return ()
        return tuple(
            Tag(tuple(map(self.get_coordinates(prompt).to_raw, tag.points)), tag.label) for tag in tags
        )

    def convert_boxes_to_raw(self, boxes: Sequence[Box], prompt: Prompt) -> tuple[Box, ...]:
        """A model's boxes in raw pixels. Empty if the prompt has no image."""
        if not prompt.images:
            return ()
        to_raw = self.get_coordinates(prompt).to_raw
        return tuple((*to_raw(Point(x0, y0)), *to_raw(Point(x1, y1))) for x0, y0, x1, y1 in boxes)

    def decode(self, response: Response) -> str:
        """The prefill and the text, without the stop token. An id past the vocabulary decodes to nothing."""
        token_ids = response.token_ids
        if token_ids[-1] in self.stop_token_ids:
            token_ids = token_ids[:-1]
        return self.prefill + str(self._text_tokenizer.decode(token_ids, skip_special_tokens=False))

    def _get_image_coordinates(self, image: ImageInput) -> Coordinates:
        return Coordinates(self.style.frame, image.raw_size, image.size)

    def _convert_target(self, text: str, images: Sequence[ImageInput]) -> str:
        return convert_target(
            text, self.style.syntax, self._get_image_coordinates(images[0]) if images else None
        )

    def _encode_text(self, text: str) -> list[int]:
        token_ids: list[int] = self._text_tokenizer.encode(text, add_special_tokens=False).ids
        return token_ids

    def _build_slotted_messages(
        self, example: Example, images: Sequence[ImageInput]
    ) -> tuple[tuple[Message, ...], list[str]]:
        """The styled messages with slots in place of text, and each slot's text."""
        messages = list(example.get_messages())
        if self.style.system and messages[0].role != "system":
            messages.insert(0, Message("system", (self.style.system,)))
        if instruction := self.style.get_instruction(example):
            messages[-1] = Message("user", (*messages[-1].content, f" {instruction}"))
        slot_texts: list[str] = []

        def create_slot(text: str) -> str:
            slot_texts.append(text)
            return _format_slot(len(slot_texts) - 1)

        def replace_text(message: Message) -> Message:
            if message.role == "assistant":
                # A reasoning model's template drops the thinking of earlier turns, so it must see the text.
                text = self._convert_target(message.text, images)
                return Message("assistant", (_UNSAFE_IN_TEMPLATE.sub(lambda m: create_slot(m[0]), text),))
            content = (create_slot(part) if isinstance(part, str) else part for part in message.content)
            return Message(message.role, tuple(content))

        return tuple(map(replace_text, messages)), slot_texts

    def _apply_template(self, messages: tuple[Message, ...]) -> list[str]:
        """The rendered chat, split into control tokens and the text between them."""
        conversation = [
            {"role": message.role, "content": list(map(_format_content_part, message.content))}
            for message in messages
        ]
        image_count = sum(isinstance(part, int) for message in messages for part in message.content)
        slots = [slot for m in messages if m.role != "assistant" for slot in _SLOT.finditer(m.text)]
        try:
            chat = self._tokenizer.apply_chat_template(
                conversation, chat_template=self.chat_template, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"it raised {error!r}"
        else:
            if chat.count(_IMAGE_PAD) == image_count and all(slot[0] in chat for slot in slots):
                return list(filter(None, _CONTROL_TOKEN.split(chat)))
            cause = "it drops images or text"
        raise PointRftError(
            f"the model's chat template cannot render messages with images ({cause}). If it is a text-only "
            "template, replace it with the chat_template.json or chat_template.jinja of the base "
            "vision-language model"
        )


def _create_text_tokenizer(tokenizer: Any) -> tuple[Tokenizer, dict[str, int]]:
    """A copy that encodes control tokens as text but keeps the ids of other markers, and the control ids."""
    # Only the added tokens are decoded: the vocabulary that follows them is megabytes of JSON.
    head, key, tail = tokenizer.backend_tokenizer.to_str().partition('"added_tokens":')
    added_tokens, end = json.JSONDecoder().raw_decode(tail)
    control_ids = {}
    for token in added_tokens:
        token["special"] = token["content"] in _CONTROL_TOKENS
        if token["special"]:
            control_ids[token["content"]] = token["id"]
    if missing := [name for name in _CONTROL_TOKENS if name not in control_ids]:
        raise PointRftError(f"the model's tokenizer lacks the special token {missing[0]}")
    text_tokenizer = Tokenizer.from_str(head + key + json.dumps(added_tokens) + tail[end:])
    text_tokenizer.encode_special_tokens = True
    text_tokenizer.no_truncation()
    text_tokenizer.no_padding()
    return text_tokenizer, control_ids


def _format_content_part(part: str | int) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _format_slot(index: int) -> str:
    return f"\0{index}\0"


def _fill_slots(segment: str, slot_texts: Sequence[str]) -> str:
    return _SLOT.sub(lambda match: slot_texts[int(match[1])], segment)


def _is_complete_turn(segments: Sequence[str], index: int) -> bool:
    return segments[index - 1] == _TURN_START and index + 1 < len(segments)
