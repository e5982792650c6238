"""The ways to run, which agents and teams share, and what they return."""

import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

from pydantic import BaseModel

from gravity._engine.commands import DEFAULT_OPTIONS, CallOptions, Command, OnBusy, OnPending, RunCommand
from gravity._engine.registry import AgentRegistry
from gravity._engine.report import ResultStatus, TurnReport
from gravity._engine.sender import send_command
from gravity._engine.stream import EventBuffer, EventStream
from gravity._handoffs.values import Handoff, Named
from gravity._runtime import portal
from gravity._validation.inputs import UserInput, read_input
from gravity._validation.json_data import to_json
from gravity._validation.suggestions import check_keywords
from gravity.emitter import Emitter, check_emitter
from gravity.errors import ConfigError, InvalidAnswerError
from gravity.limits import Limits
from gravity.pauses import Decision, Request
from gravity.stores.base import Session, Store
from gravity.stores.memory import MemoryStore
from gravity.usage import Usage

type Input = str | list[Any]
type Answers = Mapping[str, Decision]
type SessionRef = Session | str


class RunOptions[Deps = Any](TypedDict, total=False):
    """The options of `run`, `resume`, `stream` and the like.

    Attributes:
        deps: Live objects for `ctx.deps`, in place of the team's. They are never stored.
        state: Values to set in the session's state, without reducers.
        limits: The limits of the turn, in place of the team's or of those stored with it.
        events: An emitter that gets the events of this call alone.
        message_id: Makes a message safe to send again: a repeat resumes its turn, or returns that turn's result.
        tag: Text to store with the message, such as a channel's own id of the request. No model sees it.
        on_pending: If requests wait when a message arrives: `raise`, `cancel` them, or `keep` them open.
        on_busy: If a turn runs when a message arrives: `queue` behind it, `steer` it, or `interrupt` it.
        submit_on_cancel: If the call is cancelled, as by a shutdown, leave the rest of the turn to a worker.
    """

    deps: Deps | None
    state: Mapping[str, Any] | BaseModel | None
    limits: Limits | None
    events: Emitter | None
    message_id: str | None
    tag: str | None
    on_pending: OnPending
    on_busy: OnBusy
    submit_on_cancel: bool


@dataclass(eq=False)
class Result[Output = Any]:
    """Where a turn stands.

    Attributes:
        status: `completed`; `handoff`, when the caller is to run the target; `waiting`, for a person or for a worker;
            `failed`, with `error`; or `cancelled`.
        output: The answer: text, a value of the agent's `output=` type, or the payload of `END`.
            It is None unless `status` is `completed`.
        pending: The session's open requests.
        last_agent: The member that answered, handed off or waits.
        path: The members' names, in the order they held the conversation in this turn.
        usage: The model calls of the whole turn.
        run_id: The turn's latest run.
        error: For a turn that failed, the error's type and message.
        omitted_attachments: The attachments that a model could not read in this turn, and got a placeholder for.
        duplicate: The `message_id` was stored already, and this call did not finish its turn. So do not reply again.
    """

    status: ResultStatus
    output: Output
    handoff: Handoff | None
    pending: list[Request]
    last_agent: Driver
    path: list[str]
    usage: Usage
    session: Session
    run_id: str
    error: tuple[str, str] | None = None
    omitted_attachments: list[str] = field(default_factory=list)
    duplicate: bool = False
    _origin: object = field(default=None, repr=False)


class Stream[Output = Any](EventStream[Result[Output]]):
    """`async with team.stream(text, session) as run: async for event in run: ...`, then `run.result`.

    Leaving the block early cancels the run. An error of the run is raised from the loop, after its last event.
    """


_last_handoff: ContextVar[weakref.ref[Result] | None] = ContextVar("gravity_last_handoff", default=None)
"""The result that this task got last, so that a target on another store is caught before it loses the context."""


