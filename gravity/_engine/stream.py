"""A call whose events are read as they happen."""

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self, cast

import anyio
from anyio.lowlevel import checkpoint

from gravity._runtime import portal
from gravity.errors import ConfigError
from gravity.events import AnyEvent, Event


class EventBuffer:
    """The events that the reader has not taken yet. A slow reader holds up neither the run nor its session."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._wakeup: anyio.Event | None = None
        self._is_closed = False

    def push(self, event: Event) -> None:
        self._events.append(event)
        if self._wakeup is not None:
            self._wakeup.set()
            self._wakeup = None

    def close(self) -> None:
        self._is_closed = True
        if self._wakeup is not None:
            self._wakeup.set()

    async def pop(self) -> Event | None:
        """The next event; None once the buffer is closed and empty."""
        while not self._events:
            if self._is_closed:
                return None
            self._wakeup = anyio.Event()
            await self._wakeup.wait()
        return self._events.popleft()

    async def yield_to_reader(self) -> None:
        """Between steps, give a prompt reader the chance to leave before the next step begins."""
        for _ in range(2):
            if self._events:
                await checkpoint()


class EventStream[R]:
    """Runs `work` in a task, yields the events that it pushes, and then has its `result`."""

    def __init__(self, work: Callable[[EventBuffer], Awaitable[R]], on_result: Callable[[R], object]) -> None:
        self._work = work
        self._on_result = on_result
        self._buffer = EventBuffer()
        self._task: object = None
        self._result: R | None = None
        self._error: BaseException | None = None

    @property
    def result(self) -> R:
        """The call's result, once the stream has been read to its end."""
        if self._result is None:
            raise ConfigError("The stream has no result: it failed, was left early, or is not read to its end yet.")
        return self._result

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise ConfigError("A stream can be entered once. Call stream() again.")
        self._scope = anyio.CancelScope()
        self._ended = anyio.Event()
        # No task group: the block is often inside an async generator, which another task may close.
        self._task = portal.spawn_task(self._run_work, contextvars.copy_context())
        return self

    async def _run_work(self) -> None:
        try:
            with self._scope:
                self._result = await self._work(self._buffer)
        except BaseException as error:
            self._error = error
        finally:
            self._ended.set()
            self._buffer.close()

    def __aiter__(self) -> Self:
        if self._task is None:
            raise ConfigError("Enter the stream first: `async with agent.stream(...) as run`, then iterate.")
        return self

    async def __anext__(self) -> AnyEvent:
        event = await self._buffer.pop()
        if event is None:
            self._raise_error()
            raise StopAsyncIteration
        return cast("AnyEvent", event)

    async def __aexit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        if not self._ended.is_set():
            self._scope.cancel()
            await portal.run_shielded(self._ended.wait)
        if self._result is not None:
            self._on_result(self._result)
        if exc_type is None:
            self._raise_error()

    def _raise_error(self) -> None:
        error = self._error
        self._error = None
        if error is not None:
            raise error
