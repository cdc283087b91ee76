"""Times the built-in engine on replayed traces, without drafts and with them."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pointrft.config import EngineSettings
from pointrft.data.records import Prompt
from pointrft.model.buckets import read_buckets
from pointrft.model.vlm import VisionLanguageModel
from pointrft.processing.packing import load_pixels
from pointrft.rollout.builtin.drafting import NO_DRAFTS
from pointrft.rollout.builtin.engine import BuiltinEngine
from pointrft.rollout.builtin.graph_runner import GraphCapturer
from pointrft.rollout.factory import start_engine
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import EngineLimits, InferenceEngine, Request

from .replay import BATCH_SIZE, MAX_RESPONSE_TOKENS, STOP_TOKEN_ID, ReplayRunner, Trace, load_traces
from .sync import prepare_sglang
from .timing import BenchmarkResult, measure_seconds, profile_kernels
from .workload import Workload


class Case(NamedTuple):
    sequence_count: int
    group_size: int  # these traces share one image, and one prompt that holds all their questions
    batch_divisor: int  # of the number of measured batches


_CASES = {"rollout": Case(BATCH_SIZE, 1, 1)}
_GPU_CASES = {
    "rollout_7x5": Case(BATCH_SIZE, 5, 3),
    "rollout_1": Case(1, 1, 2),
    "rollout_64x5": Case(320, 5, 12),
}
_MAX_MODEL_LEN, _CACHE_TOKENS, _PREFILL_TOKENS = 8192, 300_000, 16384


class ReplayEngine(BuiltinEngine):
    """Its graphs and its row budget are those of a real run."""

    def start_replay(self) -> None:
        self._cache_buffer.allocate()
        self.replay = ReplayRunner(self._start_runner(), self._model.model_config.text.vocab_size)
        self.draft_budget = self._budget

    def replay_traces(self, requests: Sequence[Request], traces: Sequence[Trace], use_drafts: bool) -> None:
        self._runner = self.replay.load_traces(traces)
        self._budget = self.draft_budget if use_drafts else NO_DRAFTS
        groups = self.generate(requests, 1.0)
        assert [response.token_ids for group in groups for response in group] == [t.response for t in traces]

    @torch.no_grad()
    def measure_matmul_seconds(self, row_count: int) -> float:
        """The matmuls of one decode step and nothing else, on the same weights."""
        groups, head = self._model.list_linear_groups(), self._model.head_weight
        inputs = {
            group[0].in_features: head.new_empty(row_count, group[0].in_features).normal_()
            for group in groups
        }

        def run_matmuls() -> None:
            for first, *others in groups:
                first(inputs[first.in_features], others)
            torch.nn.functional.linear(inputs[head.shape[1]], head)

        run = GraphCapturer(head.device)(run_matmuls) if head.is_cuda else run_matmuls
        return statistics.median(measure_seconds(run, head.device) for _ in range(9))


def benchmark_rollout(workload: Workload) -> BenchmarkResult:
    traces, instruction = load_traces(workload)
    cases = _CASES | (_GPU_CASES if workload.on_gpu else {})
    renderer = workload.model_files.load_renderer()
    renderer.style, renderer.stop_token_ids = (
        renderer.style.apply_overrides({"instruction": ""}),
        (STOP_TOKEN_ID,),
    )
    examples = replace(workload, prompt_count=64 if workload.on_gpu else BATCH_SIZE).sample_chartqa_examples()
    templates = renderer.render_prompts([replace(example, question="") for example in examples])
    load_pixels(templates)

    def build_requests(batch: Sequence[Trace], group_size: int) -> list[Request]:
        requests = []
        for index, (template, group) in enumerate(
            zip(templates, itertools.batched(batch, group_size), strict=False)
        ):
            text = [*itertools.chain.from_iterable(trace.question for trace in group), *instruction]
            prompt = Prompt(template.token_ids + text, template.images, template.image_offsets)
            requests.append(Request(prompt, (MAX_RESPONSE_TOKENS,) * group_size, (index,)))
        return requests

    max_num_seqs = max(case.sequence_count for case in cases.values())
    limits = EngineLimits(workload.dtype, _CACHE_TOKENS, _PREFILL_TOKENS, _MAX_MODEL_LEN, max_num_seqs)
    ratios, metrics = {}, {}
    with closing(
        ReplayEngine(workload.model_files.model_config, renderer, limits, workload.device)
    ) as engine:
        load_weights(engine, workload)
        with torch.no_grad():
            metrics["start_seconds"] = measure_seconds(engine.start_replay, workload.device)
        metrics["draft_rows"] = engine.draft_budget.max_rows
        warm_up = [
            Trace(trace.question, [*trace.response[:-1][:20], STOP_TOKEN_ID]) for trace in traces[:BATCH_SIZE]
        ]
        engine.replay_traces(build_requests(warm_up, 1), warm_up, use_drafts=True)
        for name, case in cases.items():
            first = (
                len(traces) - max(1, workload.trace_batch_count // case.batch_divisor) * case.sequence_count
            )
            batches = list(itertools.batched(traces[first:], case.sequence_count))
            requests = [build_requests(batch, case.group_size) for batch in batches]
            ratios[name], case_metrics = _measure_case(engine, workload, traces[:first], batches, requests)
            metrics |= {f"{name}/{key}": value for key, value in case_metrics.items()}
        profiles: dict[str, Any] = {}
        if workload.on_gpu:
            requests_7x5 = build_requests(warm_up, 5)
            profiles["profile_7x5"] = profile_kernels(
                lambda: engine.replay_traces(requests_7x5, warm_up, False)
            )
    if prepare_sglang(workload):
        batches = list(itertools.batched(traces[-workload.trace_batch_count * BATCH_SIZE :], BATCH_SIZE))
        requests = [build_requests(batch, 1) for batch in batches]
        metrics["rollout/sglang_seconds"] = _measure_sglang(workload, limits, batches, requests)
    return BenchmarkResult(ratios, {}, metrics | profiles)


def _measure_case(
    engine: ReplayEngine,
    workload: Workload,
    earlier_traces: Sequence[Trace],
    batches: Sequence[Sequence[Trace]],
    requests: Sequence[Sequence[Request]],
) -> tuple[float, dict[str, float]]:
    history, sequence_count = ResponseHistory(), len(batches[0])
    history.extend(trace.response for trace in earlier_traces)
    sides = {"plain": False, "drafts": True}
    totals = {
        f"{side}_{key}": 0.0 for side in sides for key in ("seconds", "prefill_seconds", "decode_steps")
    }
    full_step_seconds: dict[str, list[float]] = {side: [] for side in sides}
    for batch, batch_requests in zip(batches, requests, strict=True):
        engine.set_history(history)
        for side, use_drafts in sides.items():
            replay = functools.partial(engine.replay_traces, batch_requests, batch, use_drafts)
            totals[f"{side}_seconds"] += measure_seconds(replay, workload.device)
            totals[f"{side}_prefill_seconds"] += engine.replay.prefill_seconds
            totals[f"{side}_decode_steps"] += engine.decode_stats.decode_steps
            steps = itertools.pairwise(engine.replay.step_starts)
            full_step_seconds[side] += [
                end - start for (start, count), (end, _) in steps if count == sequence_count
            ]
        history.extend(trace.response for trace in batch)
    longest_total = sum(max(len(trace.response) for trace in batch) for batch in batches)
    return totals["plain_seconds"] / totals["drafts_seconds"], totals | {
        **{
            f"{side}_ms_per_token_of_longest": 1e3 * totals[f"{side}_seconds"] / longest_total
            for side in sides
        },
        # While every sequence is running, and with the host's work.
        **{
            f"{side}_step_ms": 1e3 * statistics.median(seconds) for side, seconds in full_step_seconds.items()
        },
        "matmuls_ms": 1e3 * engine.measure_matmul_seconds(sequence_count),
    }


def _measure_sglang(
    workload: Workload,
    limits: EngineLimits,
    batches: Sequence[Sequence[Trace]],
    requests: Sequence[Sequence[Request]],
) -> float:
    """SGLang cannot replay a trace, so it samples responses of the traces' lengths, without drafts."""
    model_files, renderer = workload.model_files, workload.model_files.load_renderer()
    renderer.banned_token_ids += renderer.stop_token_ids
    first_text_id, vocab_size = max(renderer.banned_token_ids) + 1, model_files.model_config.text.vocab_size

    def adapt_request(request: Request, trace: Trace) -> Request:
        """SGLang finds images by their token ids, so the traces' ids must avoid the special ones."""
        prompt = request.prompt
        end = prompt.image_offsets[0] + prompt.image_tokens + 1
        text = [first_text_id + token % (vocab_size - first_text_id) for token in prompt.token_ids[end:]]
        return Request(replace(prompt, token_ids=prompt.token_ids[:end] + text), (len(trace.response),))

    settings = EngineSettings(engine="sglang")
    with closing(start_engine(settings, model_files, renderer, limits, workload.distributed, 0)) as engine:
        load_weights(engine, workload)
        adapted = [list(map(adapt_request, *pair)) for pair in zip(requests, batches, strict=True)]
        engine.generate([adapted[0][0]._replace(max_tokens=(8,))], 1.0)
        return measure_seconds(lambda: [engine.generate(batch, 1.0) for batch in adapted], workload.device)


def load_weights(engine: InferenceEngine, workload: Workload) -> None:
    shapes = VisionLanguageModel.build_on_meta(workload.model_files.model_config).get_weight_shapes()
    engine.update_weights(read_buckets(workload.model_files.path, shapes, workload.dtype, workload.device))
