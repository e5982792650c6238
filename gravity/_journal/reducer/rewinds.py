"""Handlers for rewinds and forks.

A rewind is applied by replaying the journal with its withdrawn ranges known beforehand. An event in such a range
changes only what must not be forgotten: usage, the calls that ran, and what became of requests and signals.
"""

import json
from collections.abc import Iterable

from gravity import events as e
from gravity._journal import prompts
from gravity._journal.calls import ToolCallState, build_finished_call
from gravity._journal.entries import Entry
from gravity._journal.reducer import signals
from gravity._journal.reducer.operations import forget_unknown, mark_unknown, unwind_branch
from gravity._journal.state import BranchState, RequestState, SessionState
from gravity._journal.transitions import RUNNABLE_STAGES
from gravity.pauses import Request
from gravity.usage import Charge

_REWOUND_TYPE = '"type":"rewound"'
_TYPE_END = 32
"""In a record, the type comes within this many characters."""


def has_rewind(records: Iterable[str]) -> bool:
    return any(_REWOUND_TYPE in record[:_TYPE_END] for record in records)


def find_withdrawn_ranges(records: list[str]) -> list[range]:
    """The ranges of `seq` that the rewinds in a whole journal withdraw, from the last to the first."""
    ranges: list[range] = []
    for seq in range(len(records), 0, -1):
        is_withdrawn = bool(ranges) and seq >= ranges[-1].start
        if not is_withdrawn and _REWOUND_TYPE in records[seq - 1][:_TYPE_END]:
            ranges.append(range(json.loads(records[seq - 1])["message"], seq))
    return ranges


def apply_withdrawn_event(state: SessionState, event: e.AnyEvent) -> None:
    calls = state.withdrawn_calls
    match event:
        case e.ModelFinished():
            state.charges.append(Charge(event.agent, event.model, event.usage, event.time, event.provider))
            for record in event.calls:
                call = calls[record["id"]] = ToolCallState(
                    record["id"], event.agent, record["tool"], record["arguments"]
                )
                call.idempotency_key = record.get("retry_of", f"{event.run_id}-{call.id}")
        case e.ToolStarted() | e.CallbackStarted():
            _note_start(state, event)
        case e.ToolFinished() if event.call_id in calls:
            _note_finish(state, calls[event.call_id], event)
        case e.RequestOpened():
            state.requests[event.request_id] = RequestState(Request.of(event), None, state.turn, True)
            if event.call_id in calls:
                calls[event.call_id].result = prompts.describe_unanswered_request("cancelled", True, None)
        case e.RequestResolved():
            state.requests[event.request_id].outcome = event.outcome
            state.requests[event.request_id].by = event.by
        case e.SignalReceived():
            signals.apply_signal_received(state, state.root, event)
        case e.SignalConsumed():
            state.early_signals.pop(event.signal_seq, None)
        case e.PromptFired():
            state.scheduled_prompts.pop(event.prompt_seq, None)
        case e.Forked():  # a copy that is rewound stays independent of its source
            _separate_from_source(state, event)


def _note_start(state: SessionState, event: e.ToolStarted | e.CallbackStarted) -> None:
    call = state.withdrawn_calls.get(event.call_id)
    if call is None:  # it was made before the range, and approved in it
        earlier = state.open_calls[event.call_id]
        call = state.withdrawn_calls[event.call_id] = ToolCallState(earlier.id, earlier.agent, earlier.tool, "{}")
        call.idempotency_key = earlier.idempotency_key
    if isinstance(event, e.ToolStarted):
        call.arguments = json.dumps(event.args, ensure_ascii=False)
        call.result = None
    else:
        call.has_callback_started = True
    if not call.has_started:
        call.has_started = True
        state.withdrawn_effects.append(call)


def _note_finish(state: SessionState, call: ToolCallState, event: e.ToolFinished) -> None:
    call.result = event.result if event.handoff is None else prompts.WITHDRAWN_HANDOFF
    if event.status == "unknown" or event.in_doubt:
        mark_unknown(state, call, blocks_repeat=False)
    elif event.status == "ok":
        forget_unknown(state, call)


