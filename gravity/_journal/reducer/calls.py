"""Handlers for tool calls, their state updates and their requests."""

from collections import deque

from gravity import events as e
from gravity._journal.calls import ToolCallState
from gravity._journal.filter_results import decode_filter_result
from gravity._journal.patches import apply_patch
from gravity._journal.reducer.operations import (
    close_detached_turn,
    forget_unknown,
    mark_submitted,
    mark_unknown,
    set_call_result,
)
from gravity._journal.state import BranchState, PendingUpdate, RequestState, SessionState
from gravity._validation.json_data import copy_json, dump_json
from gravity.aliases import Json
from gravity.pauses import Request


def apply_tool_started(state: SessionState, branch: BranchState, event: e.ToolStarted) -> None:
    call = state.open_calls[event.call_id]
    call.move_to("started")
    call.has_started = True


def apply_tool_finished(state: SessionState, branch: BranchState, event: e.ToolFinished) -> None:
    call = state.open_calls[event.call_id]
    if event.updates:
        _queue_updates(branch, call, event.updates)
    if event.status == "unknown" or event.in_doubt:
        mark_unknown(state, call, blocks_repeat=not event.used_key)
    elif call.retry_of and event.status == "ok":
        forget_unknown(state, call)
    if event.handoff is None:
        set_call_result(state, branch, event, call, event.result, copy_json(event.images) or ())
        return
    call.move_to("handoff_pending")
    call.is_transfer = True
    call.handoff = copy_json(event.handoff)
    views = [record.get("view") for record in event.handoff.get("branches", [event.handoff])]
    if views.count(None) < len(views):
        history = branch.log.get_history(call.agent)
        entries = [None if view is None else decode_filter_result(history, view, state.length) for view in views]
        state.filtered_entries[call.id] = deque(entries)


def _queue_updates(branch: BranchState, call: ToolCallState, updates: list[dict[str, Json]]) -> None:
    call.updates = [*call.updates, *copy_json(updates)]
    branch.calls_with_updates[call.id] = call


def apply_state_changed(state: SessionState, branch: BranchState, event: e.StateChanged) -> None:
    branch.values = branch.values | copy_json(event.changes)
    if event.patch:
        branch.values = apply_patch(branch.values, event.patch)
    if event.updates:
        branch.pending_updates.append(PendingUpdate(event.agent, copy_json(event.updates)))
    if branch.groups and not event.at_join:
        names = [*event.changes, *(str(operation["path"][0]) for operation in event.patch or ())]
        _share_values(branch, {name: branch.values[name] for name in names})
    if event.call_id:
        call = branch.calls_with_updates.pop(event.call_id)
        call.updates = ()
        if event.refused and not call.is_detached:
            call.update_error = f"{call.update_error} {event.refused}".strip()


def _share_values(branch: BranchState, values: dict[str, Json]) -> None:
    """What a sender or a caller changes while branches are open holds in them too."""
    for child in branch.list_children():
        child.values = child.values | values
        _share_values(child, values)


def apply_request_opened(state: SessionState, branch: BranchState, event: e.RequestOpened) -> None:
    call = state.open_calls[event.call_id] if event.call_id else None
    request_state = RequestState(Request.of(event), call, state.turn, has_validated_args=event.v > 1)
    state.requests[event.request_id] = request_state
    state.open_requests[event.request_id] = request_state
    if call is None:
        state.turn.move_to("escalated")
        branch.human_request_id = event.request_id
        return
    call.move_to("waiting")
    call.request_id = event.request_id
    call.continuation = copy_json(event.continuation)
    if event.updates:
        _queue_updates(branch, call, event.updates)


def apply_request_joined(state: SessionState, branch: BranchState, event: e.RequestJoined) -> None:
    """The new call takes the request over from the detached one, and its turn answers for that call's turn."""
    request_state = state.open_requests[event.request_id]
    earlier = request_state.call
    assert earlier is not None
    earlier.move_to("done")
    del state.open_calls[earlier.id]
    earlier_turn = state.detached_calls.pop(earlier.id).turn
    state.turn.has_own_deps |= earlier_turn.has_own_deps
    close_detached_turn(state, earlier_turn, is_cancelled=False)
    call = state.open_calls[event.call_id]
    call.move_to("waiting")
    call.request_id = event.request_id
    call.idempotency_key = earlier.idempotency_key
    call.has_started = earlier.has_started
    call.edited_arguments = earlier.edited_arguments
    call.continuation = earlier.continuation
    request_state.call = call


def apply_request_resolved(state: SessionState, branch: BranchState, event: e.RequestResolved) -> None:
    """Unless the call runs next, after an approval or with a continuation, its `tool_finished` follows."""
    request_state = state.open_requests.pop(event.request_id)
    request_state.outcome = event.outcome
    request_state.by = event.by
    request_state.command_id = event.command_id
    mark_submitted(state.root)
    call = request_state.call
    if call is None:
        branch.human_request_id = None
    elif event.outcome == "approved":
        call.move_to("approved")
        if event.value is not None:
            call.edited_arguments = dump_json(event.value)
    elif event.outcome == "answered" and call.continuation is not None:
        call.move_to("approved")
        call.answer = copy_json(event.value)
    elif event.outcome == "cancelled" and not call.is_detached:
        state.turn.has_cancelled_request = True
