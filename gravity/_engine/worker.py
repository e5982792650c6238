"""Workers: they run the sessions that have work and no caller, each as soon as there is room."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

import anyio
import anyio.abc
from anyio.lowlevel import RunVar

from gravity._engine.commands import DEFAULT_OPTIONS, CallOptions, SweepCommand
from gravity._engine.hooks import call_hook
from gravity._engine.registry import AgentRegistry
from gravity._engine.report import TurnReport
from gravity._engine.sender import send_command
from gravity._engine.sweeping import IsolationRequiredError, NothingDueError
from gravity._runtime.tasks import open_task_group
from gravity.errors import ConfigError, SessionBusyError, StoreError
from gravity.stores.base import Session, Store

logger = logging.getLogger("gravity")

_MAX_TURNS_IN_A_ROW = 10
"""After these, a session with more queued work goes back among the others."""

type OnError = Callable[[str, Exception], object]


_isolation_lock: RunVar[anyio.Lock] = RunVar("gravity_isolation")


def _get_isolation_lock() -> anyio.Lock:
    """Of the sessions whose recovery crashed, one runs at a time, so that a further crash identifies its cause."""
    lock = _isolation_lock.get(None)
    if lock is None:
        lock = anyio.Lock()
        _isolation_lock.set(lock)
    return lock


async def sweep_session(registry: AgentRegistry, session: Session, options: CallOptions) -> TurnReport | None:
    """Run the next turn that is due in `session`, if there is one."""
    with contextlib.suppress(NothingDueError):
        with contextlib.suppress(IsolationRequiredError):
            return await send_command(registry, SweepCommand(session, options, is_isolated=False))
        async with _get_isolation_lock():
            return await send_command(registry, SweepCommand(session, options, is_isolated=True))
    return None


class StopSignal(Protocol):
    """An event of asyncio, trio or anyio."""

    def wait(self) -> Awaitable[object]: ...


class Worker:
    """Runs up to `concurrency` sessions at once. An error in one is reported, and stops no other."""

    def __init__(
        self,
        registry: AgentRegistry,
        store: Store,
        concurrency: int,
        on_report: Callable[[Session, TurnReport], object],
        on_error: OnError | None,
    ) -> None:
        if type(concurrency) is not int:
            raise ConfigError(f"concurrency must be a whole number, not {concurrency!r}.")
        self._registry = registry
        self._store = store
        self._on_report = on_report
        self._on_error = on_error
        self._slots = anyio.Semaphore(max(concurrency, 1))
        self._active_ids: set[str] = set()
        self._relisted_ids: set[str] = set()
        self._assertions: list[AssertionError] = []

    async def sweep(self) -> None:
        """Run the sessions that are due now, to their end."""
        async with open_task_group() as group:
            await self._start_due_sessions(group)
        self._raise_assertion()

    async def run(self, poll_interval: float, stop: StopSignal | None) -> None:
        """Work until cancelled, or until `stop` is set and the running turns have ended."""
        async with open_task_group() as turns, open_task_group() as control:
            control.start_soon(self._dispatch_forever, turns, poll_interval)
            if stop is not None:
                await stop.wait()
                control.cancel_scope.cancel()
        self._raise_assertion()

    async def _dispatch_forever(self, turns: anyio.abc.TaskGroup, poll_interval: float) -> None:
        while True:
            self._raise_assertion()
            try:
                await self._start_due_sessions(turns)
                await self._store.wait_for_work(poll_interval)
            except StoreError:
                logger.exception("The worker could not list the sessions that are due, and will try again")
                await anyio.sleep(poll_interval)

    async def _start_due_sessions(self, group: anyio.abc.TaskGroup) -> None:
        for info in await self._store.list_due(time.time()):
            if info.id in self._active_ids:
                self._relisted_ids.add(info.id)  # the store reports it only once
            elif not info.agent or info.agent in self._registry.configs:  # a session of commands alone has no agent
                await self._slots.acquire()
                self._active_ids.add(info.id)
                group.start_soon(self._run_session, self._store.session(info))

    async def _run_session(self, session: Session) -> None:
        try:
            try:
                await self._execute(session, is_isolated=False)
                while session.id in self._relisted_ids:
                    self._relisted_ids.discard(session.id)
                    await self._execute(session, is_isolated=False)
            finally:
                self._slots.release()
        except IsolationRequiredError:
            async with _get_isolation_lock(), self._slots:
                await self._execute(session, is_isolated=True)
        finally:
            self._active_ids.discard(session.id)

    async def _execute(self, session: Session, is_isolated: bool) -> None:
        try:
            for _ in range(_MAX_TURNS_IN_A_ROW):
                report = await send_command(self._registry, SweepCommand(session, DEFAULT_OPTIONS, is_isolated))
                await call_hook(self._on_report, session, report)
                if not report.has_more_work:
                    break
        except IsolationRequiredError:
            raise
        except NothingDueError, SessionBusyError:
            logger.debug("Session %r has nothing due, or another worker holds it", session.id)
        except AssertionError as error:
            self._assertions.append(error)
        except Exception as error:
            await self._report_error(session, error)

    async def _report_error(self, session: Session, error: Exception) -> None:
        if self._on_error is None:
            logger.error("The work on session %r failed", session.id, exc_info=error)
            return
        try:
            await call_hook(self._on_error, session.id, error)
        except AssertionError as assertion:
            self._assertions.append(assertion)
        except Exception:
            logger.exception("on_error raised for session %r", session.id)

    def _raise_assertion(self) -> None:
        if self._assertions:
            raise self._assertions[0]
