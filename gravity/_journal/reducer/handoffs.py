"""Handlers for handoffs."""

from gravity import events as e
from gravity._journal import prompts
from gravity._journal.calls import ToolCallState
from gravity._journal.entries import BriefEntry, Entry, PendingHandoff
from gravity._journal.filter_results import decode_filter_result
from gravity._journal.reducer.branches import finish_branch, open_branch
from gravity._journal.reducer.operations import begin_turn, mark_submitted, mark_unknown, set_call_result, unwind_branch
from gravity._journal.repeats import fingerprint_input
from gravity._journal.state import BranchState, MessageRecord, ReturnFrame, SessionState
from gravity._validation.json_data import copy_json
from gravity.aliases import Json


def apply_callback_started(state: SessionState, branch: BranchState, event: e.CallbackStarted) -> None:
    state.open_calls[event.call_id].has_callback_started = True


def apply_handoff_rejected(state: SessionState, branch: BranchState, event: e.HandoffRejected) -> None:
    if event.outranked:
        branch.outranked_targets = (*branch.outranked_targets, event.target)
    if not event.call_id:
        return
    call = state.open_calls[event.call_id]
    if call.has_callback_started:
        mark_unknown(state, call, blocks_repeat=event.in_doubt)
    if call.stage == "delegated":
        result = prompts.describe_abandoned_handoff(event.target, event.reason)
    else:
        result = prompts.describe_rejected_handoff(event.target, event.reason)
    set_call_result(state, branch, event, call, result)


def apply_handoff_started(state: SessionState, branch: BranchState, event: e.HandoffStarted) -> None:
    payload = copy_json(event.payload)
    if event.target_branch:
        call = state.open_calls.get(event.call_id or "")
        open_branch(state, branch, event, payload, _take_filtered_entries(state, branch, event, call))
    elif event.returned and branch.id and not branch.return_stack:
        finish_branch(state, branch, event, payload)
    else:
        _change_agent(state, branch, event, payload)


def _change_agent(state: SessionState, branch: BranchState, event: e.HandoffStarted, payload: Json) -> None:
    outranked_targets = [name for name in dict.fromkeys(branch.outranked_targets) if name != event.target]
    sender = event.agent
    if event.by is not None:
        sender = _begin_operator_turn(state, branch, event)
    if event.returned:
        _return_to_sender(state, branch, event, payload)
    else:
        _hand_over(state, branch, event, payload)
    branch.trail.path.append(event.target)
    branch.trail.depth = event.depth
    branch.trail.update_error = None
    branch.active_agent = event.target
    branch.is_agent_new = not event.returned
    branch.sender = None if event.returned else sender
    branch.answer = None
    branch.outranked_targets = ()
    branch.pending_handoff = PendingHandoff(event.agent, payload, event.returns, event.returned, outranked_targets)


def _begin_operator_turn(state: SessionState, branch: BranchState, event: e.HandoffStarted) -> str:
    """Returns the member that faced the user, which gets the session back if the target refuses it."""
    if not branch.human_request_id:
        unwind_branch(state, branch)
    has_own_deps = event.returned and state.turn.has_own_deps
    begin_turn(state, branch, event.agent, state.turn.limits)
    state.turn.has_own_deps |= has_own_deps
    branch.trail.visits.clear()
    mark_submitted(branch)
    return branch.active_agent or event.agent


def _hand_over(state: SessionState, branch: BranchState, event: e.HandoffStarted, payload: Json) -> None:
    trail = branch.trail
    call = state.open_calls.get(event.call_id or "")
    filtered_entries = _take_filtered_entries(state, branch, event, call)
    if event.routed and trail.visits[-1:] == [event.agent]:
        trail.visits.pop()
    if event.returns:
        frame = ReturnFrame(event.agent, call, branch.reply, trail.visits.copy(), trail.depth, trail.note)
        branch.return_stack.append(frame)
        if call:
            call.move_to("delegated")
    elif call:
        set_call_result(state, branch, event, call, prompts.describe_handoff(event.target))
    if event.rescue:
        trail.was_rescued = True
        if any(frame.sender == event.target for frame in branch.return_stack):
            unwind_branch(state, branch)
    trail.visits.append(event.target)
    trail.note = None
    trail.returned_to = None
    trail.router_inputs[event.target] = branch.answer.value if payload is None and branch.answer else payload
    branch.reply = ()
    branch.log.pass_on(event.agent, event.target, filtered_entries)
    branch.log.get_history(event.target).payload = payload


def _take_filtered_entries(
    state: SessionState, branch: BranchState, event: e.HandoffStarted, call: ToolCallState | None
) -> list[Entry] | None:
    """What the handoff's filter kept; None if it has no filter."""
    if call:
        remaining = state.filtered_entries.get(call.id)
        return remaining.popleft() if remaining else None
    if event.view is None:
        return None
    return decode_filter_result(branch.log.get_history(event.agent), event.view, state.length)


def _return_to_sender(state: SessionState, branch: BranchState, event: e.HandoffStarted, payload: Json) -> None:
    frame = branch.return_stack.pop()
    if event.call_id:
        set_call_result(state, branch, event, state.open_calls[event.call_id], prompts.describe_handoff(event.target))
    branch.reply = frame.reply
    branch.trail.visits = frame.visits
    branch.trail.note = frame.note
    branch.trail.returned_to = frame.sender
    if frame.call:
        frame.call.answered_by = event.agent
        set_call_result(state, branch, event, frame.call, prompts.format_returned_value(event.text, payload))
    else:  # a router, whose function is entered again
        state.turn.step_count += 1
        branch.log.get_history(frame.sender).payload = payload
        branch.trail.router_inputs[frame.sender] = payload
    branch.log.catch_up(frame.sender)


def apply_handoff_completed(state: SessionState, branch: BranchState, event: e.HandoffCompleted) -> None:
    handoff = branch.pending_handoff
    assert handoff is not None
    branch.pending_handoff = None
    if event.note:
        branch.trail.note = event.note
    if event.message_id is not None:
        record = state.messages_by_id.setdefault(event.message_id, MessageRecord(state.turn, []))
        record.fingerprints.append(fingerprint_input(event.note, None))
    if event.note or not handoff.returned:
        brief = BriefEntry((state.length, 0), "brief", event.target, event.note, is_public=False, handoff=handoff)
        branch.log.append(brief, branch.active_agent)
        if not handoff.returned:
            branch.log.get_history(event.target).brief = brief
