"""Prints versions and back ends, checks the kernels and the recipe's engine, and prints its memory plan."""

import platform
import shutil
import subprocess
from importlib import metadata

import torch

from pointrft.config import EngineSettings, RftConfig, RunConfig
from pointrft.distributed.context import DistributedContext, init_distributed
from pointrft.memory.planner import GIB, Hardware
from pointrft.model.config import resolve_compute_dtype
from pointrft.model.files import PretrainedModelFiles
from pointrft.recipe import Values, build, iter_setting_defaults
from pointrft.rollout.factory import choose_engine
from pointrft.rollout.sglang.toolkit import check_toolkit, find_cuda_home
from pointrft.synthetic.random_model import QWEN_3B, ModelSizes
from pointrft.utils.errors import raise_if_errors
from pointrft.utils.logging import print_lines
from pointrft_kernels import get_attention_backend, uses_triton

from .kernel_checks import TOLERANCES, KernelChecks
from .plan_report import print_memory_plan
from .trial_run import run_trial

_PACKAGES = ("pointrft", "torch", "triton", "transformers", "liger-kernel", "flash-attn", "sglang")
_GPUS_PER_NODE = 8


def run_doctor(values: Values, gpu_count: int | None, gpu_gib: float | None) -> None:
    """Collective. `gpu_count` and `gpu_gib` describe another machine, for which the plan is made."""
    config = _build_config(values) if values else None
    distributed = _init_and_print_environment()
    on_gpu = distributed.device.type == "cuda"
    runs_trial = config is not None and not (gpu_count or gpu_gib)
    with distributed.propagate_errors():
        # A recipe for another machine may need an engine that this one does not have.
        engine = choose_engine(config.rollout if config and runs_trial else EngineSettings(), on_gpu)
        lines = [
            f"Attention: {f'flash, from {get_attention_backend()}' if on_gpu else 'PyTorch (no GPU)'}",
            f"Inference engine: {engine}",
        ]
        if engine == "sglang" and on_gpu and torch.version.cuda:
            cuda_home = find_cuda_home()
            lines.append(f"CUDA toolkit: {check_toolkit(cuda_home, torch.version.cuda)}, in {cuda_home}")
        kernel_lines, errors = _check_kernels(distributed.device)
        if distributed.is_main_process:
            print_lines(*lines, *kernel_lines)
        raise_if_errors(f"the kernels on rank {distributed.rank}", errors)
    if config is None:
        return
    with distributed.propagate_errors():
        prompt_settings = config.prompt.model_dump(exclude_none=True)
        model_files = PretrainedModelFiles.open(config.model.path, prompt_settings, weights=False)
    hardware = _describe_hardware(config, distributed, gpu_count, gpu_gib)
    print_memory_plan(config, model_files, hardware, distributed)
    if runs_trial:
        summary = run_trial(config, model_files.model_config.spec.model_type, distributed)
        if distributed.is_main_process:
            print_lines(summary)


def _build_config(values: Values) -> RunConfig:
    """Without `stage`, settings with a key that only RFT has are taken as RFT, and any others as SFT."""
    has_rft_key = not values.keys() <= dict(iter_setting_defaults(RunConfig)).keys()
    stage = values.get("stage", "rft" if has_rft_key else "sft")
    return build(RftConfig if stage == "rft" else RunConfig, {"output": "unused"} | values)


def _init_and_print_environment() -> DistributedContext:
    """The versions are also printed if CUDA does not work, since they are needed to find the cause."""
    lines = [f"Python {platform.python_version()}, {', '.join(map(_describe_package, _PACKAGES))}"]
    if driver_version := _read_driver_version():
        lines.append(f"NVIDIA driver {driver_version}; torch was built for CUDA {torch.version.cuda}")
    try:
        distributed = init_distributed()
    except Exception:
        print_lines(*lines)
        raise
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines.append(f"GPU {index}: {gpu.name}, {gpu.total_memory / GIB:.1f} GiB, sm_{gpu.major}{gpu.minor}")
    if distributed.is_main_process:
        print_lines(*lines)
    return distributed


def _describe_package(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _read_driver_version() -> str:
    """Returns nvidia-smi's first line, which is its error message if the driver does not work."""
    if not shutil.which("nvidia-smi"):
        return ""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip().partition("\n")[0]


def _describe_hardware(
    config: RunConfig, distributed: DistributedContext, gpu_count: int | None, gpu_gib: float | None
) -> Hardware:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    gpu_bytes = int(gpu_gib * GIB) if gpu_gib else min((gpu.total_memory for gpu in gpus), default=None)
    if distributed.world_size > 1 and not gpu_count:
        return Hardware(distributed.world_size, distributed.local_world_size, gpu_bytes)
    gpus_per_rank = 2 if config.rollout.layout == "separate" else 1
    world_size = max(1, (gpu_count or len(gpus)) // gpus_per_rank)
    return Hardware(world_size, min(world_size, _GPUS_PER_NODE // gpus_per_rank), gpu_bytes)


def _check_kernels(device: torch.device) -> tuple[list[str], list[str]]:
    """Returns a line for each kernel, and an error for each kernel that fails."""
    if not uses_triton(torch.empty(0, device=device)):
        return ["Kernels: none run on a CPU, which uses their PyTorch references"], []
    dtype = resolve_compute_dtype("auto", device.type == "cuda")
    checks = (
        KernelChecks(QWEN_3B, device, dtype)
        if device.type == "cuda"
        else KernelChecks(ModelSizes(), device, dtype, (2, 5), (3, 1, 6))
    )
    lines, errors = [], []
    for name in checks.NAMES:
        try:
            error = checks.compute_error(name)
            passed, result = error <= TOLERANCES[dtype], f"relative error {error:.1e}"
        except Exception as failure:
            passed, result = False, repr(failure)
        lines.append(f"Kernel {name}: {'ok' if passed else 'FAILED'}, {result}")
        if not passed:
            errors.append(f"{name}: {result}")
    return lines, errors
