"""Sync tools on threads of their own, which do not use up the threads that anyio gives the application."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

MAX_AWAITED_THREADS = 500
"""The calls that one event loop waits for at once."""
MAX_THREADS = 2_000
"""Those, and the calls that still run although they timed out or were cancelled."""


class ThreadPool(NamedTuple):
    slots: anyio.Semaphore
    limiter: anyio.CapacityLimiter


_pool: RunVar[ThreadPool] = RunVar("gravity_threads")


def get_thread_pool() -> ThreadPool:
    pool = _pool.get(None)
    if pool is None:
        pool = ThreadPool(anyio.Semaphore(MAX_AWAITED_THREADS, fast_acquire=True), anyio.CapacityLimiter(MAX_THREADS))
        _pool.set(pool)
    return pool


class ThreadCall:
    """One call of `function` on a thread. A thread cannot be stopped, but a call that waits for one can be."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._claim = threading.Lock()
        self._is_queued = False
        self._result: object = None

    async def run(self) -> object:
        limiter = get_thread_pool().limiter
        self._is_queued = limiter.available_tokens < 1
        await anyio.to_thread.run_sync(self._enter, abandon_on_cancel=True, limiter=limiter)
        return self._result

    def prevent_start(self) -> bool:
        """Return True if the call still waits for a thread. `function` is then never entered."""
        return self._is_queued and self._claim.acquire(blocking=False)

    def _enter(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            self._result = self._function()  # not returned, since trio refuses a thread that returns a coroutine
        except StopIteration as error:  # a future cannot carry it
            raise RuntimeError("the tool raised StopIteration") from error
