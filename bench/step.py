"""A whole GRPO step against TRL's GRPOTrainer: images in, generation, rewards, update, optimizer."""

import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoProcessor, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from pointrft.config import RftConfig
from pointrft.data.images import load_image
from pointrft.data.records import Example, Response
from pointrft.memory.planner import GIB
from pointrft.rollout.interface import Request
from pointrft.scoring.rewards import Reward, RewardSet
from pointrft.train.run import build_task, open_trainer_context

from . import peer
from .generate import SeededLengthProcessor
from .timing import BenchmarkResult, Outcome, Run, compare_sides
from .workload import NO_STOP_TOKENS, Workload


def benchmark_step(workload: Workload, name: str = "step") -> BenchmarkResult:
    examples = workload.sample_chartqa_examples()
    lengths = [workload.shape.draw_lengths(index) for index in range(len(examples))]
    metrics: dict[str, Any] = {
        "images": "ChartQA" if workload.chartqa_directory else "drawn",
        "longest_response": max(map(max, lengths)),
    }

    @contextmanager
    def open_ours() -> Iterator[Mapping[str, Run]]:
        settings = {
            "data.train": workload.write_examples(examples, "step.jsonl"),
            "data.max_response_tokens": max(map(max, lengths)),
            "train.batch_size": len(examples),
            "rollout.samples": workload.shape.samples,
        }
        config, steps = workload.build_config(RftConfig, settings), itertools.count(1)
        config.output.mkdir(exist_ok=True)
        rewards = itertools.cycle(workload.shape.get_rewards(is_live=True))
        with open_trainer_context(config, workload.model_files, workload.distributed) as context:
            context.renderer.stop_token_ids = NO_STOP_TOKENS
            generate = context.inference_engine.generate

            def generate_seeded_lengths(
                requests: Sequence[Request], temperature: float
            ) -> list[list[Response]]:
                pairs = zip(requests, lengths, strict=True)
                return generate(
                    [request._replace(max_tokens=limits) for request, limits in pairs], temperature
                )

            context.inference_engine.generate = generate_seeded_lengths  # type: ignore[method-assign]
            task = build_task(config, context, RewardSet([Reward("seeded", 1.0, lambda *_: next(rewards))]))

            def run_step() -> Outcome:
                # Each repeat is a new step, so that it cannot draft the one before it.
                step = next(steps)
                context.timer.pop_durations()
                # A real run prepares a step during the one before it. Here it counts against us.
                with context.timer.measure_phase("data"):
                    batch = task.prepare(step)
                row = task.run(step, batch)
                metrics.update(
                    context.timer.pop_durations(), tokens_per_decode_step=row["tokens_per_decode_step"]
                )
                assert row["live_groups"] == 1 and row["grad_norm"] > 0
                return _build_outcome(row["response_tokens"], row["reward"], row["entropy"])

            yield {"ours": run_step}

    open_trl = functools.partial(_open_trl, workload, examples, list(itertools.chain(*lengths)), metrics)
    timings = compare_sides(workload, [open_ours, open_trl], tolerance=0.02)
    return BenchmarkResult({name: timings["trl"].median / timings["ours"].median}, timings, metrics)


def benchmark_step_long_tail(workload: Workload) -> BenchmarkResult:
    """The same mean length, drawn from a log-normal distribution."""
    return benchmark_step(replace(workload, shape=workload.shape._replace(long_tail=True)), "step_long_tail")


def _build_outcome(mean_length: float, mean_reward: float, entropy: float) -> Outcome:
    """The sides draw different tokens, so their gradients differ. On a log scale each of these must agree."""
    return Outcome(torch.tensor([mean_length, mean_reward, entropy]).log())


@contextmanager
def _open_trl(
    workload: Workload, examples: Sequence[Example], lengths: Sequence[int], metrics: dict[str, Any]
) -> Iterator[Mapping[str, Run]]:
    renderer, samples = workload.model_files.load_renderer(), workload.shape.samples
    eos_token_id, pad_token_id = renderer.stop_token_ids
    model = peer.load_model(workload, torch.float32)
    generate = model.generate

    def generate_seeded_lengths(**inputs: Any) -> Any:
        banned_token_ids = [pad_token_id, *renderer.banned_token_ids]
        processor = SeededLengthProcessor(lengths, eos_token_id, banned_token_ids, workload.device)
        start = time.perf_counter()
        token_ids = generate(**inputs, logits_processor=[processor])
        metrics["trl/seconds/generate"] = time.perf_counter() - start
        return token_ids

    def get_seeded_rewards(completions: Sequence[object], **_: object) -> list[float]:
        return list(workload.shape.get_rewards(is_live=True)) * (len(completions) // samples)

    model.generate = generate_seeded_lengths
    timestamps: list[float] = []

    def record_timestamp(*_: object, **__: object) -> None:
        torch.get_device_module(workload.device).synchronize()
        timestamps.append(time.perf_counter())

    # Only the step is timed, not the trainer's start or its reading of images.
    callback = TrainerCallback()
    callback.on_step_begin = callback.on_step_end = record_timestamp
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{example.question} {renderer.style.instruction}"}],
            "image": load_image(example.images[0]),
        }
        for example in examples
    ]
    settings = GRPOConfig(
        output_dir=str(workload.scratch_directory / "trl"),
        max_steps=1,
        num_generations=samples,
        per_device_train_batch_size=samples,
        gradient_accumulation_steps=len(examples),
        max_completion_length=max(lengths),
        beta=0.0,
        bf16=workload.on_gpu,
        use_cpu=not workload.on_gpu,
        # On an 80 GB card, the 3B's state leaves too little memory for a group's activations.
        gradient_checkpointing=workload.on_gpu and torch.cuda.mem_get_info()[1] < 100 * GIB,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model=model,
        processing_class=AutoProcessor.from_pretrained(workload.model_files.path, padding_side="left"),
        reward_funcs=get_seeded_rewards,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        callbacks=[callback],
    )
    trainer.remove_callback(PrinterCallback)

    def run_step() -> Outcome:
        trainer.train()
        log = trainer.state.log_history[0]
        assert log["frac_reward_zero_std"] == 0 and log["grad_norm"] > 0
        outcome = _build_outcome(log["completions/mean_length"], log["reward"], log["entropy"])
        return outcome._replace(seconds=timestamps[-1] - timestamps[-2])

    yield {"trl": run_step}
