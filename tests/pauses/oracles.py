"""The safety rules that the state-machine test checks, stated over journals, side effects and model requests."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tests.pauses.simulation import GROUPS, find_markers, make_marker


def is_allowed_message(event):
    return event.type == "user_message" and "forbidden" not in event.content


def check_effects(effects, journals, repeat_counts, approval_counts):
    """Check that a call takes effect again only for a reason that makes it safe.

    Only an idempotent call runs more often than the model made it. A gated call needs an approval for each execution.
    Unless its success was stored, an ungated call keeps its idempotency key, and runs again only if it is idempotent
    or after a new message that no guard refuses.
    """
    executions_by_number = defaultdict(list)
    numbers_by_key = {}
    for effect in effects:
        executions_by_number[effect.number].append(effect)
        assert numbers_by_key.setdefault(effect.idempotency_key, effect.number) == effect.number, effect
    for number, executions in executions_by_number.items():
        if executions[0].tool != "sync":
            assert len(executions) <= 1 + repeat_counts[number], f"the engine repeated a call: {executions}"
        if executions[0].tool == "pay":
            assert len(executions) <= approval_counts[number], f"more executions than approvals: {executions}"
            continue
        result = make_marker("result", number)
        for previous, effect in pairwise(executions):
            between = journals[effect.session_id][previous.journal_length : effect.journal_length]
            if any(event.type == "tool_finished" and event.result == result for event in between):
                continue
            if effect.tool != "sync":
                assert any(map(is_allowed_message, between)), f"repeated without a new message: {previous}, {effect}"
            assert effect.idempotency_key == previous.idempotency_key, f"the key changed: {previous}, {effect}"


@dataclass(frozen=True)
class AcceptedWork:
    """The message or approval at `seq`, which no caller is waiting for: it was submitted, or its caller crashed."""

    session_id: str
    seq: int
    submitted: bool


def has_outcome(work, events, status):
    """Return whether `work` was refused for its content, was answered, awaits a person, or is listed as failed."""
    accepted_event = events[work.seq - 1]
    later_events = events[work.seq :]
    is_forbidden = accepted_event.type == "user_message" and not is_allowed_message(accepted_event)
    for event in later_events:
        if event.type == "run_completed" or (event.type == "run_suspended" and event.reason == "waiting"):
            return True
        if is_forbidden and event.type == "input_refused" and event.message == work.seq:
            return True
    if status == "waiting" and later_events and later_events[-1].type == "run_cancelled":
        return True  # only `run_suspended` was left to store
    # A guard's refusal of another message is no reason for this work to fail.
    errors = [event.error for event in later_events if event.type == "run_failed"]
    return status == "failed" and (is_forbidden or errors[-1:] != ["GuardError"])


def is_owed_by_worker(events, status):
    """Return whether the session is shown as queued, as running, or as due for a retry."""
    failures = [event for event in events if event.type == "run_failed"]
    return status in ("ready", "running") or (bool(failures) and getattr(failures[-1], "retry_at", None) is not None)


def check_approved_calls(events):
    """Check that no approved call is closed without an attempt to run it."""
    call_ids = {event.request_id: event.call_id for event in events if event.type == "request_opened"}
    resolutions = [event for event in events if event.type == "request_resolved"]
    approved_call_ids = {call_ids[event.request_id] for event in resolutions if event.outcome == "approved"}
    for event in events:
        if event.type == "tool_finished" and event.call_id in approved_call_ids:
            assert event.status in ("ok", "unknown"), f"an approved call did not run: {event}"


def check_visibility(requests, origins, journals):
    """Check that no request contains a marker that a filter or a guard hid from its agent.

    The internal group is entered without a filter, and may see everything. Each other group may see its own calls
    and texts, and the messages that were addressed to it. The reviewer's filter lets all texts and messages pass too.
    """
    addressees = {}
    for events in journals.values():
        for event in events:
            if event.type == "user_message":
                [(_, number)] = find_markers(event.content)
                addressees[number] = GROUPS[event.agent]
    first_readers = {}
    for request in requests:
        group = GROUPS[request.agent]
        assert "forbidden" not in request.text, f"a refused message reached a model: {request}"
        for kind, number in find_markers(request.text):
            if kind == "message":
                # A message that no model has read was in no exchange when a filter ran.
                owners = {addressees[number], first_readers.setdefault(number, group)}
            else:
                owners = {GROUPS[origins[number].agent]}
            allowed_groups = {"internal", *owners}
            if kind in ("message", "text"):
                allowed_groups.add("reviewer")
            assert group in allowed_groups, f"{make_marker(kind, number)} of {owners} leaked: {request}"
