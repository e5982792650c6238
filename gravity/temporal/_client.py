"""The names that callers and workers must agree on, and their calls to the Temporal server."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from gravity import ConfigError, PostgresStore, Session, SQLiteStore, Store, Team
from gravity.temporal._errors import TemporalError
from gravity.temporal._workflow import ActivityResult, SessionWorkflow, WorkflowInput, make_exhausted_result

RPC_TIMEOUT = 5.0
_LONG_POLL_TIMEOUT = 15.0
_OUTAGE_TIMEOUT = 30.0
"""Seconds for which a caller that waits for a turn keeps retrying an unreachable server."""
_RECONNECT_DELAY = 0.5
_ACTIVITY_EXHAUSTED_TYPES = (EventType.EVENT_TYPE_ACTIVITY_TASK_FAILED, EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT)


@dataclass(frozen=True)
class SignalReceipt:
    """Identifies a signal that the server has recorded."""

    workflow_id: str
    run_id: str
    token: str


class _LongPollTimeoutError(Exception):
    """The server is reachable, and the history has no new event."""


def resolve_task_queue(team: Team, task_queue: str | None) -> str:
    """Check that `team` can run on Temporal. The default queue is shared with no other team or database."""
    if not isinstance(team, Team):
        raise ConfigError(
            f"Temporal runs a Team, not {type(team).__name__}. Wrap an agent in Team([agent], store=...)."
        )
    if not team.store.durable:
        raise ConfigError(
            "Temporal's workers cannot see an in-memory store. Give the team store=PostgresStore(dsn), "
            "or SQLiteStore(path) for workers on one machine."
        )
    if task_queue is not None:
        if not isinstance(task_queue, str) or not task_queue.strip():
            raise ConfigError(f"task_queue must be a string that is not blank; got {task_queue!r:.100}.")
        return task_queue
    database = ""
    if isinstance(team.store, PostgresStore | SQLiteStore):
        # The host is omitted, since two machines may know one server by different names.
        namespace = _describe_namespace(team.store)
        database = re.sub(r"\w+://[^/]*", "", repr(team.store).removesuffix(namespace)) + namespace
    name = re.sub(r"[^A-Za-z0-9]+", "-", team.name)[:40]
    return f"gravity-{name}-{_compute_digest(team.name, sorted(team.agents), database)[:12]}"


def _describe_namespace(store: Store) -> str:
    """The end of the store's `repr` that names its namespace; "" for the default one."""
    _, call, arguments = repr(store).partition(".with_namespace(")
    return call + arguments


def get_lease(team: Team) -> float:
    """The store's lease, clamped to a range that suits Temporal's timeouts."""
    return min(max(team.store.lease, 1.0), 3600.0)


async def has_commands(session: Session) -> bool:
    """Whether input waits in the session's mailbox."""
    return session.store.has_mailbox and bool(await session.store.read_commands(session.id))


async def connect_client(server: str | Client, namespace: str | None) -> Client:
    if isinstance(server, Client):
        if namespace not in (None, server.namespace):
            raise ConfigError(f"The client has its own namespace, {server.namespace!r}. Omit namespace=.")
        return server
    if not isinstance(server, str) or not re.fullmatch(r"[\w.\[\]:-]+:\d+", server):
        raise ConfigError("Give Temporal's address as host:port, or a temporalio Client for TLS and API keys.")
    namespace = namespace or "default"
    try:
        async with asyncio.timeout(RPC_TIMEOUT):
            client = await Client.connect(server, namespace=namespace)
            await client.count_workflows("WorkflowId = 'gravity'")  # fails if the namespace does not exist
    except (RuntimeError, RPCError, TimeoutError) as error:
        if isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND:
            raise ConfigError(f"Temporal at {server} has no namespace {namespace!r}. Create it.") from None
        raise TemporalError(f"Cannot reach Temporal at {server}. Check the address, and that it runs.") from error
    return client


