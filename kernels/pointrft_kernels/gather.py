"""A row gather whose backward pass sums in fp32, in a fixed order.

It inserts image features among the text embeddings, and copies a prompt's keys and last hidden state to
each response that shares them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import jit, launch_kernel, uses_triton
from .plan import RowMap

_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 256


def gather_rows(source: Tensor, rows: RowMap, fill: Tensor | None = None) -> Tensor:
    """`output[i] = source[rows.index[i]]`, or `fill[i]` where the index is -1.

    `source` is (source rows, ...). `fill` and the result are (len(rows.index), ...).
    """
    if len(source) != rows.source_count:
        raise ValueError(f"`rows` reads {rows.source_count} source rows, but `source` has {len(source)}")
    if fill is None and len(rows.output_rows) != len(rows.index):
        raise ValueError("`rows.index` holds -1, so it needs `fill`")
    if fill is not None and fill.shape != (len(rows.index), *source.shape[1:]):
        raise ValueError(f"`fill` must have the output's shape, not {tuple(fill.shape)}")
    if uses_triton(source):
        output: Tensor = _GatherRows.apply(source, fill, rows)
        return output
    if fill is None:
        return source.index_select(0, rows.index)
    return fill.index_put((rows.output_rows,), source.index_select(0, rows.index[rows.output_rows]))


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, fill: Tensor | None, rows: RowMap) -> Tensor:
        """Shapes are as in `gather_rows`."""
        ctx.rows = rows
        fill = None if fill is None else fill.contiguous()
        return _launch_tiled(_gather_kernel, source, len(rows.index), fill, rows.index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows: RowMap = ctx.rows
        grad_source = _launch_tiled(
            _gather_backward_kernel, grad_output, rows.source_count, rows.offsets, rows.output_rows
        )
        if not ctx.needs_input_grad[1]:
            return grad_source, None, None
        grad_fill = grad_output.flatten(1).masked_fill(rows.index[:, None] >= 0, 0)
        return grad_source, grad_fill.view_as(grad_output), None


def _launch_tiled(kernel: Any, source: Tensor, row_count: int, *tables: Tensor | None) -> Tensor:
    output = source.new_empty((row_count, *source.shape[1:]))
    row_size = source.shape[1:].numel()
    launch_kernel(
        kernel,
        (triton.cdiv(row_count, _BLOCK_ROWS), triton.cdiv(row_size, _BLOCK_COLUMNS)),
        *(source.contiguous(), *tables, output, row_count),
        ROW_SIZE=row_size,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )
    return output


@jit
def _gather_kernel(
    source_ptr: tl.tensor,  # (source rows, ROW_SIZE)
    fill_ptr: tl.tensor,  # (row_count, ROW_SIZE), or None
    index_ptr: tl.tensor,  # (row_count,)
    output_ptr: tl.tensor,  # (row_count, ROW_SIZE)
    row_count: tl.tensor,
    ROW_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = (row < row_count) & (column < ROW_SIZE)
    source_row = tl.load(index_ptr + row, mask=row < row_count, other=0).to(tl.int64)
    value = tl.load(source_ptr + source_row * ROW_SIZE + column, mask=mask & (source_row >= 0))
    if fill_ptr is not None:
        fill = tl.load(fill_ptr + row * ROW_SIZE + column, mask=mask & (source_row < 0))
        value = tl.where(source_row >= 0, value, fill)
    tl.store(output_ptr + row * ROW_SIZE + column, value, mask=mask)


@jit
def _gather_backward_kernel(
    grad_output_ptr: tl.tensor,  # (output rows, ROW_SIZE)
    offsets_ptr: tl.tensor,  # (row_count + 1,)
    output_rows_ptr: tl.tensor,  # (offsets[-1],)
    grad_source_ptr: tl.tensor,  # (row_count, ROW_SIZE)
    row_count: tl.tensor,
    ROW_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    offset = tl.load(offsets_ptr + row, mask=row < row_count, other=0)
    end = tl.load(offsets_ptr + row + 1, mask=row < row_count, other=0)
    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    remaining = tl.max(end - offset)
    while remaining > 0:
        output_row = tl.load(output_rows_ptr + offset, mask=offset < end, other=0).to(tl.int64)
        mask = (offset < end) & (column < ROW_SIZE)
        accumulator += tl.load(grad_output_ptr + output_row * ROW_SIZE + column, mask, 0).to(tl.float32)
        offset += 1
        remaining -= 1
    tl.store(grad_source_ptr + row * ROW_SIZE + column, accumulator, (row < row_count) & (column < ROW_SIZE))
