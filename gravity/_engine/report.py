"""Where a turn stands, as a call reports it."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gravity._engine.registry import AgentRegistry
from gravity._handoffs.values import Handoff
from gravity._journal.scheduler import TurnEnded, WaitForAnswer, find_current_branch, get_next_step
from gravity._journal.state import Failure, SessionState, TurnState
from gravity._journal.transitions import TurnStatus
from gravity._validation.json_data import copy_json
from gravity.errors import ToolError
from gravity.pauses import Request
from gravity.usage import Usage

type ResultStatus = Literal["completed", "handoff", "waiting", "failed", "cancelled"]

_STATUS_OF_ENDED_TURN: Mapping[TurnStatus, ResultStatus] = {
    "completed": "completed",
    "failed": "failed",
    "cancelled": "cancelled",
}
ENDED_STATUSES = tuple(_STATUS_OF_ENDED_TURN.values())


@dataclass(slots=True)
class TurnReport:
    """The fields of a `Result` that come from the journal."""

    status: ResultStatus
    path: list[str]
    last_agent: str
    pending: list[Request]
    usage: Usage
    run_id: str
    omitted_attachments: list[str]
    origin: object
    error: tuple[str, str] | None
    output: Any = None
    handoff: Handoff | None = None
    is_duplicate: bool = False
    was_executed: bool = False
    has_more_work: bool = False


def build_report(registry: AgentRegistry, state: SessionState, turn: TurnState) -> TurnReport:
    """The report on `turn`, which is the current turn or an earlier one."""
    path = turn.trail.path.copy()
    report = TurnReport(
        _STATUS_OF_ENDED_TURN.get(turn.status, "waiting"),
        path,
        path[-1] if path and turn is not state.turn else state.root.active_agent,
        state.list_pending() if state.open_requests else [],
        Usage(turn.charges),
        turn.run_id,
        list(turn.omitted_attachments),
        state.origin,
        _to_tuple(turn.failure),
    )
    if turn is state.turn:
        _describe_next_step(registry, state, report)
    if report.status == "completed":
        report.output = _load_output(registry, report.last_agent, turn)
    return report


def build_queued_report(state: SessionState) -> TurnReport:
    """The report on input that waits in the mailbox, and has no turn yet."""
    return TurnReport("waiting", [], state.root.active_agent, state.list_pending(), Usage(), "", [], state.origin, None)


def _describe_next_step(registry: AgentRegistry, state: SessionState, report: TurnReport) -> None:
    branch = state.root if registry.is_team else find_current_branch(state)
    step = get_next_step(state, branch)
    if isinstance(step, TurnEnded):
        return
    pending_handoff = branch.pending_handoff
    if pending_handoff:
        report.path = branch.trail.path[:-1]
        report.last_agent = pending_handoff.source
    if isinstance(step, WaitForAnswer):
        report.status = "waiting"
    elif state.root.phase == "abandoned":
        report.status = "failed"
        report.error = _to_tuple(state.root.last_failure)
    elif registry.is_team:
        report.status = "waiting"
    else:
        report.status = "handoff"
        report.handoff = Handoff(step.agent)
        if pending_handoff:
            payload = copy_json(pending_handoff.payload)
            report.handoff = copy.replace(report.handoff, payload=payload, returns=pending_handoff.returns)


def _to_tuple(failure: Failure | None) -> tuple[str, str] | None:
    return (failure.type, failure.message) if failure else None


def _load_output(registry: AgentRegistry, agent: str, turn: TurnState) -> Any:
    config = registry.configs.get(agent)
    if config and config.output:
        with contextlib.suppress(ToolError):  # it is the payload of END, or the type has changed since
            return config.output.load(turn.output)
    return copy_json(turn.output)
