"""Detects NVIDIA GPUs that torch cannot use, so that a job does not fall back to the CPU unnoticed."""

import os
from pathlib import Path

import torch

from pointrft.utils.errors import PointRftError

# sysfs lists a GPU even when no driver is loaded.
_PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR_ID, _DISPLAY_CLASS_PREFIX = "0x10de", "0x03"


def check_cuda_works() -> None:
    """Raises if this machine has NVIDIA GPUs, the user has not hidden them, and CUDA is unavailable."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or torch.cuda.is_available():
        return
    if gpu_count := _count_nvidia_gpus():
        raise PointRftError(
            f"this machine has NVIDIA GPUs ({gpu_count}), but CUDA does not work: {_find_cuda_failure()}. "
            'Install a driver and a torch build that match, or set CUDA_VISIBLE_DEVICES="" to use the CPU'
        )


def _count_nvidia_gpus() -> int:
    return sum(
        (device / "vendor").read_text().strip() == _NVIDIA_VENDOR_ID
        and (device / "class").read_text().startswith(_DISPLAY_CLASS_PREFIX)
        for device in _PCI_DEVICES_DIRECTORY.glob("*")
    )


def _find_cuda_failure() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    try:
        # Unlike is_available, this raises the driver's error.
        torch.cuda.init()
    except RuntimeError as error:
        return f"{str(error).strip().rstrip('.')} (torch was built for CUDA {torch.version.cuda})"
    return "torch finds no device"
