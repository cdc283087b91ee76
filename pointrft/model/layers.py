"""Layers that the text model and the vision towers share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pointrft_kernels import add_rms_norm, fused_linear, swiglu

from .cpu_matmul import Matmul


class Linear(nn.Linear):
    # For inference on a CPU: replaces the matmul of the group of layers that starts with this one.
    packed_matmul: Matmul | None = None

    def forward(self, x: Tensor, fused_with: Sequence["Linear"] = (), swiglu_input: bool = False) -> Tensor:
        """Runs this layer and those in `fused_with` on one input. Shapes are as in `fused_linear`."""
        if self.packed_matmul:
            return self.packed_matmul(swiglu(*x.chunk(2, 1)) if swiglu_input else x)
        layers = (self, *fused_with)
        biases = [] if self.bias is None else [layer.bias for layer in layers]
        return fused_linear(x, [layer.weight for layer in layers], biases, swiglu_input)


class RmsNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum. All are (tokens, hidden_size)."""
        return add_rms_norm(x, residual, self.weight, self.eps)


class GatedMlp(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden_size, intermediate_size, bias=bias)
        self.up_proj = Linear(hidden_size, intermediate_size, bias=bias)
        self.down_proj = Linear(intermediate_size, hidden_size, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """`x` and the result are (tokens, hidden_size)."""
        output: Tensor = self.down_proj(self.gate_proj(x, [self.up_proj]), swiglu_input=True)
        return output


def run_residual_block(
    block: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]],
    hidden: Tensor,
    residual: Tensor | None,
    recompute: bool,
) -> tuple[Tensor, Tensor]:
    """Call this inside the layer's own `forward`, so that recomputation adds no FSDP collective."""
    if not (recompute and torch.is_grad_enabled()):
        return block(hidden, residual)
    # Only the sum is saved for the recomputation.
    hidden = hidden if residual is None else hidden + residual
    outputs: tuple[Tensor, Tensor] = checkpoint(
        block, hidden, None, use_reentrant=False, preserve_rng_state=False
    )
    return outputs
