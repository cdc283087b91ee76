"""The built-in engine against transformers' `generate`, with the same seeded response lengths."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pointrft.config import EngineSettings
from pointrft.evaluate.standalone import open_inference_engine
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import Request

from . import peer
from .timing import BenchmarkResult, Outcome, Run, compare_sides
from .workload import NO_STOP_TOKENS, Workload


class SeededLengthProcessor:
    """A logits processor that ends each of transformers' rows at its seeded length, and at no other."""

    def __init__(
        self, lengths: Sequence[int], eos_token_id: int, banned_token_ids: Sequence[int], device: torch.device
    ) -> None:
        self._remaining = torch.tensor(lengths, device=device)
        self._eos_token_id, self._banned = eos_token_id, torch.tensor(banned_token_ids, device=device)

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        self._remaining -= 1
        scores = scores.index_fill(1, self._banned, -torch.inf)
        scores[:, self._eos_token_id] = torch.where(self._remaining == 0, 1e4, -torch.inf)
        return scores


def benchmark_generate(workload: Workload) -> BenchmarkResult:
    """Drafting is on, but a random model writes nothing that can be drafted."""
    renderer = workload.model_files.load_renderer()
    eos_token_id, pad_token_id = renderer.stop_token_ids
    renderer.stop_token_ids = NO_STOP_TOKENS
    prompts = renderer.render_prompts(workload.draw_examples())
    requests = [Request(prompt, workload.shape.draw_lengths(index)) for index, prompt in enumerate(prompts)]
    lengths = [length for request in requests for length in request.max_tokens]
    max_model_len = max(len(prompt.token_ids) for prompt in prompts) + max(lengths)
    metrics = {}

    @contextmanager
    def open_ours() -> Iterator[Mapping[str, Run]]:
        settings, seeds = EngineSettings(engine="builtin"), itertools.count()
        with open_inference_engine(
            workload.model_files, renderer, settings, "auto", max_model_len, workload.distributed
        ) as engine:
            # A repeat must not draft from the one before it.
            engine.set_history(ResponseHistory())

            def run_generate() -> Outcome:
                groups = engine.generate([request._replace(seed=(next(seeds),)) for request in requests], 1.0)
                stats = engine.decode_stats
                metrics["tokens_per_decode_step"] = stats.decoded_tokens / stats.sequence_steps
                return Outcome(
                    torch.tensor([len(response.token_ids) for group in groups for response in group])
                )

            yield {"ours": run_generate}

    @contextmanager
    def open_transformers(is_compiled: bool) -> Iterator[Mapping[str, Run]]:
        # With a static cache transformers compiles its decoding, and the compiler fuses what Liger would.
        model = peer.load_model(workload, workload.dtype, use_liger=not is_compiled)
        input_ids = pad_sequence([torch.tensor(p.token_ids) for p in prompts], True, pad_token_id, "left")
        inputs = {
            "input_ids": input_ids,
            "attention_mask": (input_ids != pad_token_id).long(),
            "mm_token_type_ids": (input_ids == model.config.image_token_id).int(),
            **peer.process_images(workload, prompts),
        }
        inputs = {name: tensor.to(workload.device) for name, tensor in inputs.items()}
        banned_token_ids = [pad_token_id, *renderer.banned_token_ids]

        def run_generate() -> Outcome:
            output = model.generate(
                **inputs,
                do_sample=True,
                top_k=0,
                cache_implementation="static" if is_compiled else None,
                num_return_sequences=workload.shape.samples,
                max_new_tokens=max(lengths),
                eos_token_id=eos_token_id,
                pad_token_id=pad_token_id,
                logits_processor=[
                    SeededLengthProcessor(lengths, eos_token_id, banned_token_ids, workload.device)
                ],
            )
            return Outcome((output[:, input_ids.shape[1] :] != pad_token_id).sum(1))

        if is_compiled:
            # The first run compiles, and the warm-up then records the CUDA graphs.
            run_generate()
        yield {"transformers, compiled" if is_compiled else "transformers": run_generate}

    peers = [
        functools.partial(open_transformers, flag) for flag in ([False, True] if workload.on_gpu else [False])
    ]
    timings = compare_sides(workload, [open_ours, *peers], tolerance=1e-9)
    seconds = timings["ours"].median
    peer_seconds = min(timing.median for name, timing in timings.items() if name != "ours")
    metrics["tokens_per_second"] = sum(lengths) / seconds
    return BenchmarkResult({"generate": peer_seconds / seconds}, timings, metrics)
