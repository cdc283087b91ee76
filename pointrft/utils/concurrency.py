"""Runs asynchronous tasks with bounded concurrency."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable


async def run_concurrently[Item](
    items: Iterable[Item], process_item: Callable[[Item], Awaitable[None]], concurrency: int
) -> None:
    """Consumes `items` lazily. The first exception cancels the other tasks and is raised unwrapped."""
    iterator = iter(items)

    async def run_worker() -> None:
        for item in iterator:
            await process_item(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(run_worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
