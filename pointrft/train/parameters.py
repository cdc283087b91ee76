"""Where a model's parameters are stored: sharded by FSDP2, or whole on a single rank.

Trained parameters are fp32 master weights, and frozen ones are stored in the compute dtype.
"""

import functools
from typing import Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from pointrft.distributed.context import COLLECTIVE_TIMEOUT, DistributedContext
from pointrft.memory.planner import MemoryPlan
from pointrft.model.buckets import Bucket, order_for_fusion
from pointrft.model.vlm import VisionLanguageModel
from pointrft_kernels.linear import get_main_grad


class ParameterStore(Protocol):
    parameters: dict[str, nn.Parameter]  # this rank's persistent, uninitialized parameters
    shard_group: dist.ProcessGroup | None

    def prepare_forward(self, is_last_micro_batch: bool) -> None:
        """If gradients are enabled, the following backward pass adds to the `grad` of `parameters`."""

    def free_compute_weights(self) -> None:
        """Frees the copies in the compute dtype, which an optimizer step would leave stale."""


def create_parameter_store(
    model: VisionLanguageModel, plan: MemoryPlan, distributed: DistributedContext
) -> ParameterStore:
    """`model` is on the meta device, and its `requires_grad` flags are final."""
    # On one rank, FSDP only serves to hold one layer's compute weights at a time.
    casts_by_layer = plan.reshard and plan.dtype != torch.float32
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    if distributed.world_size > 1 or (casts_by_layer and is_trained):
        return FsdpParameterStore(model, plan, distributed)
    return LocalParameterStore(model, plan.dtype, distributed.device)


class LocalParameterStore:
    """Flat buffers, in which fused projections are one matrix and add their gradients straight into fp32."""

    shard_group: dist.ProcessGroup | None = None

    def __init__(self, model: VisionLanguageModel, dtype: torch.dtype, device: torch.device) -> None:
        is_trained = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
        shapes = order_for_fusion(model.get_weight_shapes())
        self._trained_shapes = {name: shape for name, shape in shapes.items() if is_trained[name]}
        frozen = Bucket.empty({n: shape for n, shape in shapes.items() if not is_trained[n]}, dtype, device)
        self._master = Bucket.empty(self._trained_shapes, torch.float32, device)
        self._compute = self._master
        if dtype != torch.float32:
            self._compute = Bucket.empty(self._trained_shapes, dtype, device)
        model.assign_parameters({**frozen.tensors, **self._compute.tensors})
        self._compute_parameters = {name: p for name, p in model.named_parameters() if is_trained[name]}
        stored = frozen.tensors | self._master.tensors
        self.parameters = {name: nn.Parameter(stored[name], trained) for name, trained in is_trained.items()}
        for parameter in self._compute_parameters.values():
            parameter.register_post_accumulate_grad_hook(_move_to_main_grad)
        self._has_main_grads = False
        self.free_compute_weights()

    def prepare_forward(self, is_last_micro_batch: bool) -> None:
        flat = self._compute.flat
        if flat.untyped_storage().nbytes() < flat.nbytes:
            flat.untyped_storage().resize_(flat.nbytes)
            flat.data.copy_(self._master.flat)
        if self._has_main_grads or not torch.is_grad_enabled():
            return
        gradients = Bucket.from_buffer(torch.zeros_like(self._master.flat), self._trained_shapes).tensors
        for name, parameter in self._compute_parameters.items():
            master = self.parameters[name]
            master.grad = gradients[name] if master.grad is None else master.grad
            vars(parameter)["main_grad"] = master.grad
        self._has_main_grads = True

    def free_compute_weights(self) -> None:
        if self._compute is not self._master:
            self._compute.flat.untyped_storage().resize_(0)
        for parameter in self._compute_parameters.values():
            vars(parameter).pop("main_grad", None)
        self._has_main_grads = False


def _move_to_main_grad(parameter: Tensor) -> None:
    """For the parameters whose op does not add to `main_grad` itself."""
    if parameter.grad is not None and (main_grad := get_main_grad(parameter)) is not None:
        main_grad.add_(parameter.grad)
        parameter.grad = None


class FsdpParameterStore:
    def __init__(self, model: VisionLanguageModel, plan: MemoryPlan, distributed: DistributedContext) -> None:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else plan.dtype)
        mesh = create_device_mesh(distributed, plan.shard_size)
        # Inputs keep their dtypes: the rotary tables must stay fp32.
        precision = MixedPrecisionPolicy(plan.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._units: list[FSDPModule] = []
        self._defer_reduce_scatter = plan.defer_reduce_scatter
        for module in (*model.list_fsdp_units(), model):
            # The root owns the embedding and the head, which the backward pass needs first.
            reshard = plan.reshard and module is not model
            unit = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
            unit.set_reshard_after_backward(plan.reshard, recurse=False)
            self._units.append(unit)
        model.to_empty(device=distributed.device)
        # While a unit is unsharded, its modules hold temporary parameters instead of these.
        self.parameters = dict(model.named_parameters())
        self.shard_group: dist.ProcessGroup | None = mesh.get_group("shard")

    def prepare_forward(self, is_last_micro_batch: bool) -> None:
        root = self._units[-1]
        root.set_requires_gradient_sync(is_last_micro_batch or not self._defer_reduce_scatter)
        # Gradients cross nodes once an update, not once a micro-batch.
        root.set_requires_all_reduce(is_last_micro_batch)

    def free_compute_weights(self) -> None:
        for unit in self._units:
            unit.reshard()


@functools.cache
def create_device_mesh(distributed: DistributedContext, shard_size: int) -> DeviceMesh:
    """Collective. `init_device_mesh` would give its groups torch's default timeout instead of ours."""
    device_type = distributed.device.type
    if shard_size == distributed.world_size:
        world = cast(dist.ProcessGroup, dist.group.WORLD)
        return DeviceMesh.from_group(world, device_type, mesh_dim_names=("shard",))
    ranks = torch.arange(distributed.world_size, dtype=torch.int32).view(-1, shard_size)
    groups = [
        dist.new_subgroups_by_enumeration(members.tolist(), timeout=COLLECTIVE_TIMEOUT)[0]
        for members in (ranks.T, ranks)
    ]
    return DeviceMesh.from_group(
        cast(list[dist.ProcessGroup], groups), device_type, ranks, mesh_dim_names=("replica", "shard")
    )
