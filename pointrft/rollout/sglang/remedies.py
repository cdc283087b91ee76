"""Remedies for the failures that an engine's log shows most often."""

_REMEDIES = {
    ("cannot find -lcudart", "nvcc: not found", "nvcc fatal"): (
        "Set CUDA_HOME to a CUDA toolkit of the version that torch was built with; "
        "`pointrft doctor` checks it."
    ),
    ("out of memory", "OutOfMemoryError", "Not enough memory", "its KV cache holds"): (
        "Stop other processes on the GPU, or set memory.gpu_gib below the GPU's size."
    ),
    ("driver version is insufficient", "driver on your system is too old"): (
        "Update the NVIDIA driver, or install torch and SGLang for an older CUDA version."
    ),
    ("pidfd_getfd", "invalid resource handle"): (
        "CUDA IPC failed. Use torch's default allocator backend, or set rollout.layout=separate."
    ),
    ("ModuleNotFoundError", "ImportError"): (
        "Reinstall pointrft's `sglang` extra in a new Python 3.12 environment, or set rollout.engine=builtin."
    ),
}


def find_remedy(output: str) -> str | None:
    """`output` is the end of an engine's log, or a traceback."""
    for symptoms, remedy in _REMEDIES.items():
        if any(symptom in output for symptom in symptoms):
            return remedy
    return None
