"""Chooses between an op's kernel and its PyTorch reference."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch import Tensor

# Triton reads the same variable when a kernel is defined, which is at import.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

jit: Callable[[Callable[..., Any]], Any] = triton.jit

# A plain global, not a context variable: autograd runs CUDA backward passes on its own threads.
_references_only = False


def uses_triton(tensor: Tensor) -> bool:
    """True on a GPU, and on a CPU under TRITON_INTERPRET=1."""
    return (not tensor.is_cpu or INTERPRETED) and not _references_only


def uses_cpu_kernel(tensor: Tensor) -> bool:
    """True where an op that has a kernel for the CPU runs it. None of them computes in half precision."""
    is_supported = tensor.is_cpu and tensor.dtype in (torch.float32, torch.uint8)
    return is_supported and not (INTERPRETED or _references_only)


@contextmanager
def references(enabled: bool = True) -> Iterator[None]:
    """Runs every op through its PyTorch reference, on any device."""
    global _references_only
    previous, _references_only = _references_only, enabled
    try:
        yield
    finally:
        _references_only = previous


def launch_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launches on the device of the tensor `args[0]`. Triton would use the current device."""
    with torch.cuda.device_of(args[0]):
        # Triton 3.10 stops fusing multiplications with additions by default, and 3.9 warns of it.
        kernel[grid](*args, enable_fp_fusion=True, **options)
