"""The caller's side: store the message, signal the workflow, and read the result from the journal."""

import asyncio
import contextlib
import os
import time
from typing import Any, Self, Unpack
from weakref import WeakValueDictionary

from temporalio.client import Client

from gravity import AlreadyResolvedError, ConfigError, Emitter, Event, Limits, Result, Session, SessionBusyError, Team
from gravity.aliases import Duration
from gravity.driver import Answers, Input, RunOptions, SessionRef, locate_request, sort_arguments
from gravity.pauses import Decision
from gravity.temporal._client import WorkflowClient, connect_client, has_commands, resolve_task_queue
from gravity.temporal._results import Submission, wait_for_turn
from gravity.temporal._workflow import ActivityResult
from gravity.toolkit import to_seconds

_BUSY_RETRY_DELAY = 0.25
_ALIAS_TIMEOUT = 2.0


class TemporalTeam[Output = Any]:
    """A `Team` whose turns run on Temporal's workers. It needs asyncio.

    The options are those of `Team`, except `deps` and `events`, which cannot leave this process.
    """

    def __init__(self, team: Team[Any, Output], client: Client, *, task_queue: str | None = None) -> None:
        self.task_queue = resolve_task_queue(team, task_queue)
        if not isinstance(client, Client):
            raise ConfigError("TemporalTeam takes a temporalio Client. For an address, await TemporalTeam.connect().")
        self.team = team
        self.store = team.store
        self.client = client
        self._workflows = WorkflowClient(team, client, self.task_queue)
        self._session_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @classmethod
    async def connect(
        cls,
        team: Team[Any, Output],
        address: str | Client,
        *,
        namespace: str | None = None,
        task_queue: str | None = None,
    ) -> Self:
        """`address` is `host:port`, or a client of your own."""
        task_queue = resolve_task_queue(team, task_queue)
        return cls(team, await connect_client(address, namespace), task_queue=task_queue)

    def workflow_id(self, session: SessionRef) -> str:
        """The name under which Temporal's tools show this session."""
        return self._workflows.get_workflow_id(self._get_session(session).id)

    async def run(
        self, input: Input, session: SessionRef | None = None, **options: Unpack[RunOptions]
    ) -> Result[Output]:
        """As `Team.run`. Cancelling the call ends the wait, and the turn continues."""
        if input is None:
            raise ConfigError("Give the input to run, or call resume().")
        needs_own_turn = options.get("on_busy", "queue") == "queue"
        submission = await self._submit(input, session, None, options, needs_own_turn)
        return await wait_for_turn(self.team, self._workflows, submission)

    async def resume(
        self, session: SessionRef, answers: Answers | None = None, **options: Unpack[RunOptions]
    ) -> Result[Output]:
        """As `Team.resume`."""
        return await wait_for_turn(self.team, self._workflows, await self._submit(None, session, answers, options))

    async def resolve(self, request_id: str, answer: Decision, **options: Unpack[RunOptions]) -> Result[Output]:
        """As `Team.resolve`."""
        return await self.resume(await locate_request(self.store, request_id), {request_id: answer}, **options)

    async def submit(
        self,
        input: Input | None = None,
        session: SessionRef | None = None,
        *,
        answers: Answers | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[Output]:
        """Store a message or answers, whoever holds the session, and leave the turn to a worker."""
        input, session, answers = sort_arguments(input, session, answers)
        return (await self._submit(input, session, answers, options)).result

    async def cancel_turn(self, session: SessionRef, by: str | None = None) -> Result[Output]:
        """As `Team.cancel_turn`. It needs no worker."""
        handle = self._get_session(session)
        result = await self.team.cancel_turn(handle, by)
        if result.status == "cancelled":  # queued messages are next, and the turn's timers are void
            await self._wake_workflow(handle)
        return result

    async def send_signal(
        self, session: SessionRef, signal: str, data: Any = None, message_id: str | None = None
    ) -> Result[Output]:
        """As `Team.send_signal`. A worker continues the turn."""
        handle = self._get_session(session)
        result = await self.team.send_signal(handle, signal, data, message_id)
        await self._wake_workflow(handle)
        return result

    async def schedule_prompt(
        self, session: SessionRef, text: str, *, delay: Duration = 0, cancel_on_message: bool = False
    ) -> Result[Output]:
        """As `Team.schedule_prompt`. A durable timer fires the prompt."""
        handle = self._get_session(session)
        result = await self.team.schedule_prompt(handle, text, delay=delay, cancel_on_message=cancel_on_message)
        await self._wake_workflow(handle)
        return result

    def __repr__(self) -> str:
        return f"TemporalTeam({self.team!r}, task_queue={self.task_queue!r})"

    def _get_session(self, session: SessionRef | None) -> Session:
        if not isinstance(session, Session):
            return self.store.session(session)
        if repr(session.store) != repr(self.store):
            raise ConfigError("That session is in another store than the team's, where no worker would find it.")
        return session

    async def _submit(
        self,
        input: Input | None,
        session_ref: SessionRef | None,
        answers: Answers | None,
        options: RunOptions,
        needs_own_turn: bool = False,
    ) -> Submission:
        if input is None and session_ref is None:
            raise ConfigError("Give the input to run, or the session to resume.")
        if options.get("deps") is not None or options.get("events") is not None:
            raise ConfigError(
                "deps= and events= cannot reach a worker. Give them to the Team, or use session.follow()."
            )
        if input is not None and options.get("message_id") is None:
            options["message_id"] = os.urandom(12).hex()
        session = self._get_session(session_ref)
        workflow_id = self._workflows.get_workflow_id(session.id)
        message_id = None if options.get("message_id") is None else str(options["message_id"])
        advice = _format_advice(session, message_id)
        stored_events: list[Event] = []
        emitter = Emitter()
        emitter.on("*", stored_events.append)
        options["events"] = emitter
        try:
            if input is not None and needs_own_turn:
                result = await self._submit_own_turn(input, session, options)
            else:
                result = await self.team.submit(input, session, answers=answers, alias=workflow_id, **options)
        except AlreadyResolvedError:
            # The caller that stored that answer may have died before signalling the workflow.
            await self._workflows.send_signal(workflow_id, advice)
            raise
        seq = max((event.seq or 0 for event in stored_events), default=0)
        request_ids = frozenset(request_id.strip() for request_id in answers or ())
        receipt = await self._workflows.send_signal(workflow_id, advice)
        return Submission(result, message_id, request_ids, seq, receipt, advice)

    async def _submit_own_turn(self, input: Input, session: Session, options: RunOptions) -> Result:
        """Wait for the session's earlier input, as `Team.run` does, so that this message has a turn of its own."""
        workflow_id = self._workflows.get_workflow_id(session.id)
        timeout = self._get_wait_timeout(options.get("limits"))
        deadline = time.monotonic() + timeout
        needs_own_turn = True
        is_mailbox_blocked = False
        async with self._session_locks.setdefault(workflow_id, asyncio.Lock()):
            while True:
                if is_mailbox_blocked or not needs_own_turn or not await has_commands(session):
                    with contextlib.suppress(SessionBusyError):
                        return await self.team.submit(
                            input, session, queue=needs_own_turn, alias=workflow_id, **options
                        )
                earlier = await self._wait_for_earlier_turn(workflow_id, deadline)
                if earlier is None:
                    raise SessionBusyError(
                        f"Session {session.id!r:.100} has earlier work that no worker finished in {timeout:g} s. "
                        "Nothing was stored. Check that a worker runs, and try again."
                    )
                # A retry can last an hour and a request longer, so the message joins the input that waits for them.
                is_mailbox_blocked = not earlier.seq and await has_commands(session)
                passes_requests = options.get("on_pending", "raise") != "raise"
                needs_own_turn = not earlier.retrying and not (is_mailbox_blocked and passes_requests)

    def _get_wait_timeout(self, limits: Limits | None) -> float:
        if not isinstance(limits, Limits):
            limits = Limits()
        return to_seconds(limits.over(self.team.limits).wait, "Limits.wait")

    async def _wait_for_earlier_turn(self, workflow_id: str, deadline: float) -> ActivityResult | None:
        """Wait for one activity. Returns None at `deadline`."""
        if time.monotonic() >= deadline:
            return None
        advice = "The message was not stored. Send it again."
        receipt = await self._workflows.send_signal(workflow_id, advice)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                activity_result = await self._workflows.wait_for_result(receipt, advice)
                if activity_result.failure and not activity_result.seq:  # it stored nothing, so the session stays busy
                    await asyncio.sleep(_BUSY_RETRY_DELAY)
                return activity_result
        return None

    async def _wake_workflow(self, session: Session) -> None:
        """Have a worker look at `session`, which Temporal may not have run before."""
        workflow_id = self._workflows.get_workflow_id(session.id)
        if await self.store.locate(workflow_id) is None:
            try:
                await asyncio.wait_for(self.team.submit(session=session, alias=workflow_id), _ALIAS_TIMEOUT)
            except TimeoutError, SessionBusyError:
                return  # a plain `Team` holds the session, and workers adopt the work that it leaves
        await self._workflows.send_signal(workflow_id, "What you sent is stored, and a worker finds it by itself.")


def _format_advice(session: Session, message_id: str | None) -> str:
    advice = f"What you sent is stored. Call resume({session.id!r:.100})"
    if message_id is not None:
        advice += f", or send it again to that session with message_id={message_id!r:.100}"
    return f"{advice}."
