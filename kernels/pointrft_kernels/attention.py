"""Attention within segments of a packed sequence: varlen flash attention on a GPU."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import uses_triton
from .plan import Segments


def packed_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """`query` and the result are (queries, heads, head_dim); `key` and `value` (keys, kv_heads, head_dim).

    The causal mask is aligned to the bottom right: a segment's last query attends to all its keys.
    """
    # Flash attention has no fp32 form.
    if not query.is_cpu and query.dtype != torch.float32 and uses_triton(query):
        return _call_flash_attention(query, key, value, segments, causal)
    return _packed_attention_reference(query, key, value, segments, causal)


def get_attention_backend() -> str:
    """The library that provides flash attention on a GPU."""
    return "flash-attn" if _import_flash_attn_varlen() else "torch"


@functools.cache
def _import_flash_attn_varlen() -> Callable[..., Tensor] | None:
    # flash-attn 4 imports under the same name, but lacks this function and cannot train on an A100.
    try:
        return getattr(importlib.import_module("flash_attn"), "flash_attn_varlen_func", None)
    except ModuleNotFoundError:
        return None


@functools.cache
def import_torch_varlen() -> Callable[..., Tensor]:
    # The import takes seconds, which a process on a CPU need not spend.
    attend: Callable[..., Tensor] = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    # torch 2.11 lacks this option, and passes grouped key heads to its flash kernel unchecked.
    has_option = "enable_gqa" in inspect.signature(attend).parameters
    return functools.partial(attend, enable_gqa=True) if has_option else attend


def _call_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool
) -> Tensor:
    cu_seqlens = segments.cu_seqlens_q, segments.cu_seqlens_k
    max_seqlens = max(segments.query_lengths), max(segments.key_lengths)
    if flash_attn_varlen := _import_flash_attn_varlen():
        return flash_attn_varlen(query, key, value, *cu_seqlens, *max_seqlens, causal=causal)
    window_size = (-1, 0 if causal else -1)
    return import_torch_varlen()(
        query, key, value.contiguous(), *cu_seqlens, *max_seqlens, window_size=window_size
    )


class _SegmentBatches(NamedTuple):
    """Segments sorted by shape, so that all of one shape take a single call."""

    shapes: list[tuple[int, int, int]]  # segment count, query length, key length
    permutations: tuple[Tensor, Tensor, Tensor] | None  # of queries, of keys, of outputs; None if sorted


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)  # the result may next serve a pass with gradients
def _batch_segments(query_lengths: tuple[int, ...], key_lengths: tuple[int, ...]) -> _SegmentBatches:
    indices_by_shape: dict[tuple[int, int], list[int]] = {}
    for index, shape in enumerate(zip(query_lengths, key_lengths, strict=True)):
        indices_by_shape.setdefault(shape, []).append(index)
    shapes = [(len(indices), *shape) for shape, indices in indices_by_shape.items()]
    order = [index for indices in indices_by_shape.values() for index in indices]
    if order == sorted(order):
        return _SegmentBatches(shapes, None)

    def permute_rows(lengths: tuple[int, ...]) -> Tensor:
        segment_rows = torch.arange(sum(lengths)).split(lengths)
        return torch.cat([segment_rows[index] for index in order])

    query_rows = permute_rows(query_lengths)
    return _SegmentBatches(shapes, (query_rows, permute_rows(key_lengths), query_rows.argsort()))


def _packed_attention_reference(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool
) -> Tensor:
    shapes, permutations = _batch_segments(segments.query_lengths, segments.key_lengths)
    if permutations:
        query_rows, key_rows, output_rows = (rows.to(query.device) for rows in permutations)
        query = query.index_select(0, query_rows)
        key, value = key.index_select(0, key_rows), value.index_select(0, key_rows)
    queries = query.split([count * length for count, length, _ in shapes])
    keys, values = (x.split([count * length for count, _, length in shapes]) for x in (key, value))
    outputs = []
    for (count, _, _), *inputs in zip(shapes, queries, keys, values, strict=True):
        q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in inputs)
        outputs.append(_call_sdpa(q, k, v, causal).transpose(1, 2).flatten(0, 1))
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return output.index_select(0, output_rows) if permutations else output


def _call_sdpa(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """SDPA aligns its own causal mask to the top left, which equals ours only for equal lengths."""
    attend = functools.partial(F.scaled_dot_product_attention, key=key, value=value, enable_gqa=True)
    query_length, key_length = query.shape[2], key.shape[2]
    if not causal or query_length == key_length:
        return attend(query, is_causal=causal)
    prefix_length = key_length - query_length
    if query_length > prefix_length:
        # With `is_causal` it skips the masked half of the scores. With `attn_mask` it skips nothing.
        return attend(F.pad(query, (0, 0, prefix_length, 0)), is_causal=True)[:, :, prefix_length:]
    mask = query.new_full((query_length, key_length), -torch.inf).triu_(prefix_length + 1)
    return attend(query, attn_mask=mask)
