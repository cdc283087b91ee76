"""Replays logged responses through the built-in engine: the logged token replaces the sampled one.

A random model writes nothing that can be drafted. The drafter sees a logged token only once it is emitted.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoTokenizer

from pointrft.data.records import Prompt
from pointrft.grounding.syntax import Syntax
from pointrft.processing.style import get_default_instruction
from pointrft.rollout.builtin.model_runner import DecodeBatch, FloatArray, ModelRunner
from pointrft.utils.errors import PointRftError
from pointrft.utils.json_files import read_jsonl
from pointrft_kernels.decode_plan import IntArray

from .workload import Workload

BATCH_SIZE = 35
MAX_RESPONSE_TOKENS = 2048
# No tokenizer has this id.
STOP_TOKEN_ID = 1 << 30


class Trace(NamedTuple):
    question: list[int]
    response: list[int]  # ends with STOP_TOKEN_ID, unless it has MAX_RESPONSE_TOKENS tokens


def load_traces(workload: Workload) -> tuple[list[Trace], list[int]]:
    """Returns the traces, and the token ids of the instruction that follows each question."""
    if workload.traces_file is None or workload.tokenizer_directory is None:
        raise PointRftError("this benchmark needs --traces and --tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(workload.tokenizer_directory)
    rows = read_jsonl(workload.traces_file)
    if len(rows) < BATCH_SIZE * workload.trace_batch_count:
        raise PointRftError(
            f"{workload.traces_file} has fewer than {workload.trace_batch_count} batches of 35 rows"
        )
    questions, responses = (
        tokenizer([row[key] for row in rows]).input_ids for key in ("question", "response")
    )
    traces = [
        Trace(question, [*response, STOP_TOKEN_ID][:MAX_RESPONSE_TOKENS])
        for question, response in zip(questions, responses, strict=True)
    ]
    return traces, tokenizer(f" {get_default_instruction(Syntax.XML)}").input_ids


class ReplayRunner:
    """Stands in for a ModelRunner. With one, it also runs every forward pass and the sampler."""

    def __init__(self, runner: ModelRunner | None = None, vocab_size: int = 1) -> None:
        self._runner, self._vocab_size = runner, vocab_size
        self.cache = runner.cache if runner else torch.empty(1, 2, 1, 1 << 14, 64, 1, device="meta")

    def load_traces(self, traces: Sequence[Trace]) -> ModelRunner:
        """Sequence i of the next `generate` call replays `traces[i]`."""
        # A draft tree can reach past the end of its response.
        self._token_ids = np.zeros((len(traces), MAX_RESPONSE_TOKENS), np.int32)
        for index, trace in enumerate(traces):
            self._token_ids[index, : len(trace.response)] = trace.response
        self.prefill_seconds = 0.0
        self.step_starts: list[tuple[float, int]] = []  # the time and the running sequences of each step
        return cast(ModelRunner, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def run_prefill(
        self,
        prompts: Sequence[Prompt],
        slots: IntArray,
        prompt_indices: IntArray,
        uniforms: NDArray[np.float64],
        sequence_ids: IntArray,
    ) -> tuple[IntArray, FloatArray, IntArray]:
        start, positions = time.perf_counter(), np.zeros(len(prompts), np.int32)
        if self._runner:
            prompts = [
                Prompt([t % self._vocab_size for t in p.token_ids], p.images, p.image_offsets)
                for p in prompts
            ]
            *_, positions = self._runner.run_prefill(prompts, slots, prompt_indices, uniforms, sequence_ids)
        self.prefill_seconds += time.perf_counter() - start
        return self._token_ids[sequence_ids, 0], np.zeros(len(sequence_ids), np.float32), positions

    def launch_decode(self, batch: DecodeBatch) -> IntArray:
        trees = batch.trees
        self.step_starts.append((time.perf_counter(), len(trees.cu_rows) - 1))
        slots = np.zeros(len(trees.token_ids), np.int32)
        if self._runner:
            # A narrow model has fewer embeddings than the traces' tokenizer.
            inputs = trees._replace(token_ids=trees.token_ids % np.int32(self._vocab_size))
            slots = self._runner.launch_decode(batch._replace(trees=inputs))
        self._samples: IntArray = self._token_ids[trees.sequence_ids, batch.token_indices]
        return slots

    def wait_for_samples(self) -> tuple[IntArray, FloatArray]:
        logprobs = (
            self._runner.wait_for_samples()[1] if self._runner else np.zeros(len(self._samples), np.float32)
        )
        return self._samples, logprobs
