"""Process-wide concerns of the transports: slow imports and exit."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any
lazy import ctypes

from gravity._runtime import forks


class BackgroundLoader[T]:
    """Runs a slow import once, on a thread of its own, while any number of tasks on any asyncio loops wait."""

    def __init__(self, load: Callable[[], T]) -> None:
        self.value: T | None = None
        self._load = load
        self._futures_by_fork: dict[int, Future[T]] = {}
        self._lock = threading.RLock()

    async def get(self) -> T:
        if self.value is not None:
            return self.value
        new_future: Future[T] = Future()
        new_future.set_running_or_notify_cancel()  # so that a waiter that is cancelled cannot cancel it
        future = self._futures_by_fork.setdefault(forks.get_fork_count(), new_future)
        if future is new_future:
            # A child that is forked in the middle of an import could never finish it.
            forks.register_fork_hooks(
                before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._reset_lock
            )
            threading.Thread(target=self._run, args=(future,), name="gravity-import", daemon=True).start()
        return await asyncio.wrap_future(future)

    def _reset_lock(self) -> None:
        self._lock._at_fork_reinit()  # type: ignore[attr-defined]

    def _run(self, future: Future[T]) -> None:
        try:
            with self._lock:
                self.value = self._load()
        except BaseException as error:
            self._futures_by_fork.clear()
            future.set_exception(error)
        else:
            self._futures_by_fork.clear()
            future.set_result(self.value)


def leak_reference(inherited: object) -> None:
    """In a forked child, keep the parent's connections from ever being finalised, even at exit.

    Closing one would unregister it from the selector that both processes share, and the parent would miss its events.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def run_at_exit(loop: asyncio.AbstractEventLoop, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """At exit, run `close` for up to a second, in whatever state `loop` was left."""
    with contextlib.suppress(Exception):
        if loop.is_running():
            asyncio.run_coroutine_threadsafe(close(), loop).result(1)
        elif loop.is_closed():
            asyncio.run(close())
        else:
            loop.run_until_complete(asyncio.wait_for(close(), 1))
