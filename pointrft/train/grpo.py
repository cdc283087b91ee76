"""GRPO's updates on one step's scored groups, without the work that cannot change the gradient."""

import itertools
import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from pointrft.config import RftConfig
from pointrft.data.records import Group
from pointrft.model.lora import disable_adapters
from pointrft.model.vlm import VisionLanguageModel
from pointrft.runs.run_directory import Metrics
from pointrft_kernels import HeadOutput, PolicyTerms, TokenStats, group_advantages, policy_loss

from .engine import TrainEngine
from .logprob_mismatch import LogprobMismatchChecker, select_check_responses
from .microbatch import MicroBatch
from .pixel_transfer import transfer_pixels
from .schedule import GroupSlice
from .sharding import ShardedModel
from .timer import PhaseTimer
from .token_metrics import TokenMetricSums


class Grpo:
    def __init__(
        self, config: RftConfig, train_engine: TrainEngine, banned: Tensor, timer: PhaseTimer
    ) -> None:
        self._settings, self._temperature = config.grpo, config.rollout.temperature
        self._max_response_tokens = config.data.max_response_tokens
        self._train_engine, self._banned, self._timer = train_engine, banned, timer
        self._mismatch_checker = LogprobMismatchChecker(config.rollout.max_gap, train_engine.plan.dtype)
        # Under LoRA the policy without its adapters is the reference.
        self._reference = train_engine.policy
        if config.grpo.kl_weight and not config.lora.rank:
            model = VisionLanguageModel.build_on_meta(train_engine.model_files.model_config).requires_grad_(
                False
            )
            self._reference = ShardedModel(
                model,
                train_engine.model_files.path,
                replace(train_engine.plan, reshard=True),
                train_engine.distributed,
            )

    def update(self, step: int, groups: Sequence[Group]) -> Metrics:
        """Collective: every rank passes the same groups."""
        train_engine, settings = self._train_engine, self._settings
        rewards = torch.tensor([group.rewards for group in groups], dtype=torch.float32)
        advantages = group_advantages(rewards, settings.advantage)
        has_gradient = (advantages != 0) | bool(settings.kl_weight or settings.entropy_weight)
        slices = [
            GroupSlice(index, tuple(row.nonzero()[:, 0].tolist())) for index, row in enumerate(has_gradient)
        ]
        boundaries = [len(groups) * index // settings.updates for index in range(settings.updates + 1)]
        minibatches = [slice(*pair) for pair in itertools.pairwise(boundaries)]
        with self._timer.measure_phase("pack"):
            selections = [
                select_check_responses(groups, slices[minibatches[0]]),
                *(slices[minibatch] for minibatch in minibatches),
            ]
            schedules = [train_engine.build_schedule(groups, selection) for selection in selections]
            transfer_pixels(groups, schedules, train_engine.distributed)
            check_batches, *updates = (
                train_engine.build_micro_batches(groups, schedule) for schedule in schedules
            )
        with self._timer.measure_phase("score"):
            check_stats = self._score_batches(train_engine.policy, check_batches)
            updates = [
                self._add_logprobs(batches, on_policy=not index) for index, batches in enumerate(updates)
            ]

        lengths = torch.tensor(
            [[len(response.token_ids) for response in group.responses] for group in groups]
        )
        rewards, inverse_lengths = (
            rewards.to(train_engine.distributed.device),
            (1 / lengths).flatten().to(train_engine.distributed.device),
        )

        def compute_loss(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> HeadOutput:
            terms, targets = (
                self._build_policy_terms(batch, rewards, inverse_lengths),
                batch.packed.text.targets,
            )
            return policy_loss(
                hidden, weight, targets, terms, temperature=self._temperature, banned=self._banned
            )

        before_update = TokenMetricSums.from_batches(
            rewards.numel(), check_batches, check_stats, train_engine.distributed
        )
        results = []
        with self._timer.measure_phase("update"):
            for minibatch, batches in zip(minibatches, updates, strict=True):
                # Responses that were skipped still count in the mean.
                token_count, response_count = int(lengths[minibatch].sum()), lengths[minibatch].numel()
                denominators = {
                    "token": token_count,
                    "sequence": response_count,
                    "constant": response_count * self._max_response_tokens,
                }
                stats = train_engine.accumulate_gradients(
                    batches, compute_loss, denominators[settings.loss_mean]
                )
                metric_sums = TokenMetricSums.from_batches(
                    rewards.numel(), batches, stats, train_engine.distributed
                )
                if minibatch is minibatches[0]:
                    before_update += metric_sums
                    self._mismatch_checker.check_step(step, groups, before_update)
                means = {name: metric_sums.get_sum(name) / token_count for name in ("kl", "clipped")}
                loss_value = metric_sums.get_sum("loss") / denominators[settings.loss_mean]
                results.append({"loss": loss_value, "grad_norm": train_engine.step(step)} | means)
        return {name: statistics.fmean(result[name] for result in results) for name in results[0]} | {
            "logprob_gap": before_update.compute_mean("gap"),
            "entropy": before_update.compute_mean("entropy"),
            "live_groups": (advantages != 0).any(1).float().mean().item(),
        }

    def _build_policy_terms(self, batch: MicroBatch, rewards: Tensor, inverse_lengths: Tensor) -> PolicyTerms:
        settings = self._settings
        return PolicyTerms(
            rewards,
            batch.response,
            batch.old_logprobs,
            batch.sampler_logprobs if settings.importance_weights else None,
            batch.reference_logprobs,
            weights=inverse_lengths[batch.response] if settings.loss_mean == "sequence" else None,
            advantage=settings.advantage,
            objective=settings.objective,
            clip=settings.clip,
            clip_high=settings.clip_high,
            importance_cap=settings.importance_cap,
            kl_weight=settings.kl_weight,
            entropy_weight=settings.entropy_weight,
        )

    def _add_logprobs(self, batches: list[MicroBatch], on_policy: bool) -> list[MicroBatch]:
        policy = self._train_engine.policy
        if not on_policy:
            scored = zip(batches, self._score_batches(policy, batches), strict=True)
            batches = [replace(batch, old_logprobs=stats.logprob) for batch, stats in scored]
        if self._settings.kl_weight:
            with disable_adapters(policy.model) if self._reference is policy else nullcontext():
                scored = zip(batches, self._score_batches(self._reference, batches), strict=True)
            batches = [replace(batch, reference_logprobs=stats.logprob) for batch, stats in scored]
        return batches

    def _score_batches(self, model: ShardedModel, batches: Sequence[MicroBatch]) -> list[TokenStats]:
        return model.score_batches(batches, self._temperature, self._banned)
