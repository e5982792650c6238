"""Measuring which member answers a message, with the team's real models and without its side effects."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gravity._engine.hooks import call_hook
from gravity._engine.registry import AgentRegistry
from gravity._handoffs.values import Named
from gravity._runtime.tasks import run_concurrently
from gravity._validation.inputs import read_input
from gravity._validation.suggestions import suggest_name
from gravity.agent import Member
from gravity.aliases import Json
from gravity.driver import Input, Result
from gravity.errors import ConfigError, LimitError, SessionWaitingError
from gravity.stores._replay import read_encoded_events, read_state
from gravity.stores.base import Batch, Session, Store
from gravity.team import Team
from gravity.testing._evaluation.cases import RoutingCase, read_cases
from gravity.testing._evaluation.sandbox import Sandbox
from gravity.testing._evaluation.stored_turns import StoredTurn, list_stored_turns
from gravity.usage import Usage

__all__ = ["RoutingCase", "RoutingReport", "RoutingResult", "evaluate_routing", "read_cases"]

type Cases = Iterable[tuple[Input, str | Named] | RoutingCase | Session] | Store


@dataclass(frozen=True)
class RoutingResult:
    """One run of one case.

    Attributes:
        actual: The member that answered, or that waits. None if the run raised `error`.
        source: The case's line, index, or session and `seq`.
        path: The members' names, in the order they held the conversation.
        output: The answer.
    """

    message: Input
    expected: str
    actual: str | None
    source: str
    usage: Usage
    path: tuple[str, ...] = ()
    output: Any = None
    error: Exception | None = None


@dataclass(frozen=True, repr=False)
class RoutingReport:
    """The `results` of an evaluation, in the order of the cases. A case's repeats are consecutive."""

    results: list[RoutingResult]

    @property
    def accuracy(self) -> float:
        """The fraction of the runs that the expected member answered, from 0 to 1."""
        return (len(self.results) - len(self.failures)) / len(self.results)

    @property
    def confusion(self) -> Counter[tuple[str, str | None]]:
        """The number of runs, by `(expected, actual)`."""
        return Counter((result.expected, result.actual) for result in self.results)

    @property
    def failures(self) -> list[RoutingResult]:
        """The runs that reached another member, or raised."""
        return [result for result in self.results if result.actual != result.expected]

    @functools.cached_property
    def usage(self) -> Usage:
        """The model calls of all runs, failed ones included."""
        return Usage(charge for result in self.results for charge in result.usage._charges)

    def __repr__(self) -> str:
        return f"RoutingReport(accuracy={self.accuracy:.3f}, runs={len(self.results)}, failures={len(self.failures)})"


class _Trial(NamedTuple):
    case: RoutingCase
    turn: StoredTurn | None = None


