"""Counts the decode steps that drafts save on logged responses. It needs no model."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from pointrft.data.records import Prompt
from pointrft.rollout.builtin.drafting import DraftBudget, HistoryIndex
from pointrft.rollout.builtin.engine import GPU_MIN_DRAFT_PROBABILITY
from pointrft.rollout.builtin.scheduler import SamplingParams, Scheduler
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import EngineLimits, Request
from pointrft_kernels import Drafter

from .replay import BATCH_SIZE, MAX_RESPONSE_TOKENS, STOP_TOKEN_ID, ReplayRunner, Trace, load_traces
from .timing import BenchmarkResult
from .workload import Workload

ROWS_PER_STEP, _OTHER_ROWS_PER_STEP = 128, (64, 256)


class TimedDrafter:
    def __init__(self) -> None:
        self._drafter = Drafter()
        self.seconds: dict[str, float] = defaultdict(float)  # of this thread's CPU time, by method

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call_method(*arguments: Any) -> Any:
            start = time.thread_time()
            result = getattr(self._drafter, name)(*arguments)
            self.seconds[name] += time.thread_time() - start
            return result

        return call_method


def benchmark_drafts(workload: Workload) -> BenchmarkResult:
    traces, instruction = load_traces(workload)
    ratio, metrics = replay_batches(traces, instruction, workload.trace_batch_count, ROWS_PER_STEP)
    for row_count in _OTHER_ROWS_PER_STEP:
        metrics[f"ratio_at_{row_count}_rows"] = replay_batches(
            traces, instruction, workload.trace_batch_count, row_count
        )[0]
    return BenchmarkResult({"drafts": ratio}, {}, metrics)


def replay_batches(
    traces: Sequence[Trace], instruction: list[int], batch_count: int, row_count: int
) -> tuple[float, dict[str, float]]:
    """The mean, over the last `batch_count` batches, of the decode steps without drafts over those with."""
    drafter, history, runner = TimedDrafter(), ResponseHistory(), ReplayRunner()
    history_index = HistoryIndex(cast(Drafter, drafter))
    first_measured = len(traces) - batch_count * BATCH_SIZE
    history.extend(trace.response for trace in traces[:first_measured])
    sampling = SamplingParams(0, (STOP_TOKEN_ID,), ())
    limits = EngineLimits(torch.float32, 1 << 20, 1 << 20, 1 << 20, BATCH_SIZE)
    budget = DraftBudget(row_count, row_count, GPU_MIN_DRAFT_PROBABILITY)
    ratios, all_stats = [], []
    for start in range(first_measured, len(traces), BATCH_SIZE):
        history_index.update(history)
        batch = traces[start : start + BATCH_SIZE]
        requests = [Request(Prompt(trace.question + instruction), (MAX_RESPONSE_TOKENS,)) for trace in batch]
        scheduler = Scheduler(
            requests, sampling, runner.load_traces(batch), limits, cast(Drafter, drafter), budget
        )
        responses = [response.token_ids for (response,) in scheduler.run()]
        assert responses == [trace.response for trace in batch]
        ratios.append((max(map(len, responses)) - 1) / scheduler.stats.decode_steps)
        all_stats.append(scheduler.stats)
        history.extend(responses)
    decode_steps, sequence_steps, decoded_tokens = map(sum, zip(*all_stats, strict=True))
    milliseconds = {name: 1e3 * seconds / decode_steps for name, seconds in drafter.seconds.items()}
    return statistics.fmean(ratios), {
        "tokens_per_decode_step": decoded_tokens / sequence_steps,
        "drafting_ms_per_step": milliseconds["propose"] + milliseconds["accept"],
        "indexing_ms_per_step": milliseconds["index_accepted_tokens"],
    }
