"""The step that takes each call of a reply as far as it can go: it is refused, put before a person, or run."""

import json
from collections.abc import Sequence

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.answers import find_schema_mismatch, parse_approved_arguments
from gravity._engine.closing import cancel_call, describe_exception, finish_call, mark_outcome_unknown
from gravity._engine.hooks import call_hook
from gravity._engine.repeated_calls import is_repeat_blocked, is_repeatable, list_identities
from gravity._engine.tool_execution import ToolJob, execute_jobs, open_request
from gravity._journal import prompts
from gravity._journal.calls import ToolCallState
from gravity._journal.transitions import RUNNABLE_STAGES
from gravity._validation.parameters import Arguments
from gravity.errors import ToolError
from gravity.tools import Tool


async def run_tool_step(run: AgentRun, calls: Sequence[ToolCallState]) -> None:
    runnable = [call for call in calls if call.stage in RUNNABLE_STAGES]
    jobs = []
    refused_count = 0
    for call in runnable:
        try:
            if job := await _admit_call(run, call):
                jobs.append(job)
        except Exception as error:
            finish_call(run, call, "error", describe_exception(run, error, call.tool))
            refused_count += 1
    if refused_count == len(runnable):
        run.count_invalid_reply("the last made no call that could run")
    else:
        run.count_valid_reply()
    for job in jobs:
        call = job.call
        arguments = call.edited_arguments or call.arguments
        run.add(e.ToolStarted, call_id=call.id, tool=call.tool, args={} if arguments == "{}" else json.loads(arguments))
    try:
        await execute_jobs(run, jobs)
    finally:
        for job in jobs:
            if job.call.stage != "started" or job.tool.idempotent:
                continue
            if job.has_begun():
                mark_outcome_unknown(run, job.call, "was cancelled")
            else:
                finish_call(run, job.call, "cancelled", prompts.CALL_CANCELLED)


async def _admit_call(run: AgentRun, call: ToolCallState) -> ToolJob | None:
    """The job for a call that may run now. Any other call is closed or waits; `ToolError` tells its model why."""
    tool = run.config.tools.by_name.get(call.tool) if call.agent == run.name else None
    is_continued = call.continuation is not None
    request_state = run.state.requests[call.request_id] if call.request_id and not is_continued else None
    if request_state and find_schema_mismatch(run.config, request_state.request):
        tool = None
    if call.stage == "started" and not (tool and tool.idempotent):
        cancel_call(run, call)
        return None
    if call.error or tool is None:
        raise ToolError(call.error or prompts.TOOL_CHANGED)
    if request_state:
        return ToolJob(call, tool, parse_approved_arguments(tool, request_state, call.edited_arguments))
    args = tool.parameters.parse(call.edited_arguments or call.arguments)
    if call.stage == "started" or is_continued:
        return ToolJob(call, tool, args)
    if run.state.detached_calls and _join_open_request(run, call, tool):
        return None
    if tool.needs_approval is not False and await _needs_approval(run, call, tool):
        _request_approval(run, call, tool, args)
        return None
    if call.retry_of and is_repeat_blocked(run.state, call) and not is_repeatable(tool):
        raise ToolError(prompts.REPEAT_OF_UNKNOWN)
    return ToolJob(call, tool, args)


async def _needs_approval(run: AgentRun, call: ToolCallState, tool: Tool) -> bool:
    """Only `False` from the function skips approval, so one that returns nothing fails closed."""
    condition = tool.needs_approval
    if not callable(condition):
        return bool(condition)
    await run.recorder.flush()
    ctx = run.build_context(is_writable=False, call=call)
    # The arguments are parsed again, so that the function cannot change those that will run.
    return await call_hook(condition, ctx, tool.parameters.parse(call.arguments)) is not False


def _request_approval(run: AgentRun, call: ToolCallState, tool: Tool, args: Arguments) -> None:
    message = f"{call.agent} wants to call {call.tool}.{prompts.RETRY_WARNING if call.retry_of else ''}"
    shown = tool.parameters.dump(args)
    open_request(
        run, call, tool.expires_in, kind="approval", args=shown, message=message, schema=tool.parameters.schema
    )


def _join_open_request(run: AgentRun, call: ToolCallState, tool: Tool) -> bool:
    """Let `call` wait on the request of an identical detached call, if there is one."""
    identity = tool.parameters.get_identity(call.arguments)
    for detached in run.state.detached_calls.values():
        other = detached.call
        if other.stage == "waiting" and identity in list_identities(tool, other) and _has_same_body(run, other, tool):
            run.add(e.RequestJoined, request_id=other.request_id or "", call_id=call.id)
            return True
    return False


def _has_same_body(run: AgentRun, other: ToolCallState, tool: Tool) -> bool:
    """Two agents may have different tools of one name."""
    owner = run.execution.registry.configs.get(other.agent)
    if owner is None:  # in a hand-written loop, only the stored schema is known
        return not find_schema_mismatch(run.config, run.state.requests[other.request_id or ""].request)
    other_tool = owner.tools.by_name.get(other.tool)
    return other_tool is not None and other_tool.execute == tool.execute
