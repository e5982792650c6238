"""The timeout around each model call and tool. On asyncio it avoids anyio's cancel scopes, which cost far more."""

import asyncio
import math
import threading
from types import TracebackType
from typing import Self

import anyio

from gravity._runtime.portal import get_running_loop

_CANCEL_AGAIN_DELAY = 1.0
"""Seconds after which a block that swallowed its cancellation is cancelled again."""


class _PendingTimers(threading.local):
    """The timeouts entered since this thread's loop last ran. A block that never awaits needs no timer."""

    _loop: asyncio.AbstractEventLoop | None = None
    _batch: set[Timeout]

    def get_batch(self, loop: asyncio.AbstractEventLoop) -> set[Timeout]:
        """The timeouts whose timers start in the next iteration of `loop`."""
        if self._loop is not loop:
            self._loop = loop
            self._batch = set()
            loop.call_soon(self._start_timers, loop, self._batch)
        return self._batch

    def _start_timers(self, loop: asyncio.AbstractEventLoop, batch: set[Timeout]) -> None:
        if self._loop is loop:
            self._loop = None
        for timeout in batch:
            timeout.start_timer(timeout.seconds)


_pending_timers = _PendingTimers()


class Timeout:
    """Cancels its block after it has waited for `seconds`, and then has `expired`."""

    expired = False
    _timer: asyncio.TimerHandle | None = None
    _trio_scope: anyio.CancelScope | None = None
    _cancel_count = 0

    def __init__(self, seconds: float | None) -> None:
        self.seconds = math.inf if seconds is None else seconds

    def __enter__(self) -> Self:
        loop = get_running_loop()
        if loop is None:
            self._trio_scope = anyio.move_on_after(self.seconds).__enter__()
            return self
        task = asyncio.current_task(loop)
        assert task is not None
        self._task = task
        self._outer_cancel_count = task.cancelling()
        self._batch = _pending_timers.get_batch(loop)
        self._batch.add(self)
        return self

    def start_timer(self, delay: float) -> None:
        self._timer = self._task.get_loop().call_later(delay, self._cancel_task)

    def _cancel_task(self) -> None:
        self._cancel_count += self._task.cancel()
        self.start_timer(_CANCEL_AGAIN_DELAY)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, tb: TracebackType | None) -> bool:
        # On both loops, the block's own clean-up may raise an exception in place of the cancellation.
        if scope := self._trio_scope:
            scope.__exit__(kind, error, tb)
            self.expired = scope.cancelled_caught or (scope.cancel_called and isinstance(error, Exception))
            return self.expired
        self._batch.discard(self)
        if self._timer is not None:
            self._timer.cancel()
            for _ in range(self._cancel_count):
                self._task.uncancel()
            is_only_canceller = self._cancel_count > 0 and self._task.cancelling() <= self._outer_cancel_count
            self.expired = is_only_canceller and isinstance(error, asyncio.CancelledError | Exception)
        return self.expired
