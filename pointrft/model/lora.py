"""Low-rank adapters on the text model's linear layers."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from pointrft_kernels import fused_linear

from .layers import Linear
from .vlm import VisionLanguageModel

LORA_TARGET_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class LoraLinear(Linear):
    """Computes with `weight + scale * lora_B @ lora_A`."""

    def __init__(self, base: Linear, rank: int, scale: float) -> None:
        super().__init__(base.in_features, base.out_features, base.bias is not None, device="meta")
        self.requires_grad_(False)
        self.lora_A = nn.Parameter(self.weight.new_empty(rank, self.in_features))
        self.lora_B = nn.Parameter(self.weight.new_empty(self.out_features, rank))
        self.scale = scale

    def forward(self, x: Tensor, fused_with: Sequence[Linear] = (), swiglu_input: bool = False) -> Tensor:
        """Shapes are as in `fused_linear`. The layers in `fused_with` have adapters too."""
        if not self.scale:
            return super().forward(x, fused_with, swiglu_input)
        layers = cast(Sequence[LoraLinear], (self, *fused_with))
        if swiglu_input:
            # One call, so that SwiGLU is computed once. A text layer's down projection has no bias.
            outputs = fused_linear(x, [self.weight, self.lora_A], swiglu_input=True)
            output, low_rank = outputs.split([self.out_features, len(self.lora_A)], 1)
            return torch.addmm(output, low_rank.contiguous(), self.lora_B.T, alpha=self.scale)
        low_rank = fused_linear(x, [layer.lora_A for layer in layers])
        lora_b = torch.block_diag(*(layer.lora_B for layer in layers)) if fused_with else self.lora_B
        return super().forward(x, fused_with).addmm_(low_rank, lora_b.T, alpha=self.scale)


def add_adapters(model: VisionLanguageModel, rank: int, scale: float) -> None:
    """`model` is on the meta device. Everything else is frozen, the vision tower included."""
    model.requires_grad_(False)
    targets = {layer for group in model.list_linear_groups() for layer in group}
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, Linear) and child in targets:
                setattr(module, name, LoraLinear(child, rank, scale))


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def get_adapter_scale(model: VisionLanguageModel, layer_name: str) -> float:
    return cast(LoraLinear, model.get_submodule(layer_name)).scale


def init_lora_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's initialization, with which the adapted model equals its base. The same on every rank."""
    if name.endswith(".lora_B"):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


@contextmanager
def disable_adapters(model: VisionLanguageModel) -> Iterator[None]:
    scales = {module: module.scale for module in model.modules() if isinstance(module, LoraLinear)}
    for module in scales:
        module.scale = 0.0
    try:
        yield
    finally:
        for module, scale in scales.items():
            module.scale = scale
