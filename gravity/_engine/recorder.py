"""The order of storing and emitting: an event reaches the state at once, then the store, then the listeners."""

import contextlib
import contextvars
import time
from collections import deque
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

import anyio

from gravity import events as e
from gravity._engine.dispatcher import EventDispatcher
from gravity._engine.writer import SessionWriter
from gravity._journal.codec import build_event
from gravity._journal.state import BranchState
from gravity._runtime import portal
from gravity.aliases import Json

_DEFAULTS = {cls: {each.name: each.default for each in fields(cls)} for cls in e.TYPES.values()}
_CLOSING_EVENTS = (e.RunCompleted, e.RunSuspended, e.RunFailed, e.RunCancelled)


class CustomEvent(NamedTuple):
    """A call of `ctx.emit`. `store` appends its event, and must be called on the event loop."""

    store: Callable[[str, Json], None]
    name: str
    data: Json


class Recorder:
    """Joins a call's writer and dispatcher.

    The engine calls `flush` before anything outside it can act: a model, a tool, a hook or the caller.
    """

    def __init__(self, writer: SessionWriter, dispatcher: EventDispatcher) -> None:
        self.writer = writer
        self.dispatcher = dispatcher
        self._custom_events: deque[CustomEvent] | None = None
        self._lock: anyio.Lock | None = None
        self._background_flush: anyio.Event | None = None
        """Set when the task that flushes custom events ends; None without such a task."""
        self._is_closed = False

    def record[E: e.Event](self, branch: BranchState, cls: type[E], given: dict[str, Any]) -> E:
        """Append an event. Its run and agent are those of the open run of `branch`, unless they are `given`."""
        if self._custom_events:
            self._store_custom_events()
        event = self.writer.append(cls, _build_values(branch, cls, given))
        self.dispatcher.queue.append(event)
        return event

    def record_silently(self, branch: BranchState, cls: type[e.Event], given: dict[str, Any]) -> None:
        """Append an event that belongs to another call, so that this call's listeners do not get it."""
        self.writer.append(cls, _build_values(branch, cls, given))

    def queue_live[E: e.Event](self, branch: BranchState, cls: type[E], given: dict[str, Any]) -> E:
        """Queue an event that is not stored."""
        values = _build_values(branch, cls, given)
        values["session_id"] = self.writer.state.session_id
        event = build_event(cls, values)
        self.dispatcher.queue.append(event)
        return event

    def allow_concurrent_flushes(self) -> None:
        self._lock = self._lock or anyio.Lock(fast_acquire=True)

    async def flush(self, verify_lease: bool = False) -> None:
        """Store and deliver what was recorded. `verify_lease` is for the moment before an effect."""
        writer = self.writer
        dispatcher = self.dispatcher
        lock = self._lock
        if lock:
            try:
                lock.acquire_nowait()  # it is nearly always free, and this costs a third of `acquire`
            except anyio.WouldBlock:
                await lock.acquire()
        try:
            if self._custom_events:
                self._store_custom_events()
            if writer.has_unstored():
                await writer.write()
            if dispatcher.queue:
                await dispatcher.deliver(writer.stored_length)
        finally:
            if lock:
                lock.release()
        if dispatcher.stream:
            await dispatcher.stream.yield_to_reader()
        if verify_lease and writer.may_have_stalled():
            async with self._lock or contextlib.nullcontext():
                await writer.write()

    async def deliver_live(self) -> None:
        """Deliver the queued live events without a write."""
        if self._lock is None:
            await self.dispatcher.deliver(self.writer.stored_length)
            return
        async with self._lock:
            await self.dispatcher.deliver(self.writer.stored_length)

    def make_emit(self, store: Callable[[str, Json], None], flushes: bool) -> Callable[[str, Json], None]:
        """The function behind `ctx.emit`, for any thread. With `flushes`, events go out while the tool still runs."""
        if self._custom_events is None:
            self._custom_events = deque()
        queue = self._custom_events
        if not flushes:
            return lambda name, data: queue.append(CustomEvent(store, name, data))
        self.allow_concurrent_flushes()
        schedule = portal.make_scheduler()
        context = contextvars.copy_context()

        def emit(name: str, data: Json) -> None:
            if not self._is_closed:
                queue.append(CustomEvent(store, name, data))
                schedule(lambda: self._start_background_flush(context))

        return emit

    def _store_custom_events(self) -> None:
        queue = self._custom_events
        self._custom_events = None  # storing one calls `record` again
        while queue and not self._is_closed:
            custom = queue.popleft()
            custom.store(custom.name, custom.data)
        self._custom_events = queue

    def _start_background_flush(self, context: contextvars.Context) -> None:
        if self._background_flush or self._is_closed or not self._custom_events:
            return
        ended = self._background_flush = anyio.Event()

        async def flush_custom_events() -> None:
            try:
                with contextlib.suppress(Exception):  # the run meets the same error at its own next flush
                    while self._custom_events and not self._is_closed:
                        self.writer.mark_outcome()  # a tool is running, and a failed write would lose its result
                        await self.flush()
            finally:
                self._background_flush = None
                ended.set()

        self._background_task = portal.spawn_task(flush_custom_events, context)

    async def close(self, must_write: bool = False) -> None:
        """Store the rest and release the session. The last event is delivered after the release."""
        writer = self.writer
        self._is_closed = True
        if self._background_flush:
            await self._background_flush.wait()
        if not writer.is_released:
            if must_write or writer.has_unstored():
                await writer.write(release=True)
            else:
                await writer.release_lease()
        if len(self.dispatcher.queue) > 1:
            await self.dispatcher.deliver(writer.stored_length, hold_back=1)
        writer.unlock(cache_state=True)
        await self.dispatcher.deliver(writer.stored_length)

    async def discard_unstored(self, branch: BranchState, error: BaseException, has_open_run: bool) -> None:
        """After a failed write: drop what was not stored, and close the run at least for its listeners."""
        self._is_closed = True
        lost = self.dispatcher.discard_unstored(self.writer.stored_length)
        boundary = next((event for event in lost if isinstance(event, (e.RunOpened, *_CLOSING_EVENTS))), None)
        failure = {"error": type(error).__name__}
        if isinstance(boundary, _CLOSING_EVENTS):
            self.queue_live(branch, e.RunFailed, failure | {"run_id": boundary.run_id, "agent": boundary.agent})
        elif boundary is None and has_open_run:
            self.queue_live(branch, e.RunFailed, failure)
        await self.writer.release_lease()
        self.writer.unlock()
        await self.dispatcher.deliver(self.writer.stored_length)


def _build_values(branch: BranchState, cls: type[e.Event], given: dict[str, Any]) -> dict[str, Any]:
    """An event's stored fields: those that all events have, and those in `given` that differ from their default."""
    run = branch.run
    if run:
        values = {"v": e.FORMAT, "type": cls.type, "run_id": run.id, "agent": run.agent, "time": time.time()}
    else:
        values = {"v": e.FORMAT, "type": cls.type, "run_id": None, "agent": branch.active_agent, "time": time.time()}
    if branch_id := given.get("branch", branch.id):
        values["branch"] = branch_id
        values["internal"] = True
    elif branch.return_stack and branch.is_internal() and given.get("internal", True):
        values["internal"] = True
    defaults = _DEFAULTS[cls]
    for name, value in given.items():
        if value is not defaults[name]:
            values[name] = value
    return values
