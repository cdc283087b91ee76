"""A progress bar on a terminal, and periodic log records elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from pointrft.utils.logging import create_console
from pointrft.utils.openai_client import TokenUsage

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30.0


@contextmanager
def track_progress(row_count: int, usage: Mapping[str, TokenUsage]) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each row."""
    console = create_console(stderr=True)
    columns = MofNCompleteColumn(), BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal) as bar:
        task, last_log_time = bar.add_task("", total=row_count), time.monotonic()

        def advance_progress() -> None:
            nonlocal last_log_time
            token_counts = (
                f"{role} {sums.input_tokens + sums.output_tokens:,}" for role, sums in usage.items()
            )
            description = f"tokens: {', '.join(token_counts)}"
            bar.update(task, advance=1, description=description)
            if bar.disable and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                logger.info("%d/%d rows, %s", bar.tasks[0].completed, row_count, description)

        yield advance_progress
