"""Samples tokens by inverse CDF, so that a token depends only on its logits and its uniform number."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .backend import jit, launch_kernel, uses_triton

# Both implementations choose a chunk of the vocabulary, and then a token in it.
_KERNEL_CHUNK_SIZE, _REFERENCE_CHUNK_SIZE = 2048, 128
_BANNED_LOGIT = -1e30


def sample_tokens(
    logits: Tensor, uniforms: Tensor, temperature: Tensor, banned: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each row's token id (int32) and its log-prob (fp32), both of shape (rows,).

    `logits` is (rows, vocab_size), and the reference may overwrite it. `uniforms` is (rows,) fp64 in [0, 1).
    `temperature` is (1,) fp64, and 0 is greedy. `banned` is a (vocab_size,) boolean mask.
    """
    if not uses_triton(logits):
        return _sample_reference(logits, uniforms, float(temperature), banned)
    row_count, vocab_size = logits.shape
    chunk_size = min(_KERNEL_CHUNK_SIZE, triton.next_power_of_2(vocab_size))
    chunk_count = triton.cdiv(vocab_size, chunk_size)
    chunk_stats = logits.new_empty((row_count, 2, chunk_count), dtype=torch.float32)
    token_ids, logprobs = (logits.new_empty(row_count, dtype=dtype) for dtype in (torch.int32, torch.float32))
    inputs = logits.contiguous(), banned.view(torch.uint8), temperature, chunk_stats
    sizes = {"VOCAB_SIZE": vocab_size, "CHUNK_SIZE": chunk_size, "BANNED_LOGIT": _BANNED_LOGIT}
    launch_kernel(_reduce_chunks_kernel, (row_count, chunk_count), *inputs, **sizes)
    launch_kernel(
        _sample_kernel,
        (row_count,),
        *(*inputs, uniforms, token_ids, logprobs),
        CHUNK_COUNT=chunk_count,
        BLOCK_CHUNKS=triton.next_power_of_2(chunk_count),
        num_warps=8,
        **sizes,
    )
    return token_ids, logprobs


def _sample_reference(
    logits: Tensor, uniforms: Tensor, temperature: float, banned: Tensor
) -> tuple[Tensor, Tensor]:
    scaled = logits.float().index_fill_(1, banned.nonzero()[:, 0], -torch.inf)
    if temperature not in (0, 1):
        scaled /= temperature
    logprobs = scaled.log_softmax(1)
    if temperature:
        row_count, vocab_size = logprobs.shape
        probabilities = logprobs.exp()
        if padding := -vocab_size % _REFERENCE_CHUNK_SIZE:
            probabilities = F.pad(probabilities, (0, padding))
        chunks = probabilities.view(row_count, -1, _REFERENCE_CHUNK_SIZE)
        chunk, uniforms = _invert_cdf_reference(chunks.sum(2), uniforms[:, None])
        offset, _ = _invert_cdf_reference(chunks.take_along_dim(chunk[:, :, None], 1)[:, 0], uniforms)
        token_ids = (chunk * _REFERENCE_CHUNK_SIZE + offset).clamp_(max=vocab_size - 1)
    else:
        token_ids = logprobs.argmax(1, keepdim=True)
    return token_ids[:, 0].int(), logprobs.gather(1, token_ids)[:, 0]