async def evaluate_routing(
    team: Team | Member,
    cases: Cases,
    *,
    repeats: int = 1,
    concurrency: int = 8,
    deps: Any = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> RoutingReport:
    """Run each case in a temporary session, and report which member answered it.

    Models, routers, guards, conditions, instruction functions and handoff tools run. Other tools, `on_handoff` and
    listeners do not, and no stored session changes.

    Args:
        cases: `(message, expected_agent)` pairs, or a store, or sessions. Each answered turn of a session is replayed
            from its start, with tools answered from the journal, and the member that answered it is expected.
        repeats: The runs of each case.
        concurrency: The runs in progress at once.
        deps: For `ctx.deps`, in place of the team's.
        on_progress: Gets the numbers of finished runs and of all runs, first with 0 finished. Sync or async.

    Raises:
        ConfigError: There is no case, or one is invalid or expects an unknown member. No model has been called.
    """
    for name, count in (("repeats", repeats), ("concurrency", concurrency)):
        if type(count) is not int or count < 1:
            raise ConfigError(f"{name} must be an integer of at least 1, not {count!r:.100}.")
    registry = (team if isinstance(team, Team) else Team([team]))._get_registry()
    trials = await _collect_trials(cases)
    for trial in trials:
        _check_case(registry, trial.case)
    run_count = len(trials) * repeats
    results: dict[int, RoutingResult] = {}
    report_progress = on_progress or (lambda finished_count, run_count: None)

    async def run_trials(indexes: Iterator[int]) -> None:
        for index in indexes:
            results[index] = await _run_trial(registry, trials[index // repeats], deps)
            await call_hook(report_progress, len(results), run_count)

    await call_hook(report_progress, 0, run_count)
    await run_concurrently([functools.partial(run_trials, iter(range(run_count)))] * min(concurrency, run_count))
    return RoutingReport([results[index] for index in range(run_count)])


async def _collect_trials(cases: Cases) -> list[_Trial]:
    if isinstance(cases, Store):
        cases = [cases.session(info.id) for info in await cases.sessions()]
    if isinstance(cases, str | bytes | dict) or not isinstance(cases, Iterable):
        raise ConfigError(
            f"cases must be a list of (message, expected_agent), or a store, not {type(cases).__name__}. "
            "For a file, use read_cases(path)."
        )
    trials = []
    for index, item in enumerate(cases):
        if isinstance(item, Session):
            records = await read_encoded_events(item.store, item.id, 0, None)
            trials += [_Trial(turn.to_case(), turn) for turn in list_stored_turns(item.id, records)]
        else:
            trials.append(_Trial(_read_case(item, f"case {index + 1}")))
    if not trials:
        raise ConfigError("There is nothing to evaluate: no case was given, and no stored turn has an answer.")
    return trials


def _read_case(item: Any, source: str) -> RoutingCase:
    match item:
        case RoutingCase():
            return RoutingCase(item.message, item.expected, item.source or source)
        case (message, str(name)) | (message, Named(name=name)):
            return RoutingCase(message, str.__str__(name), source)
    raise ConfigError(f"{source} must be a pair of (message, expected_agent), not {item!r:.100}.")


def _check_case(registry: AgentRegistry, case: RoutingCase) -> None:
    if case.expected not in registry.configs:
        raise ConfigError(
            f"{case.source} expects {case.expected!r:.100}, but the team has no such member."
            f"{suggest_name(case.expected, registry.configs)} Its members are: {', '.join(registry.configs):.500}."
        )
    try:
        read_input(case.message)
    except (ConfigError, LimitError) as error:
        raise ConfigError(f"{case.source} has an invalid message. {error}") from None


async def _run_trial(registry: AgentRegistry, trial: _Trial, deps: Any) -> RoutingResult:
    case, turn = trial
    sandbox = Sandbox(registry, turn.calls if turn else ())
    session = await _copy_prefix(turn, sandbox.store) if turn else sandbox.store.session()
    state = _get_caller_state(registry, turn) if turn else None
    try:
        result = await sandbox.run(case.message, session, deps=deps, state=state, on_pending="keep")
        _check_not_gated(result)
    except AssertionError:
        raise
    except Exception as error:
        return RoutingResult(
            case.message, case.expected, None, case.source, await _read_usage(session, turn), error=error
        )
    usage = await _read_usage(session, turn)
    actual = str.__str__(result.last_agent.name)
    return RoutingResult(case.message, case.expected, actual, case.source, usage, tuple(result.path), result.output)


async def _copy_prefix(turn: StoredTurn, store: Store) -> Session:
    """The session as it was before `turn`. It keeps its id, from which the team may build its `deps`."""
    claim = await store.claim(turn.session_id, 0)
    assert claim is not None
    records = turn.records[: turn.prefix_length]
    await store.append(Batch(turn.session_id, claim.epoch, 0, records, turn.message.agent, "idle", release=True))
    return store.session(turn.session_id)


def _get_caller_state(registry: AgentRegistry, turn: StoredTurn) -> dict[str, Json] | None:
    """The `state=` that came with the message.

    The journal does not tell it from an update by a guard or a router, which will run again. Setting a plain field
    twice is harmless, but a reducer must not be applied twice.
    """
    config = registry.get_config_or_entry(turn.message.agent)
    reduced_fields = config.rules.reducers if config.guards or config.router else {}
    return {name: value for name, value in turn.state.items() if name not in reduced_fields} or None


def _check_not_gated(result: Result) -> None:
    request = result.pending[-1] if result.status == "waiting" and result.pending else None
    if request and request.kind == "approval":
        raise SessionWaitingError(f"The handoff function {request.tool!r} needs approval, so it was not run.")


async def _read_usage(session: Session, turn: StoredTurn | None) -> Usage:
    earlier_count = turn.charge_count if turn else 0
    return await read_state(session.store, session.id, lambda state: Usage(state.charges[earlier_count:]))
