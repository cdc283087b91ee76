"""Calls a user's reward function with a timeout and retries, and concurrently if it waits on I/O."""

import asyncio
import inspect
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pointrft.config.reward import RewardSettings
from pointrft.utils.concurrency import run_concurrently
from pointrft.utils.errors import PointRftError

logger = logging.getLogger(__name__)

# A function is I/O-bound once its calls have been off the CPU for this long in total, and for this long
# and this fraction of their duration on average.
_MIN_TOTAL_WAIT_SECONDS, _MIN_MEAN_WAIT_SECONDS, _MIN_WAIT_FRACTION = 0.1, 0.005, 0.8
_FIRST_RETRY_DELAY_SECONDS = 0.25
_MONITORING_TOOL_ID = 4  # not one of those that Python reserves for debuggers, coverage and profilers


class RewardCall(NamedTuple):
    source: str  # the file and row, for error messages
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    response_count: int = 1


class _CallTimeout(BaseException):
    """Not an `Exception`, so that the function's own `except Exception` does not turn it into a score."""


class RewardCaller:
    """A synchronous function runs in order on the calling thread until it proves to be I/O-bound.

    Threads would not speed up a CPU-bound function, and it may not be thread-safe.
    """

    def __init__(self, name: str, function: Callable[..., Any], settings: RewardSettings) -> None:
        self._name, self._function, self._settings = name, function, settings
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._may_use_threads = settings.concurrency > 1
        self._is_io_bound = False
        # One event loop for the whole run: an async client stays bound to the loop that first used it.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def call_all(self, calls: Sequence[RewardCall]) -> list[Any]:
        if self._is_async:
            return self._call_concurrently(calls)
        results: list[Any] = []
        start_time, start_cpu_time = time.perf_counter(), time.thread_time()
        for index, call in enumerate(calls):
            if self._is_io_bound and self._may_use_threads and index + 1 < len(calls):
                return results + self._call_in_threads(calls[index:])
            results.append(self._call_inline(call))
            elapsed = time.perf_counter() - start_time
            wait = elapsed - (time.thread_time() - start_cpu_time)
            self._is_io_bound |= wait > max(
                _MIN_TOTAL_WAIT_SECONDS, _MIN_MEAN_WAIT_SECONDS * len(results), _MIN_WAIT_FRACTION * elapsed
            )
        return results

    def close(self) -> None:
        self._runner.close()

    def _call_inline(self, call: RewardCall) -> Any:
        attempt = 0
        while True:
            try:
                with _limit_duration(self._settings.timeout * call.response_count):
                    result = self._function(*call.args, **call.kwargs)
                    if inspect.iscoroutine(result):  # an async function behind a synchronous decorator
                        self._is_async = True
                        return self._runner.run(result)
                    return result
            except (Exception, _CallTimeout) as error:
                time.sleep(self._get_retry_delay(call, attempt, error))
                attempt += 1

    def _call_in_threads(self, calls: Sequence[RewardCall]) -> list[Any]:
        """`signal.signal` raises off the main thread, and reward files often catch that and return 0."""
        with _detect_signal_use() as used_signals:
            try:
                results = self._call_concurrently(calls)
            except PointRftError:
                if not used_signals.is_set():
                    raise
        if not used_signals.is_set():
            return results
        logger.warning(
            "The reward %r sets a signal handler, so it runs on the main thread, one call at a time. "
            "To run it concurrently, make it an async function.",
            self._name,
        )
        self._may_use_threads = False
        return list(map(self._call_inline, calls))

    def _call_concurrently(self, calls: Sequence[RewardCall]) -> list[Any]:
        results: list[Any] = [None] * len(calls)

        async def run_call(index: int) -> None:
            call, attempt = calls[index], 0
            while True:
                deadline = asyncio.timeout(self._settings.timeout * call.response_count)
                try:
                    async with deadline:
                        if self._is_async:
                            results[index] = await self._function(*call.args, **call.kwargs)
                        else:
                            results[index] = await asyncio.wrap_future(self._start_thread(call))
                    return
                except Exception as error:
                    cause = _CallTimeout() if deadline.expired() else error
                    await asyncio.sleep(self._get_retry_delay(call, attempt, cause))
                    attempt += 1

        self._runner.run(run_concurrently(range(len(calls)), run_call, self._settings.concurrency))
        return results

    def _start_thread(self, call: RewardCall) -> Future[Any]:
        """A daemon thread, since a pool's thread that hangs would keep the process from exiting."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run_function() -> None:
            try:
                future.set_result(self._function(*call.args, **call.kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run_function, name="pointrft-reward", daemon=True).start()
        return future

    def _get_retry_delay(self, call: RewardCall, attempt: int, error: BaseException) -> float:
        """Raises `PointRftError` if `attempt`, counted from 0, was the last."""
        if attempt < self._settings.retries:
            logger.debug("%s: retrying the reward %r after %r", call.source, self._name, error)
            return _FIRST_RETRY_DELAY_SECONDS * 2.0**attempt
        failure = f"raised {error!r}"
        if isinstance(error, _CallTimeout):
            failure = f"exceeded reward.timeout ({self._settings.timeout:g} s per response)"
        raise PointRftError(
            f"{call.source}: the reward {self._name!r} {failure} (attempts: {attempt + 1})"
        ) from error


@contextmanager
def _limit_duration(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def raise_timeout(*_: object) -> None:
        raise _CallTimeout

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)


@contextmanager
def _detect_signal_use() -> Iterator[threading.Event]:
    """The event is set when a thread other than the main thread calls `signal.signal`."""
    used, monitoring, code = threading.Event(), sys.monitoring, signal.signal.__code__

    def record_call(*_: object) -> None:
        if threading.current_thread() is not threading.main_thread():
            used.set()

    with suppress(ValueError):  # already claimed by an earlier call
        monitoring.use_tool_id(_MONITORING_TOOL_ID, "pointrft")
    monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.PY_START, record_call)
    monitoring.set_local_events(_MONITORING_TOOL_ID, code, monitoring.events.PY_START)
    try:
        yield used
    finally:
        monitoring.set_local_events(_MONITORING_TOOL_ID, code, 0)
