"""The records that data flows through."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pointrft.grounding.frames import Box as Box

if TYPE_CHECKING:
    from .images import ImageInput

Role = Literal["system", "user", "assistant"]


class Message(NamedTuple):
    role: Role
    content: tuple[str | int, ...]  # text, and indices into `Example.images`

    @property
    def text(self) -> str:
        return "".join(part for part in self.content if isinstance(part, str))


@dataclass(frozen=True, slots=True)
class Example:
    source: str  # file and row, for error messages
    images: tuple[Path, ...]  # in the order in which the prompt shows them
    question: str  # the text of the last user turn
    answer: str = ""  # empty if the label is absent or structured
    response: str = ""  # the SFT target, with coordinates in raw pixels of the first image
    regions: tuple[Box, ...] = ()  # ground-truth evidence, in raw pixels of the first image
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)  # the row's other columns
    id: str = ""  # unique in its data set, and independent of the data set's location
    part: str = ""  # the sub-split
    choices: tuple[str, ...] = ()  # if any, the question lists them and `answer` is a letter
    unit: str = ""
    # The prompt, ending with a user turn. Empty if it is one turn of `images` followed by `question`.
    messages: tuple[Message, ...] = ()
    is_conversation: bool = False  # the row has its own messages, so the default instruction is not appended
    other_answers: tuple[str, ...] = ()  # also correct
    label: Any = field(default=None, hash=False)  # the label cell as stored, which may be structured
    dataset: str = ""  # the published data set's name, if the row has its layout
    set_name: str = ""  # the entry of `data.train` or `data.val` that holds the row

    @property
    def answers(self) -> tuple[str, ...]:
        """Every correct answer."""
        return (self.answer, *self.other_answers) if self.answer else ()

    @property
    def ground_truth(self) -> Any:
        """The label that a custom reward compares with."""
        return self.answer if self.label is None else self.label

    def get_messages(self) -> tuple[Message, ...]:
        return self.messages or (Message("user", (*range(len(self.images)), self.question)),)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]  # with one image pad per image token
    images: tuple["ImageInput", ...] = ()
    image_offsets: tuple[int, ...] = ()  # index of each image's first pad in `token_ids`
    # Ascending indices into `token_ids` that SFT trains on too: a conversation's earlier assistant turns.
    target_indices: tuple[int, ...] = ()

    @property
    def image_tokens(self) -> int:
        return sum(image.num_tokens for image in self.images)


@dataclass(frozen=True)
class Response:
    token_ids: list[int]  # ends with a stop token, unless the length limit came first
    logprobs: list[float] | None = None  # under the inference engine that sampled it


@dataclass(frozen=True)
class Group:
    """A prompt with its sampled responses and their rewards, or with one SFT target and no reward."""

    prompt: Prompt
    responses: tuple[Response, ...]
    rewards: tuple[float, ...] = ()
    origin: int = 0  # rank of the inference engine that sampled it
