"""The one update step that SFT and GRPO share: accumulate over micro-batches, clip, step."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from pointrft.config import RunConfig, TrainSettings
from pointrft.data.records import Group
from pointrft.distributed.context import DistributedContext
from pointrft.memory.estimator import build_trainable_model
from pointrft.memory.planner import MemoryPlan
from pointrft.model.files import PretrainedModelFiles
from pointrft_kernels import HeadOutput, TokenStats, cross_entropy

from .microbatch import MicroBatch, build_micro_batches
from .schedule import GroupSlice, Schedule, build_schedule
from .sharding import ShardedModel, get_local_shard

# (micro-batch, hidden states, head weight) -> summed loss
LossFunction = Callable[[MicroBatch, Tensor, Tensor], HeadOutput]

_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM_EPSILON = 1e-8


def compute_supervised_loss(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> HeadOutput:
    return cross_entropy(hidden, weight, batch.packed.text.targets)


def compute_learning_rate(settings: TrainSettings, step: int) -> float:
    """Steps count from 1, and none has a rate of 0."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    if settings.schedule == "constant":
        return settings.lr
    progress = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return settings.lr * (1 + math.cos(math.pi * progress)) / 2


class TrainEngine:
    def __init__(
        self,
        config: RunConfig,
        model_files: PretrainedModelFiles,
        plan: MemoryPlan,
        distributed: DistributedContext,
    ) -> None:
        self.model_files, self.plan, self.distributed = model_files, plan, distributed
        self._settings = config.train
        self._engine_is_in_process = config.rollout.engine == "builtin"
        model = build_trainable_model(config, model_files.model_config)
        self.policy = ShardedModel(model, model_files.path, plan, distributed, config.seed)
        self.trained = {name: p for name, p in self.policy.parameters.items() if p.requires_grad}
        self.update_count = 0  # optimizer steps that this process has begun
        self._optimizer_state: dict[str, list[Tensor]] = {}  # by AdamW's key, in the order of `trained`

    def get_weights(self) -> dict[str, Tensor]:
        return {f"weight/{name}": parameter.detach() for name, parameter in self.trained.items()}

    def get_state(self) -> dict[str, Tensor]:
        """Everything that training changes, as the live tensors."""
        state = self.get_weights()
        for key, tensors in self._get_optimizer_state().items():
            state |= {f"{key}/{name}": tensor for name, tensor in zip(self.trained, tensors, strict=True)}
        return state

    def build_schedule(self, groups: Sequence[Group], slices: Iterable[GroupSlice]) -> Schedule:
        plan, world_size = self.plan, self.distributed.world_size
        return build_schedule(
            groups, slices, world_size, plan.token_budget, plan.group_budget, plan.estimator.image_cost
        )

    def build_micro_batches(self, groups: Sequence[Group], schedule: Schedule) -> list[MicroBatch]:
        patch_config = self.model_files.model_config.vision.patch_config
        return build_micro_batches(groups, schedule, self.distributed.rank, patch_config)

    def accumulate_gradients(
        self, batches: Sequence[MicroBatch], compute_loss: LossFunction, denominator: float
    ) -> list[TokenStats]:
        """Adds the gradient of (the loss summed over all ranks) / `denominator`."""
        stats = []
        for index, batch in enumerate(batches):
            self.policy.store.prepare_forward(is_last_micro_batch=index == len(batches) - 1)
            text = batch.packed.text
            recompute_fraction = self.plan.get_recompute_fraction(
                len(text.token_ids), text.features.source_count
            )
            batch = batch.to(self.distributed.device)
            head = functools.partial(compute_supervised_loss if batch.is_dummy else compute_loss, batch)
            output: HeadOutput = self.policy.model(batch.packed, head, recompute_fraction)
            # FSDP averages over ranks.
            (output.loss * (0 if batch.is_dummy else self.distributed.world_size / denominator)).backward()
            stats.append(output.tokens)
        self.policy.store.free_compute_weights()
        return stats

    @torch.no_grad()
    def step(self, step: int) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes on any rank."""
        # Local shards, because dispatching each op on hundreds of DTensors takes longer than running it.
        shards, gradients = [], []
        for parameter in self.trained.values():
            shards.append(shard := get_local_shard(parameter).detach())
            # A zero gradient still decays the moments.
            shard.grad = (
                torch.zeros_like(shard) if parameter.grad is None else get_local_shard(parameter.grad)
            )
            gradients.append(shard.grad)
            parameter.grad = None
        settings, replica_count = self._settings, self.distributed.world_size // self.plan.shard_size
        squared_norm = self.distributed.all_reduce_sum(
            torch.nn.utils.get_total_norm(gradients).double().square()
        )
        total_norm = (squared_norm / replica_count).sqrt().float()
        if not math.isfinite(norm := total_norm.item()):
            return norm
        if norm > settings.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(shards, settings.max_grad_norm, total_norm)
        state = {
            key: list(map(get_local_shard, tensors)) for key, tensors in self._get_optimizer_state().items()
        }
        self.update_count += 1
        adamw(
            shards,
            gradients,
            state["exp_avg"],
            state["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=state["step"],
            fused=True,
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=compute_learning_rate(settings, step),
            weight_decay=settings.weight_decay,
            eps=_ADAM_EPSILON,
            maximize=False,
        )
        return norm

    def _get_optimizer_state(self) -> dict[str, list[Tensor]]:
        """Allocated at its first use."""
        if not self._optimizer_state:
            parameters = self.trained.values()
            self._optimizer_state = {key: [torch.zeros_like(p) for p in parameters] for key in _MOMENTS}
            self._optimizer_state["step"] = [
                torch.zeros((), device=self.distributed.device) for _ in parameters
            ]
        return self._optimizer_state

    @contextmanager
    def offload_optimizer_state(self) -> Iterator[None]:
        """Leaves as much GPU memory to the inference engine as the plan assumes."""
        offloaded = []
        keys = _MOMENTS if self.plan.offload_optimizer else ()
        for moment in (
            get_local_shard(tensor) for key in keys for tensor in self._optimizer_state.get(key, ())
        ):
            host_copy = torch.empty_like(moment, device="cpu", pin_memory=moment.is_cuda)
            offloaded.append(
                (moment, moment.untyped_storage().nbytes(), host_copy.copy_(moment, non_blocking=True))
            )
            moment.untyped_storage().resize_(0)
        # The built-in engine empties the cache itself, and only if it has to.
        if not self._engine_is_in_process:
            torch.cuda.empty_cache()
        yield
        for moment, byte_count, host_copy in offloaded:
            moment.untyped_storage().resize_(byte_count)
            moment.copy_(host_copy, non_blocking=True)
