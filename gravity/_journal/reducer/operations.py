"""The state changes that several handlers share."""

from collections.abc import Mapping, Sequence

from gravity._journal import prompts
from gravity._journal.calls import ToolCallState, build_finished_call
from gravity._journal.entries import CallReference, Entry, OutcomeEntry
from gravity._journal.state import BranchState, DetachedCall, SessionState, Trail, TurnState, UnknownCall
from gravity._journal.transitions import RUNNABLE_STAGES, TurnStatus
from gravity.aliases import Json
from gravity.events import Event, ToolFinished
from gravity.limits import Limits


def begin_turn(state: SessionState, branch: BranchState, agent: str, limits: Limits) -> None:
    previous = state.turn
    branch.trail = Trail(agent)
    branch.sender = None
    branch.answer = None
    branch.retry = None
    branch.is_agent_new = branch.run is None
    state.turn = TurnState(branch.trail, limits)
    state.turn.start_seq = state.length
    state.turns.append(state.turn)
    if branch.run:
        state.turn.run_id = branch.run.id
        state.turn.has_own_deps = branch.run.has_own_deps
    if previous.status not in ("open", "escalated"):
        return
    if _has_detached_calls(state, previous):
        previous.move_to("detached")
    elif previous.has_cancelled_request and previous.status == "open":
        previous.move_to("cancelled")
    else:
        _supersede(previous, state.turn)


def _has_detached_calls(state: SessionState, turn: TurnState) -> bool:
    return any(detached.turn is turn for detached in state.detached_calls.values())


def _supersede(turn: TurnState, successor: TurnState) -> None:
    turn.move_to("superseded")
    turn.successor = successor


def end_turn(state: SessionState, branch: BranchState, status: TurnStatus) -> None:
    state.turn.move_to(status)
    branch.answer = None
    unwind_branch(state, branch)


def unwind_branch(state: SessionState, branch: BranchState) -> None:
    """Drop the work in progress. The engine has closed every call by now, except those that have a request."""
    assert not branch.groups
    if state.open_calls:
        detach_calls(state, {branch.id: branch})
    if branch.return_stack:
        activate_agent(state, branch, branch.return_stack[0].sender)
        branch.return_stack.clear()
    branch.reply = ()
    branch.pending_handoff = None


def detach_calls(state: SessionState, branches: Mapping[str | None, BranchState]) -> None:
    """Let the calls of `branches` that have a request outlive their turn. The root handles them from now on."""
    for call in state.open_calls.values():
        is_pending = call.stage == "waiting" or call.stage in RUNNABLE_STAGES
        if call.request_id and is_pending and not call.is_detached and call.branch_id in branches:
            branch = branches[call.branch_id]
            prerequisites = _list_prerequisites(state, branch, call)
            state.detached_calls[call.id] = DetachedCall(call, state.turn, state.input, prerequisites, branch)
            is_signal = state.requests[call.request_id].request.kind == "signal"
            call.result = prompts.AWAITING_SIGNAL if is_signal else prompts.AWAITING_DECISION
            call.is_detached = True
            call.branch_id = None


def _list_prerequisites(state: SessionState, branch: BranchState, call: ToolCallState) -> list[CallReference]:
    """The call itself and, under a returning handoff, the request for the work, which gives a right to its results."""
    prerequisites = [CallReference(call.reply_key, call)]
    if branch.origin:
        prerequisites.append(branch.origin)
    elif branch.return_stack:
        delegating_call = branch.return_stack[0].call
        if delegating_call:
            prerequisites.append(CallReference(delegating_call.reply_key, delegating_call))
        elif state.input_seq:  # a router, which makes no calls
            prerequisites.append(CallReference((state.input_seq, 0), None))
    return prerequisites


def activate_agent(state: SessionState, branch: BranchState, agent: str) -> None:
    """Make `agent` active without a handoff. It keeps its restrictions, and sees the public entries since."""
    branch.active_agent = agent
    branch.log.catch_up(agent)


def mark_submitted(branch: BranchState) -> None:
    """Input that is stored outside a run is work for a worker, and is due at once."""
    if branch.run is None:
        branch.move_to("submitted")
        branch.retry = None


def append_reply(
    state: SessionState, branch: BranchState, agent: str, text: str, calls: Sequence[ToolCallState], native: Json
) -> None:
    is_public = not branch.return_stack or branch.human_request_id is not None
    entry = Entry((state.length, 0), "assistant", agent, text, calls, native, is_public)
    branch.log.append(entry, branch.active_agent)


def mark_unknown(state: SessionState, call: ToolCallState, blocks_repeat: bool) -> None:
    """Remember that `call` may have taken effect. It replaces the earlier attempts that have its idempotency key."""
    forget_unknown(state, call)  # so that the latest comes last
    state.unknown_calls[call.idempotency_key] = UnknownCall(call, state.length if blocks_repeat else 0)


def forget_unknown(state: SessionState, call: ToolCallState) -> None:
    state.unknown_calls.pop(call.idempotency_key, None)


def set_call_result(
    state: SessionState,
    branch: BranchState,
    event: Event,
    call: ToolCallState,
    result: str,
    attachments: Sequence[Json] = (),
) -> None:
    """Give `call` its one result, as `event` decided it."""
    call.move_to("done")
    del state.open_calls[call.id]
    if state.filtered_entries:
        state.filtered_entries.pop(call.id, None)
    if call.edited_arguments:
        result = f"{prompts.describe_edit(call.edited_arguments)}\n{result}"
    if not call.is_detached:
        call.result = result
        call.attachments = attachments
        return
    detached = state.detached_calls.pop(call.id)
    outcome = build_finished_call(call.agent, call.tool, call.arguments, result)
    outcome.attachments = attachments
    # Format 1 showed an outcome to any agent, and its stored filter results count on that.
    _append_outcome(state, branch, outcome, None if event.v == 1 else detached.prerequisites)
    if state.turn.status != "open" and not branch.human_request_id:
        begin_turn(state, branch, branch.active_agent, state.turn.limits)
        state.turn.has_own_deps |= detached.turn.has_own_deps
    close_detached_turn(state, detached.turn, isinstance(event, ToolFinished) and event.status == "cancelled")


def _append_outcome(
    state: SessionState, branch: BranchState, outcome: ToolCallState, prerequisites: Sequence[CallReference] | None
) -> None:
    entry = OutcomeEntry((state.length, 0), "outcome", outcome.agent, "", [outcome], prerequisites=prerequisites)
    active_history = branch.log.get_history(branch.active_agent)
    if outcome.agent == branch.active_agent or active_history.may_see(entry):
        branch.log.append(entry, branch.active_agent)
    else:
        branch.log.entries.append(entry)
        notice = Entry((state.length, 1), "outcome", None, prompts.HIDDEN_OUTCOME, is_public=False)
        branch.log.append(notice, branch.active_agent)
    branch.log.get_history(outcome.agent).merge([entry])
    state.is_reply_owed = True


def close_detached_turn(state: SessionState, turn: TurnState, is_cancelled: bool) -> None:
    """Once `turn` has no detached call left, the current turn, which replies to the outcome, answers for it."""
    if turn.status != "detached" or _has_detached_calls(state, turn):
        return
    if is_cancelled:
        turn.move_to("cancelled")
    else:
        _supersede(turn, state.turn)
