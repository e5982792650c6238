"""The tasks that belong to the server and outlive a request: turns, and the worker."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from starlette.exceptions import HTTPException

from gravity import Answer, Approve, Deny, Event, GravityError, GuardError, Result, Session, Stream, Team
from gravity.driver import RunOptions
from gravity.transcript import Message

logger = logging.getLogger("gravity")

type OnPending = Literal["raise", "cancel", "keep"]
type OnBusy = Literal["queue", "steer", "interrupt"]
type TurnUpdate = Event | Result | Exception
"""What a turn reports: its events, and then its result or its error."""


class ServerStoppingError(HTTPException):
    def __init__(self) -> None:
        super().__init__(503, "The server is stopping. A worker will continue what it has stored: connect again.")


@dataclass(frozen=True)
class Rewind:
    """The arguments of `Session.rewind`. `expected_length` is that of the journal on which the right was checked."""

    seq: int
    expected_length: int


@dataclass(frozen=True)
class TurnInput:
    """The user's messages and the answers to store. With neither, the turn is only resumed.

    Attributes:
        on_pending: In place of the app's.
        tag: Stored with each message.
        rewind: The turns to withdraw first.
        team: A changed copy of the server's team, for this turn.
    """

    messages: Sequence[Message] = ()
    answers: Mapping[str, Approve | Deny | Answer] = field(default_factory=dict)
    on_pending: OnPending | None = field(default=None, kw_only=True)
    tag: str | None = None
    rewind: Rewind | None = None
    team: Team | None = None


class Turn:
    """One call of the team, and the updates that its reader has not taken yet. The turn's limits bound them."""

    def __init__(self, session: Session | str, turn_input: TurnInput, *, has_reader: bool) -> None:
        self.session = session
        self.input = turn_input
        self.has_reader = has_reader
        self.updates: asyncio.Queue[TurnUpdate] = asyncio.Queue()

    def detach_reader(self) -> None:
        """From now on an error has no caller to reach, so the turn is then left to a worker."""
        self.has_reader = False


class TurnSupervisor:
    """Runs turns to their end whether or not a client reads them, and runs the team's worker."""

    def __init__(
        self, team: Team, sweep_every: float | None, max_turns: int, on_pending: OnPending, on_busy: OnBusy
    ) -> None:
        self.team = team
        self._sweep_every = sweep_every
        self._max_turns = max_turns
        self._on_pending = on_pending
        self._on_busy = on_busy
        self._turn_tasks: set[asyncio.Task[Any]] = set()
        self._worker_task: asyncio.Task[None] | None = None
        self._stop_worker = asyncio.Event()

    def start_worker(self) -> None:
        """Start the worker on this event loop, unless it is disabled or running."""
        task = self._worker_task
        is_running = task is not None and not task.done() and not task.get_loop().is_closed()
        if self._sweep_every is None or is_running:
            return
        self._stop_worker = asyncio.Event()
        # An empty context, so that the worker's turns inherit nothing from the request that started it.
        self._worker_task = asyncio.create_task(self._run_worker(self._sweep_every), context=contextvars.Context())

    async def start_turn(self, turn: Turn) -> Event | Result:
        """Returns the first update once the input is stored, and raises if the input was refused."""
        self._start_task(lambda: self._run_turn(turn))
        first_update = await turn.updates.get()
        if isinstance(first_update, Exception):
            raise first_update
        return first_update

    def start_sweep(self, session: Session) -> None:
        """Do the session's due work now, unless another worker holds it. At the limit of turns, leave it to one."""

        async def sweep() -> None:
            try:
                await self.team.sweep_session(session)
            except Exception:
                logger.exception("A turn failed")

        with contextlib.suppress(HTTPException):
            self._start_task(sweep)

    async def run_detached[T](self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Await `function()` in a task that continues if the caller is cancelled."""
        task = self._start_task(function)
        await asyncio.wait([task])
        if task.cancelled():
            raise ServerStoppingError
        return task.result()

    async def aclose(self, grace: float) -> None:
        """Take no new work, wait `grace` seconds for the turns, and cancel the rest."""
        self._stop_worker.set()
        if tasks := self._list_tasks():
            await asyncio.wait(tasks, timeout=grace)
        tasks = self._list_tasks()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _list_tasks(self) -> list[asyncio.Task[Any]]:
        return [task for task in (*self._turn_tasks, self._worker_task) if task and not task.done()]

    def _start_task[T](self, function: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        if len(self._turn_tasks) >= self._max_turns:
            raise HTTPException(429, "The server is at its limit of turns. Try again.", {"Retry-After": "1"})
        task = asyncio.create_task(function())
        self._turn_tasks.add(task)
        task.add_done_callback(self._turn_tasks.discard)
        return task

    async def _run_worker(self, poll_interval: float) -> None:
        while not self._stop_worker.is_set():
            try:
                await self.team.run_worker(poll_interval=poll_interval, stop=self._stop_worker)
            except Exception:
                logger.exception("The worker failed, and restarts in %g s", poll_interval)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stop_worker.wait(), poll_interval)

    async def _run_turn(self, turn: Turn) -> None:
        has_started = False
        try:
            async with await self._create_stream(turn) as stream:
                async for event in stream:
                    has_started = True
                    turn.updates.put_nowait(event)
            turn.updates.put_nowait(stream.result)
        except Exception as error:
            turn.updates.put_nowait(error)
            if has_started and not isinstance(error, GuardError):  # a refusal is expected, and may quote the user
                logger.exception("A turn failed")
                if not turn.has_reader:
                    await self._submit_to_worker(turn.session)
        except BaseException:
            turn.updates.put_nowait(ServerStoppingError())
            raise

    async def _create_stream(self, turn: Turn) -> Stream:
        """Store all messages but the last, which the stream stores. The answers go with the first."""
        team = turn.input.team or self.team
        if rewind := turn.input.rewind:
            session = team.store.session(turn.session) if isinstance(turn.session, str) else turn.session
            await session.rewind(rewind.seq, expected_length=rewind.expected_length)
        answers = turn.input.answers or None
        options: RunOptions = {"on_pending": turn.input.on_pending or self._on_pending, "submit_on_cancel": True}
        if not turn.input.messages:
            return team.stream(session=turn.session, answers=answers, **options)
        options["on_busy"] = self._on_busy
        options["tag"] = turn.input.tag
        *earlier_messages, last_message = turn.input.messages
        for message in earlier_messages:
            options["message_id"] = message.id
            await team.submit(message.content, turn.session, answers=answers, **options)
            answers = None
        options["message_id"] = last_message.id
        return team.stream(last_message.content, turn.session, answers=answers, **options)

    async def _submit_to_worker(self, session: Session | str) -> None:
        """A worker retries the turn, or marks it as failed. This does nothing if the error ended the turn."""
        try:
            await self.team.submit(session=session)
        except GravityError:
            logger.exception("A failed turn could not be left to a worker")
