"""The ways in which a call or a request is closed without a result from its tool."""

import logging
import os
import time
from typing import Any

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.join_step import join_unfinished_branches
from gravity._journal import prompts
from gravity._journal.calls import ToolCallState
from gravity._journal.scheduler import list_runnable_detached
from gravity._journal.state import RequestState
from gravity._validation.json_data import MAX_VALUE, truncate_text
from gravity.aliases import Json
from gravity.errors import ToolError

logger = logging.getLogger("gravity")


def generate_request_id() -> str:
    """An id that is unique, is hard to guess, and sorts by time."""
    return f"{time.time_ns() // 1000:013x}{os.urandom(8).hex()}"


def finish_call(run: AgentRun, call: ToolCallState, status: e.ToolStatus, result: str = "", **fields: Any) -> None:
    run.add(
        e.ToolFinished,
        agent=call.agent,
        branch=call.branch_id,
        call_id=call.id,
        tool=call.tool,
        status=status,
        result=result,
        **fields,
    )


def mark_outcome_unknown(run: AgentRun, call: ToolCallState, cause: str) -> None:
    finish_call(run, call, "unknown", prompts.OUTCOME_UNKNOWN.format(why=cause))


def cancel_call(run: AgentRun, call: ToolCallState) -> None:
    """Close a call that is not going to run, or to run on."""
    if call.stage == "started":
        mark_outcome_unknown(run, call, "was interrupted")
    else:
        finish_call(run, call, "cancelled", prompts.CALL_CANCELLED)


def get_error_text(run: AgentRun, error: Exception) -> str:
    """The text of `error`, redacted. If `redact` raises, the name of its type."""
    try:
        return str(run.redact(str(error)))
    except Exception:
        logger.exception("redact raised on the text of a %s", type(error).__name__)
        return type(error).__name__


def describe_exception(run: AgentRun, error: BaseException, tool: str) -> str:
    """What the model and the journal are told about an exception. Its text often holds secrets, so only its type."""
    if run.recorder.writer.failure:
        raise error
    if isinstance(error, ToolError):
        return f"Error: {truncate_text(get_error_text(run, error), MAX_VALUE)}"
    logger.error("Tool %r of %r raised", tool, run.name, exc_info=error)
    return f"Error: {tool} failed with {type(error).__name__}."


def reject_handoff(run: AgentRun, call: ToolCallState, reason: str, **fields: Any) -> None:
    assert call.handoff is not None
    target = call.handoff.get("target") or call.handoff.get("exit") or _list_target_names(call.handoff)
    run.add(
        e.HandoffRejected,
        agent=call.agent,
        branch=call.branch_id,
        target=target,
        reason=reason,
        call_id=call.id,
        **fields,
    )


def _list_target_names(record: e.HandoffRecord) -> str:
    return ", ".join(dict.fromkeys(target["target"] for target in record["branches"]))


def resolve_request(
    run: AgentRun,
    request_state: RequestState,
    outcome: e.Outcome,
    by: str | None = None,
    value: Json = None,
    command_id: str | None = None,
) -> None:
    """Close a request and, unless that runs next, its call."""
    request = request_state.request
    call = request_state.call
    run.add(
        e.RequestResolved,
        agent=request.agent,
        branch=call.branch_id if call else None,
        request_id=request.id,
        outcome=outcome,
        by=by,
        value=value,
        command_id=command_id,
    )
    if call is None or outcome == "approved" or call.stage == "approved":  # the last for an answer with a continuation
        return
    if outcome == "answered":
        finish_call(run, call, "ok", prompts.format_value(value))
    else:
        finish_call(run, call, outcome, prompts.describe_unanswered_request(outcome, request.kind != "approval", value))


def close_open_calls(run: AgentRun, *, keep_requests: bool, except_call: ToolCallState | None = None) -> None:
    """Close the calls in progress, as their turn ends. With `keep_requests`, those with a request become detached."""
    state = run.state
    parallel_calls = {group.call for branch in (state.root, *state.branches.values()) for group in branch.groups}
    for call in list(state.open_calls.values()):
        is_kept = keep_requests and call.stage in ("waiting", "approved")
        if call is except_call or call.is_detached or is_kept or call in parallel_calls:
            continue
        if call.stage == "waiting":
            resolve_request(run, state.open_requests[call.request_id or ""], "cancelled")
        elif call.handoff:
            was_in_callback = call.has_callback_started and call.stage == "handoff_pending"
            reject_handoff(run, call, prompts.MOVED_ON, in_doubt=was_in_callback)
        else:
            cancel_call(run, call)
    join_unfinished_branches(run)


def close_crashed_run(run: AgentRun, abandon: bool = False) -> None:
    """Close the runs that a dead worker left open, if there are any."""
    state = run.state
    crashed = [branch for branch in state.branches.values() if branch.run]
    if not (crashed or state.root.run):
        return
    message = "The worker stopped, or lost its store, during this run."
    for branch in (*reversed(crashed), state.root):
        fields = {"error": "Interrupted", "message": message, "crashed": True, "abandoned": abandon}
        run.recorder.record_silently(branch, e.RunFailed, fields)


def withdraw_message(run: AgentRun, seq: int, error: Exception) -> bool:
    """Withdraw a refused user message. Returns whether the turn goes on, because it has other work."""
    state = run.state
    has_other_message = any(other != seq for other in state.unanswered_messages)
    has_other_work = has_other_message or state.is_reply_owed or bool(list_runnable_detached(state))
    continues = has_other_work and seq in state.unanswered_messages
    run.add(e.InputRefused, message=seq, error=type(error).__name__ if continues or seq != state.input_seq else None)
    if continues:
        run.execution.refuse_message(seq, error)
    return continues
