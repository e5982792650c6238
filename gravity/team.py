"""The caller's `while` loop as a class: a registry of members that holds the session across the handoffs."""

import math
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Never, Self, TypedDict, Unpack

from pydantic import BaseModel

from gravity._engine.commands import CallOptions, Command, SayCommand, SubmitCommand, TransferCommand
from gravity._engine.diagram import Edge, render_mermaid
from gravity._engine.inspection import build_current_request, find_resume_errors, read_report
from gravity._engine.intake import ControlCommand
from gravity._engine.middleware_chain import read_middleware
from gravity._engine.queued_commands import QueuedCancellation, QueuedCommand, QueuedPrompt, QueuedSignal
from gravity._engine.registry import AgentConfig, AgentRegistry, LimitScope, TeamDefaults, ToolSet, link_members
from gravity._engine.worker import OnError, StopSignal, Worker, sweep_session
from gravity._handoffs.values import Exit, Named, Target
from gravity._validation.json_data import MAX_INPUT, to_json, to_seconds
from gravity._validation.names import check_signal_name
from gravity._validation.redaction import Redact, check_redact
from gravity._validation.sequences import read_sequence
from gravity._validation.state import get_state_rules
from gravity._validation.suggestions import check_keywords
from gravity.agent import Agent, Member, ModelSource, get_member, read_model
from gravity.aliases import Duration
from gravity.driver import (
    Answers,
    Driver,
    Input,
    Result,
    RunOptions,
    SessionRef,
    check_limits,
    locate_request,
    read_call_arguments,
    read_options,
)
from gravity.emitter import Emitter, check_emitter
from gravity.errors import ConfigError
from gravity.handoff import Handoff
from gravity.limits import Limits, dump_limits
from gravity.middleware import Middleware
from gravity.models.base import ModelRequest
from gravity.pauses import Decision
from gravity.prices import Price
from gravity.stores._lease import read_state
from gravity.stores.base import SessionInfo, Store, check_store
from gravity.stores.memory import MemoryStore
from gravity.tools import Tool

type DepsSource[Deps] = Callable[[str], Awaitable[Deps]] | Callable[[str], Deps] | Deps


class TeamOptions(TypedDict, total=False):
    """The options of `Team`, for the functions that make one."""

    model: ModelSource | None
    store: Store | None
    deps: Any
    limits: Limits | None
    events: Emitter | None
    sticky: bool
    on_loop: str | Named | None
    state_type: type[BaseModel] | None
    prices: Mapping[str, Price] | None
    middleware: Iterable[Middleware]
    redact: Redact | None


