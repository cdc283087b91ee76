import itertools
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from pointrft.doctor.kernel_checks import TOLERANCES, KernelChecks
from pointrft.synthetic.random_model import QWEN_3B, QWEN_7B
from pointrft_kernels import (
    RowMap,
    Segments,
    add_rms_norm,
    attention,
    fused_linear,
    gather_rows,
    mrope_rotation,
    packed_attention,
    rms_norm,
    rotate,
    swiglu,
    vision_rotation,
)
from pointrft_kernels.plan import upload_tensors
from tests.kernels.support import (
    DTYPE,
    TOLERANCE,
    assert_same_function,
    compute_attention,
    normalize_rms,
    rotate_by_angles,
)
from tests.support import ON_GPU, ROOT, TINY, compute_relative_error

SEGMENT_SHAPES = [(5, 5), (2, 7), (5, 5), (1, 4), (2, 7), (6, 9)]


def test_gather_with_repeats_gaps_and_unread_rows(backend, device):
    index = torch.randint(-1, 9, (37,))
    with torch.device("cpu"):
        rows = RowMap.from_indices(index.tolist(), 11).to(device)
    assert_same_function(
        lambda source, fill: gather_rows(source, rows, fill),
        lambda source, fill: torch.where(index[:, None, None] >= 0, source[index], fill),
        torch.randn(11, 3, 90),
        torch.randn(37, 3, 90),
    )


def test_gather_refuses_tables_that_do_not_fit():
    with pytest.raises(ValueError, match="out of range"):
        RowMap.from_indices([3], 3)
    with pytest.raises(ValueError, match="needs `fill`"):
        gather_rows(torch.zeros(2, 4), RowMap.from_indices([0, -1], 2))


def test_one_upload_keeps_every_dtype_and_shape(device):
    with torch.device("cpu"):
        tensors = [
            torch.arange(3).int(),
            torch.rand(2, 3).double().T,
            torch.empty(0).long(),
            torch.rand(5) > 0.5,
        ]
        uploaded = upload_tensors(tensors, device)
    torch.testing.assert_close(uploaded, tensors, check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "num_heads", "num_kv_heads", "head_dim"),
    [("sections", 28, 4, 128), ("interleaved", 16, 2, 128), ("vision", 16, 16, 80)],
)
def test_rotary_is_a_complex_product(backend, kind, num_heads, num_kv_heads, head_dim):
    if kind == "vision":
        positions = torch.randint(0, 90, (2, 7))
        rotation = vision_rotation(positions, head_dim, 1e4)
        angles = (positions.T[:, :, None] * 1e4 ** -(torch.arange(20).double() / 20)).flatten(1)
    else:
        positions, interleaved = torch.randint(0, 90, (3, 7)), kind == "interleaved"
        rotation = mrope_rotation(positions, (24, 20, 20) if interleaved else (16, 24, 24), 1e6, interleaved)
        axes = [0, 1, 2] * 20 + [0] * 4 if interleaved else [0] * 16 + [1] * 24 + [2] * 24
        angles = positions[axes].T * 1e6 ** -(torch.arange(64).double() / 64)
    assert_same_function(
        lambda x: torch.cat(rotate(x[:, :num_heads], x[:, num_heads:], rotation), 1),
        lambda x: rotate_by_angles(x, angles),
        torch.randn(7, num_heads + num_kv_heads, head_dim),
    )


def test_rms_norm_with_and_without_a_residual(any_backend, monkeypatch):
    monkeypatch.setattr("pointrft_kernels.norm._MAX_BACKWARD_PROGRAMS", 4)
    assert_same_function(
        lambda x, residual, weight: torch.cat(
            [*add_rms_norm(x, residual, weight, 1e-6), rms_norm(x, weight, 1e-6)]
        ),
        lambda x, r, weight: torch.cat([normalize_rms(x + r, weight), x + r, normalize_rms(x, weight)]),
        *(torch.randn(9, 80), torch.randn(9, 80), torch.randn(80)),
    )


def test_swiglu_reads_strided_halves(backend):
    assert_same_function(
        lambda x: swiglu(*x.chunk(2, -1)),
        lambda x: F.silu(x[..., :1100]) * x[..., 1100:],
        torch.randn(2, 3, 2200),
    )


@pytest.mark.parametrize("is_adjacent", [False, True])
@pytest.mark.parametrize("swiglu_input", [False, True])
def test_fused_linear_equals_one_linear_layer(backend, is_adjacent, swiglu_input):
    def split(tensor):
        return [part if is_adjacent else part.clone() for part in tensor.split([16, 8, 8])]

    assert_same_function(
        lambda x, weight, bias: fused_linear(x, split(weight), split(bias), swiglu_input),
        lambda x, weight, bias: F.linear(F.silu(x[:, :24]) * x[:, 24:] if swiglu_input else x, weight, bias),
        *(torch.randn(7, 48 if swiglu_input else 24), torch.randn(32, 24), torch.randn(32)),
    )


