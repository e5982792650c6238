"""The steps that decide who holds the conversation next: handoffs, returns, routers, people, and the turn's end."""

from collections.abc import Callable
from typing import Any

import anyio

from gravity import events as e
from gravity._engine.agent_run import MAX_INVALID_REPLIES, AgentRun
from gravity._engine.budgets import check_limits
from gravity._engine.closing import close_open_calls, describe_exception, generate_request_id, reject_handoff
from gravity._engine.fork_step import check_branch_limits, check_updates, list_updates, open_branches
from gravity._engine.guards import check_answer
from gravity._engine.handoff_records import (
    HandoffRefusal,
    build_handoff_record,
    build_parallel_record,
    find_refusal,
)
from gravity._engine.hooks import call_hook
from gravity._handoffs.transfer import Transfer
from gravity._handoffs.values import Handoff, Parallel
from gravity._journal import prompts
from gravity._journal.calls import ToolCallState
from gravity._journal.scheduler import find_pending_handoff_call
from gravity._validation.content import get_text
from gravity._validation.json_data import copy_json, to_json
from gravity.aliases import Json
from gravity.context import Context, has_read_idempotency_key
from gravity.errors import (
    ConfigError,
    GuardError,
    HandoffLoopError,
    OutcomeUnknownError,
    ToolError,
    UnknownAgentError,
)


class EndInBranchError(Exception):
    """A branch returned `END`. Its siblings stop, and the root then completes the turn with `output`."""

    def __init__(self, output: Json, call: ToolCallState | None) -> None:
        self.output = output
        self.call = call


async def decide_handoff(run: AgentRun) -> None:
    """Take the first handoff of a reply whose calls have ended. If it returns, the other returning ones follow."""
    call = find_pending_handoff_call(run.branch)
    assert call is not None and call.handoff is not None
    record = call.handoff
    refusal = find_refusal(run, record)
    if refusal and isinstance(refusal.error, ConfigError) and run.unknown_target_count + 1 < MAX_INVALID_REPLIES:
        run.count_unknown_target()  # a tool may have passed the model's own word on, so the model may correct it
        reject_handoff(run, call, _describe_refusal(run, refusal))
        return
    if not run.branch.groups:
        _reject_outranked(run, call, record)
    if call.has_callback_started:
        reject_handoff(run, call, prompts.CALLBACK_INTERRUPTED, in_doubt=True)
        return
    if refusal:
        _refuse_handoff(run, refusal, call)
        return
    if "parallel" in record:
        check_branch_limits(run, record)
    if "exit" in record and "payload" in record and run.config.answer_guards:
        await check_answer(run, copy_json(record["payload"]))
    callback_updates = await _prepare_handoff(run, call, record)
    if callback_updates is None:
        return
    if "parallel" in record:
        open_branches(run, record, call, callback_updates)
    else:
        _take_handoff(run, record, call)


def _reject_outranked(run: AgentRun, first: ToolCallState, record: e.HandoffRecord) -> None:
    for other in run.branch.reply:
        both_return = record.get("returns") and other.handoff and other.handoff.get("returns")
        if other.stage == "handoff_pending" and other is not first and not both_return:
            reject_handoff(run, other, prompts.OUTRANKED, outranked=True)


def _describe_refusal(run: AgentRun, refusal: HandoffRefusal) -> str:
    if isinstance(refusal.error, UnknownAgentError):
        return prompts.describe_unknown_target(list(run.execution.registry.configs))
    return "it would make a loop" if isinstance(refusal.error, HandoffLoopError) else prompts.HUMAN_IN_BRANCH


async def _prepare_handoff(run: AgentRun, call: ToolCallState, record: e.HandoffRecord) -> list[dict[str, Json]] | None:
    """Run `on_handoff` and return its updates, or reject the handoff and return None.

    The updates are applied here, unless they belong to a branch that is still to be opened.
    """
    tool = run.config.tools.by_name.get(call.tool)
    callback_updates: list[dict[str, Json]] = []
    ctx = None
    try:
        if isinstance(tool, Transfer) and tool.on_handoff:
            check_updates(run, record)
            run.add(e.CallbackStarted, call_id=call.id)
            await run.recorder.flush(verify_lease=True)
            run.recorder.writer.mark_outcome()
            ctx = run.build_context(call=call)
            arguments = call.edited_arguments or call.arguments
            with anyio.fail_after(tool.timeout):
                await call_hook(tool.run_callback, ctx, arguments, copy_json(record.get("payload")))
            callback_updates = ctx.updates
        if "parallel" in record:
            check_updates(run, record, callback_updates)
        else:
            run.update_state(*list_updates(record), *callback_updates)
    except Exception as error:
        in_doubt = ctx is not None and _may_have_taken_effect(error, ctx)
        reject_handoff(run, call, describe_exception(run, error, call.tool), in_doubt=in_doubt)
        return None
    return callback_updates


