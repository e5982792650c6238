"""What all runs of one command share."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from anyio.lowlevel import current_token

from gravity._engine.commands import Command, SweepCommand
from gravity._engine.cost_sums import CostSums
from gravity._engine.hooks import call_hook
from gravity._engine.mailbox import Mailbox
from gravity._engine.recorder import Recorder
from gravity._engine.registry import AgentConfig, AgentRegistry
from gravity._journal.scheduler import RunDetachedCalls, Step, find_current_branch, get_next_step
from gravity._journal.state import BranchState, TurnState
from gravity.emitter import Observer
from gravity.errors import ConfigError


class TurnEnding(NamedTuple):
    """An error that ends the turn. `back_to` is the sender that becomes active again."""

    error: BaseException
    back_to: str | None


class Execution:
    """One command's work on a session whose lease it holds.

    Attributes:
        is_owed: The work was accepted without a caller, so an error schedules a retry or marks it as failed.
        is_repeat: The command's `message_id` was stored already.
        has_begun: The loop has started on the command's turn.
        is_stopping: A command in the mailbox has cancelled the loop.
        message_seq: The event of the message that the command brought.
        refusal: That message alone was refused with this error, which is raised once the other work is done.
        reported_turn: The earlier turn that a repeated message asks about.
    """

    is_owed = False
    is_repeat = False
    has_begun = False
    is_stopping = False
    message_seq: int | None = None
    refusal: Exception | None = None
    model_calls_in_flight = 0
    reported_turn: TurnState | None = None

    def __init__(self, registry: AgentRegistry, command: Command, recorder: Recorder, mailbox: Mailbox) -> None:
        self.registry = registry
        self.options = command.options
        self.recorder = recorder
        self.mailbox = mailbox
        self.is_sweep = isinstance(command, SweepCommand)
        self.state = recorder.writer.state
        self.is_streaming = recorder.dispatcher.stream is not None
        self.checkpoint_if_cancelled = current_token().backend_class.checkpoint_if_cancelled
        self.branch_wakers: list[Callable[[], None]] = []
        self._turn_endings: list[TurnEnding] = []
        self.priced_models: set[str] = set()
        self.cost_sums = CostSums()
        self._built_deps: dict[int, Any] = {}
        self._observers: dict[str | None, dict[Callable[[str], Observer], Observer]] = {}

    def get_next_step(self, branch: BranchState) -> Step:
        """The scheduler's step. A detached call whose agent has left the team falls to the active one, to be closed."""
        step = get_next_step(self.state, branch)
        if type(step) is RunDetachedCalls and self.registry.is_team and step.agent not in self.registry.configs:
            return RunDetachedCalls(branch.active_agent)
        return step

    def report_on(self, turn: TurnState) -> None:
        self.reported_turn = turn

    def mark_repeat(self) -> None:
        self.is_repeat = True

    def mark_begun(self) -> None:
        self.has_begun = True

    def set_stopping(self, is_stopping: bool) -> None:
        self.is_stopping = is_stopping

    def mark_owed(self) -> None:
        self.is_owed = True

    def set_own_message(self, seq: int) -> None:
        self.message_seq = seq

    def refuse_message(self, seq: int, error: Exception) -> None:
        if seq == self.message_seq:
            self.refusal = error

    def mark_ends_turn[X: BaseException](self, error: X, back_to: str | None = None) -> X:
        """Mark `error`, which the caller is about to raise, as one that ends the turn."""
        self._turn_endings.append(TurnEnding(error, back_to))
        return error

    def find_turn_ending(self, error: BaseException) -> TurnEnding | None:
        return next((ending for ending in self._turn_endings if ending.error is error), None)

    def count_model_call_in_flight(self, change: int) -> None:
        """A call counts toward `max_turns` before its reply is stored, so that branches cannot overshoot together."""
        self.model_calls_in_flight += change

    def get_current_branch(self) -> BranchState:
        """A team runs all branches from the root. A single agent runs them one at a time."""
        state = self.state
        return find_current_branch(state) if state.branches and not self.registry.is_team else state.root

    def has_own_deps(self, config: AgentConfig) -> bool:
        return self.options.deps is not None and self.options.deps is not config.deps

    async def load_deps(self, config: AgentConfig, continued_turns: Iterable[TurnState]) -> Any:
        """The `deps` for a run of `config` that does work of `continued_turns`."""
        source = config.deps
        if self.options.deps is not None or source is None:
            return self.options.deps
        if inspect.isroutine(source) or isinstance(source, functools.partial):
            if id(source) not in self._built_deps:
                self._built_deps[id(source)] = await call_hook(source, self.state.session_id)
            return self._built_deps[id(source)]
        if any(turn.has_own_deps for turn in continued_turns):
            raise ConfigError(
                f"The turn in session {self.state.session_id!r} began with its own deps=, so it cannot continue with "
                "the team's fixed deps. Pass deps= again, or give the team a function of the session id as deps."
            )
        return source

    def find_observer(self, agent: str, branch: BranchState) -> Observer | None:
        """The observer of the outermost emitter of `agent` that has one. A branch that runs in a task has its own."""
        for emitter in reversed(self.recorder.dispatcher.get_emitters(agent)):
            if factory := emitter.observer:
                observers = self._observers.setdefault(branch.id if self.registry.is_team else None, {})
                if factory not in observers:
                    observers[factory] = factory(self.registry.entry)
                return observers[factory]
        return None

    def close_observers(self, error: BaseException | None, branch_id: str | None = None) -> None:
        if self._observers:
            for observer in reversed(self._observers.pop(branch_id, {}).values()):
                observer.close(error)