class Team[Deps: Any = Any, Output = Any](Driver[Deps, Output]):
    """Runs its members one after another, until the turn has an answer or waits for a person.

    A team can be a member or a target itself. Its members then join the outer team, and its name is its entry's.

    Args:
        agents: The first is the entry. Members that they reach as objects, by `handoffs=` or `then=`, join too.
        model: For the agents that have none.
        store: By default the members' store, else a new `MemoryStore`.
        deps: A value for `ctx.deps`, or a function of the session id, sync or async, that builds it for each call.
        limits: The limits of each turn.
        events: An emitter to share. It gets the events of every member.
        sticky: The next message goes to the agent that answered last. If False, to the entry.
        on_loop: The member that takes over, once in a turn, where the tracker would raise.
        state_type: The state's pydantic model, for the members that have none.
        prices: Prices by model name, in place of the list prices.
        middleware: It wraps every member's model calls and tool calls, outside the member's own.
        redact: A function from text to text, applied to all that enters a session from outside a model.
    """

    _overridden: frozenset[str] = frozenset()
    """The arguments that `clone` changed. Of these, `model` and `store` replace the members' own."""
    _default_store: Store | None = None
    """The `MemoryStore` that a clone shares with its original. Unlike a given store, an outer team may replace it."""

    def __init__(
        self,
        agents: Iterable[Member | Team],
        *,
        model: ModelSource[Deps] | None = None,
        store: Store | None = None,
        deps: DepsSource[Deps] | None = None,
        limits: Limits | None = None,
        events: Emitter | None = None,
        sticky: bool = True,
        on_loop: str | Named | None = None,
        state_type: type[BaseModel] | None = None,
        prices: Mapping[str, Price] | None = None,
        middleware: Iterable[Middleware[Deps]] = (),
        redact: Redact | None = None,
        **unknown: Never,
    ) -> None:
        check_keywords(unknown, TeamOptions.__optional_keys__, "Team()")
        check_redact(redact)
        given = read_sequence(agents.values() if isinstance(agents, Mapping) else agents, "agents")
        if not given:
            raise ConfigError("A team needs at least one agent.")
        configs, stores, subteams = _collect_members([*given, on_loop] if isinstance(on_loop, Named) else given)
        entry = configs[given[0].name]
        self.subteams: tuple[Team, ...] = tuple(subteams)
        """The teams that are members or targets of this one."""
        self.name = entry.name
        self.description = entry.member.description
        self.model = model
        self.deps = deps
        self.limits = check_limits(limits)
        self.events = check_emitter(events) or Emitter()
        self.sticky = sticky
        self.on_loop = on_loop
        self.state_type = state_type
        self.prices = _check_prices(prices)
        self.middleware = read_middleware(middleware)
        self.redact = redact
        self._given_members = given
        self._added_tools: list[Tool] = []
        self._given_store = _choose_store(check_store(store), {} if "store" in self._overridden else stores)
        self.store: Store = self._given_store or self._default_store or MemoryStore()
        self._registry = self._build_registry(configs)
        self.agents: Mapping[str, Member] = MappingProxyType({name: self._get_member(name) for name in configs})

    def _build_registry(self, configs: dict[str, AgentConfig]) -> AgentRegistry:
        state_types = {config.rules.model for config in configs.values()} - {None}
        defaults = TeamDefaults(
            emitter=self.events,
            rules=get_state_rules(self.state_type or (state_types.pop() if len(state_types) == 1 else None)),
            model=read_model(self.model),
            deps=self.deps,
            on_loop=None if self.on_loop is None else Handoff(self.on_loop).target,
            prices=self.prices,
            middleware=self.middleware,
            redact=self.redact,
        )
        registry = AgentRegistry(
            configs=configs,
            entry=self.name,
            emitters=(self.events,),
            store=self.store,
            is_team=True,
            is_sticky=self.sticky,
            limits=self.limits,
        )
        if defaults.model and "model" in self._overridden:
            for config in configs.values():
                config.model = None
        link_members(registry, defaults)
        return registry

    def clone(self, **changes: Any) -> Self:
        """A copy with some arguments changed. It shares this team's store and emitter, unless they are among them.

        `model` and `store` also replace those of every member, in nested teams too. The members are not changed.
        """
        names = Team.__init__.__kwdefaults__ or {}
        check_keywords(changes, {"agents", *names}, "clone()")
        clone = type(self).__new__(type(self))
        clone._overridden = self._overridden.union(changes)
        arguments: dict[str, Any] = {name: getattr(self, name) for name in names}
        arguments["agents"] = self._given_members
        arguments["store"] = self._given_store
        if self._given_store is None and "store" not in changes:
            clone._default_store = self.store
        Team.__init__(clone, **arguments | changes)
        clone._add_tools(self._added_tools)
        for name, value in vars(self).items():
            if name not in vars(clone) and name not in vars(Team):  # a subclass's own attributes
                setattr(clone, name, value)
        return clone

    def with_tools(self, tools: Iterable[Tool]) -> Self:
        """A clone whose agents also have `tools`. An agent's own tool of the same name has priority."""
        added_tools = read_sequence(tools, "tools")
        if not all(isinstance(tool, Tool) for tool in added_tools):
            raise ConfigError("with_tools() takes Tool objects. Wrap a function with tool().")
        clone = self.clone()
        clone._add_tools(added_tools)
        return clone

    def _add_tools(self, tools: Sequence[Tool]) -> None:
        self._added_tools.extend(tools)
        for config in self._registry.configs.values():
            new_tools = {tool.name: tool for tool in tools if tool.name not in config.tools.by_name}
            if new_tools and isinstance(config.member, Agent):
                config.tools = ToolSet({**config.tools.fixed_tools, **new_tools}, config.tools.tool_lists)

    async def resolve(self, request_id: str, answer: Decision, **options: Unpack[RunOptions[Deps]]) -> Result[Output]:
        """Answer a request of any session, by its id alone, and continue that session."""
        return await self.resume(await locate_request(self.store, request_id), {request_id: answer}, **options)

    async def submit(
        self,
        input: Input | None = None,
        session: SessionRef | None = None,
        *,
        answers: Answers | None = None,
        queue: bool = False,
        alias: str | None = None,
        **options: Unpack[RunOptions[Never]],
    ) -> Result[Output]:
        """Store a message or answers as `run` or `resume` would, and leave the work to a worker or to `resume`.

        It returns once the input is stored, whoever holds the session. With `queue`, it waits for the lease, and a
        message raises `SessionBusyError` instead of joining a turn that still awaits a worker.
        `alias` is a name by which `store.locate` finds the session from now on, for a queue that must not see its id.
        """
        message, session, answers = read_call_arguments(input, session, answers)
        call_options = read_options(options)
        if call_options.deps is not None:
            raise ConfigError(
                "submit() cannot take deps=: they are never stored, so the worker would not get them. "
                "Give the team a function of the session id as deps."
            )
        return await self._execute(
            SubmitCommand(self._get_session(session), call_options, message, answers, queue, alias)
        )

    async def cancel_turn(self, session: SessionRef, by: str | None = None) -> Result[Output]:
        """Stop the session's current turn, from any process, and return its result. Queued messages stay.

        The model call is aborted, and the turn's calls and requests are closed. An approved tool that has started
        finishes first. On an idle session nothing changes.
        """
        by = None if by is None else _read_operator(by)
        return await self._send_control(session, QueuedCancellation(entry=self.name, length=sys.maxsize, by=by))

    async def send_signal(
        self, session: SessionRef, signal: str, data: Any = None, message_id: str | None = None
    ) -> Result[Output]:
        """Store `data` as the result of the call that returned `Wait(signal)`, for a worker or `resume` to continue.

        A signal that comes before its wait is kept. A repeat of a `message_id` is stored once.
        """
        check_signal_name(signal)
        queued = QueuedSignal(
            entry=self.name,
            signal=signal,
            data=to_json(data, "The signal's data"),
            message_id=read_options({"message_id": message_id}).message_id,
        )
        return await self._send_control(session, queued)

    async def schedule_prompt(
        self, session: SessionRef, text: str, *, delay: Duration = 0, cancel_on_message: bool = False
    ) -> Result[Output]:
        """After `delay`, have a worker give the active agent `text`, as a note from the application, and let it reply.

        With `cancel_on_message`, a message from the user before then cancels it.
        """
        if not isinstance(text, str) or not text.strip():
            raise ConfigError("schedule_prompt() needs text that is not blank.")
        due_at = time.time() + to_seconds(delay, "delay")
        if not math.isfinite(due_at):
            raise ConfigError("delay must be finite.")
        text = to_json(text, "The prompt")
        queued = QueuedPrompt(entry=self.name, text=text, due_at=due_at, cancel_on_message=bool(cancel_on_message))
        return await self._send_control(session, queued)

    async def _send_control(self, session: SessionRef, queued: QueuedCommand) -> Result[Output]:
        return await self._execute(ControlCommand(self._get_session(session), CallOptions(), queued))

    async def run_worker(
        self,
        *,
        concurrency: int = 32,
        on_result: Callable[[Result[Output]], object] | None = None,
        on_error: OnError | None = None,
        stop: StopSignal | None = None,
        poll_interval: Duration = 5.0,
    ) -> None:
        """Work on commands, submitted turns, deadlines, retries and abandoned turns, each as soon as there is room.

        It runs until it is cancelled, which leaves its turns to the next worker.

        Args:
            concurrency: The sessions that it works on at once.
            on_result: Gets the result of each session that it worked on. Sync or async.
            on_error: Gets a session's id and its error, which is otherwise logged. Sync or async.
            stop: An event. Once it is set, the worker takes no new work, and returns when its turns have ended.
            poll_interval: The longest time between two queries for due work, should the store report no change.
        """
        worker = self._create_worker(concurrency, on_result or (lambda result: None), on_error)
        await worker.run(to_seconds(poll_interval, "poll_interval"), stop)

    async def sweep(self, *, concurrency: int = 32, on_error: OnError | None = None) -> list[Result[Output]]:
        """One pass of `run_worker`. Returns the results of the sessions that it worked on without an error."""
        results: list[Result[Output]] = []
        await self._create_worker(concurrency, results.append, on_error).sweep()
        return results

    async def sweep_session(self, session: SessionRef, *, events: Emitter | None = None) -> Result[Output] | None:
        """Do a worker's part for one session, for a scheduler of your own. Returns None if nothing is due.

        An error is raised, after its retry or its failure is stored.
        """
        options = CallOptions(events=check_emitter(events))
        handle = self._get_session(session)
        report = await sweep_session(self._registry, handle, options)
        return self._build_result(handle, report) if report else None

    def _create_worker(
        self, concurrency: int, on_result: Callable[[Result[Output]], object], on_error: OnError | None
    ) -> Worker:
        return Worker(
            self._registry,
            self.store,
            concurrency,
            lambda session, report: on_result(self._build_result(session, report)),
            on_error,
        )

    async def say(
        self, session: SessionRef, text: str, *, by: str, message_id: str | None = None, request_id: str | None = None
    ) -> Result[Output]:
        """Speak to the user as the person who holds the session.

        A repeat of a `message_id` is stored once. With `request_id`, it raises `AlreadyResolvedError` unless the person
        still holds the session by that request.
        """
        if not isinstance(text, str) or not text.strip():
            raise ConfigError("say() needs text that is not blank.")
        text = to_json(text, "The message", limit=MAX_INPUT)
        message_id = read_options({"message_id": message_id}).message_id
        command = SayCommand(
            self._get_session(session), CallOptions(), text, _read_operator(by), message_id, request_id
        )
        return await self._execute(command)

    async def transfer(
        self,
        session: SessionRef,
        handoff: Handoff | Target,
        *,
        by: str,
        request_id: str | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Result[Output]:
        """As an operator, take a session over for a `Human`, or hand it to an agent, who then replies.

        Open requests stay open. `PARENT` gives the payload to an agent that waits for the person.
        `request_id` is as for `say`.
        """
        call_options = read_options(options)
        call_options = replace(call_options, limits=self._registry.merge_limits(call_options.limits))
        handoff = handoff if isinstance(handoff, Handoff) else Handoff(handoff)
        return await self._execute(
            TransferCommand(self._get_session(session), call_options, handoff, _read_operator(by), request_id)
        )

    async def peek(
        self, session: SessionRef, *, message_id: str | None = None, at: int | None = None
    ) -> Result[Output]:
        """The result of the current turn, or of the turn of `message_id`, without holding or changing the session.

        A turn that is in progress is `waiting`. With `at`, it is the result as of the event with that `seq`.
        """
        handle = self._get_session(session)
        return self._build_result(handle, await read_report(self._registry, handle, message_id, at))

    async def view(
        self,
        session: SessionRef,
        agent: str | None = None,
        *,
        deps: Deps | None = None,
        at: int | None = None,
        branch: str | None = None,
    ) -> ModelRequest:
        """What `agent`, by default the active one, would be shown now. No model is called and nothing is stored.

        With `at`, it is the view as of the event with that `seq`, and with `branch`, the view in that branch.
        """
        command = Command(self._get_session(session), CallOptions(deps=deps))
        return await build_current_request(self._registry, command, agent, at, branch)

    async def check(self, session: SessionRef) -> list[str]:
        """Why this team could not continue a stored session: an agent or tool is gone, or a schema changed."""
        if isinstance(session, SessionInfo) and session.status == "idle":
            config = self._registry.configs.get(session.agent)
            if config and not config.rules.model:
                return []  # a finished session needs only its agent, and a state that fits
        handle = self._get_session(session)
        return await read_state(handle.store, handle.id, lambda state: find_resume_errors(self._registry, state))

    def redact_text(self, text: str) -> str:
        """`text` as this team would store it: after its own `redact`, and that of every member."""
        redactor = self._registry.redactor
        return redactor.redact_text(text) if redactor else text

    def edges(self) -> list[Edge]:
        """The declared handoffs. Those that a function decides are not known before it runs."""
        return [
            Edge(name, declared.target, kind)
            for name, config in self._registry.configs.items()
            for declared, kind in config.iter_declared_handoffs()
            if not isinstance(declared.target, Exit)
        ]

    def diagram(self) -> str:
        """The members and their declared handoffs, as a Mermaid flowchart."""
        return render_mermaid(self._registry.configs, self.edges())

    def _get_registry(self) -> AgentRegistry:
        return self._registry

    def _get_member(self, name: str) -> Member:
        return get_member(self._registry, name)

    def _copy_configs_for_nesting(self) -> list[AgentConfig]:
        """The members' configurations for an outer team. They keep this team's limits and stickiness."""
        configs = self._registry.configs
        scopes = (LimitScope(frozenset(configs), dump_limits(self.limits)),) if self.limits else ()
        return [
            replace(config, limit_scopes=config.limit_scopes + scopes, home=config.home if self.sticky else self.name)
            for config in configs.values()
        ]

    def __repr__(self) -> str:
        return f"Team({list(self.agents)!r})"


def _read_operator(by: object) -> str:
    if not isinstance(by, str) or not by.strip():
        raise ConfigError("by= must name the person who acts.")
    return str(to_json(by, "by"))


def _check_prices(prices: object) -> Mapping[str, Price] | None:
    if prices is None:
        return None
    if not isinstance(prices, Mapping) or not all(
        isinstance(name, str) and isinstance(price, Price) for name, price in prices.items()
    ):
        raise ConfigError('prices must map model names to prices, as in {"my-model": Price(input=1, output=4)}.')
    return MappingProxyType(dict(prices))


def _collect_members(given: Iterable[Any]) -> tuple[dict[str, AgentConfig], dict[Store, str], list[Team]]:
    """A copy of each given or reached member's configuration, each store with one of its users, and the teams."""
    configs: dict[str, AgentConfig] = {}
    stores: dict[Store, str] = {}
    subteams: list[Team] = []
    queue = list(given)
    visited = set()
    for item in queue:
        if not isinstance(item, Member | Team):
            raise ConfigError(f"A team's members are agents, routers, people and teams; got {item!r:.100}.")
        if item in visited:
            continue
        visited.add(item)
        if store := item._given_store if isinstance(item, Team) else item.store:
            stores.setdefault(store, item.name)
        if isinstance(item, Team):
            subteams.append(item)
            for config in item._copy_configs_for_nesting():
                _add_config(configs, config, is_nested=True)
        elif _add_config(configs, replace(item._config), is_nested=False):
            queue += [declared.member for declared, _ in item._config.iter_declared_handoffs() if declared.member]
    return configs, stores, subteams


def _add_config(configs: dict[str, AgentConfig], config: AgentConfig, is_nested: bool) -> bool:
    """Returns False if `configs` has the member, or a clone of it, already."""
    first = configs.setdefault(config.name, config)
    if first is config:
        return True
    if first.identity is not config.identity:
        raise ConfigError(f"Two different members are named {config.name!r}. Give each a name of its own.")
    if is_nested and first.then != config.then:
        raise ConfigError(
            f"{config.name!r} is followed by different agents in two places. Use clone(name=...) for one."
        )
    return False


def _choose_store(own: Store | None, stores: dict[Store, str]) -> Store | None:
    if own is not None:
        stores.setdefault(own, "the team")
    if len(stores) > 1:
        first, second, *_ = stores.values()
        raise ConfigError(
            f"{first!r} and {second!r} have different stores, so a handoff between them would lose the conversation. "
            "Share one store: give it to the team alone, or the same one to all."
        )
    return next(iter(stores), None)