@pytest.mark.parametrize("is_adjacent", [False, True])
def test_weight_gradients_are_added_to_main_grad_in_fp32(is_adjacent):
    weights = [torch.nn.Parameter(part) for part in torch.randn(32, 24, dtype=DTYPE).split(16)]
    main_grad, x = torch.ones(32, 24), torch.randn(64, 24, dtype=DTYPE)
    for weight, part in zip(weights, main_grad.split(16), strict=True):
        weight.main_grad = part if is_adjacent else part.clone()
    cotangent = torch.randn(64, 32, dtype=DTYPE)
    fused_linear(x, weights).backward(cotangent)
    assert all(weight.grad is None for weight in weights)
    expected = 1 + cotangent.double().T @ x.double()
    assert compute_relative_error(torch.cat([weight.main_grad for weight in weights]), expected) < 1e-5


def build_segments(causal, device):
    cu_seqlens = ([0, *itertools.accumulate(lengths)] for lengths in zip(*SEGMENT_SHAPES, strict=True))
    blocks = (torch.ones(q, k).tril(k - q if causal else k) for q, k in SEGMENT_SHAPES)
    visible = torch.block_diag(*blocks).bool()
    with torch.device("cpu"):
        return Segments.from_cu_seqlens(*cu_seqlens).to(device), visible


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_aligned_to_the_bottom_right(backend, device, causal):
    segments, visible = build_segments(causal, device)
    assert_same_function(
        lambda *inputs: packed_attention(*inputs, segments, causal),
        lambda *inputs: compute_attention(*inputs, visible),
        *(torch.randn(21, 6, 16), torch.randn(37, 2, 16), torch.randn(37, 2, 16)),
    )


@pytest.mark.parametrize("library", ["torch", "flash-attn"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_flash_call_requests_the_right_mask(monkeypatch, device, library, causal):
    """The libraries need a GPU, so each is replaced by plain attention that follows its documentation."""

    def attend(query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, **options):
        is_causal = options.get("causal") or tuple(options.get("window_size", ())) == (-1, 0)
        shapes = list(zip(cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist(), strict=True))
        assert (max_q, max_k) == tuple(map(max, zip(*shapes, strict=True)))
        blocks = (torch.ones(q, k).tril(k - q if is_causal else k) for q, k in shapes)
        return compute_attention(query, key, value, torch.block_diag(*blocks).bool())

    monkeypatch.setattr(
        attention, "_import_flash_attn_varlen", lambda: attend if library == "flash-attn" else None
    )
    monkeypatch.setattr(attention, "import_torch_varlen", lambda: attend if library == "torch" else None)
    segments, visible = build_segments(causal, device)
    inputs = torch.randn(21, 6, 16), torch.randn(37, 2, 16), torch.randn(37, 2, 16)
    output = attention._call_flash_attention(*inputs, segments, causal)
    assert compute_relative_error(output, compute_attention(*inputs, visible)) < TOLERANCE


@pytest.mark.parametrize(
    ("module", "expected"), [({}, "torch"), ({"flash_attn_varlen_func": print}, "flash-attn")]
)
def test_flash_attn_counts_only_if_it_has_the_function(monkeypatch, module, expected):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(**module))
    monkeypatch.setattr(
        attention, "_import_flash_attn_varlen", attention._import_flash_attn_varlen.__wrapped__
    )
    assert attention.get_attention_backend() == expected


@pytest.mark.parametrize("name", KernelChecks.NAMES)
@pytest.mark.parametrize("model", ["3b", "7b"] if ON_GPU else ["tiny"])
def test_kernels_match_their_references_at_a_models_sizes(triton, device, model, name, record_property):
    sizes = {"3b": QWEN_3B, "7b": QWEN_7B, "tiny": TINY}[model]
    with torch.device("cpu"):
        error = KernelChecks(sizes, device, DTYPE, *(() if ON_GPU else ((2, 5), (3, 1, 6)))).compute_error(
            name
        )
    record_property("relative_error", f"{error:.2g}")
    assert error < TOLERANCES[DTYPE]


def test_the_examples_in_the_docs_run(backend):
    blocks, namespace = (
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "kernels.md").read_text(), re.DOTALL),
        {},
    )
    for block in blocks:
        exec(block, namespace)
    assert namespace["weight"].grad.any() and namespace["output"].isfinite().all()
