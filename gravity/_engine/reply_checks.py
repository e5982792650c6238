"""What a model's reply amounts to: calls, an answer, a mistake to send back, or a refusal."""

from dataclasses import dataclass

from gravity._engine.agent_run import AgentRun
from gravity._engine.registry import ToolSet
from gravity._engine.repeated_calls import MAX_IDENTICAL_CALLS, RepeatFinder
from gravity._handoffs.transfer import Transfer
from gravity._handoffs.values import Exit
from gravity._journal import prompts
from gravity._validation.arguments import read_arguments
from gravity._validation.json_data import MAX_INPUT
from gravity._validation.text_calls import is_tool_call_text
from gravity.aliases import Json
from gravity.errors import ToolError
from gravity.events import CallRecord
from gravity.models.base import Reply, ToolCall
from gravity.tools import Tool

MAX_CALLS = 1_000
"""The tool calls in one reply."""


@dataclass(slots=True)
class Calls:
    records: list[CallRecord]


@dataclass(slots=True)
class FinalAnswer:
    """`output` is what the answer guards get. `parsed` is as in `ModelFinished`."""

    output: object
    parsed: list[Json] | None = None


@dataclass(slots=True)
class Mistake:
    """`correction` goes to the model, and `reason` into the error if the model keeps making mistakes."""

    correction: str
    reason: str


@dataclass(slots=True)
class Refusal:
    reason: str


def classify_reply(run: AgentRun, reply: Reply, tools: ToolSet) -> Calls | FinalAnswer | Mistake | Refusal:
    config = run.config
    if reply.finish == "refused":
        return Refusal("refused to reply, or was filtered")
    if len(reply.calls) > MAX_CALLS or len(reply.text) > MAX_INPUT:
        return Refusal("sent a reply too large to be real")
    if reply.calls:
        return Calls(_build_call_records(run, reply, tools))
    if reply.finish == "length":
        return Mistake(prompts.CUT_OFF_REPLY, "the last was cut off by the output limit")
    if not reply.text or reply.text.isspace():
        return Mistake(prompts.EMPTY_REPLY, "the last was empty")
    if config.must_hand_off and run.branch.trail.returned_to != run.name:
        transfers = [name for name, tool in tools.by_name.items() if tool.transfers] or list(tools.by_name)
        return Mistake(prompts.describe_required_handoff(transfers), "it answered in text, but must_hand_off is set")
    if tools.specs and is_tool_call_text(reply.text, tools.by_name):
        return Mistake(prompts.CALL_AS_TEXT, "the last wrote a tool call as text")
    if config.output is None:
        return FinalAnswer(reply.text)
    try:
        parsed = config.output.parse(reply.text)
    except ToolError as error:
        return Mistake(prompts.describe_invalid_output(str(error)), "the last did not fit the output type")
    return FinalAnswer(parsed.value, [parsed.data])


def _build_call_records(run: AgentRun, reply: Reply, tools: ToolSet) -> list[CallRecord]:
    records: list[CallRecord] = []
    may_repeat = run.state.unknown_calls or len(run.replies) >= MAX_IDENTICAL_CALLS
    repeats = RepeatFinder(run) if may_repeat else None
    for number, call in enumerate(reply.calls, run.state.call_count + 1):
        tool = tools.by_name.get(call.name)
        record = _read_call(call, number)
        if reply.finish == "length":
            record["error"] = prompts.CUT_OFF_CALL
        elif tool is None:
            record["error"] = prompts.describe_unknown_tool(record["tool"], list(tools.by_name))
        elif "error" not in record:
            _check_call(run, reply, tool, record, repeats)
        if tool and tool.transfers:
            record["transfer"] = True
        records.append(record)
    return records


def _read_call(call: ToolCall, number: int) -> CallRecord:
    # Nine letters and digits make an id that every provider takes.
    record: CallRecord = {"id": f"c{number:08d}", "tool": call.name[:200], "arguments": "{}"}
    try:
        record["arguments"] = read_arguments(call.arguments)
    except ToolError as error:
        record["error"] = str(error)
    return record


def _check_call(run: AgentRun, reply: Reply, tool: Tool, record: CallRecord, repeats: RepeatFinder | None) -> None:
    if repeats and (attempt := repeats.take_unknown_attempt(tool, record["arguments"])):
        record["retry_of"] = attempt.idempotency_key
    if repeats and repeats.is_stuck(tool, record["arguments"]):
        record["error"] = prompts.REPEATED_CALL
    elif run.config.answer_guards and reply.text.strip() and _exits_without_payload(tool):
        # A guarded agent's text beside a call is not stored, and here it is the answer.
        record["error"] = prompts.TEXT_BESIDE_EXIT


def _exits_without_payload(tool: Tool) -> bool:
    declared = tool.declared if isinstance(tool, Transfer) else None
    return declared is not None and isinstance(declared.target, Exit) and declared.payload is None
