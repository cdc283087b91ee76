"""Plain fp64 PyTorch, and the comparison with it."""

import torch

from tests.support import ON_GPU, compute_relative_error

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 2e-2 if ON_GPU else 1e-5


def assert_same_function(op, reference, *inputs):
    """Compares the output, and the gradients for one random cotangent."""
    results, cotangent = [], None
    for function, dtype in ((op, DTYPE), (reference, torch.float64)):
        leaves = [x.to(DTYPE).to(dtype, copy=True).requires_grad_() for x in inputs]
        output = function(*(x.clone() for x in leaves))
        cotangent = torch.randn_like(output) if cotangent is None else cotangent.to(dtype)
        results.append([output.detach().clone(), *torch.autograd.grad(output, leaves, cotangent.clone())])
    for actual, expected in zip(*results, strict=True):
        assert compute_relative_error(actual, expected) < TOLERANCE


def compute_attention(query, key, value, visible):
    group_size = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(group_size, 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), value)


def rotate_by_angles(x, angles):
    rotated = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)[:, None]
    return torch.cat([rotated.real, rotated.imag], -1)


def normalize_rms(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
