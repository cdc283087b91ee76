"""Writes checkpoints and the best model on a thread while training continues."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from pointrft.distributed.context import DistributedContext


class BackgroundWriter:
    """Writes run in the order of submission, so a complete checkpoint implies the writes before it."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._executor = ThreadPoolExecutor(1, "pointrft-writer")
        self._pending: dict[str, Future[None]] = {}

    def submit(self, name: str, write: Callable[[], None]) -> None:
        """Call `wait(name)` first, which also bounds the host memory that pending writes hold."""
        assert name not in self._pending
        self._pending[name] = self._executor.submit(write)

    def wait(self, name: str) -> None:
        """Collective. Raises on all ranks if the write failed on any."""
        self._collect_results([name] if name in self._pending else [])

    def wait_all(self) -> None:
        """Collective. As `wait`, for every pending write."""
        self._collect_results(list(self._pending))

    def raise_if_failed(self) -> None:
        """Collective. As `wait`, for the writes that have ended."""
        self._collect_results([name for name, future in self._pending.items() if future.done()])

    def close(self) -> None:
        self._executor.shutdown()

    def _collect_results(self, names: list[str]) -> None:
        with self._distributed.propagate_errors():
            for name in names:
                self._pending.pop(name).result()
