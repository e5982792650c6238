"""Concurrent work whose first error is raised as itself, and not in an `ExceptionGroup`."""

import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any

import anyio
import anyio.abc

type Work = Callable[[], Coroutine[Any, Any, None]]


@contextlib.asynccontextmanager
async def open_task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    first_error: BaseException | None = None
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        first_error = errors.exceptions[0]
    if first_error is not None:
        raise first_error


async def run_concurrently(works: Iterable[Work]) -> None:
    """Run all `works`. If one raises, the others are cancelled."""
    async with open_task_group() as group:
        for work in works:
            group.start_soon(work)
