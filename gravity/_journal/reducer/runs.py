"""Handlers for the events that open and close a run."""

from gravity import events as e
from gravity._journal import prompts
from gravity._journal.reducer.operations import activate_agent, end_turn, mark_submitted, set_call_result
from gravity._journal.state import BranchState, Failure, OpenRun, RetrySchedule, SessionState
from gravity._journal.transitions import RunPhase
from gravity._validation.json_data import copy_json
from gravity.limits import load_limits

MAX_RECOVERIES = 3
"""The recoveries in a row that may crash again before workers abandon a session."""


def apply_run_opened(state: SessionState, branch: BranchState, event: e.RunOpened) -> None:
    branch.move_to("running")
    if branch.id and state.root.run is None:  # in a hand-written loop, whose caller has now taken the work on
        state.root.move_to("suspended")
    is_internal = bool(branch.return_stack) if event.v == 1 else event.internal
    branch.run = OpenRun(event.run_id or "", event.agent, is_internal, event.own_deps)
    branch.trace = event.trace
    if event.agent == branch.active_agent:
        branch.is_agent_new = False
    if event.reduced:
        state.reduced_fields = state.reduced_fields | dict.fromkeys(event.reduced, event.agent)
    turn = state.turn
    if turn.status == "open":
        turn.run_id = branch.run.id
        turn.has_own_deps |= event.own_deps
    if event.limits:  # the turn that replies to the outcome of a detached call inherits them from an ended one
        turn.limits = load_limits(event.limits, turn.limits)


def apply_turn_submitted(state: SessionState, branch: BranchState, event: e.TurnSubmitted) -> None:
    mark_submitted(branch)
    state.turn.limits = load_limits(event.limits, state.turn.limits)


def _close_run(branch: BranchState, phase: RunPhase) -> None:
    assert branch.run is not None
    branch.move_to(phase)
    branch.run = None
    branch.crash_count = 0


def apply_run_suspended(state: SessionState, branch: BranchState, event: e.RunSuspended) -> None:
    _close_run(branch, "suspended")


def apply_run_cancelled(state: SessionState, branch: BranchState, event: e.RunCancelled) -> None:
    if not event.ends_turn:
        _close_run(branch, "submitted" if event.submitted else "cancelled")
        return
    branch.move_to("submitted" if event.submitted else "suspended")  # no run need be open
    branch.run = None
    branch.retry = None
    end_turn(state, branch, "cancelled")


def apply_run_completed(state: SessionState, branch: BranchState, event: e.RunCompleted) -> None:
    branch.move_to("suspended")  # in a hand-written loop, END in a branch finds no run open at the root
    branch.run = None
    branch.crash_count = 0
    if event.call_id:
        set_call_result(state, branch, event, state.open_calls[event.call_id], prompts.TURN_FINISHED)
    if branch.return_stack and event.output is not None:
        branch.log.entries[-1].is_public = True  # the payload of END went to the user, past the agents that waited
    end_turn(state, branch, "completed")
    state.turn.output = copy_json(event.output)
    state.turn.failure = None


def apply_run_failed(state: SessionState, branch: BranchState, event: e.RunFailed) -> None:
    """A worker also stores this event outside a run, for an error that came before it could open one."""
    branch.run = None
    branch.crash_count = branch.crash_count + 1 if event.crashed else 0
    branch.last_failure = Failure(event.error, event.message)
    branch.move_to(_get_phase_after_failure(branch, event))
    if event.ends_turn:
        state.turn.failure = branch.last_failure
        activate_agent(state, branch, event.back_to or branch.active_agent)
        end_turn(state, branch, "failed")
    elif event.retry_at is not None:
        previous = branch.retry or RetrySchedule(0, event.time, 0.0)
        branch.retry = RetrySchedule(previous.failure_count + 1, previous.first_failed_at, event.retry_at)


def _get_phase_after_failure(branch: BranchState, event: e.RunFailed) -> RunPhase:
    if event.abandoned:
        return "abandoned"
    is_recoverable_crash = event.crashed and branch.crash_count <= MAX_RECOVERIES
    if is_recoverable_crash or event.retry_at is not None:
        return "submitted"
    return "stopped"
