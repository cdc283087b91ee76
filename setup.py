"""Builds the C++ extensions. Everything else is declared in pyproject.toml."""

from pybind11.setup_helpers import Pybind11Extension
from setuptools import find_packages, setup

# Each extension's modules in csrc/, besides its bindings.
EXTENSIONS = {
    "planner": ["planner"],
    "decoding": ["decode_planner", "drafter", "ngram_table"],
    "cpu_kernels": ["cpu_attention", "cpu_patches"],
}
# CXXFLAGS in the environment replaces Python's own optimization level.
COMPILER_FLAGS = ["-O3", "-fopenmp"]

if __name__ == "__main__":
    setup(
        # kernels/ must not be a package itself: it would shadow Hugging Face's `kernels`.
        packages=[*find_packages(include=["pointrft", "pointrft.*"]), "pointrft_kernels"],
        ext_modules=[
            Pybind11Extension(
                f"pointrft_kernels._{name}",
                [f"csrc/{module}.cpp" for module in (f"{name}_bindings", *modules)],
                depends=[f"csrc/{module}.h" for module in modules],
                cxx_std=17,
                extra_compile_args=COMPILER_FLAGS,
                extra_link_args=COMPILER_FLAGS,
            )
            for name, modules in EXTENSIONS.items()
        ],
    )
