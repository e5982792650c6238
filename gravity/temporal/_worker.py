"""The worker's side."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from gravity import ConfigError, SessionBusyError, Team
from gravity.temporal._activity import ActivityAttempt
from gravity.temporal._client import RPC_TIMEOUT, WorkflowClient, connect_client, get_lease, resolve_task_queue
from gravity.temporal._errors import TemporalError
from gravity.temporal._workflow import ACTIVITY_NAME, ActivityResult, SessionWorkflow

logger = logging.getLogger("gravity")


class WorkerParts:
    """What a Temporal worker needs to run a team's turns.

    Attributes:
        task_queue: The queue that a `TemporalTeam` with the same arguments uses.
        workflows: For `Worker(workflows=...)`.
        activities: For `Worker(activities=...)`.
        options: The other arguments of `Worker` that keep takeover and timers on time.
        turns: The number of turns in progress.
    """

    def __init__(self, team: Team, *, task_queue: str | None = None) -> None:
        self.task_queue = resolve_task_queue(team, task_queue)
        self.turns = 0
        self._team = team

        @activity.defn(name=ACTIVITY_NAME)
        async def run_session() -> ActivityResult:
            self.turns += 1
            try:
                return await ActivityAttempt(team).run()
            finally:
                self.turns -= 1

        self.workflows: list[type] = [SessionWorkflow]
        self.activities: list[Callable[..., Any]] = [run_session]
        self.options: dict[str, Any] = {
            # A cached workflow is tied to its worker, and is 10 s late when that worker dies.
            "max_cached_workflows": 0,
            "max_heartbeat_throttle_interval": timedelta(seconds=get_lease(team) / 3),
        }

    @contextlib.asynccontextmanager
    async def adopting(self, client: Client) -> AsyncIterator[None]:
        """During the block, signal Temporal for due work that it has no task for, querying the store once a lease.

        That is a deadline set under plain `Team`, a message whose sender died before the signal, or a turn whose
        activity used up its attempts.
        """
        task = asyncio.create_task(self._poll_due_sessions(WorkflowClient(self._team, client, self.task_queue)))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _poll_due_sessions(self, workflows: WorkflowClient) -> None:
        interval = get_lease(self._team)
        while True:
            try:
                for info in await self._team.store.list_due(time.time() + interval):
                    # The sender of recent work is about to signal.
                    is_recent = info.status != "waiting" and info.updated > time.time() - interval
                    is_own = not info.agent or info.agent in self._team.agents  # commands alone have no agent
                    if is_own and not is_recent:
                        await self._adopt_session(workflows, info.id)
            except Exception as error:
                logger.warning("Could not look for work that Temporal has no task for: %s", type(error).__name__)
            await asyncio.sleep(interval)

    async def _adopt_session(self, workflows: WorkflowClient, session_id: str) -> None:
        workflow_id = workflows.get_workflow_id(session_id)
        if await workflows.has_pending_task(workflow_id):
            return
        try:
            if await self._team.store.locate(workflow_id) is None:
                await self._team.submit(session=session_id, alias=workflow_id)
        except SessionBusyError:
            return
        except Exception:
            logger.exception("Session %r could not be handed to Temporal", session_id)
            return
        await workflows.send_signal(workflow_id)


async def run_worker(
    team: Team,
    address: str | Client,
    *,
    namespace: str = "default",
    task_queue: str | None = None,
    max_turns: int = 100,
) -> None:
    """Run at most `max_turns` turns at once, until SIGTERM or SIGINT. Call it in the main thread.

    Each turn then stops before its next model call, and another worker continues it. A second signal ends the
    process at once.
    """
    parts = WorkerParts(team, task_queue=task_queue)
    if type(max_turns) is not int or max_turns < 1:
        raise ConfigError(f"max_turns must be an integer, 1 or more; got {max_turns!r}.")
    client = await connect_client(address, None if namespace == "default" else namespace)
    await team.store.sessions(limit=1)  # a worker without its store would only use up the activities' attempts
    worker = Worker(
        client,
        task_queue=parts.task_queue,
        workflows=parts.workflows,
        activities=parts.activities,
        max_concurrent_activities=max_turns,
        **parts.options,
    )
    stop = asyncio.Event()
    with _set_on_termination_signal(stop):
        logger.info("Polling task queue %s", parts.task_queue)
        worker_task = asyncio.create_task(worker.run())
        worker_task.add_done_callback(lambda _: stop.set())
        try:
            async with parts.adopting(client):
                await stop.wait()
            await _shut_down_worker(worker, worker_task, parts)
        except RuntimeError as error:
            raise TemporalError("Temporal refused the worker. Check the namespace and the permissions.") from error
        finally:
            worker_task.cancel()


@contextlib.contextmanager
def _set_on_termination_signal(stop: asyncio.Event) -> Iterator[None]:
    """The first SIGTERM or SIGINT sets `stop`, and the second has its default effect."""
    loop = asyncio.get_running_loop()
    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def handle_signal() -> None:
        stop.set()
        for number in previous_handlers:
            signal.signal(number, signal.SIG_DFL)

    for number in previous_handlers:
        loop.add_signal_handler(number, handle_signal)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


async def _shut_down_worker(worker: Worker, worker_task: asyncio.Task[None], parts: WorkerParts) -> None:
    """Wait for the turns, and only briefly for the SDK, whose shutdown can hang after they have ended."""
    shutdown_task = asyncio.create_task(worker.shutdown())
    was_busy = True
    while not worker_task.done() and (was_busy or parts.turns):
        was_busy = parts.turns > 0
        await asyncio.wait([worker_task], timeout=RPC_TIMEOUT)
    shutdown_task.cancel()
    if worker_task.done():
        worker_task.result()
