"""SwiGLU on strided inputs, such as the two halves of a fused gate and up projection."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .backend import jit, launch_kernel, uses_triton

_BLOCK_SIZE = 1024


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. Both inputs and the result are (..., intermediate_size)."""
    if gate.shape != up.shape:
        raise ValueError(f"`gate` has shape {tuple(gate.shape)}, but `up` has {tuple(up.shape)}")
    if not uses_triton(gate):
        return F.silu(gate).mul_(up)
    output: Tensor = _Swiglu.apply(*(_flatten_rows(x) for x in (gate, up)))
    return output.view(gate.shape)


def swiglu_backward(gate: Tensor, up: Tensor, grad_output: Tensor) -> Tensor:
    """Returns the gradients of `gate` and `up` as (tokens, 2 * intermediate_size).

    The inputs are (tokens, intermediate_size). `grad_output` must be contiguous, and is overwritten with
    the recomputed `swiglu(gate, up)`, which the forward pass therefore need not save.
    """
    token_count, intermediate_size = gate.shape
    grad_gate_up = gate.new_empty((token_count, 2 * intermediate_size))
    if uses_triton(gate):
        _launch_rowwise(_swiglu_backward_kernel, gate, up, grad_output, grad_gate_up)
        return grad_gate_up
    grad_gate, grad_up = grad_gate_up.chunk(2, 1)
    activated = F.silu(gate)
    torch.mul(grad_output, activated, out=grad_up)
    torch.ops.aten.silu_backward.grad_input(grad_output.mul_(up), gate, grad_input=grad_gate)
    torch.mul(activated, up, out=grad_output)
    return grad_gate_up


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        """Both inputs and the result are (tokens, intermediate_size)."""
        ctx.save_for_backward(gate, up)
        output = gate.new_empty(gate.shape)
        _launch_rowwise(_swiglu_kernel, gate, up, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        return swiglu_backward(gate, up, grad_output.clone(memory_format=torch.contiguous_format)).chunk(2, 1)


def _flatten_rows(x: Tensor) -> Tensor:
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def _launch_rowwise(kernel: Any, gate: Tensor, up: Tensor, *others: Tensor) -> None:
    token_count, intermediate_size = gate.shape
    launch_kernel(
        kernel,
        (token_count, triton.cdiv(intermediate_size, _BLOCK_SIZE)),
        *(gate, up, *others, gate.stride(0), up.stride(0)),
        INTERMEDIATE_SIZE=intermediate_size,
        BLOCK_SIZE=_BLOCK_SIZE,
    )


@jit
def _swiglu_kernel(
    gate_ptr: tl.tensor,  # (tokens, INTERMEDIATE_SIZE)
    up_ptr: tl.tensor,  # (tokens, INTERMEDIATE_SIZE)
    output_ptr: tl.tensor,  # (tokens, INTERMEDIATE_SIZE)
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    INTERMEDIATE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = column < INTERMEDIATE_SIZE
    gate = tl.load(gate_ptr + row * gate_stride + column, mask=mask, other=0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + column, mask=mask, other=0).to(tl.float32)
    tl.store(output_ptr + row * INTERMEDIATE_SIZE + column, gate * tl.sigmoid(gate) * up, mask=mask)


@jit
def _swiglu_backward_kernel(
    gate_ptr: tl.tensor,  # (tokens, INTERMEDIATE_SIZE)
    up_ptr: tl.tensor,  # (tokens, INTERMEDIATE_SIZE)
    grad_output_ptr: tl.tensor,  # (tokens, INTERMEDIATE_SIZE), overwritten with the forward output
    grad_gate_up_ptr: tl.tensor,  # (tokens, 2 * INTERMEDIATE_SIZE)
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    INTERMEDIATE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = column < INTERMEDIATE_SIZE
    gate = tl.load(gate_ptr + row * gate_stride + column, mask=mask, other=0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + column, mask=mask, other=0).to(tl.float32)
    grad_output_ptr += row * INTERMEDIATE_SIZE + column
    grad_output = tl.load(grad_output_ptr, mask=mask, other=0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    activated = gate * sigmoid
    grad_gate_up_ptr += row * (2 * INTERMEDIATE_SIZE) + column
    tl.store(grad_gate_up_ptr, grad_output * up * (sigmoid + activated * (1 - sigmoid)), mask=mask)
    tl.store(grad_gate_up_ptr + INTERMEDIATE_SIZE, grad_output * activated, mask=mask)
    tl.store(grad_output_ptr, activated * up, mask=mask)
