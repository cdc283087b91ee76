"""Converts one example to an output row, with requests to the reasoner and the pointer."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pointrft.data.records import Example, Message
from pointrft.data.serialization import serialize_example
from pointrft.data.tables import Row
from pointrft.grounding.response import parse_response
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.utils.errors import PointRftError
from pointrft.utils.openai_client import Endpoint, RequestFailedError, TokenUsage

from .pointer import EncodedImage, Pointer, encode_image
from .reasoner import Reasoner, has_checkable_label
from .rejection import RETRYABLE_REASONS, RejectionReason, RowRejectedError
from .settings import AnnotateSettings
from .trace import format_response


class Annotation(NamedTuple):
    row: Row  # without `id`, `image` and the source; a rejected row has a `reason`
    image_count: int  # the row uses this many of the example's images


class Annotator:
    def __init__(self, settings: AnnotateSettings) -> None:
        self._settings, limits = settings, (settings.timeout, settings.retries)
        self.endpoints = {
            "reasoner": Endpoint("reasoner", settings.reasoner_url, settings.reasoner_model, *limits),
            "pointer": Endpoint("pointer", settings.pointer_url, settings.pointer_model, *limits),
        }
        self.matcher = AnswerMatcher(settings.rule)
        self._reasoner = Reasoner(self.endpoints["reasoner"], self.matcher, settings.max_tokens)
        self._pointer = Pointer(self.endpoints["pointer"], settings.style, settings.max_tokens)

    async def annotate_example(self, example: Example) -> Annotation:
        usage, counts = {role: TokenUsage() for role in self.endpoints}, Counter[str]()
        try:
            try:
                row, image_count = await self._annotate_turns(example, usage, counts)
            except RequestFailedError as error:
                raise RowRejectedError(RejectionReason.NO_REPLY, str(error)) from None
        except RowRejectedError as error:
            rejection = {"reason": error.reason, "detail": error.detail, "reply": error.reply}
            row, image_count = serialize_example(example) | rejection, len(example.images)
            counts.clear()
        counts["request_retries"] = sum(role_usage.retries for role_usage in usage.values())
        for role, role_usage in usage.items():
            counts[f"{role}_requests"] = role_usage.requests
            counts[f"{role}_input_tokens"] = role_usage.input_tokens
            counts[f"{role}_output_tokens"] = role_usage.output_tokens
        return Annotation(row | {"labels": self._settings.provenance, "counts": counts}, image_count)

    async def close(self) -> None:
        for endpoint in self.endpoints.values():
            await endpoint.close()

    async def _annotate_turns(
        self, example: Example, usage: Mapping[str, TokenUsage], counts: Counter[str]
    ) -> Annotation:
        """SFT trains on every assistant turn, so each is rewritten. A rejected turn ends the conversation."""
        images = await asyncio.to_thread(self._encode_images, example)
        turns = list(_split_turns(example))
        annotations, responses, dropped_targets = list[Annotation](), list[str](), list[str]()
        for turn in turns:
            turn_images = images[: len(turn.images)]
            try:
                row = await self._annotate_turn(turn, turn_images, usage, counts)
            except RowRejectedError as error:
                if not annotations or error.reason in RETRYABLE_REASONS:
                    raise
                counts["dropped_turns"] = len(turns) - len(annotations)
                break
            dropped_targets += row["dropped"]
            prompt = serialize_example(_replace_assistant_turns(turn, responses))
            annotations.append(Annotation(prompt | row | {"dropped": dropped_targets}, len(turn_images)))
            responses.append(row["response"])
        return annotations[-1]

    async def _annotate_turn(
        self,
        turn: Example,
        images: Sequence[EncodedImage],
        usage: Mapping[str, TokenUsage],
        counts: Counter[str],
    ) -> Row:
        if not images:
            raise RowRejectedError(RejectionReason.NO_IMAGE, "the question has no image to point at")
        image_urls = [image.data_url for image in images]
        trace = await self._reasoner.request_trace(turn, image_urls, usage["reasoner"])
        results = {
            target: await self._pointer.locate_target(target, images[0], usage["pointer"])
            for target in trace.targets
        }
        target_points = {target: result.points for target, result in results.items() if result.points}
        counts.update(
            steps=len(trace.steps),
            points=sum(len(target_points.get(target, ())) for step in trace.steps for target in step.targets),
            targets=len(results),
            dropped_targets=len(results) - len(target_points),
            count_retries=sum(result.retry_count for result in results.values()),
        )
        return {
            **({} if has_checkable_label(turn) else {"answer": trace.answer}),
            "response": format_response(trace, target_points),
            "answer_checked": has_checkable_label(turn),
            "dropped": [target.description for target in results if target not in target_points],
        }

    def _encode_images(self, example: Example) -> list[EncodedImage]:
        settings = self._settings
        try:
            return [encode_image(path, settings.style, settings.max_pixels) for path in example.images]
        except PointRftError as error:
            raise RowRejectedError(RejectionReason.UNREADABLE_IMAGE, str(error)) from None


def _split_turns(example: Example) -> Iterator[Example]:
    """Yields an example for each assistant turn, with the messages and images before it."""
    for index, message in enumerate(example.messages):
        if message.role == "assistant":
            prompt = example.messages[:index]
            image_count = sum(isinstance(part, int) for earlier in prompt for part in earlier.content)
            yield _simplify_conversation(
                Example(
                    example.source,
                    example.images[:image_count],
                    prompt[-1].text.strip(),
                    _get_reference(message.text),
                    messages=prompt,
                    is_conversation=True,
                )
            )
    has_label = example.answer or example.label is not None
    yield _simplify_conversation(
        example if has_label else replace(example, answer=_get_reference(example.response))
    )


def _get_reference(response: str) -> str:
    return parse_response(response).answer or response.strip()


def _simplify_conversation(example: Example) -> Example:
    """Converts a single question to a plain row, to which training appends the instruction to point."""
    if [message.role for message in example.messages] not in (["user"], ["system", "user"]):
        return example
    *system, user = example.messages
    has_images_first = user.content[: len(example.images)] == tuple(range(len(example.images)))
    messages = () if has_images_first and not system else example.messages
    return replace(example, messages=messages, is_conversation=False)


def _replace_assistant_turns(example: Example, responses: Sequence[str]) -> Example:
    remaining = iter(responses)
    messages = (
        Message("assistant", (next(remaining),)) if message.role == "assistant" else message
        for message in example.messages
    )
    return replace(example, messages=tuple(messages))
