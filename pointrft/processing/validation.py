"""Finds every row that cannot be trained on, before any weights are loaded. Nothing is truncated."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pointrft.data.images import ImageInput, verify_image
from pointrft.data.readers import ReadResult
from pointrft.data.records import Example, Prompt
from pointrft.distributed.context import DistributedContext
from pointrft.grounding.frames import get_box_center
from pointrft.utils.errors import PointRftError, raise_if_errors

from .chat import ChatRenderer

# No token is longer than this, so longer text is known to exceed a limit without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 256


class TokenLimits(NamedTuple):
    prompt: int
    response: int


class RowValidation(NamedTuple):
    problem: str | None = None  # names the file and the row
    prompt_tokens: int = 0
    image_tokens: int = 0
    response_tokens: int = 0


class ValidatedRows(NamedTuple):
    examples: list[Example]  # the valid rows
    sizes: list[RowValidation]  # one for each valid row
    problems: list[str]  # one for each invalid row

    def raise_if_invalid(self, subject: str, skip_option: str | None) -> None:
        """Raises if no row is valid, or if any is invalid and the user has yet to set `skip_option`."""
        if not self.examples:
            raise_if_errors(subject, self.problems)
        if skip_option:
            raise_if_errors(f"{subject} ({skip_option} leaves bad rows out)", self.problems)

    def get_max_sequence_length(self, limits: TokenLimits) -> int:
        """The maximum length of one prompt plus one response, in tokens."""
        return max(
            (row.prompt_tokens + (row.response_tokens or limits.response) for row in self.sizes), default=0
        )


def get_rank_shard(examples: Sequence[Example], distributed: DistributedContext) -> Sequence[Example]:
    """This rank's contiguous slice of `examples`."""
    start, stop = (
        len(examples) * rank // distributed.world_size for rank in (distributed.rank, distributed.rank + 1)
    )
    return examples[start:stop]


def validate_rows_distributed(
    rows: ReadResult,
    renderer: ChatRenderer,
    limits: TokenLimits,
    supervised: bool,
    distributed: DistributedContext,
    needs_answer: bool = True,
) -> ValidatedRows:
    """Collective. Each rank validates one shard of the rows."""
    local_results = validate_rows(
        get_rank_shard(rows.examples, distributed), renderer, limits, supervised, needs_answer
    )
    shards = distributed.all_gather_object(local_results)
    return partition_valid_rows(rows, [result for shard in shards for result in shard])


def partition_valid_rows(rows: ReadResult, results: Sequence[RowValidation]) -> ValidatedRows:
    return ValidatedRows(
        [example for example, result in zip(rows.examples, results, strict=True) if not result.problem],
        [result for result in results if not result.problem],
        rows.problems + [result.problem for result in results if result.problem],
    )


def validate_rows(
    examples: Iterable[Example],
    renderer: ChatRenderer,
    limits: TokenLimits,
    supervised: bool,
    needs_answer: bool = True,
) -> list[RowValidation]:
    """Supervised rows need a response. Other rows need a text answer if `needs_answer` is set."""
    image_inputs: dict[Path, ImageInput] = {}
    verified_paths: set[Path] = set()

    def measure_row(example: Example) -> RowValidation:
        if supervised and not example.response:
            raise PointRftError('"response" is missing or empty')
        if not supervised and needs_answer:
            _check_answer(example)
        prompt = render_validated_prompt(example, renderer, limits.prompt, image_inputs)
        for path in set(example.images) - verified_paths:
            verify_image(path)
            verified_paths.add(path)
        _check_regions(example, prompt)
        length = 0
        if supervised:
            _check_character_count("response", len(example.response), limits.response)
            if (length := len(renderer.render_target(example, prompt).token_ids)) > limits.response:
                raise PointRftError(
                    f"the response has {length} tokens; raise data.max_response_tokens ({limits.response})"
                )
        return RowValidation(None, len(prompt.token_ids), prompt.image_tokens, length)

    def validate_row(example: Example) -> RowValidation:
        try:
            return measure_row(example)
        except PointRftError as error:
            return RowValidation(f"{example.source}: {error}")

    return list(map(validate_row, examples))


def render_validated_prompt(
    example: Example, renderer: ChatRenderer, max_tokens: int, image_inputs: dict[Path, ImageInput]
) -> Prompt:
    _check_character_count("prompt", sum(len(message.text) for message in example.get_messages()), max_tokens)
    prompt = renderer.render_prompt(example, image_inputs)
    if len(prompt.token_ids) > max_tokens:
        raise PointRftError(
            f"the prompt has {len(prompt.token_ids)} tokens, {prompt.image_tokens} of them for images; "
            f"raise data.max_prompt_tokens ({max_tokens}) or lower prompt.max_pixels"
        )
    return prompt


def _check_answer(example: Example) -> None:
    if example.answer:
        return
    if example.label is None:
        raise PointRftError(
            '"answer" is missing or empty (with reward.accuracy=0, a custom reward needs none)'
        )
    raise PointRftError(
        '"answer" is structured, so only a custom reward can use it (set reward.accuracy=0); '
        "write several correct answers as a list of strings"
    )


def _check_regions(example: Example, prompt: Prompt) -> None:
    if example.regions and not prompt.images:
        raise PointRftError("the row has regions but no image")
    for region in example.regions:
        if not (size := prompt.images[0].raw_size).contains(get_box_center(region)):
            values = ", ".join(f"{value:g}" for value in region)
            raise PointRftError(f"the region [{values}] is outside the {size.width}×{size.height} image")


def _check_character_count(part: str, character_count: int, max_tokens: int) -> None:
    if character_count > max_tokens * _MAX_CHARACTERS_PER_TOKEN:
        raise PointRftError(
            f"the {part} has {character_count} characters, far over data.max_{part}_tokens ({max_tokens})"
        )
