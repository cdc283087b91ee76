"""Counts the decode steps that drafts save on a trained model's own samples, and compares those samples."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from pointrft.data.records import Response
from pointrft.rollout.builtin.drafting import NO_DRAFTS, DraftBudget
from pointrft.rollout.builtin.engine import GPU_MIN_DRAFT_PROBABILITY, BuiltinEngine
from pointrft.rollout.builtin.graph_runner import MAX_DRAFT_ROWS
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import EngineLimits, Request

from .drafts import ROWS_PER_STEP
from .replay import BATCH_SIZE
from .rollout import load_weights
from .timing import BenchmarkResult
from .workload import Workload

_MAX_RESPONSE_TOKENS, _MAX_MODEL_LEN, _CACHE_TOKENS = 256, 8192, 40_000


class BudgetEngine(BuiltinEngine):
    def generate_with_budget(
        self, requests: Sequence[Request], temperature: float, budget: DraftBudget | None
    ) -> list[Response]:
        """A `budget` of None is the engine's own."""
        if self._runner is None:
            self.generate([requests[0]._replace(max_tokens=(1,))], temperature)
            self._default_budget = self._budget
        self._budget = budget or self._default_budget
        return list(itertools.chain.from_iterable(self.generate(requests, temperature)))


def benchmark_acceptance(workload: Workload) -> BenchmarkResult:
    """The first batch only fills the history. Each repeat then samples a batch of other prompts."""
    renderer, sample_count = workload.model_files.load_renderer(), workload.shape.samples
    sequence_count = workload.prompt_count * sample_count
    examples = replace(workload, prompt_count=workload.prompt_count * (1 + workload.repeat_count))
    requests = [
        Request(prompt, (_MAX_RESPONSE_TOKENS,) * sample_count, (index,))
        for index, prompt in enumerate(renderer.render_prompts(examples.sample_chartqa_examples()))
    ]
    first_batch, *batches = itertools.batched(requests, workload.prompt_count)
    # The rows that a sequence has in the `drafts` benchmark.
    row_count = min(MAX_DRAFT_ROWS, ROWS_PER_STEP * sequence_count // BATCH_SIZE)
    budgets = {"default": None, "wide": DraftBudget(row_count, row_count, GPU_MIN_DRAFT_PROBABILITY)}
    limits = EngineLimits(workload.dtype, _CACHE_TOKENS, _MAX_MODEL_LEN, _MAX_MODEL_LEN, sequence_count)
    counts, history = Counter[str](), ResponseHistory()
    with closing(
        BudgetEngine(workload.model_files.model_config, renderer, limits, workload.device)
    ) as engine:
        load_weights(engine, workload)
        engine.set_history(history)
        expected = engine.generate_with_budget(first_batch, 1.0, NO_DRAFTS)
        for batch in batches:
            history.extend(response.token_ids for response in expected)
            engine.set_history(history)
            expected = engine.generate_with_budget(batch, 1.0, NO_DRAFTS)
            counts.update(
                {"responses": len(expected), "plain/decode_steps": engine.decode_stats.decode_steps}
            )
            for name, budget in budgets.items():
                pairs = list(zip(engine.generate_with_budget(batch, 1.0, budget), expected, strict=True))
                counts[f"{name}/same_tokens"] += sum(
                    left.token_ids == right.token_ids for left, right in pairs
                )
                counts[f"{name}/same_bits"] += sum(left == right for left, right in pairs)
                counts.update(
                    {f"{name}/{key}": value for key, value in engine.decode_stats._asdict().items()}
                )
    ratio = counts["plain/decode_steps"] / counts["wide/decode_steps"]
    return BenchmarkResult(
        {"acceptance": ratio}, {}, {"sequences": sequence_count, "rows": row_count, **counts}
    )
