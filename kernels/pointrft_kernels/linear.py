"""Several linear layers on one input, in one matmul where their weights are adjacent in memory.

A weight may have a `main_grad` attribute, as in Megatron-LM: an fp32 tensor of its shape. Its gradient is
then added to that tensor by the matmul itself, and `weight.grad` stays unset.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .activation import swiglu, swiglu_backward


def fused_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), swiglu_input: bool = False
) -> Tensor:
    """`F.linear(x, cat(weights), cat(biases))`, without copying the weights.

    `x` is (tokens, in_features), a weight (out_features, in_features), a bias (out_features,), and the result
    (tokens, sum of out_features). With `swiglu_input`, `x` is (tokens, 2 * in_features) and the layers read
    `swiglu` of its halves, which the backward pass recomputes.
    """
    if not torch.is_grad_enabled():
        return _compute_output(x, weights, biases, swiglu_input)
    output: Tensor = _FusedLinear.apply(x, swiglu_input, len(weights), *weights, *biases)
    return output


def view_concatenated(tensors: Sequence[Tensor]) -> Tensor | None:
    """`torch.cat(tensors)` as a view, or None if the tensors are not adjacent in one storage."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    storage, offset = first.untyped_storage(), first.storage_offset()
    for tensor in tensors:
        is_adjacent = tensor.untyped_storage() is storage and tensor.storage_offset() == offset
        if not (is_adjacent and tensor.is_contiguous()):
            return None
        offset += tensor.numel()
    return first.detach().as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())


def get_main_grad(weight: Tensor) -> Tensor | None:
    return getattr(weight, "main_grad", None)


def accumulate_product(accumulator: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds (m, k) @ (k, n) to the fp32 (m, n) `accumulator`, without rounding the product to bf16."""
    if accumulator.is_cuda and left.dtype != torch.float32:
        torch.addmm(accumulator, left, right, out_dtype=torch.float32, out=accumulator)
    else:
        accumulator.addmm_(left.float(), right.float())


def _compute_output(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], swiglu_input: bool
) -> Tensor:
    if swiglu_input:
        x = swiglu(*x.chunk(2, 1))
    if (weight := view_concatenated(weights)) is not None:
        bias = view_concatenated(biases) if biases else None
        return F.linear(x, weight, torch.cat(list(biases)) if biases and bias is None else bias)
    sizes = [len(weight) for weight in weights]
    output = x.new_empty((len(x), sum(sizes)))
    for index, columns in enumerate(output.split(sizes, 1)):
        if biases:
            torch.addmm(biases[index], x, weights[index].T, out=columns)
        else:
            torch.mm(x, weights[index].T, out=columns)
    return output


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, swiglu_input: bool, weight_count: int, *parameters: Tensor) -> Tensor:
        """`parameters` are the weights, then the biases. Shapes are as in `fused_linear`."""
        weights = parameters[:weight_count]
        needs_weight_grad = any(ctx.needs_input_grad[3 : 3 + weight_count])
        ctx.save_for_backward(x if swiglu_input or needs_weight_grad else None, *weights)
        ctx.swiglu_input, ctx.main_grads = swiglu_input, [get_main_grad(weight) for weight in weights]
        return _compute_output(x, weights, parameters[weight_count:], swiglu_input)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        sizes = [len(weight) for weight in weights]
        needs_weight_grads = ctx.needs_input_grad[3 : 3 + len(weights)]
        needs_bias_grads = ctx.needs_input_grad[3 + len(weights) :]
        grad_columns = grad_output.split(sizes, 1)

        grad_x = None
        if ctx.needs_input_grad[0] or ctx.swiglu_input:
            if (weight := view_concatenated(weights)) is not None:
                grad_x = grad_output @ weight
            else:
                grad_x = grad_columns[0] @ weights[0]
                for columns, weight in zip(grad_columns[1:], weights[1:], strict=True):
                    grad_x.addmm_(columns, weight)
            if ctx.swiglu_input:
                gate, up = x.chunk(2, 1)
                x, grad_x = grad_x, swiglu_backward(gate, up, grad_x)

        grad_weights: list[Tensor | None] = [None] * len(weights)
        has_main_grads = all(needs_weight_grads) and all(grad is not None for grad in ctx.main_grads)
        if has_main_grads and (main_grad := view_concatenated(ctx.main_grads)) is not None:
            accumulate_product(main_grad, grad_output.T, x)
        else:
            for index, (columns, main_grad) in enumerate(zip(grad_columns, ctx.main_grads, strict=True)):
                if needs_weight_grads[index] and main_grad is not None:
                    accumulate_product(main_grad, columns.T, x)
                elif needs_weight_grads[index]:
                    grad_weights[index] = columns.T @ x
        grad_biases = (
            grad_output.sum(0).split(sizes) if any(needs_bias_grads) else [None] * len(needs_bias_grads)
        )
        return grad_x, None, None, *grad_weights, *grad_biases
