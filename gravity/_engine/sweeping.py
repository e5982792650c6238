"""Admission of a worker: whether a session has work that is due."""

import logging
import time

from gravity._engine.agent_run import AgentRun
from gravity._engine.closing import close_crashed_run, resolve_request
from gravity._engine.commands import SweepCommand
from gravity._journal.reducer.runs import MAX_RECOVERIES
from gravity._journal.scheduler import get_status

logger = logging.getLogger("gravity")


class NothingDueError(Exception):
    """The session has no work for this worker now."""


class IsolationRequiredError(Exception):
    """A recovery of the session crashed, so it must not run beside others whose recovery did."""


def check_sweep(run: AgentRun, command: SweepCommand) -> None:
    """Whether this worker may touch the session. The listing that named it may be stale, so the lease decides."""
    branch = run.branch
    execution = run.execution
    senders = [queued.entry for queued in execution.mailbox.commands.values()]
    if (branch.active_agent or next(iter(senders), execution.registry.entry)) not in execution.registry.configs:
        raise NothingDueError
    if branch.run and branch.crash_count >= MAX_RECOVERIES:
        logger.error(
            "Session %r crashed again after %d recoveries, and is marked as failed",
            run.state.session_id,
            branch.crash_count,
        )
        close_crashed_run(run, abandon=True)
    elif branch.run and branch.crash_count and not command.is_isolated:
        raise IsolationRequiredError


async def admit_sweep(run: AgentRun) -> None:
    branch = run.branch
    now = time.time()
    overdue = run.state.list_overdue(now)
    status = get_status(run.state)
    is_backing_off = branch.retry is not None and branch.retry.retry_at > now
    if not (overdue or status == "running" or (status == "ready" and not is_backing_off)):
        raise NothingDueError
    run.execution.mark_owed()
    close_crashed_run(run)
    if overdue:
        run.open()
        for request_state in overdue:
            resolve_request(run, request_state, "expired")
        await run.prepare()
