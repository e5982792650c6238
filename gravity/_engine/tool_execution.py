"""Running the bodies of tools, and storing what they return."""

import copy
import functools
import inspect
import json
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.closing import (
    describe_exception,
    finish_call,
    generate_request_id,
    get_error_text,
    mark_outcome_unknown,
)
from gravity._engine.error_locations import find_error_location
from gravity._engine.handoff_records import build_handoff_record, build_parallel_record
from gravity._engine.middleware_chain import build_tool_chain
from gravity._engine.signals import match_signals
from gravity._handoffs.control import find_control_values
from gravity._handoffs.transfer import Transfer
from gravity._handoffs.values import Exit, Handoff, Named, Parallel
from gravity._journal import prompts
from gravity._journal.calls import ToolCallState
from gravity._runtime import portal
from gravity._runtime.tasks import run_concurrently
from gravity._runtime.threads import ThreadCall, get_thread_pool
from gravity._runtime.timeouts import Timeout
from gravity._validation.answers import UncheckableAnswerError
from gravity._validation.json_data import MAX_INPUT, MAX_VALUE, copy_json, to_json, to_seconds, truncate_text
from gravity._validation.results import ToolResult, read_result
from gravity.aliases import Json
from gravity.context import Context, has_read_idempotency_key
from gravity.errors import ConfigError, OutcomeUnknownError, ToolError
from gravity.middleware import Middleware, ToolInvocation
from gravity.pauses import Ask, Wait
from gravity.tools import Tool

logger = logging.getLogger("gravity")


class ToolTimeoutError(TimeoutError):
    """A tool's body exceeded its `timeout`."""


class ToolJob:
    """A call that may run, with its validated arguments."""

    _is_entered = False
    _thread_call: ThreadCall | None = None

    def __init__(self, call: ToolCallState, tool: Tool, args: dict[str, Any]) -> None:
        self.call = call
        self.tool = tool
        self.args = args

    def has_begun(self) -> bool:
        """Whether the body was entered. If not, it never will be."""
        if self._thread_call:
            self._is_entered = not self._thread_call.prevent_start()
            self._thread_call = None
        return self._is_entered

    async def invoke_through(self, middleware: Sequence[Middleware], ctx: Context) -> object:
        is_approved = self.call.request_id is not None

        async def invoke_innermost(invocation: ToolInvocation) -> object:
            if not is_approved:
                self.args = invocation.args
            elif invocation.args != self.args:
                logger.warning("Middleware cannot change the approved arguments of tool %r", self.tool.name)
            return await self.invoke(ctx)

        args = copy.deepcopy(dict(self.args)) if is_approved else self.args
        chain = build_tool_chain(middleware, ctx, invoke_innermost)
        return await chain(ToolInvocation(self.tool.name, args, self.call.id, self.tool))

    async def invoke(self, ctx: Context | None) -> object:
        if self.tool.instant:
            return self.tool.invoke(self.args, ctx)
        if self.tool.is_async:
            return await self._invoke_with_timeout(ctx)
        async with get_thread_pool().slots:  # the wait for a thread does not count toward the timeout
            return await self._invoke_with_timeout(ctx)

    async def _invoke_with_timeout(self, ctx: Context | None) -> object:
        with Timeout(self.tool.timeout):
            if self.tool.is_async:
                self._is_entered = True
                value = self.tool.invoke(self.args, ctx)
            else:
                self._thread_call = ThreadCall(functools.partial(self.tool.invoke, self.args, ctx))
                value = await self._thread_call.run()
            while type(value) is not str and inspect.isawaitable(value):
                value = await value
            return value
        raise ToolTimeoutError


async def execute_jobs(run: AgentRun, jobs: list[ToolJob]) -> None:
    """Run `jobs` at the same time, and store each result as it comes."""
    if len(jobs) == 1:
        await _execute_to_end_if_approved(run, jobs[0])
        return

    async def execute_and_store(job: ToolJob) -> None:
        await _execute_to_end_if_approved(run, job)
        await run.recorder.flush()

    if jobs:
        run.recorder.allow_concurrent_flushes()
        await run_concurrently(functools.partial(execute_and_store, job) for job in jobs)


async def _execute_to_end_if_approved(run: AgentRun, job: ToolJob) -> None:
    if job.call.request_id:  # a cancellation must not leave the outcome of an approved call in doubt
        await portal.run_shielded(lambda: _execute_job(run, job))
    else:
        await _execute_job(run, job)


async def _execute_job(run: AgentRun, job: ToolJob) -> None:
    call = job.call
    tool = job.tool
    middleware = run.middleware.tool
    ctx = run.build_context(call=call, in_tool=True) if tool.wants_context or middleware else None
    if middleware or not tool.instant:
        await run.recorder.flush(verify_lease=True)
        await run.execution.checkpoint_if_cancelled()
    try:
        value = await (job.invoke_through(middleware, ctx) if middleware and ctx else job.invoke(ctx))
        await _store_result(run, job, value, run.redact_updates(ctx.updates) if ctx and ctx.updates else None)
    except BaseException as error:
        if not (isinstance(error, Exception) or portal.is_stray_cancellation(error)):
            raise
        await _store_exception(run, job, error, ctx)
        if isinstance(error, UncheckableAnswerError):  # no model can correct it
            raise ConfigError(str(error)) from None
    run.recorder.writer.mark_outcome()


