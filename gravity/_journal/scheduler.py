"""The scheduler: which step comes next in a branch, and the status of a session."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gravity._journal.calls import ToolCallState
from gravity._journal.state import BranchState, DetachedCall, SessionState
from gravity._journal.transitions import RUNNABLE_STAGES, RunPhase


@dataclass(slots=True)
class _Step:
    agent: str
    """The member whose run executes the step."""


class CompleteHandoff(_Step):
    """The target of the pending handoff takes over."""

    __slots__ = ()


@dataclass(slots=True)
class ApplyUpdates(_Step):
    """Reduce the state updates of `call`."""

    call: ToolCallState


class RunDetachedCalls(_Step):
    """Run the approved calls whose requests outlived their turn."""

    __slots__ = ()


class RunCalls(_Step):
    """Run the calls of the latest reply."""

    __slots__ = ()


class DecideHandoff(_Step):
    """Take or reject the handoffs that the calls of the latest reply returned."""

    __slots__ = ()


class RunBranches(_Step):
    """Run the branches that the agent waits for."""

    __slots__ = ()


class JoinBranches(_Step):
    """Give the agent the answers of its branches, which have all returned."""

    __slots__ = ()


class DeliverAnswer(_Step):
    """Pass the agent's answer to `then`, to the agent that waits for it, or to the user."""

    __slots__ = ()


class RequestReply(_Step):
    """Ask the active member: an agent's model, a router's function, or a person."""

    __slots__ = ()


class WaitForAnswer(_Step):
    """Nothing can run until a request is closed."""

    __slots__ = ()


class TurnEnded(_Step):
    """Nothing is left to run: the turn has ended, or the branch has returned."""

    __slots__ = ()


type WorkStep = (
    CompleteHandoff
    | ApplyUpdates
    | RunDetachedCalls
    | RunCalls
    | DecideHandoff
    | RunBranches
    | JoinBranches
    | DeliverAnswer
    | RequestReply
)
type Step = WorkStep | WaitForAnswer | TurnEnded

IDLE_STEPS = (WaitForAnswer, TurnEnded)


def get_next_step(state: SessionState, branch: BranchState) -> Step:
    """The first that applies: finish a change of agent, apply updates, run what may run, wait, or ask for a reply."""
    agent = branch.active_agent
    if branch.pending_handoff:
        return CompleteHandoff(agent)
    if branch.calls_with_updates and (call := _find_due_update(state, branch)):
        return ApplyUpdates(agent, call)
    if state.detached_calls and not branch.id and (runnable := list_runnable_detached(state)):
        return RunDetachedCalls(runnable[0].call.agent)
    if branch.human_request_id:
        return WaitForAnswer(agent)
    if state.turn.status != "open" or branch.result:
        return TurnEnded(agent)
    if branch.groups:
        return _get_parallel_step(state, branch)
    stages = {call.stage for call in branch.reply}
    if not stages.isdisjoint(RUNNABLE_STAGES):
        return RunCalls(agent)
    if "waiting" in stages:
        return WaitForAnswer(agent)
    if "handoff_pending" in stages:
        return DecideHandoff(agent)
    if branch.answer:
        return DeliverAnswer(agent)
    return RequestReply(agent)


def _get_parallel_step(state: SessionState, branch: BranchState) -> Step:
    agent = branch.active_agent
    if find_pending_handoff_call(branch):
        return DecideHandoff(agent)
    children = branch.unfinished_children.values()
    if not children:
        return JoinBranches(agent)
    if any(is_runnable(state, child) for child in children):
        return RunBranches(agent)
    return WaitForAnswer(agent)


def find_pending_handoff_call(branch: BranchState) -> ToolCallState | None:
    """The next call whose handoff is to be decided. Once one runs in parallel, the other parallel ones join it."""
    for call in branch.reply:
        if call.stage == "handoff_pending" and (not branch.groups or (call.handoff or {}).get("parallel")):
            return call
    return None


def is_runnable(state: SessionState, branch: BranchState) -> bool:
    return not isinstance(get_next_step(state, branch), IDLE_STEPS)


def find_current_branch(state: SessionState) -> BranchState:
    """The branch that is next if branches run one at a time, in order, as in a hand-written loop."""
    branch = state.root
    while branch.groups and isinstance(get_next_step(state, branch), RunBranches):
        branch = next(child for child in branch.unfinished_children.values() if is_runnable(state, child))
    return branch


def _find_due_update(state: SessionState, branch: BranchState) -> ToolCallState | None:
    """Updates apply in call order, which is the order of the ids. So one waits for the open calls before it."""
    first_id = min(branch.calls_with_updates)
    for call in branch.reply:
        is_open = call.stage == "waiting" or call.stage in RUNNABLE_STAGES
        if is_open and call.id < first_id:
            return None
    return branch.calls_with_updates[first_id]


def list_runnable_detached(state: SessionState) -> list[DetachedCall]:
    return [detached for detached in state.detached_calls.values() if detached.call.stage in RUNNABLE_STAGES]


def has_work(state: SessionState) -> bool:
    return is_runnable(state, state.root)


type Status = Literal["ready", "running", "handoff", "waiting", "stopped", "failed", "idle"]
"""`ready`: a message, an answer or a retry awaits a worker. `running`: a run is open, alive or not. `handoff`: a
handoff was returned to a caller. `waiting`: for a person. `stopped`: a run failed or was cancelled, and its caller
knows. `failed`: an error ended the turn, or workers gave up on it. `idle`: the turn has its answer."""

_STATUS_WITH_WORK: Mapping[RunPhase, Status] = {
    "submitted": "ready",
    "suspended": "handoff",
    "stopped": "stopped",
    "cancelled": "stopped",
    "abandoned": "failed",
}


def get_status(state: SessionState) -> Status:
    """The status that a store lists for the session."""
    if state.root.phase == "running" or any(branch.run for branch in state.branches.values()):
        return "running"
    if has_work(state):
        return _STATUS_WITH_WORK[state.root.phase]
    if state.open_requests:
        return "waiting"
    return "failed" if state.turn.status == "failed" else "idle"


def get_due_time(state: SessionState, status: Status) -> float | None:
    """For a `ready` session, when its back-off ends. For another, when a prompt or the deadline of a wait is due."""
    if status == "ready":
        return state.root.retry.retry_at if state.root.retry else None
    if not (state.scheduled_prompts or state.open_requests):
        return None
    requests = [each.request for each in state.open_requests.values()]
    times = [request.expires_at for request in requests if request.kind == "signal" and request.expires_at]
    return min([*times, *(prompt.due_at for prompt in state.scheduled_prompts.values())], default=None)
