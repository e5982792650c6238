"""One agent's run: how it opens and closes, the events that it adds, and the context that its hooks get."""

import functools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gravity import events as e
from gravity._engine.execution import Execution
from gravity._engine.middleware_chain import add_observer
from gravity._engine.registry import AgentConfig
from gravity._journal.calls import ToolCallState
from gravity._journal.patches import build_patch
from gravity._journal.scheduler import list_runnable_detached
from gravity._journal.state import BranchState, OpenRun, TurnState
from gravity._runtime.forks import ProcessLocal
from gravity._validation.json_data import copy_json
from gravity._validation.state import StateRules
from gravity.aliases import Json
from gravity.context import Context
from gravity.emitter import Observer
from gravity.errors import ConfigError, ToolError
from gravity.limits import dump_limits

MAX_INVALID_REPLIES = 4
"""Invalid replies in a row. The last of them is not sent back to the model, but raised."""

_random = ProcessLocal(random.Random)


class AgentRun:
    """The steps of one member in one branch. Before `open`, it adds events that belong to no run."""

    def __init__(self, execution: Execution, branch: BranchState, config: AgentConfig) -> None:
        self.execution = execution
        self.branch = branch
        self.config = config
        self.name = config.name
        self.state = execution.state
        self.recorder = execution.recorder
        self.redactor = execution.registry.redactor
        self.middleware = config.middleware
        self.needs_guard_check = bool(config.guards)
        self.replies: list[Sequence[ToolCallState]] = []
        """The calls of each reply in this run."""
        self.deps: Any = None
        self.observer: Observer | None = None
        self.invalid_reply_count = 0
        self.invalid_reply_reason = ""
        self.unknown_target_count = 0
        self._open_run: OpenRun | None = None

    @property
    def is_open(self) -> bool:
        return self._open_run is not None and self._open_run is self.branch.run

    def for_branch(self, branch: BranchState) -> AgentRun:
        """A run that is not open, to add events to another branch."""
        return AgentRun(self.execution, branch, self.execution.registry.configs.get(branch.active_agent, self.config))

    def add[**P, E: e.Event](self, cls: Callable[P, E], /, *args: P.args, **fields: P.kwargs) -> E:
        """Append an event to the journal."""
        event: E = self.recorder.record(self.branch, cls, fields)  # type: ignore[arg-type]
        if self.observer:
            self.observer.hear(event)
        return event

    def add_live[**P](self, cls: Callable[P, e.Event], /, *args: P.args, **fields: P.kwargs) -> None:
        """Queue an event that is not stored."""
        event: e.Event = self.recorder.queue_live(self.branch, cls, fields)  # type: ignore[arg-type]
        if self.observer:
            self.observer.hear(event)

    def open(self, for_message: bool = False) -> None:
        """`for_message` says that a message follows, which begins a turn."""
        branch = self.branch
        limits = self.execution.options.limits
        run_id = _random.get().randbytes(12).hex()  # unique but not secret, so it needs no system call
        trace = None
        self.observer = self.execution.find_observer(self.name, branch)
        if self.observer:
            trace = self.observer.begin(self.name, run_id, None if for_message else branch.trace)
            self.middleware = add_observer(self.config.middleware, self.observer)
        is_start = for_message or (branch.is_agent_new and self.name == branch.active_agent)
        self.add(
            e.RunStarted if is_start else e.RunResumed,
            run_id=run_id,
            agent=self.name,
            limits=dump_limits(limits) if limits and not for_message else None,
            trace=trace,
            reduced=self._list_new_reduced_fields(),
            own_deps=self.execution.has_own_deps(self.config),
            internal=bool(branch.return_stack) and not (for_message or self.config.is_human),
        )
        self._open_run = branch.run

    def _list_new_reduced_fields(self) -> list[str] | None:
        reducers = self.config.rules.reducers
        if not reducers:
            return None
        return [name for name in reducers if name not in self.state.reduced_fields] or None

    def suspend(self, reason: e.SuspendReason) -> None:
        if self.is_open:
            self.add(e.RunSuspended, reason=reason)

    async def load_deps(self, continued_turns: Iterable[TurnState] = ()) -> None:
        self.deps = await self.execution.load_deps(self.config, continued_turns)

    async def prepare(self) -> None:
        """Load the `deps` and the default state for a run that continues the session's work."""
        state = self.state
        if self.config.deps is None:
            self.deps = self.execution.options.deps
        else:
            turns = [detached.turn for detached in list_runnable_detached(state)]
            await self.load_deps([*turns, state.turn] if state.turn.status == "open" else turns)
        self.change_state(self.build_initial_state(None))

    def list_own_detached_calls(self) -> list[ToolCallState]:
        """The detached calls of this agent, and of agents that have left the team."""
        configs = self.execution.registry.configs
        calls = [detached.call for detached in self.state.detached_calls.values()]
        return [call for call in calls if call.agent == self.name or call.agent not in configs]

    def mark_guards_passed(self) -> None:
        self.needs_guard_check = False

    def count_invalid_reply(self, reason: str) -> None:
        self.invalid_reply_count += 1
        self.invalid_reply_reason = reason

    def count_valid_reply(self) -> None:
        self.invalid_reply_count = 0

    def count_unknown_target(self) -> None:
        self.unknown_target_count += 1

    def build_context(
        self,
        *,
        is_writable: bool = True,
        call: ToolCallState | None = None,
        in_tool: bool = False,
        input: str | None = None,
        changes: Mapping[str, Json] | None = None,
    ) -> Context:
        """The `ctx` of a hook or tool. `input` and `changes` are for a message that is not the latest stored one."""
        state = self.state
        # An agent keeps its payload while it holds the conversation. A router decides afresh in each turn.
        if self.config.router:
            payload = self.branch.trail.router_inputs.get(self.name)
        else:
            payload = self._get_payload_branch(call).log.get_history(self.name).payload
        emit = self.recorder.make_emit(self._add_custom_event, flushes=in_tool)
        return Context(
            deps=self.deps,
            state={**self.branch.values, **changes} if changes else self.branch.values,
            payload=payload,
            input=state.input if input is None else input,
            note=self.branch.trail.update_error or self.branch.trail.note,
            agent=self.name,
            internal=self.branch.id is not None or self.branch.is_internal(),
            session_id=state.session_id,
            run_id=self.branch.run.id if self.branch.run else "",
            idempotency_key=call.idempotency_key if call else None,
            continuation=copy_json(call.continuation) if call else None,
            answer=copy_json(call.answer) if call else None,
            rules=self.get_state_rules(self.config) if is_writable else None,
            on_emit=functools.partial(self._emit_redacted, emit) if self.redactor else emit,
        )

    def _get_payload_branch(self, call: ToolCallState | None) -> BranchState:
        """A detached call, and the guards of the run that executes it, get the payload of the branch that made it."""
        if not self.state.detached_calls or self.branch.id:
            return self.branch
        for detached in list_runnable_detached(self.state):
            is_for_guards = call is None and self.name == detached.call.agent != self.branch.active_agent
            if call is detached.call or is_for_guards:
                return detached.branch
        return self.branch

    def _emit_redacted(self, emit: Callable[[str, Json], None], name: str, data: Json) -> None:
        emit(name, self.redact(data))

    def redact(self, value: Json) -> Json:
        """`value`, which code supplied, as it may be stored."""
        return self.redactor.redact_value(value) if self.redactor else value

    def redact_updates(self, updates: Iterable[Mapping[str, Json]]) -> list[dict[str, Json]]:
        return [{name: self.redact(value) for name, value in update.items()} for update in updates]

    def _add_custom_event(self, name: str, data: Json) -> None:
        has_ended = self._open_run is not None and not self.is_open
        if not has_ended:  # a thread can outlive its run
            self.add(e.Custom, agent=self.name, name=name, data=data)

    def get_state_rules(self, config: AgentConfig) -> StateRules:
        """A team lends its members the state type. An agent that runs alone cannot know another's reducers."""
        reduced_fields = self.state.reduced_fields
        if config.rules.model or self.execution.registry.is_team or not reduced_fields:
            return config.rules
        return StateRules(None, {name: agent for name, agent in reduced_fields.items() if agent != config.name})

    def build_initial_state(
        self, given: Mapping[str, Json] | None, config: AgentConfig | None = None
    ) -> dict[str, Json]:
        """The changes that the caller's `state=` and the defaults of the state type of `config` make."""
        config = config or self.config
        rules = config.rules
        if not given and rules.fields.keys() <= self.branch.values.keys():
            return {}
        try:
            return rules.reduce(self.branch.values, given or {}, assign=True)
        except ToolError as error:
            raise ConfigError(f"{error} Pass a state= that fits the state_type of {config.name!r}.") from None

    def reduce_updates(self, *updates: Mapping[str, Json]) -> dict[str, Json]:
        """The changes that `updates` would make. Raises `ToolError` if they do not fit."""
        return self.get_state_rules(self.config).reduce(self.branch.values, *updates) if updates else {}

    def update_state(self, *updates: Mapping[str, Json], agent: str | None = None) -> None:
        """Apply `updates`, or raise `ToolError`. `agent` made them in a branch that is being joined."""
        if not updates:
            return
        if self.redactor and agent is None:
            updates = tuple(self.redact_updates(updates))
        config = self.execution.registry.configs.get(agent or self.name, self.config)
        changes = self.get_state_rules(config).reduce(self.branch.values, *updates)
        if changes or self.branch.id:  # an update that changes nothing here may do so at the join
            self._add_state_change(changes, updates, agent=agent or self.name, at_join=agent is not None)

    def change_state(self, changes: dict[str, Json]) -> None:
        if changes:
            self._add_state_change(changes, ())

    def apply_call_updates(self, call: ToolCallState) -> None:
        """Reduce what a finished call passed to `ctx.update`. It may no longer fit after the calls before it."""
        rules = self.get_state_rules(self.execution.registry.configs.get(call.agent, self.config))
        try:
            changes = rules.reduce(self.branch.values, *call.updates)
        except ToolError as error:
            self.add(e.StateChanged, agent=call.agent, changes={}, call_id=call.id, refused=str(error))
        else:
            self._add_state_change(changes, call.updates, agent=call.agent, call_id=call.id)

    def _add_state_change(self, changes: dict[str, Json], updates: Sequence[Mapping[str, Json]], **fields: Any) -> None:
        if self.branch.id and updates:
            fields["updates"] = [dict(update) for update in updates]
        old_values = self.branch.values
        whole_values = {}
        patch = []
        for name, value in changes.items():
            operations = build_patch(name, old_values[name], value) if name in old_values else None
            if operations is None:
                whole_values[name] = value
            else:
                patch += operations
        event = self.add(e.StateChanged, changes=whole_values, patch=patch or None, **fields)
        event.changes.update(changes)  # for the listeners: the record is encoded already