def _invert_cdf_reference(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an index of non-zero weight, and the uniform's relative position within that weight."""
    weights = weights.double()
    cumulative = weights.cumsum(1)
    target = uniforms * cumulative[:, -1:]
    index = (cumulative <= target).sum(1, keepdim=True).clamp_(max=weights.shape[1] - 1)
    fraction = 1 - (cumulative.gather(1, index) - target) / weights.gather(1, index)
    return index, fraction.clamp_(0, 1 - 1e-12)


@jit
def _load_chunk(
    logits_ptr: tl.tensor,
    banned_ptr: tl.tensor,
    temperature: tl.tensor,
    chunk: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BANNED_LOGIT: tl.constexpr,
) -> tl.tensor:
    column = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    mask = column < VOCAB_SIZE
    logits = tl.load(logits_ptr + tl.program_id(0).to(tl.int64) * VOCAB_SIZE + column, mask=mask, other=0)
    scaled = logits.to(tl.float32) * (1 / tl.where(temperature > 0, temperature, 1.0))
    return tl.where(tl.load(banned_ptr + column, mask=mask, other=1) == 0, scaled, BANNED_LOGIT)


@jit
def _invert_cdf(weights: tl.tensor, uniform: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns an index of non-zero weight, and the uniform's relative position within that weight."""
    weights = weights.to(tl.float64)
    indices = tl.arange(0, SIZE)
    cumulative = tl.cumsum(weights, 0)
    target = uniform * tl.sum(weights)
    # Rounding can leave the target past the last sum.
    last_index = tl.max(tl.where(weights > 0, indices, 0))
    index = tl.min(tl.where((cumulative > target) & (weights > 0), indices, last_index))
    return index, tl.sum(
        tl.where(indices == index, 1 - (cumulative - target) / tl.maximum(weights, 1e-37), 0.0)
    )


@jit
def _reduce_chunks_kernel(
    logits_ptr: tl.tensor,  # (rows, VOCAB_SIZE)
    banned_ptr: tl.tensor,  # (VOCAB_SIZE,) uint8
    temperature_ptr: tl.tensor,  # (1,)
    chunk_stats_ptr: tl.tensor,  # (rows, 2, chunks): the maximum, and the sum of exp(logit - maximum)
    VOCAB_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BANNED_LOGIT: tl.constexpr,
) -> None:
    chunk, chunk_count = tl.program_id(1), tl.num_programs(1)
    temperature = tl.load(temperature_ptr).to(tl.float32)
    logits = _load_chunk(logits_ptr, banned_ptr, temperature, chunk, VOCAB_SIZE, CHUNK_SIZE, BANNED_LOGIT)
    chunk_max = tl.max(logits)
    chunk_stats_ptr += tl.program_id(0) * 2 * chunk_count + chunk
    tl.store(chunk_stats_ptr, chunk_max)
    tl.store(chunk_stats_ptr + chunk_count, tl.sum(tl.exp(logits - chunk_max)))


@jit
def _sample_kernel(
    logits_ptr: tl.tensor,  # (rows, VOCAB_SIZE)
    banned_ptr: tl.tensor,  # (VOCAB_SIZE,) uint8
    temperature_ptr: tl.tensor,  # (1,)
    chunk_stats_ptr: tl.tensor,  # (rows, 2, CHUNK_COUNT)
    uniforms_ptr: tl.tensor,  # (rows,) fp64
    token_ids_ptr: tl.tensor,  # (rows,)
    logprobs_ptr: tl.tensor,  # (rows,)
    CHUNK_COUNT: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BANNED_LOGIT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    temperature = tl.load(temperature_ptr).to(tl.float32)
    chunks, offsets = tl.arange(0, BLOCK_CHUNKS), tl.arange(0, CHUNK_SIZE)
    chunk_stats_ptr += row * 2 * CHUNK_COUNT + chunks
    chunk_maxima = tl.load(chunk_stats_ptr, mask=chunks < CHUNK_COUNT, other=BANNED_LOGIT)
    chunk_sums = tl.load(chunk_stats_ptr + CHUNK_COUNT, mask=chunks < CHUNK_COUNT, other=0)
    row_max = tl.max(chunk_maxima)
    chunk_weights = chunk_sums * tl.exp(chunk_maxima - row_max)

    chunk, uniform = _invert_cdf(chunk_weights, tl.load(uniforms_ptr + row), BLOCK_CHUNKS)
    chunk = tl.where(temperature > 0, chunk, tl.argmax(chunk_maxima, 0))
    logits = _load_chunk(logits_ptr, banned_ptr, temperature, chunk, VOCAB_SIZE, CHUNK_SIZE, BANNED_LOGIT)
    offset, _ = _invert_cdf(tl.exp(logits - tl.max(logits)), uniform, CHUNK_SIZE)
    offset = tl.where(temperature > 0, offset, tl.argmax(logits, 0))

    logit = tl.sum(tl.where(offsets == offset, logits, 0.0))
    # With NaN logits the id must still be valid. The log-prob is then NaN, which the trainer reports.
    tl.store(token_ids_ptr + row, tl.minimum(chunk * CHUNK_SIZE + offset, VOCAB_SIZE - 1))
    tl.store(logprobs_ptr + row, logit - row_max - tl.log(tl.sum(chunk_weights)))