async def _store_exception(run: AgentRun, job: ToolJob, error: BaseException, ctx: Context | None) -> None:
    call = job.call
    if isinstance(error, ToolTimeoutError) and job.has_begun():
        mark_outcome_unknown(run, call, f"timed out after {job.tool.timeout:g} s,")
    elif isinstance(error, ToolTimeoutError):
        finish_call(run, call, "cancelled", prompts.CALL_NOT_STARTED)
    elif isinstance(error, OutcomeUnknownError):
        mark_outcome_unknown(run, call, f"failed ({truncate_text(get_error_text(run, error), 2000)})")
    else:
        await portal.reraise_cancellation(error)
        in_doubt = not isinstance(error, ToolError)
        used_key = in_doubt and ctx is not None and has_read_idempotency_key(ctx)
        location = find_error_location(error) if in_doubt else None
        result = describe_exception(run, error, call.tool)
        finish_call(run, call, "error", result, in_doubt=in_doubt, used_key=used_key, location=location)


async def _store_result(run: AgentRun, job: ToolJob, value: object, updates: list[dict[str, Json]] | None) -> None:
    call = job.call
    tool = job.tool
    if isinstance(value, (Named, Exit)):
        value = Handoff(value)
    if call.is_detached and isinstance(value, Handoff | Parallel):
        target = str(value.target) if isinstance(value, Handoff) else "several agents"
        finish_call(run, call, "ok", prompts.describe_rejected_handoff(target, prompts.MOVED_ON), updates=updates)
    elif isinstance(value, Handoff):
        handoff = tool.apply_defaults(value) if isinstance(tool, Transfer) else value
        record = await build_handoff_record(run, handoff, call.agent, isinstance(tool, Transfer) and tool.is_parallel)
        if run.redactor and "payload" in record and _is_written_by_model(run, tool):
            record["payload"] = copy_json(handoff.payload)
        finish_call(run, call, "ok", updates=updates, handoff=record)
    elif isinstance(value, Parallel):
        finish_call(run, call, "ok", updates=updates, handoff=await build_parallel_record(run, value, tool))
    elif isinstance(value, Ask):
        _open_question(run, job, value, updates)
    elif isinstance(value, Wait):
        _open_question(run, job, value, updates)
        match_signals(run, value.signal)
    elif value is None and tool.transfers:
        finish_call(run, call, "ok", prompts.NO_TRANSFER, updates=updates)
    elif type(value) is not str and (nested := find_control_values(value)):
        kind = type(nested[0]).__name__
        logger.error("Tool %r returned a %s inside a %s. Return it alone.", call.tool, kind, type(value).__name__)
        result = prompts.NESTED_CONTROL_VALUE.format(kind=kind, result=_read_redacted_result(run, value).text)
        finish_call(run, call, "error", result, updates=updates, in_doubt=True)
    else:
        text, attachments = _read_redacted_result(run, value)
        finish_call(run, call, "ok", text, images=attachments, updates=updates)


def _is_written_by_model(run: AgentRun, tool: Tool) -> bool:
    """Whether the payload of the handoff that `tool` returned holds only the model's arguments."""
    declared = tool.declared if isinstance(tool, Transfer) else None
    return declared is not None and declared.payload is None and not run.config.middleware.tool


def _read_redacted_result(run: AgentRun, value: object) -> ToolResult:
    if run.redactor is None:
        return read_result(value)
    result = read_result(value, MAX_INPUT)  # truncation comes last, since half of a match is no match
    text = truncate_text(run.redactor.redact_result(result.text), MAX_VALUE)
    return ToolResult(text, run.redactor.redact_content(result.attachments))


def _open_question(run: AgentRun, job: ToolJob, pause: Ask | Wait, updates: list[dict[str, Json]] | None) -> None:
    if isinstance(pause, Ask):
        continuation = run.redact(to_json(pause.continuation, "The continuation"))
        fields = {
            "kind": "ask",
            "message": truncate_text(run.redact(pause.message), MAX_VALUE),
            "continuation": continuation,
        }
    else:
        fields = {"kind": "signal", "signal": pause.signal, "message": f"{job.call.tool} waits for a signal."}
    expires_in = job.tool.expires_in if pause.expires_in is None else to_seconds(pause.expires_in, "expires_in")
    schema = run.redact(job.tool.build_answer_schema(pause))
    args = json.loads(job.call.edited_arguments or job.call.arguments)
    open_request(run, job.call, expires_in, schema, args=args, updates=updates, **fields)


def open_request(run: AgentRun, call: ToolCallState, expires_in: float | None, schema: Json, **fields: Any) -> None:
    run.add(
        e.RequestOpened,
        request_id=generate_request_id(),
        call_id=call.id,
        tool=call.tool,
        schema=copy_json(schema),
        expires_at=None if expires_in is None or expires_in == math.inf else time.time() + expires_in,
        **fields,
    )