def _may_have_taken_effect(error: Exception, ctx: Context) -> bool:
    """As for a tool: a callback that used its idempotency key may be repeated after an unexpected exception."""
    if isinstance(error, OutcomeUnknownError | TimeoutError):
        return True
    return not (isinstance(error, ToolError) or has_read_idempotency_key(ctx))


async def deliver_answer(run: AgentRun) -> None:
    """Hand on with `then`, return to the agent that waits, or complete the turn."""
    assert run.branch.answer is not None
    answer = run.branch.answer.value
    then = run.config.then
    if then is None:
        _return_or_complete(run, answer)
        return
    if then.history:
        await run.recorder.flush()
    record = await build_handoff_record(run, then, run.name)
    if run.config.output and then.payload is None and answer is not None:
        record["payload"] = copy_json(answer)
    _hand_on(run, record)


async def run_router(run: AgentRun, router: Callable[[Context], Any]) -> None:
    """A router's function stands where a model call would."""
    if run.branch.trail.returned_to == run.name:
        check_limits(run)
    await run.recorder.flush()
    ctx = run.build_context()
    record = None
    answer = None
    try:
        decision = await call_hook(router, ctx)
        if isinstance(decision, Handoff):
            record = await build_handoff_record(run, decision, run.name)
        elif isinstance(decision, Parallel):
            record = await build_parallel_record(run, decision)
        elif isinstance(decision, str):
            answer = run.redact(to_json(decision, "The router's answer"))
        else:
            raise ConfigError(
                f"Router {run.name!r} must return a Handoff, a Parallel or text, not {type(decision).__name__}."
            )
        run.update_state(*ctx.updates)
    except Exception as error:
        _handle_router_error(run, error)
        raise
    if record:
        _hand_on(run, record)
    else:
        add_agent_message(run, answer)
        _return_or_complete(run, answer)


def _handle_router_error(run: AgentRun, error: Exception) -> None:
    """The sender gets the session back. Work without a caller stays with the router, to be tried again."""
    is_refusal = isinstance(error, GuardError)
    if is_refusal and run.state.input_seq and run.state.input_seq == run.state.turn.message_seq:
        run.add(e.InputRefused, message=run.state.input_seq)
    if is_refusal or (run.branch.sender and not run.execution.is_owed):
        run.execution.mark_ends_turn(error, back_to=run.branch.sender)


def complete_handoff(run: AgentRun, note: str | None = None) -> None:
    branch = run.branch
    assert branch.pending_handoff is not None
    run.add(
        e.HandoffCompleted,
        agent=branch.active_agent,
        source=branch.pending_handoff.source,
        target=branch.active_agent,
        note=note,
        message_id=run.execution.options.message_id if note else None,
    )


def wait_for_human(run: AgentRun, name: str) -> None:
    if run.branch.id and (error := run.execution.registry.find_branch_target_error(name)):
        raise run.execution.mark_ends_turn(error)  # a hand-written loop did not know the target
    history = run.branch.log.get_history(name)
    payload = copy_json(history.payload)
    # The person is shown the user's latest message as the handoff's filter left it.
    questions = [entry for entry in history.entries if entry.role == "user" and entry.key[0] == run.state.input_seq]
    message = get_text(questions[-1].content) if questions else ""
    args = payload if isinstance(payload, dict | None) else {"payload": payload}
    run.add(e.RequestOpened, request_id=generate_request_id(), kind="human", args=args, message=message)


def _hand_on(run: AgentRun, record: e.HandoffRecord) -> None:
    """Take a handoff that no tool call made."""
    if refusal := find_refusal(run, record):
        _refuse_handoff(run, refusal, None)
        return
    if "parallel" in record:
        check_branch_limits(run, record)
        check_updates(run, record)
        open_branches(run, record, None, ())
        return
    run.update_state(*list_updates(record))
    _take_handoff(run, record, None)


