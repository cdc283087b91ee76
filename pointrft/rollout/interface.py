"""What training and evaluation need from an inference engine."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch

from pointrft.data.records import Prompt, Response
from pointrft.model.buckets import Bucket

from .history import ResponseHistory


class Request(NamedTuple):
    prompt: Prompt
    max_tokens: tuple[int, ...]  # one entry per sample
    seed: tuple[int, ...] = (0,)


class EngineLimits(NamedTuple):
    """The resources that the memory plan gives an engine."""

    dtype: torch.dtype
    cache_tokens: int  # the capacity of the KV cache
    max_num_batched_tokens: int  # in one prefill pass
    max_model_len: int  # of one prompt and one response
    max_num_seqs: int  # decoded at once


class DecodeStats(NamedTuple):
    """Counts for one `generate` call. A response's first token comes from the prefill and is not counted."""

    decode_steps: int = 0  # forward passes after the prefills
    sequence_steps: int = 0  # running sequences, summed over those passes
    decoded_tokens: int = 0


class InferenceEngine(Protocol):
    """Used in cycles: `update_weights`, any number of `generate` calls, `release_memory`."""

    decode_stats: DecodeStats  # of the last `generate` call

    def update_weights(self, buckets: Iterable[Bucket]) -> None:
        """Takes all of the model's weights."""

    def set_history(self, history: ResponseHistory) -> None:
        """Later `generate` calls draft from the present contents of `history`. Call it after each change."""

    def generate(self, requests: Sequence[Request], temperature: float) -> list[list[Response]]:
        """Samples from the whole softmax but for the banned tokens. A temperature of 0 is greedy."""

    def release_memory(self) -> None:
        """Frees the weights and the KV cache."""

    def close(self) -> None:
        """Ends any process that the engine started."""
