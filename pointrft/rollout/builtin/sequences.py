"""The state of every sequence of one `generate` call, as arrays, so that a step needs no Python loop."""

import itertools
from collections.abc import Sequence

import numpy as np

from pointrft.data.records import Response
from pointrft.rollout.interface import Request


class SequenceTable:
    """A group is one request. Its sequences have consecutive ids."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        sample_counts = [len(request.max_tokens) for request in requests]
        self._group_offsets = [0, *itertools.accumulate(sample_counts)]
        self.group_ids = np.repeat(np.arange(len(requests), dtype=np.int32), sample_counts)
        self.max_tokens = np.array([limit for request in requests for limit in request.max_tokens], np.int32)
        self.prompt_lengths = np.array([len(request.prompt.token_ids) for request in requests], np.int32)
        self.next_positions = np.zeros(len(requests), np.int32)  # of the token after each prompt
        self.lengths = np.zeros(len(self.group_ids), np.int32)
        shape = (len(self.group_ids), self.max_tokens.max())
        self.token_ids = np.zeros(shape, np.int32)
        self.logprobs = np.zeros(shape, np.float32)
        # Token t of a response is drawn with uniforms[t], which depends only on the seed, the sample and t.
        self.uniforms = np.zeros(shape, np.float64)

    def get_sequence_ids(self, group_id: int) -> range:
        return range(self._group_offsets[group_id], self._group_offsets[group_id + 1])

    def draw_uniforms(self, group_id: int) -> None:
        for sample_index, sequence_id in enumerate(self.get_sequence_ids(group_id)):
            generator = np.random.default_rng([*self.requests[group_id].seed, sample_index])
            generator.random(out=self.uniforms[sequence_id, : self.max_tokens[sequence_id]])

    def build_responses(self) -> list[list[Response]]:
        responses = [
            Response(self.token_ids[index, :length].tolist(), self.logprobs[index, :length].tolist())
            for index, length in enumerate(self.lengths)
        ]
        return [responses[start:end] for start, end in itertools.pairwise(self._group_offsets)]
