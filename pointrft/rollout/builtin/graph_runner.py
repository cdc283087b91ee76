"""Decode steps as CUDA graphs, captured once for a few row counts on static buffers."""

import bisect
import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from pointrft.model.vlm import VisionLanguageModel
from pointrft_kernels.decode_plan import TASK_FIELD_COUNT, IntArray

from .model_runner import FloatArray, ModelRunner, StepArrays

MAX_DRAFT_ROWS = 256
_SMALL_ROW_COUNTS, _ROW_COUNT_STEP = (1, 8, 16, 32, 40, 48, 64, 80, 96, 128, 160, 192, 224, 256), 32
# The tokens that a step gains grow as its rows to about this power (`python -m bench drafts`).
_DRAFT_GAIN_EXPONENT = 0.16
_TIMING_REPEATS = 4
# With these values a row stores no key and reads none.
_PADDING_VALUES = {"slots": -1, "split_counts": 0, "token_ids": 0}


class GraphRunner(ModelRunner):
    def __init__(self, model: VisionLanguageModel, cache: Tensor, banned: Tensor, max_rows: int) -> None:
        """The weights and the cache must be allocated. Later they may be released and allocated again."""
        super().__init__(model, cache, banned)
        row_counts = [*_SMALL_ROW_COUNTS, *range(MAX_DRAFT_ROWS + _ROW_COUNT_STEP, max_rows, _ROW_COUNT_STEP)]
        self._row_counts = [count for count in row_counts if count < max_rows] + [max_rows]
        # In int32 elements. The fp64 uniforms take two each.
        row_sizes = dict.fromkeys(("token_ids", "positions", *_PADDING_VALUES, "subtree_ends"), max_rows)
        row_sizes["uniforms"] = 2 * max_rows
        sizes = row_sizes | {
            "move_sources": max_rows,
            "move_destinations": max_rows,
            "move_count": 1,
            "task_count": 1,
            "tasks": self._layout.count_max_tasks(max_rows) * TASK_FIELD_COUNT,
            "block_ids": cache.shape[3],
        }
        # Every input starts at a multiple of 16 bytes.
        padded_sizes = [size + -size % 4 for size in sizes.values()]
        self._host_buffer = torch.zeros(sum(padded_sizes), dtype=torch.int32, pin_memory=cache.is_cuda)
        self._device_buffer = torch.zeros_like(self._host_buffer, device=cache.device)

        def split_buffer(buffer: Tensor) -> dict[str, Tensor]:
            views = dict(zip(sizes, buffer.split(padded_sizes), strict=True))
            return views | {"uniforms": views["uniforms"].view(torch.float64)}

        self._host_inputs = {name: view.numpy() for name, view in split_buffer(self._host_buffer).items()}
        self._host_inputs["slots"][:] = _PADDING_VALUES["slots"]
        device_inputs = split_buffer(self._device_buffer)
        self._outputs: dict[int, Tensor] = {}

        def run_step(row_count: int) -> None:
            self._device_buffer.copy_(self._host_buffer, non_blocking=True)
            inputs = device_inputs | {name: device_inputs[name][:row_count] for name in row_sizes}
            self._outputs[row_count].copy_(self._run_step(inputs), non_blocking=True)

        self._replays: dict[int, Callable[[], None]] = {}
        capture = GraphCapturer(cache.device)
        # The largest first, so that the others reuse its memory.
        for row_count in reversed(self._row_counts):
            self._outputs[row_count] = torch.empty(2, row_count, dtype=torch.int32, pin_memory=cache.is_cuda)
            self._replays[row_count] = capture(functools.partial(run_step, row_count))

    def measure_draft_rows(self) -> int:
        """The rows of a step at which drafts gain most on this device. Call it before the first step."""

        def compute_gain(row_count: int) -> float:
            durations = []
            for _ in range(_TIMING_REPEATS):
                start = time.perf_counter()
                self._replays[row_count]()
                self._synchronize()
                durations.append(time.perf_counter() - start)
            return float(row_count**_DRAFT_GAIN_EXPONENT / min(durations))

        return max((count for count in self._row_counts if count <= MAX_DRAFT_ROWS), key=compute_gain)

    def _launch_step(self, arrays: StepArrays) -> None:
        row_count = len(arrays["token_ids"])
        padded_count = self._row_counts[bisect.bisect_left(self._row_counts, row_count)]
        for name, array in arrays.items():
            self._host_inputs[name][: array.size] = array.ravel()
        for name, value in _PADDING_VALUES.items():
            self._host_inputs[name][row_count:padded_count] = value
        self._replays[padded_count]()
        self._samples = self._outputs[padded_count][:, :row_count]

    def wait_for_samples(self) -> tuple[IntArray, FloatArray]:
        # A graph has already queued the copy to the host.
        if self._samples.is_cpu:
            self._synchronize()
        return super().wait_for_samples()

    def _synchronize(self) -> None:
        if self.cache.is_cuda:
            torch.cuda.current_stream(self.cache.device).synchronize()


class GraphCapturer:
    """Its graphs share one memory pool. It avoids `torch.cuda.graph`, which empties the cache each time."""

    def __init__(self, device: torch.device) -> None:
        # The allocator cannot free its cached memory during a capture.
        torch.cuda.empty_cache()
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            # Compiles the kernels and creates cuBLAS's workspace, neither of which can be captured.
            function()
            self._stream.synchronize()
            # Other threads, such as NCCL's watchdog and the checkpoint writer, may call CUDA meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        return graph.replay