class Driver[Deps = Any, Output = Any](Named):
    """What agents and teams share. They are immutable, so any number of sessions and threads may use one."""

    events: Emitter

    async def run(
        self, input: Input, session: SessionRef | None = None, **options: Unpack[RunOptions[Deps]]
    ) -> Result[Output]:
        """Store the user's message and work on it.

        `input` is text, content parts, or chat-completions messages to import. `session` is a handle, an id in the
        store, or None for a fresh one. Text for an agent that a handoff waits for is the caller's note to it.
        """
        return _remember_handoff(
            await self._execute(self._build_run_command(read_input(input), session, None, options))
        )

    async def resume(
        self, session: SessionRef, answers: Answers | None = None, **options: Unpack[RunOptions[Deps]]
    ) -> Result[Output]:
        """Continue after a handoff, a pause, an error or a crash. With nothing to do, return the current result."""
        command = self._build_run_command(*read_call_arguments(None, session, answers), options)
        return _remember_handoff(await self._execute(command))

    def stream(
        self,
        input: Input | None = None,
        session: SessionRef | None = None,
        *,
        answers: Answers | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Stream[Output]:
        """`run`, or without input `resume`, as a context manager that yields the events, with the text as it comes."""
        command = self._build_run_command(*read_call_arguments(input, session, answers), options)
        return Stream(lambda buffer: self._execute(command, buffer), _remember_handoff)

    def run_sync(
        self,
        input: Input | None = None,
        session: SessionRef | None = None,
        *,
        answers: Answers | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Result[Output]:
        """`run`, or without input `resume`, for synchronous code. It also works where a loop runs, as in a notebook."""
        command = self._build_run_command(*read_call_arguments(input, session, answers), options)
        return _remember_handoff(portal.run_sync(lambda: self._execute(command)))

    def _get_registry(self) -> AgentRegistry:
        raise NotImplementedError

    def _get_member(self, name: str) -> Driver:
        """The member with this name, or a placeholder for one that only the stored session knows."""
        raise NotImplementedError

    async def _execute(self, command: Command, stream: EventBuffer | None = None) -> Result[Output]:
        return self._build_result(command.session, await send_command(self._get_registry(), command, stream))

    def _build_result(self, session: Session, report: TurnReport) -> Result[Output]:
        return Result(
            report.status,
            report.output,
            report.handoff,
            report.pending,
            self._get_member(report.last_agent or self.name),
            report.path,
            report.usage,
            session,
            report.run_id,
            report.error,
            report.omitted_attachments,
            report.is_duplicate,
            report.origin,
        )

    def _build_run_command(
        self, message: UserInput | None, session: SessionRef | None, answers: Answers | None, options: RunOptions[Deps]
    ) -> RunCommand:
        command = RunCommand(self._get_session(session), read_options(options), message, answers)
        registry = self._get_registry()
        if not registry.is_team:
            if registry.configs[registry.entry].lacks_model():
                raise ConfigError(f"Agent {self.name!r} has no model. Pass model=, or run it in a Team that has one.")
            command.expected_origin = _find_foreign_origin(registry.entry, command.session)
        return command

    def _get_session(self, session: SessionRef | None) -> Session:
        if isinstance(session, Session):
            return session
        store = self._get_registry().store
        if store is None and session is not None:
            raise ConfigError(
                f"{self.name!r} has no store in which to find session {session!r:.100}. "
                "Give the agents one store=, or pass a handle such as result.session."
            )
        return (store or MemoryStore()).session(session)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise AttributeError(f"{self!r} is immutable, as sessions share it. Make a new one, or use clone().")
        self.__dict__[name] = value

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{self!r} is immutable, as sessions share it.")


def _remember_handoff[R: Result](result: R) -> R:
    _last_handoff.set(weakref.ref(result) if result.handoff else None)
    return result


def _find_foreign_origin(agent: str, session: Session) -> object:
    """If this task was just handed `agent` for a session of this id in another store, the origin of that journal."""
    reference = _last_handoff.get()
    last = reference() if reference else None
    if last is None or last.handoff is None or last.handoff.target != agent:
        return None
    is_foreign = last.session.id == session.id and last.session.store is not session.store
    return last._origin if is_foreign else None


def sort_arguments(input: Any, session: Any, answers: Answers | None) -> tuple[Any, Any, Answers | None]:
    """`(input, session, answers)`, for a method that takes the arguments of `run` or those of `resume`."""
    if answers is None and isinstance(session, Mapping):
        return sort_arguments(input, None, session)
    if session is None and (answers is not None or isinstance(input, Session)):
        return None, input, answers
    return input, session, answers


def read_call_arguments(
    input: Any, session: Any, answers: Answers | None
) -> tuple[UserInput | None, Any, Answers | None]:
    """As `sort_arguments`, with the input validated."""
    input, session, answers = sort_arguments(input, session, answers)
    if input is None and session is None:
        raise ConfigError("Give the input to run, or the session to resume.")
    return None if input is None else read_input(input), session, answers


def read_options(options: RunOptions) -> CallOptions:
    if not options:
        return DEFAULT_OPTIONS
    check_keywords(options, RunOptions.__optional_keys__, "The call")
    on_pending = options.get("on_pending", "raise")
    if on_pending not in ("raise", "cancel", "keep"):
        raise ConfigError(f'on_pending must be "raise", "cancel" or "keep", not {on_pending!r}.')
    on_busy = options.get("on_busy", "queue")
    if on_busy not in ("queue", "steer", "interrupt"):
        raise ConfigError(f'on_busy must be "queue", "steer" or "interrupt", not {on_busy!r}.')
    state = options.get("state")
    if not isinstance(state, Mapping | BaseModel | None):
        raise ConfigError(f"state must be a mapping or a pydantic model, not {type(state).__name__}.")
    message_id = options.get("message_id")
    tag = options.get("tag")
    return CallOptions(
        deps=options.get("deps"),
        state=None if state is None else to_json(dict(state), "The state"),
        limits=check_limits(options.get("limits")),
        events=check_emitter(options.get("events")),
        message_id=None if message_id is None else to_json(str(message_id), "message_id"),
        tag=None if tag is None else to_json(str(tag), "tag"),
        on_pending=on_pending,
        on_busy=on_busy,
        submit_on_cancel=bool(options.get("submit_on_cancel")),
    )


def check_limits(limits: object) -> Limits | None:
    if limits is None or isinstance(limits, Limits):
        return limits
    raise ConfigError(f"limits must be a Limits(...), not {type(limits).__name__}.")


async def locate_request(store: Store, request_id: str) -> str:
    """The id of the session that has this request."""
    session_id = await store.locate(request_id.strip()) if isinstance(request_id, str) else None
    if session_id is None:
        raise InvalidAnswerError(f"The store has no request {request_id!r:.100}. Use an id from store.pending().")
    return session_id
