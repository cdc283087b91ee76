"""Times the sides of a benchmark, after checking that they compute the same thing."""

import ctypes
import functools
import gc
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from .workload import Workload

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_KERNEL_CATEGORIES = {
    "attention": ("flash", "fmha", "sdpa", "attention"),
    "matmul": ("gemm", "nvjet", "cutlass"),
}
_PROFILE_KERNEL_COUNT = 12


class Outcome(NamedTuple):
    result: Tensor | None = None  # must agree between the sides that return one
    seconds: float | None = None  # for a side that has to time itself


type Run = Callable[[], Outcome]
# Builds a model, and yields the sides that run on it, by name.
type SideFactory = Callable[[], AbstractContextManager[Mapping[str, Run]]]


class Timing(NamedTuple):
    median: float
    min: float
    max: float
    peak_bytes: int  # above what the side held before the run
    profile: dict[str, Any] | None = None


class BenchmarkResult(NamedTuple):
    ratios: dict[str, float]  # the peer's time over ours
    timings: dict[str, Timing]
    metrics: Mapping[str, Any]


def retain_freed_memory() -> None:
    """Makes glibc reuse freed memory, as a GPU's allocator does. Page faults would dominate short runs."""
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def compare_sides(
    workload: Workload,
    factories: Iterable[SideFactory],
    tolerance: float | None = None,
    profile: bool = False,
) -> dict[str, Timing]:
    """On a CPU the sides alternate. Two real models do not fit on one GPU, so there each runs in turn.

    A side that runs out of GPU memory is left out. `profile` applies only on a GPU.
    """
    tolerance = tolerance or (5e-2 if workload.on_gpu else 1e-3)
    results: dict[str, Tensor] = {}

    def check_result(name: str, result: Tensor) -> None:
        results[name] = result.double().cpu()
        first_name, expected = next(iter(results.items()))
        if not (error := ((results[name] - expected).norm() / expected.norm()).item()) <= tolerance:
            raise AssertionError(
                f"{name} and {first_name} disagree by {error:.3g}: {results[name]}, {expected}"
            )

    def time_runs(runs: Mapping[str, Run]) -> dict[str, Timing]:
        peaks = {}
        for name, run in runs.items():
            try:
                with _track_peak_memory(workload.device) as peak:
                    result = run().result
            except torch.OutOfMemoryError:
                print(f"{name} ran out of memory", flush=True)
                continue
            peaks[name] = peak[0]
            if result is not None:
                check_result(name, result)
        durations: dict[str, list[float]] = {name: [] for name in peaks}
        for _ in range(workload.repeat_count):
            for name in peaks:
                durations[name].append(measure_seconds(runs[name], workload.device))
        profiles = {name: profile_kernels(runs[name]) for name in peaks if profile and workload.on_gpu}
        return {
            name: Timing(
                statistics.median(seconds), min(seconds), max(seconds), peaks[name], profiles.get(name)
            )
            for name, seconds in durations.items()
        }

    timings: dict[str, Timing] = {}
    for together in [[factory] for factory in factories] if workload.on_gpu else [list(factories)]:
        with ExitStack() as stack:
            timings |= time_runs(
                {n: run for build in together for n, run in stack.enter_context(build()).items()}
            )
        gc.collect()
        torch.cuda.empty_cache()
    return timings


def measure_seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    outcome = run()
    synchronize()
    return (isinstance(outcome, Outcome) and outcome.seconds) or time.perf_counter() - start


def profile_kernels(run: Callable[[], object]) -> dict[str, Any]:
    """The GPU's seconds in one run: in total, by category, and for the longest kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    assert profiler.profiler is not None
    nanoseconds: Counter[str] = Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.device_type().name == "CUDA" and not event.is_user_annotation():
            nanoseconds[event.name()[:100]] += event.duration_ns()
    categories = dict.fromkeys([*_KERNEL_CATEGORIES, "other"], 0.0)
    for name, duration in nanoseconds.items():
        matches = (key for key, parts in _KERNEL_CATEGORIES.items() if any(p in name.lower() for p in parts))
        categories[next(matches, "other")] += duration / 1e9
    matmul_names = _KERNEL_CATEGORIES["matmul"][:2]
    others = [item for item in nanoseconds.most_common() if not any(part in item[0] for part in matmul_names)]
    kernels = {name: duration / 1e9 for name, duration in others[:_PROFILE_KERNEL_COUNT]}
    return {"total": nanoseconds.total() / 1e9, **categories, "longest_besides_matmuls": kernels}


def compute_roofline_fraction(
    workload: Workload, seconds: float, flops: float = 0, moved_bytes: float = 0
) -> float:
    """The fraction of this device's measured matmul or copy rate that a run reaches, whichever bounds it."""
    flop_rate, byte_rate = _measure_peak_rates(workload.device, workload.dtype)
    return max(flops / flop_rate, moved_bytes / byte_rate) / seconds


@functools.cache
def _measure_peak_rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    size = 8192 if device.type == "cuda" else 1536
    matrix, output = torch.randn(2, size, size, device=device, dtype=dtype)
    source, destination = torch.zeros(2, 8 * size * size, device=device, dtype=dtype)
    matmul = min(measure_seconds(lambda: torch.mm(matrix, matrix.T, out=output), device) for _ in range(8))
    copy = min(measure_seconds(lambda: destination.copy_(source), device) for _ in range(8))
    return 2 * size**3 / matmul, 2 * source.nbytes / copy


@contextmanager
def _track_peak_memory(device: torch.device) -> Iterator[list[int]]:
    peak = [0]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        baseline = torch.cuda.memory_allocated()
        yield peak
        peak[0] = torch.cuda.max_memory_allocated() - baseline
        return
    # Freed memory that the allocator still holds would hide the next run's.
    ctypes.CDLL(None).malloc_trim(0)
    process, is_done = psutil.Process(), threading.Event()
    baseline = process.memory_info().rss

    def poll_memory() -> None:
        while not is_done.wait(0.005):
            peak[0] = max(peak[0], process.memory_info().rss - baseline)

    (thread := threading.Thread(target=poll_memory)).start()
    try:
        yield peak
    finally:
        is_done.set()
        thread.join()
