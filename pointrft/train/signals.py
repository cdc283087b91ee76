"""Turns SIGTERM, SIGINT and SIGHUP into a flag that the training loop reads between steps."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from pointrft.utils.errors import Interrupted

# torchrun forwards a signal that the terminal or Slurm may also have sent to the ranks directly.
_DEBOUNCE_SECONDS = 2.0


@contextmanager
def handle_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yields a function that returns whether a signal has arrived. A second signal raises `Interrupted`."""
    arrival_times: list[float] = []

    def handle_signal(signal_number: int, _: FrameType | None) -> None:
        arrival_times.append(time.monotonic())
        # A closing terminal can send SIGHUP more than once, and no user is asking for anything by it.
        if arrival_times[-1] - arrival_times[0] > _DEBOUNCE_SECONDS and signal_number != signal.SIGHUP:
            raise Interrupted(
                "stopped immediately; the same command resumes from the last complete checkpoint"
            )

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal_numbers.append(signal.SIGHUP)
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle_signal) for number in signal_numbers if is_main_thread}
    try:
        yield lambda: bool(arrival_times)
    finally:
        for signal_number, handler in previous.items():
            signal.signal(signal_number, handler)
