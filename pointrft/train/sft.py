"""One step of supervised fine-tuning."""

from pathlib import Path
from typing import NamedTuple

import torch

from pointrft.data.records import Example, Group
from pointrft.grounding.response import parse_response
from pointrft.runs.run_directory import Metrics

from .context import TrainerContext
from .engine import compute_supervised_loss
from .microbatch import MicroBatch
from .schedule import GroupSlice
from .trackers import LOGGED_SAMPLE_COUNT, LoggedSample


class SftBatch(NamedTuple):
    micro_batches: list[MicroBatch]  # of this rank
    token_count: int  # of all ranks
    target_token_count: int  # the responses' tokens, and those of earlier assistant turns
    logged_examples: list[Example]


class SftTask:
    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self.samples: list[LoggedSample] = []

    def serialize_state(self) -> dict[str, bytes]:
        return {}

    def load_state(self, checkpoint: Path) -> None:
        """SFT has no state beside the train engine's."""

    def prepare(self, step: int) -> SftBatch:
        renderer, train_engine = self._context.renderer, self._context.train_engine
        examples = self._context.data.get_batch(step)
        pairs = zip(examples, renderer.render_prompts(examples), strict=True)
        groups = [Group(prompt, (renderer.render_target(example, prompt),)) for example, prompt in pairs]
        schedule = train_engine.build_schedule(
            groups, [GroupSlice(index, (0,)) for index in range(len(groups))]
        )
        response_token_count = sum(len(group.responses[0].token_ids) for group in groups)
        return SftBatch(
            train_engine.build_micro_batches(groups, schedule),
            response_token_count + sum(len(group.prompt.token_ids) for group in groups),
            response_token_count + sum(len(group.prompt.target_indices) for group in groups),
            examples[:LOGGED_SAMPLE_COUNT],
        )

    def run(self, step: int, batch: SftBatch) -> Metrics:
        train_engine = self._context.train_engine
        answer_format = self._context.renderer.style.answer_format
        self.samples = [
            LoggedSample(example, example.response, parse_response(example.response, answer_format).tags)
            for example in batch.logged_examples
        ]
        with self._context.timer.measure_phase("update"):
            token_stats = train_engine.accumulate_gradients(
                batch.micro_batches, compute_supervised_loss, batch.target_token_count
            )
            loss_sum = torch.zeros((), dtype=torch.float64, device=train_engine.distributed.device)
            for micro_batch, stats in zip(batch.micro_batches, token_stats, strict=True):
                loss_sum += 0 if micro_batch.is_dummy else stats.loss.sum()
            return {
                "loss": train_engine.distributed.all_reduce_sum(loss_sum).item() / batch.target_token_count,
                "grad_norm": train_engine.step(step),
                "tokens": batch.token_count,
            }
