"""Replaces SGLang's CUDA-only kernel package, so that the real engine starts on a CPU."""

import pkgutil

import torch

# Importing Qwen's processor module looks these operators up, but never runs them.
for operator in (
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_mul_cpu",
):
    torch.library.define(f"sgl_kernel::{operator}", "() -> ()")

# Without an argument, a CUDA build of torch returns torch.cuda even with no GPU, which crashes a release.
get_device_module = torch.get_device_module
torch.get_device_module = lambda device=None: get_device_module(device or "cpu")

iter_all_modules = pkgutil.iter_modules


def iter_tested_modules(path=None, prefix=""):
    """Shortens start-up: SGLang's registries would import hundreds of other models in each process."""
    is_registry = prefix in ("sglang.srt.models.", "sglang.srt.multimodal.processors.")
    for module in iter_all_modules(path, prefix):
        if not is_registry or ("qwen" in module.name and module.name.endswith("_vl")):
            yield module


pkgutil.iter_modules = iter_tested_modules


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_unavailable(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return raise_unavailable
