"""Share a client that is bound to one event loop among all the threads and event loops that run agents.

Each function takes an async function without parameters, and works under asyncio and trio.
"""

import contextvars
from collections.abc import Callable, Coroutine
from typing import Any

from gravity._runtime import portal

__all__ = ["run_blocking", "run_in_background", "run_shielded", "start_detached_task"]

type AsyncFunction[T] = Callable[[], Coroutine[Any, Any, T]]


async def run_in_background[T](function: AsyncFunction[T]) -> T:
    """Await `function()` on the background loop. Cancelling the caller cancels it, and waits for its clean-up.

    The background loop is one asyncio loop for each process, on a daemon thread. A forked child starts its own.
    """
    return await portal.run_on_portal(lambda _: function())


def run_blocking[T](function: AsyncFunction[T]) -> T:
    """`run_in_background` for synchronous code. It blocks the calling thread, even if that runs an event loop."""
    return portal.run_sync(lambda: run_in_background(function))


async def run_shielded[T](function: AsyncFunction[T]) -> T:
    """Await `function()` to its end. A cancellation, by a cancel scope or `Task.cancel()`, takes effect afterwards."""
    return await portal.run_shielded(function)


def start_detached_task(function: AsyncFunction[None]) -> object:
    """Start `function()` on the current event loop, outside any task group. It must not raise.

    Keep a reference to the return value until the task ends.
    """
    return portal.spawn_task(function, contextvars.copy_context())
