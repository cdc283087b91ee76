"""One step of reinforcement fine-tuning: generate, reward, update."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from pointrft.config import RftConfig
from pointrft.data.records import Example, Group, Prompt, Response
from pointrft.distributed.balance import partition_by_cost
from pointrft.processing.packing import load_pixels
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import DecodeStats, Request
from pointrft.rollout.prediction import parse_prediction, serialize_prediction
from pointrft.runs.run_directory import Metrics, write_rollouts
from pointrft.scoring.rewards import RewardSet, average_metrics
from pointrft.utils.json_files import Record
from pointrft_kernels import group_advantages

from .context import TrainerContext
from .grpo import Grpo
from .trackers import LOGGED_SAMPLE_COUNT, LoggedSample

_HISTORY_FILE = "response_history.npz"
_SAVED_PREDICTION_KEYS = ("id", "source", "image", "question", "answer", "answer_format", "generated")


class RftBatch(NamedTuple):
    examples: list[Example]
    prompts: list[Prompt]
    indices_by_rank: list[list[int]]  # the prompts that each rank generates for


class ScoredResponse(NamedTuple):
    response: Response
    rewards: Metrics  # `reward` and its parts
    metrics: Metrics  # the others that a step averages
    record: Record  # the text fields of its row in rollouts/


class Rollout(NamedTuple):
    """The responses to one prompt."""

    example: Example
    group: Group
    responses: list[ScoredResponse]

    @property
    def is_live(self) -> bool:
        return len(set(self.group.rewards)) > 1


class RftTask:
    def __init__(self, context: TrainerContext, config: RftConfig, rewards: RewardSet) -> None:
        self._context = context
        self._config = config
        self._rewards = rewards
        self._distributed = context.train_engine.distributed
        vocab_size = context.train_engine.model_files.model_config.text.vocab_size
        banned_mask = context.renderer.build_banned_mask(vocab_size, self._distributed.device)
        self._grpo = Grpo(config, context.train_engine, banned_mask, context.timer)
        self._response_history = ResponseHistory()
        self._decode_stats: list[list[DecodeStats]] = []  # of this step, by sampling round and rank
        self.samples: list[LoggedSample] = []

    def serialize_state(self) -> dict[str, bytes]:
        return {_HISTORY_FILE: self._response_history.to_bytes()}

    def load_state(self, checkpoint: Path) -> None:
        if (file := checkpoint / _HISTORY_FILE).exists():  # format version 1 has none
            self._response_history = ResponseHistory.from_bytes(file.read_bytes())
            self._context.inference_engine.set_history(self._response_history)

    def prepare(self, step: int) -> RftBatch:
        return self._assign_prompts_to_ranks(self._context.data.get_batch(step))

    def run(self, step: int, batch: RftBatch) -> Metrics:
        self._decode_stats.clear()
        rollouts = self._sample_rollouts(batch, step, round_index=0)
        self.samples = [self._build_logged_sample(rollout) for rollout in rollouts[:LOGGED_SAMPLE_COUNT]]
        # Averaged before resampling, which would bias them towards live groups.
        means = average_metrics(
            item.rewards | item.metrics for rollout in rollouts for item in rollout.responses
        )
        self._replace_dead_groups(step, rollouts)
        self._save_rollouts(step, rollouts)
        groups = [rollout.group for rollout in rollouts]
        update_metrics = self._grpo.update(step, groups)
        response_token_ids = [response.token_ids for group in groups for response in group.responses]
        self._response_history.extend(response_token_ids)
        self._context.inference_engine.set_history(self._response_history)
        token_count = sum(len(group.prompt.token_ids) for group in groups) + sum(map(len, response_token_ids))
        return update_metrics | means | {"tokens": token_count} | _summarize_decode_stats(self._decode_stats)

    def _assign_prompts_to_ranks(self, examples: list[Example]) -> RftBatch:
        prompts = self._context.renderer.render_prompts(examples)
        # Decoding is most of the cost and its length is unknown, so all ranks get about as many prompts.
        decode_cost = self._config.rollout.samples * self._config.data.max_response_tokens
        costs = [len(prompt.token_ids) + decode_cost for prompt in prompts]
        indices_by_rank = partition_by_cost(costs, self._distributed.world_size)
        load_pixels(prompts[index] for index in indices_by_rank[self._distributed.rank])
        return RftBatch(examples, prompts, indices_by_rank)

    def _replace_dead_groups(self, step: int, rollouts: list[Rollout]) -> None:
        """DAPO's dynamic sampling."""
        for round_index in range(1, self._config.grpo.resample_rounds + 1):
            if not (dead_indices := [index for index, rollout in enumerate(rollouts) if not rollout.is_live]):
                return
            with self._context.timer.measure_phase("data"), self._distributed.propagate_errors():
                examples = self._context.data.sample_replacement_batch(step, round_index)
                batch = self._assign_prompts_to_ranks(examples)
            replacements = (item for item in self._sample_rollouts(batch, step, round_index) if item.is_live)
            for index, replacement in zip(dead_indices, replacements, strict=False):
                rollouts[index] = replacement

    def _sample_rollouts(self, batch: RftBatch, step: int, round_index: int) -> list[Rollout]:
        """Collective. Returns the rollouts of all ranks, in the order of `batch`."""
        config, timer, distributed = self._config, self._context.timer, self._distributed
        local_indices = batch.indices_by_rank[distributed.rank]
        max_tokens = (config.data.max_response_tokens,) * config.rollout.samples
        requests = [
            Request(batch.prompts[index], max_tokens, (config.seed, step, round_index, index))
            for index in local_indices
        ]
        with self._context.activate_inference_engine() as engine, timer.measure_phase("generate"):
            outputs = engine.generate(requests, config.rollout.temperature)
            local_stats = engine.decode_stats
        with distributed.propagate_errors(), timer.measure_phase("reward"):
            local_groups = self._score_responses(batch, step, dict(zip(local_indices, outputs, strict=True)))
        gathered = distributed.all_gather_object((local_groups, local_stats))
        self._decode_stats.append([stats for _, stats in gathered])
        rollouts = {}
        for rank, (groups, _) in enumerate(gathered):
            for index, scored in groups.items():
                responses = tuple(item.response for item in scored)
                rewards = tuple(item.rewards["reward"] for item in scored)
                group = Group(batch.prompts[index], responses, rewards, rank)
                rollouts[index] = Rollout(batch.examples[index], group, scored)
        return [rollouts[index] for index in range(len(batch.prompts))]

    def _score_responses(
        self, batch: RftBatch, step: int, responses_by_index: dict[int, list[Response]]
    ) -> dict[int, list[ScoredResponse]]:
        """The keys of the argument and of the result are indices into `batch`."""
        indexed = [(index, response) for index, group in responses_by_index.items() for response in group]
        predictions = [
            parse_prediction(self._context.renderer, batch.examples[index], batch.prompts[index], response)
            for index, response in indexed
        ]
        rewards = self._rewards.compute_rewards(
            [item.response for item in predictions], [item.example for item in predictions], step
        )
        scored: dict[int, list[ScoredResponse]] = {index: [] for index in responses_by_index}
        for (index, response), prediction, reward in zip(indexed, predictions, rewards, strict=True):
            parsed, serialized = prediction.response, serialize_prediction(prediction)
            metrics = {
                "response_tokens": len(response.token_ids),
                "truncated": float(parsed.truncated),
                "pointing": bool(parsed.tags),
            }
            record = {key: serialized[key] for key in _SAVED_PREDICTION_KEYS if key in serialized}
            record |= {
                "response": prediction.raw_text,
                "finish_reason": "length" if parsed.truncated else "stop",
            }
            scored[index].append(ScoredResponse(response, reward, metrics, record))
        return scored

    def _build_logged_sample(self, rollout: Rollout) -> LoggedSample:
        group = rollout.group
        parsed = parse_prediction(
            self._context.renderer, rollout.example, group.prompt, group.responses[0]
        ).response
        return LoggedSample(rollout.example, parsed.text, parsed.tags)

    def _save_rollouts(self, step: int, rollouts: Sequence[Rollout]) -> None:
        """Collective. Before the update, so that the responses of a step that fails there can be read."""
        config = self._config
        if config.log.rollouts_every and step % config.log.rollouts_every == 0:
            self._distributed.run_on_rank_zero(
                lambda: write_rollouts(config.output, step, self._iter_rollout_rows(rollouts))
            )

    def _iter_rollout_rows(self, rollouts: Sequence[Rollout]) -> Iterator[Record]:
        rewards = torch.tensor([rollout.group.rewards for rollout in rollouts], dtype=torch.float32)
        advantages = group_advantages(rewards, self._config.grpo.advantage).tolist()
        for index, rollout in enumerate(rollouts):
            for item, advantage in zip(rollout.responses, advantages[index], strict=True):
                row = {"group": index, **item.record, **item.rewards}
                yield row | {"advantage": advantage, "token_ids": item.response.token_ids}


def _summarize_decode_stats(stats_by_round: Sequence[Sequence[DecodeStats]]) -> Metrics:
    """Each round lasts as long as its slowest engine."""
    all_stats = list(itertools.chain.from_iterable(stats_by_round))
    sequence_steps = sum(stats.sequence_steps for stats in all_stats)
    return {
        "decode_steps": sum(max(stats.decode_steps for stats in by_rank) for by_rank in stats_by_round),
        "tokens_per_decode_step": sum(stats.decoded_tokens for stats in all_stats) / max(sequence_steps, 1),
    }