def apply_rewound(state: SessionState, branch: BranchState, event: e.Rewound) -> None:
    """The state is that before the message. What was in progress then is closed, and agents learn of their effects."""
    is_interrupted = bool(state.open_calls or branch.groups or branch.return_stack or branch.pending_handoff)
    is_reply_pending = state.turn.status == "open" and bool(state.unanswered_messages) and not is_interrupted
    is_submitted = branch.phase == "submitted"
    _close_calls(state, list(state.open_calls.values()))
    for call in branch.calls_with_updates.values():
        call.updates = ()
    branch.calls_with_updates.clear()
    state.branches.clear()
    branch.groups = ()
    branch.answer = None
    unwind_branch(state, branch)
    branch.move_to("suspended")
    branch.run = None
    if is_reply_pending:  # an earlier message still gets its reply
        branch.move_to("submitted" if is_submitted else "stopped")
    elif state.turn.status in ("open", "escalated"):
        state.turn.move_to("cancelled")
    _add_rewind_notes(state)


def _add_rewind_notes(state: SessionState) -> None:
    calls_by_agent: dict[str, list[ToolCallState]] = {}
    for call in state.withdrawn_effects:
        result = call.result
        if result is None:
            result = prompts.OUTCOME_UNKNOWN.format(why="was interrupted")
            mark_unknown(state, call, blocks_repeat=False)
        finished = build_finished_call(call.agent, call.tool, call.arguments, result)
        finished.has_callback_started = call.has_callback_started
        calls_by_agent.setdefault(call.agent, []).append(finished)
    for agent, calls in calls_by_agent.items():
        note = Entry((state.length, 0), "outcome", agent, prompts.WITHDRAWN_CALLS, calls, is_public=False)
        state.rewind_notes.setdefault(agent, []).append(note)
    state.withdrawn_calls = {}
    state.withdrawn_effects = []


def apply_forked(state: SessionState, branch: BranchState, event: e.Forked) -> None:
    """The copy waits for nothing, does nothing by itself, and shares no idempotency key with its source."""
    _close_calls(state, [call for call in state.open_calls.values() if call.stage in ("waiting", *RUNNABLE_STAGES)])
    for each in (branch, *state.branches.values()):
        each.move_to("suspended")
        each.run = None
    if state.turn.status == "escalated":
        state.turn.move_to("cancelled")
    if state.turn.status == "open" and not branch.pending_handoff:
        branch.move_to("stopped")
    _separate_from_source(state, event)


def _separate_from_source(state: SessionState, event: e.Forked) -> None:
    unknown_calls = list(state.unknown_calls.values())
    calls = {*state.open_calls.values(), *state.withdrawn_calls.values(), *(each.call for each in unknown_calls)}
    for call in calls:
        call.idempotency_key = f"{event.id}-{call.idempotency_key[-20:]}"
    state.unknown_calls = {unknown.call.idempotency_key: unknown for unknown in unknown_calls}
    state.scheduled_prompts = {}
    state.early_signals = {}
    state.origin = event.id


def _close_calls(state: SessionState, calls: list[ToolCallState]) -> None:
    """Give `calls` a result in place, and close every open request."""
    for call in calls:
        call.result = _describe_closed_call(state, call)
        if call.stage == "started":
            mark_unknown(state, call, blocks_repeat=True)
        call.move_to("done")
        del state.open_calls[call.id]
        detached = state.detached_calls.pop(call.id, None)
        if detached and detached.turn.status == "detached":
            detached.turn.move_to("cancelled")
    for request_state in state.open_requests.values():
        request_state.outcome = request_state.outcome or "cancelled"
    state.open_requests.clear()
    state.root.human_request_id = None
    for history in state.root.log.histories.values():
        history.caches.clear()


def _describe_closed_call(state: SessionState, call: ToolCallState) -> str:
    withdrawn = state.withdrawn_calls.get(call.id)
    if withdrawn and withdrawn.has_started:
        return prompts.RAN_IN_WITHDRAWN_TURN
    if call.handoff and (target := call.handoff.get("target")):
        describe = (
            prompts.describe_abandoned_handoff if call.stage == "delegated" else prompts.describe_rejected_handoff
        )
        return describe(target, prompts.MOVED_ON)
    if call.stage in ("started", "handoff_pending", "delegated"):
        return prompts.OUTCOME_UNKNOWN.format(why="was interrupted")
    if call.stage == "waiting":
        is_question = state.requests[call.request_id or ""].request.kind != "approval"
        return prompts.describe_unanswered_request("cancelled", is_question, None)
    return prompts.CALL_CANCELLED
