"""How an error closes the open run, and when a worker tries again."""

import time
from typing import TypedDict

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.closing import close_open_calls, get_error_text
from gravity._engine.error_locations import find_error_location
from gravity._engine.handoff_step import EndInBranchError, wait_for_human
from gravity._journal.scheduler import has_work, list_runnable_detached
from gravity._journal.state import BranchState
from gravity._runtime.backoff import Backoff
from gravity.errors import ConfigError, HandoffLoopError, LimitError, ModelError, ToolError

RETRY_PERIOD = 3600.0
"""The seconds for which workers retry work that keeps failing."""
_RETRY_BACKOFF = Backoff(initial=1.0, maximum=300.0, jitter=0.2)

_ERRORS_WITH_SAFE_TEXT = (ConfigError, HandoffLoopError, LimitError, ModelError)
"""Gravity wrote their text. Any other may hold a secret, or the very words that a guard refused."""


class _ErrorDetails(TypedDict):
    """The fields of `RunFailed` that describe the exception."""

    error: str
    message: str
    location: str | None


def record_failure(run: AgentRun, error: BaseException) -> None:
    """Store that `error`, which may be a cancellation, stopped the work."""
    execution = run.execution
    if run.branch.id:  # in a hand-written loop
        close_branch_run(run, error)
        run = run.for_branch(run.state.root)
    ending = execution.find_turn_ending(error)
    if not isinstance(error, Exception):
        if run.is_open:
            run.add(e.RunCancelled, submitted=execution.options.submit_on_cancel or execution.is_owed)
        return
    if not (run.is_open or ending or (execution.is_owed and has_work(run.state))):
        return
    details = _describe_error(run, error)
    if ending:
        _fail_turn(run, details, None if run.branch.groups else ending.back_to)
    elif execution.is_owed:
        retry_at = _schedule_retry(run.branch, error)
        run.add(e.RunFailed, **details, retry_at=retry_at, abandoned=retry_at is None)
    else:
        run.add(e.RunFailed, **details)


def close_branch_run(run: AgentRun, error: BaseException) -> None:
    """Close the run of a branch. What `error` means for the turn is stored at the root."""
    if not run.is_open or run.recorder.writer.failure:
        return
    if isinstance(error, EndInBranchError):
        run.suspend("handoff")
    elif isinstance(error, Exception):
        run.add(e.RunFailed, **_describe_error(run, error))
    else:
        run.add(e.RunCancelled)


def _describe_error(run: AgentRun, error: Exception) -> _ErrorDetails:
    message = get_error_text(run, error) if isinstance(error, _ERRORS_WITH_SAFE_TEXT) else ""
    return {"error": type(error).__name__, "message": message, "location": find_error_location(error)}


def _fail_turn(run: AgentRun, details: _ErrorDetails, back_to: str | None) -> None:
    close_open_calls(run, keep_requests=False)
    retry_at = time.time() if list_runnable_detached(run.state) else None  # approvals outlive the turn
    run.add(e.RunFailed, **details, ends_turn=True, back_to=back_to, retry_at=retry_at)
    active = run.execution.registry.configs.get(run.branch.active_agent)
    if active and active.is_human and not run.branch.human_request_id:
        wait_for_human(run, active.name)  # the person's transfer was refused, so the session is theirs again


def _schedule_retry(branch: BranchState, error: Exception) -> float | None:
    """When to try again; None if `error` is permanent, or the work has been failing for `RETRY_PERIOD`."""
    if isinstance(error, ConfigError | ToolError) or (isinstance(error, ModelError) and not error.retryable):
        return None
    now = time.time()
    previous = branch.retry
    if previous and now - previous.first_failed_at >= RETRY_PERIOD:
        return None
    delay = _RETRY_BACKOFF.get_delay(previous.failure_count if previous else 0)
    requested_delay = error.retry_after if isinstance(error, ModelError) else None
    return now + max(delay, min(requested_delay or 0.0, RETRY_PERIOD))
