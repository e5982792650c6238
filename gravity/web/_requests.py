"""Requests as AG-UI interrupts, and a run's resume entries as decisions."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from ag_ui import core as agui
from pydantic import BaseModel, Field, StrictBool
from starlette.exceptions import HTTPException

from gravity import AlreadyResolvedError, Answer, Approve, Deny, Event, Team, events
from gravity.pauses import Decision
from gravity.web._access import Caller, Operator
from gravity.web._http import validate_data

_MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class _Approval(BaseModel, extra="forbid"):
    approved: StrictBool
    reason: str | None = None
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs")


def make_interrupt(request: events.RequestOpened, caller: Caller) -> agui.Interrupt:
    if not caller.may_answer(request.kind, request.tool):
        message = "This waits for a member of staff."
        return agui.Interrupt(id=request.request_id, reason="operator_required", message=message)
    interrupt = agui.Interrupt(
        id=request.request_id, reason="input_required", message=request.message or None, response_schema=request.schema
    )
    if request.expires_at is not None and request.expires_at < _MAX_TIMESTAMP:
        interrupt.expires_at = datetime.fromtimestamp(request.expires_at, UTC).isoformat()
    if request.kind == "approval":
        properties = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
        if isinstance(caller, Operator):
            properties["editedArgs"] = {"type": "object"}
        interrupt.reason = "tool_call"
        interrupt.tool_call_id = request.call_id
        interrupt.response_schema = {"type": "object", "properties": properties, "required": ["approved"]}
        interrupt.metadata = {"tool": request.tool, "args": request.args}
    return interrupt


def parse_resume_entries(
    team: Team, entries: list[agui.ResumeEntry], stored_events: Sequence[Event], caller: Caller
) -> dict[str, Decision]:
    """The decisions for the requests that are still open. Repeating a stored decision is no error."""
    requests = {event.request_id: event for event in stored_events if isinstance(event, events.RequestOpened)}
    resolutions = {event.request_id: event for event in stored_events if isinstance(event, events.RequestResolved)}
    answers = {}
    for entry in entries:
        request = requests.pop(entry.interrupt_id.strip(), None)
        if request is None:
            raise HTTPException(422, "A resume entry names no interrupt of this thread, or names one twice.")
        resolution = resolutions.get(request.request_id)
        may_answer = caller.may_answer(request.kind, request.tool)
        is_overdue = request.expires_at is not None and request.expires_at <= time.time()
        is_answerable = may_answer and resolution is None and not is_overdue
        # A client must address every interrupt before it continues, including those that it cannot answer.
        if entry.status == "cancelled" and not is_answerable:
            continue
        if not may_answer:
            raise HTTPException(403, "This request is not yours to answer.")
        decision = _parse_decision(entry, request, caller)
        if resolution is None:
            answers[request.request_id] = decision
        elif not _is_same_decision(team, decision, resolution):
            actor = f" by {resolution.by!r}" if resolution.by else ""
            raise AlreadyResolvedError(f"Request {request.request_id} was already {resolution.outcome}{actor}.")
    return answers


def _parse_decision(entry: agui.ResumeEntry, request: events.RequestOpened, caller: Caller) -> Decision:
    if entry.status == "cancelled":
        return Deny(by=caller.name)
    if request.kind == "ask":
        return Answer(entry.payload, by=caller.name)
    approval = validate_data(_Approval, entry.payload)
    if approval.edited_args is not None and not isinstance(caller, Operator):
        raise HTTPException(403, "Only an operator may edit a call.")
    if approval.approved:
        return Approve(approval.edited_args, caller.name)
    return Deny(approval.reason, caller.name)


def _is_same_decision(team: Team, decision: Decision, resolution: events.RequestResolved) -> bool:
    match decision:
        case Approve():
            return resolution.outcome == "approved" and resolution.value == decision.args
        case Deny():
            return resolution.outcome == "denied" and _is_stored_as(team, decision.reason, resolution.value)
        case Answer():
            return resolution.outcome == "answered" and _is_stored_as(team, decision.value, resolution.value)


def _is_stored_as(team: Team, received: object, stored: object) -> bool:
    return received == stored or (isinstance(received, str) and team.redact_text(received) == stored)
