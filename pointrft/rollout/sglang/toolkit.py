"""The CUDA toolkit with which SGLang compiles kernels on their first use."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from pointrft.utils.errors import PointRftError


def find_cuda_home() -> Path:
    """Follows SGLang's search order, but asks an `nvcc` on PATH for its toolkit.

    SGLang takes the directory above that of `nvcc`, which is wrong for a wrapper script or a symlink.
    """
    if configured := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(configured)
    if not (nvcc := shutil.which("nvcc")):
        return Path("/usr/local/cuda")
    nvcc_path = Path(nvcc).resolve()
    output = _run_tool(nvcc_path, "--dryrun", "-E", "-x", "cu", os.devnull).stdout
    if match := re.search(r"^#\$ _HERE_=(.+)$", output, re.MULTILINE):
        toolkit = Path(match[1]).parent
        if (toolkit / "lib64" / "libcudart.so").exists():
            return toolkit
    return Path(nvcc).parents[1]


def check_toolkit(cuda_home: Path, torch_cuda_version: str) -> str:
    """Returns the toolkit's version. Raises if SGLang could not compile and link a kernel with it."""
    major_version = torch_cuda_version.partition(".")[0]
    remedy = (
        f"Install the CUDA {major_version} toolkit and set CUDA_HOME to it, or set rollout.engine=builtin"
    )
    nvcc = cuda_home / "bin" / "nvcc"
    if not (match := re.search(r"release ((\d+)\.\d+)", _run_tool(nvcc, "--version").stdout)):
        raise PointRftError(f"SGLang compiles kernels with {nvcc}, which does not run. {remedy}")
    if match[2] != major_version:
        raise PointRftError(
            f"{nvcc} is CUDA {match[1]}, and torch was built with CUDA {torch_cuda_version}. {remedy}"
        )
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        raise PointRftError(f"SGLang needs the C++ compiler `{compiler}`. Install g++, or set CXX")
    with tempfile.TemporaryDirectory() as directory:
        link_flags = (f"-L{cuda_home}/lib64", "-lcudart", "-o", Path(directory) / "empty.so")
        result = _run_tool(compiler, "-shared", "-x", "c++", os.devnull, *link_flags)
    if result.returncode:
        raise PointRftError(
            f"SGLang's kernels cannot be linked against {cuda_home}/lib64: {result.stdout.strip()}\n{remedy}"
        )
    return match[1]


def _run_tool(*command: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, str(error))
