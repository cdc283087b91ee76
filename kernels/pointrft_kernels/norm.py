"""RMSNorm, alone and fused with the residual addition."""

from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .backend import INTERPRETED, jit, launch_kernel, uses_cpu_kernel, uses_triton

# Each sums the weight's gradient over its own rows. This many fill any current GPU.
_MAX_BACKWARD_PROGRAMS = 512


class QueryKeyNorm(NamedTuple):
    """RMSNorm of each query and key head, with (head_dim,) weights."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float

    def apply(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and results are (tokens, heads, head_dim)."""
        return rms_norm(query, self.query_weight, self.eps), rms_norm(key, self.key_weight, self.eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x` and the result are (..., hidden_size), and `weight` is (hidden_size,)."""
    if x.requires_grad and uses_cpu_kernel(x):
        return cast(Tensor, _CpuRmsNorm.apply(x, weight, eps))
    # Liger's kernels use libdevice and typed scalars, which Triton's interpreter lacks.
    if INTERPRETED or not uses_triton(x):
        return F.rms_norm(x, weight.shape, weight, eps)
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    output: Tensor = LigerRMSNormFunction.apply(x, weight, eps)
    return output


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum. All but `weight` are (tokens, hidden_size)."""
    if residual is None or not uses_triton(x):
        residual = x if residual is None else x + residual
        return rms_norm(residual, weight, eps), residual
    outputs: tuple[Tensor, Tensor] = _AddRmsNorm.apply(x.contiguous(), residual.contiguous(), weight, eps)
    return outputs


class _CpuRmsNorm(torch.autograd.Function):
    """On a CPU torch fuses LayerNorm's backward pass, but runs RMSNorm's as a dozen ops."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Shapes are as in `rms_norm`."""
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / len(weight) + ctx.eps).rsqrt()
        output_mask = True, ctx.needs_input_grad[1], False
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, x, weight.shape, torch.zeros_like(scale), scale, weight, None, output_mask
        )
        # With a mean of 0 the two gradients differ only by this term, which LayerNorm subtracts.
        return grad_x.add_(scale * (grad_output @ weight[:, None]) / len(weight)), grad_weight, None


class _AddRmsNorm(torch.autograd.Function):
    """Liger's version compiles its backward kernel again for almost every number of tokens."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Shapes are as in `add_rms_norm`."""
        output, total = torch.empty_like(x), torch.empty_like(x)
        launch_kernel(
            _add_rms_norm_kernel, (len(x),), x, residual, weight, output, total, eps, **_get_options(x)
        )
        ctx.save_for_backward(total, weight)
        ctx.eps = eps
        return output, total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        program_count = min(len(total), _MAX_BACKWARD_PROGRAMS)
        grad_input = torch.empty_like(total)
        partial_sums = total.new_empty((program_count, len(weight)), dtype=torch.float32)
        launch_kernel(
            _add_rms_norm_backward_kernel,
            (program_count,),
            *(total, weight, grad_output.contiguous(), grad_total.contiguous(), grad_input, partial_sums),
            *(len(total), ctx.eps),
            **_get_options(total),
        )
        grad_weight = partial_sums.sum(0).to(weight.dtype) if ctx.needs_input_grad[2] else None
        return grad_input, grad_input, grad_weight, None


def _get_options(x: Tensor) -> dict[str, int]:
    block_size = triton.next_power_of_2(x.shape[1])
    return {"HIDDEN_SIZE": x.shape[1], "BLOCK_SIZE": block_size, "num_warps": 8 if block_size > 1024 else 4}


@jit
def _add_rms_norm_kernel(
    x_ptr: tl.tensor,  # (tokens, HIDDEN_SIZE), as are all but the weight
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,  # (HIDDEN_SIZE,)
    output_ptr: tl.tensor,
    total_ptr: tl.tensor,
    eps: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_SIZE)
    offset, mask = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + column, column < HIDDEN_SIZE
    weight = tl.load(weight_ptr + column, mask=mask, other=0).to(tl.float32)
    total = tl.load(x_ptr + offset, mask=mask, other=0) + tl.load(residual_ptr + offset, mask=mask, other=0)
    tl.store(total_ptr + offset, total, mask=mask)
    total = total.to(tl.float32)
    tl.store(
        output_ptr + offset, total * tl.rsqrt(tl.sum(total * total) / HIDDEN_SIZE + eps) * weight, mask=mask
    )


@jit
def _add_rms_norm_backward_kernel(
    total_ptr: tl.tensor,  # (token_count, HIDDEN_SIZE), as are the three gradients
    weight_ptr: tl.tensor,  # (HIDDEN_SIZE,)
    grad_output_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    grad_input_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,  # (programs, HIDDEN_SIZE): of the weight's gradient
    token_count: tl.tensor,
    eps: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_SIZE)
    mask = column < HIDDEN_SIZE
    weight = tl.load(weight_ptr + column, mask=mask, other=0).to(tl.float32)
    grad_weight = tl.zeros((BLOCK_SIZE,), tl.float32)
    row = tl.program_id(0)
    while row < token_count:
        offset = row.to(tl.int64) * HIDDEN_SIZE + column
        total = tl.load(total_ptr + offset, mask=mask, other=0).to(tl.float32)
        grad_output = tl.load(grad_output_ptr + offset, mask=mask, other=0).to(tl.float32)
        grad_total = tl.load(grad_total_ptr + offset, mask=mask, other=0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(total * total) / HIDDEN_SIZE + eps)
        normalized, grad_normalized = total * scale, grad_output * weight
        projection = tl.sum(normalized * grad_normalized) / HIDDEN_SIZE
        tl.store(
            grad_input_ptr + offset, grad_total + scale * (grad_normalized - normalized * projection), mask
        )
        grad_weight += grad_output * normalized
        row += tl.num_programs(0)
    tl.store(partial_sums_ptr + tl.program_id(0) * HIDDEN_SIZE + column, grad_weight, mask=mask)