class WorkflowClient:
    """Signals one team's workflows and reads their histories. `advice` ends the message of a `TemporalError`."""

    def __init__(self, team: Team, client: Client, task_queue: str) -> None:
        self._client = client
        self.task_queue = task_queue
        self._lease = get_lease(team)
        self._id_scope = task_queue + _describe_namespace(team.store)

    def get_workflow_id(self, session_id: str) -> str:
        """It is also the session's alias in the store, which is how a worker finds the session."""
        return f"gravity-{_compute_digest(self._id_scope, session_id)}"

    async def has_pending_task(self, workflow_id: str) -> bool:
        """Whether an activity or a workflow task is scheduled or running."""
        try:
            description = await asyncio.wait_for(self._client.get_workflow_handle(workflow_id).describe(), RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False
        raw = description.raw_description
        return bool(raw.pending_activities) or raw.HasField("pending_workflow_task")

    async def send_signal(self, workflow_id: str, advice: str = "Try again.") -> SignalReceipt:
        """Start the workflow if necessary, and have it schedule an activity."""
        token = os.urandom(8).hex()
        task_timeout = timedelta(seconds=min(max(self._lease, 5), 10))  # below 5 s, a busy server thrashes
        try:
            async with asyncio.timeout(RPC_TIMEOUT):
                handle = await self._client.start_workflow(
                    SessionWorkflow.run,
                    WorkflowInput(self._lease),
                    id=workflow_id,
                    task_queue=self.task_queue,
                    task_timeout=task_timeout,
                    start_signal="wake",
                    start_signal_args=[token],
                )
        except (RuntimeError, RPCError, TimeoutError) as error:
            raise self._make_unreachable_error(error, advice) from error
        return SignalReceipt(workflow_id, handle.result_run_id or "", token)

    async def wait_for_result(
        self,
        receipt: SignalReceipt,
        advice: str,
        *,
        stored_seq: int = 0,
        model_attempts: int = 1,
        has_turn_ended: Callable[[], Awaitable[bool]] | None = None,
    ) -> ActivityResult:
        """The result of the first finished activity that began after the signal, or stored past `stored_seq`.

        A retryable model error that a worker will retry is returned only when it has occurred `model_attempts` times.
        An activity runs one turn, so with `has_turn_ended` the wait lasts until that is true, or no input is left.
        """
        async with contextlib.aclosing(self._iterate_results(receipt, advice)) as results:
            async for result, began_after_signal in results:
                has_seen_input = began_after_signal or 0 < stored_seq < result.seq
                is_model_retry = result.retrying and result.failure is not None and result.failure.retryable
                if has_turn_ended and (result.has_more_input or not has_seen_input):
                    if await has_turn_ended():
                        return result
                elif has_seen_input and is_model_retry and model_attempts > 1:
                    model_attempts -= 1
                elif has_seen_input and not result.unfinished:
                    return result
        raise TemporalError(f"Workflow {receipt.workflow_id} was cancelled or terminated. Call resume() to continue.")

    async def _iterate_results(
        self, receipt: SignalReceipt, advice: str
    ) -> AsyncGenerator[tuple[ActivityResult, bool]]:
        """The result of each activity that ends after the signal, and whether that activity also began after it."""
        decode = self._client.data_converter.decode
        is_after_signal = False
        is_new_activity = False
        async with contextlib.aclosing(self._iterate_history(receipt, advice)) as history:
            async for event in history:
                if not is_after_signal:
                    payloads = event.workflow_execution_signaled_event_attributes.input.payloads
                    is_after_signal = bool(payloads) and await decode(payloads) == [receipt.token]
                elif event.event_type == EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED:
                    is_new_activity = True
                elif event.event_type == EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED:
                    payloads = event.activity_task_completed_event_attributes.result.payloads
                    (result,) = await decode(payloads, [ActivityResult])
                    yield result, is_new_activity
                elif is_new_activity and event.event_type in _ACTIVITY_EXHAUSTED_TYPES:
                    failure = event.activity_task_failed_event_attributes.failure
                    yield make_exhausted_result(failure.application_failure_info.type), True

    async def _iterate_history(self, receipt: SignalReceipt, advice: str) -> AsyncGenerator[HistoryEvent]:
        """The history of the signalled run and of the runs that continue it, as it is written."""
        run_id = receipt.run_id
        last_event_id = 0
        last_contact = time.monotonic()
        while run_id:
            handle = self._client.get_workflow_handle(receipt.workflow_id, run_id=run_id)
            history = handle.fetch_history_events(wait_new_event=True)
            next_run_id = ""
            try:
                while event := await _poll_event(history, handle):
                    last_contact = time.monotonic()
                    next_run_id = event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                    if event.event_id > last_event_id:
                        last_event_id = event.event_id
                        yield event
                run_id = next_run_id
                last_event_id = 0
            except _LongPollTimeoutError:
                last_contact = time.monotonic()
            except (RPCError, TimeoutError) as error:
                if time.monotonic() - last_contact > _OUTAGE_TIMEOUT:
                    raise self._make_unreachable_error(error, advice) from error
                await asyncio.sleep(_RECONNECT_DELAY)

    def _make_unreachable_error(self, error: Exception, advice: str) -> TemporalError:
        cause = error.status.name if isinstance(error, RPCError) else "no answer"
        host = self._client.service_client.config.target_host
        return TemporalError(f"Cannot reach Temporal at {host} ({cause}). {advice}")


async def _poll_event(history: AsyncIterator[HistoryEvent], handle: WorkflowHandle[Any, Any]) -> HistoryEvent | None:
    """The next event, or None at the end of the run."""
    try:
        async with asyncio.timeout(_LONG_POLL_TIMEOUT):
            return await anext(history, None)
    except TimeoutError:
        await asyncio.wait_for(handle.describe(), RPC_TIMEOUT)  # raises if the server is unreachable
        raise _LongPollTimeoutError from None


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