def _refuse_handoff(run: AgentRun, refusal: HandoffRefusal, call: ToolCallState | None) -> None:
    """Store the rejection. Then the `on_loop` member takes over, or the refusal's error ends the turn."""
    branch = run.branch
    record, error = refusal
    rescuer = run.config.on_loop
    reason = _describe_refusal(run, refusal)
    run.add(e.HandoffRejected, target=record["target"], reason=reason, call_id=call.id if call else None)
    if not (isinstance(error, HandoffLoopError) and rescuer and _can_take_over(run, rescuer)):
        raise run.execution.mark_ends_turn(error)
    unwinds = any(frame.sender == rescuer for frame in branch.return_stack)
    for other in list(run.state.open_calls.values() if unwinds else branch.reply):
        if other.stage in ("handoff_pending", "delegated") and other.branch_id == branch.id:
            reject_handoff(run, other, reason)
    payload = {"reason": "The agents could not settle who should answer.", "path": error.path}
    # The refused handoff's filter still holds: whoever takes over sees no more than its target would have.
    view = record.get("view")
    run.add(e.HandoffStarted, target=rescuer, depth=branch.trail.depth + 1, payload=payload, view=view, rescue=True)
    run.suspend("handoff")


def _can_take_over(run: AgentRun, rescuer: str) -> bool:
    branch = run.branch
    if branch.groups or (branch.id and run.execution.registry.find_branch_target_error(rescuer)):
        return False
    return rescuer != run.name and not branch.trail.was_rescued


def _take_handoff(run: AgentRun, record: e.HandoffRecord, call: ToolCallState | None) -> None:
    payload = copy_json(record.get("payload"))
    if "exit" in record:
        _take_exit(run, record["exit"], payload, call)
        return
    run.add(
        e.HandoffStarted,
        target=record["target"],
        depth=run.branch.trail.depth + 1,
        payload=payload,
        call_id=call.id if call else None,
        returns=record.get("returns", False),
        routed=run.config.router is not None,
        view=None if call else record.get("view"),
    )
    run.suspend("handoff")


def _take_exit(run: AgentRun, target: str, payload: Json, call: ToolCallState | None) -> None:
    """`END` or `PARENT`. The text that the model wrote beside its call is its answer, or goes with the payload."""
    text = run.branch.reply_text.strip() if call else ""
    if target == "PARENT" and _has_waiting_sender(run):
        if payload is None:
            _return_to_sender(run, text or None, call)
        else:
            _return_to_sender(run, payload, call, text or None)
        return
    if payload is None and text and not _has_waiting_sender(run):
        complete_turn(run, text, call)  # the user has been shown it
        return
    output = (text or None) if payload is None else payload
    if run.branch.id:
        raise EndInBranchError(output, call)
    end_with_output(run, output, call)


def end_with_output(run: AgentRun, output: Json, call: ToolCallState | None) -> None:
    """Give the payload of `END` to the user, past any agent that waits."""
    if run.branch.groups:
        close_open_calls(run, keep_requests=False, except_call=call)
    add_agent_message(run, output, is_public=True)
    complete_turn(run, output, call)


def _has_waiting_sender(run: AgentRun) -> bool:
    return bool(run.branch.return_stack or run.branch.id)


def add_agent_message(run: AgentRun, value: Json, by: str | None = None, is_public: bool = False) -> None:
    """Store text for the user that no model wrote. `is_public` holds even under a returning handoff."""
    if value is None:
        return
    text = prompts.format_value(value)
    visibility: dict[str, Any] = {"internal": False} if is_public else {}
    if run.execution.is_streaming:
        run.add_live(e.TextDelta, text=text, **visibility)
    run.add(e.AgentMessage, content=text, by=by, **visibility)


def _return_or_complete(run: AgentRun, answer: Json) -> None:
    if _has_waiting_sender(run):
        _return_to_sender(run, copy_json(answer), None)
    else:
        complete_turn(run, answer)


def _return_to_sender(run: AgentRun, payload: Json, call: ToolCallState | None, text: str | None = None) -> None:
    branch = run.branch
    if branch.return_stack:
        sender = branch.return_stack[-1].sender
        depth = branch.return_stack[-1].depth
    else:
        sender = branch.parent_agent
        depth = branch.parent_depth
    call_id = call.id if call else None
    run.add(
        e.HandoffStarted,
        target=sender,
        depth=depth,
        payload=payload,
        call_id=call_id,
        returned=True,
        text=text,
    )
    run.suspend("handoff")


def complete_turn(run: AgentRun, output: Json, call: ToolCallState | None = None, keep_requests: bool = False) -> None:
    if run.state.open_calls:
        close_open_calls(run, keep_requests=keep_requests, except_call=call)
    run.add(e.RunCompleted, output=copy_json(output), call_id=call.id if call else None, internal=False)
