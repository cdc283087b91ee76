"""Makes a bare checkout importable. It needs only the standard library."""

import functools
import importlib.util
import os
import runpy
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .results_file import ROOT

_REQUIRED_PACKAGES = (
    *("datasets", "hypothesis", "ijson", "liger_kernel", "psutil", "pybind11", "pydantic", "pytest", "rich"),
    *("scipy", "tomli_w", "torch", "transformers", "triton", "typer", "xxhash"),
)


def prepare_checkout(wheels_directory: Path | None, scratch_directory: Path) -> None:
    if wheels_directory:
        target = scratch_directory / "packages"
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--upgrade", "--target", str(target)]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, *wheels_directory.glob("*.whl")], check=True
        )
        sys.path.insert(0, str(target))
    os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    if missing := [name for name in _REQUIRED_PACKAGES if not importlib.util.find_spec(name)]:
        sys.exit(f"{', '.join(missing)}: not installed. Put wheels in a directory, and pass it as --wheels.")
    setup = runpy.run_path(str(ROOT / "setup.py"))
    build_extension = functools.partial(_build_extension, setup["COMPILER_FLAGS"])
    with ThreadPoolExecutor() as executor:
        list(executor.map(build_extension, setup["EXTENSIONS"], setup["EXTENSIONS"].values()))


def _build_extension(compiler_flags: list[str], name: str, modules: list[str]) -> None:
    """Not through setuptools, of which a GPU image may have too old a version for our metadata."""
    import pybind11

    library = ROOT / "kernels" / "pointrft_kernels" / f"_{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
    newest_source = max(file.stat().st_mtime for file in (ROOT / "csrc").iterdir())
    if library.exists() and library.stat().st_mtime >= newest_source:
        return
    sources = [ROOT / "csrc" / f"{module}.cpp" for module in (f"{name}_bindings", *modules)]
    includes = [f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    flags = [*compiler_flags, "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *includes]
    subprocess.run(["c++", *flags, *sources, "-o", library], check=True)
