"""Times a step's phases, and names them in a profiler trace."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class PhaseTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = time.perf_counter()
        self._phases: dict[str, float] = defaultdict(float)

    @contextmanager
    def measure_phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with torch.profiler.record_function(f"pointrft/{name}"):
            yield
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
        self._phases[name] += time.perf_counter() - start

    def pop_durations(self) -> dict[str, float]:
        """Seconds since the previous call, in total and by phase."""
        start, self._start = self._start, time.perf_counter()
        phases = {f"seconds/{name}": seconds for name, seconds in self._phases.items()}
        self._phases.clear()
        return {"seconds": self._start - start} | phases
