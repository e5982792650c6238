"""The activity: `Team.sweep_session`, with a heartbeat, and a way to stop that interrupts no tool."""

import asyncio
import logging
import time

import anyio
import anyio.lowlevel
from temporalio import activity
from temporalio.exceptions import ApplicationError

from gravity import Emitter, Event, GuardError, Session, SessionBusyError, StoreError, Team, events
from gravity.temporal._client import get_lease, has_commands
from gravity.temporal._errors import to_failure
from gravity.temporal._workflow import ActivityResult, Failure

logger = logging.getLogger("gravity")

_HEARTBEATS_PER_LEASE = 6
_BUSY_RETRY_DELAY = 1.0


class ActivityAttempt:
    """One attempt of the activity. A cancellation could interrupt a tool, so it takes effect before a model call."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._last_seq = 0
        self._retry_at: float | None = None
        self._running_call_ids: set[str | None] = set()
        self._is_cancelled = False
        self._cancel_scope = anyio.CancelScope()

    async def run(self) -> ActivityResult:
        task = asyncio.create_task(self._run_without_error_text())
        while not task.done():
            activity.heartbeat()
            try:
                await asyncio.wait([task], timeout=get_lease(self._team) / _HEARTBEATS_PER_LEASE)
            except asyncio.CancelledError:
                self._is_cancelled = True
        return task.result()

    async def _run_without_error_text(self) -> ActivityResult:
        try:
            return await self._run_session()
        except Exception as error:
            _log_failure(error)
            error_type = to_failure(error).type
        # Outside the handler it has no `__context__`, whose text Temporal would record.
        raise ApplicationError("The worker's log has the details.", type=error_type)

    async def _run_session(self) -> ActivityResult:
        session_id = await self._team.store.locate(activity.info().workflow_id or "")
        if session_id is None:
            return ActivityResult(missing=True)
        session = self._team.store.session(session_id)
        emitter = Emitter()
        emitter.on("*", self._handle_event)
        result = None
        try:
            with self._cancel_scope:
                result = await self._team.sweep_session(session, events=emitter)
        except SessionBusyError:
            return ActivityResult(self._last_seq, due=time.time() + _BUSY_RETRY_DELAY, unfinished=True)
        except StoreError:
            raise  # Temporal retries the activity
        except Exception as error:
            _log_failure(error)
            return await _make_result(session, self._last_seq, self._retry_at, to_failure(error))
        if self._cancel_scope.cancelled_caught:
            return ActivityResult(self._last_seq, due=time.time(), unfinished=True)
        if result is None:
            return await _make_skipped_result(self._team, session, self._last_seq)
        return await _make_result(session, self._last_seq)

    async def _handle_event(self, event: Event) -> None:
        self._last_seq = event.seq or self._last_seq
        match event:
            case events.ToolStarted():
                self._running_call_ids.add(event.call_id)
            case events.ToolFinished() | events.RequestOpened():
                self._running_call_ids.discard(event.call_id)
            case events.RunFailed():
                self._retry_at = event.retry_at
            case events.ModelStarted() if not self._running_call_ids:
                if self._is_cancelled or activity.is_worker_shutdown():
                    self._cancel_scope.cancel()
                    await anyio.lowlevel.checkpoint()


async def _make_result(
    session: Session, last_seq: int, retry_at: float | None = None, failure: Failure | None = None
) -> ActivityResult:
    """The result of an attempt that stored events up to `last_seq`, with the time at which the next one is due."""
    now = time.time()
    due = await session.get_due_time()
    is_overdue = due is not None and due <= now
    if last_seq and retry_at is None and (await has_commands(session) or is_overdue):
        return ActivityResult(last_seq, now, failure, has_more_input=True)
    if failure and is_overdue:  # a time that has passed would only cause the same failure again
        deadlines = [request.expires_at for request in await session.pending() if request.expires_at]
        due = min((deadline for deadline in deadlines if deadline > now), default=None)
    if retry_at is not None:
        due = min(retry_at, due or retry_at)
    return ActivityResult(last_seq, due, failure, retrying=retry_at is not None)


async def _make_skipped_result(team: Team, session: Session, last_seq: int) -> ActivityResult:
    """The session had no turn to run. It may await a retry or a deadline, or another process may be running it."""
    stored_events = await session.events()
    if stored_events and stored_events[-1].agent not in team.agents:
        logger.error("Session %r is with %r, which is no member of this team", session.id, stored_events[-1].agent)
        return ActivityResult(failure=Failure("UnknownAgentError"))
    retry_at = None
    for event in reversed(stored_events):
        match event:
            case _ if event.branch is not None:
                pass
            case events.RunStarted() | events.RunResumed():
                return ActivityResult(due=time.time() + _BUSY_RETRY_DELAY, unfinished=True)
            case events.RunFailed():
                retry_at = event.retry_at
                break
            case events.RunCompleted() | events.RunSuspended() | events.RunCancelled() | events.Rewound():
                break
    result = await _make_result(session, last_seq, retry_at)
    if result.due is not None and not last_seq:  # so that work which stays due cannot make the workflow spin
        result.due = max(result.due, time.time() + _BUSY_RETRY_DELAY)
    return result


def _log_failure(error: Exception) -> None:
    level = logging.INFO if isinstance(error, GuardError) else logging.ERROR
    logger.log(level, "The turn of workflow %s failed", activity.info().workflow_id, exc_info=error)
