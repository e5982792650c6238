"""Whether an answer may be stored, and whether this code can still act on a request."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from gravity._engine.commands import InputCommand
from gravity._engine.queued_commands import QueuedAnswers, add_command
from gravity._engine.registry import AgentConfig, AgentRegistry
from gravity._journal import prompts
from gravity._journal.calls import ToolCallState
from gravity._journal.state import RequestState, SessionState, is_expired
from gravity._validation.answers import AnswerTypes
from gravity._validation.arguments import read_arguments
from gravity._validation.json_data import dump_json, to_json
from gravity._validation.json_schema import find_violation
from gravity._validation.redaction import Redactor
from gravity._validation.suggestions import suggest_name
from gravity.aliases import Json
from gravity.errors import AlreadyResolvedError, ConfigError, InvalidAnswerError, LimitError, ToolError
from gravity.events import Outcome
from gravity.limits import dump_limits
from gravity.pauses import Answer, Approve, Decision, Deny, Request
from gravity.tools import Tool

_ACCEPTED_ANSWERS = {
    "approval": "Approve() with args as a mapping, or Deny() with a reason as text",
    "ask": "Answer(value), or Deny() with a reason as text",
    "human": "no answer: use Team.transfer",
    "signal": "no answer: use Team.send_signal",
}


class CheckedAnswer(NamedTuple):
    """An answer that may be stored. `value` is as in `RequestResolved`."""

    request_state: RequestState
    outcome: Outcome
    by: str | None
    value: Json

    @property
    def runs_call(self) -> bool:
        call = self.request_state.call
        has_continuation = call is not None and call.continuation is not None
        return self.outcome == "approved" or (self.outcome == "answered" and has_continuation)


class ToolChangedError(ToolError):
    """The tool can no longer run with the arguments that the approver was shown."""


def check_answers(registry: AgentRegistry, state: SessionState, answers: Mapping[str, Decision]) -> list[CheckedAnswer]:
    """Check all `answers` first, so that all are stored or none."""
    if not isinstance(answers, Mapping):
        raise InvalidAnswerError(f"answers must map request ids to answers; got a {type(answers).__name__}.")
    checked: dict[str, CheckedAnswer] = {}
    for request_id, decision in answers.items():
        request_state = state.requests.get(request_id.strip()) if isinstance(request_id, str) else None
        if request_state is None or request_state.request.id in checked:
            raise InvalidAnswerError(
                f"Session {state.session_id!r} has no request {request_id!r:.100} to answer. Use an id from pending()."
            )
        _check_open(request_state)
        answer = _read_decision(request_state, decision)
        if registry.redactor:
            answer = _redact_answer(registry.redactor, answer)
        checked[request_state.request.id] = _check_value(registry, state, answer)
    return list(checked.values())


def check_human_request(state: SessionState, request_id: str | None) -> None:
    """Raise unless `request_id` is None, or the request by which a person holds the session now."""
    if request_id is None or request_id == state.root.human_request_id:
        return
    if request_id in state.requests:
        _check_open(state.requests[request_id])
    raise InvalidAnswerError(f"No person holds session {state.session_id!r} by request {request_id!r:.100}.")


def _check_open(request_state: RequestState) -> None:
    outcome = request_state.outcome
    if outcome is None and is_expired(request_state.request, time.time()):
        outcome = "expired"
    if outcome:
        raise _build_resolved_error(request_state.request.id, outcome, request_state.by)


def _build_resolved_error(request_id: str, outcome: Outcome, by: str | None) -> AlreadyResolvedError:
    author = f" by {by!r}" if by else ""
    message = f"Request {request_id} was already {outcome}{author}, so this answer changed nothing."
    return AlreadyResolvedError(message, outcome, by)


async def queue_answers(
    registry: AgentRegistry, command: InputCommand, checked: list[CheckedAnswer]
) -> tuple[int, QueuedAnswers]:
    """Add the answers to the mailbox, which takes one answer for each request. The first stored wins."""
    limits = command.options.limits
    queued = QueuedAnswers(
        entry=registry.entry,
        answers=[
            {"request_id": each.request_state.request.id, "outcome": each.outcome, "by": each.by, "value": each.value}
            for each in checked
        ],
        state=command.options.state,
        limits=dump_limits(limits) if limits else None,
    )
    position, stored = await add_command(command.session, queued)
    if stored is not queued:
        assert isinstance(stored, QueuedAnswers)
        request_ids = {answer["request_id"] for answer in queued.answers}
        winner = next(answer for answer in stored.answers if answer["request_id"] in request_ids)
        raise _build_resolved_error(winner["request_id"], winner["outcome"], winner["by"])
    return position, queued


def check_won(state: SessionState, queued: QueuedAnswers) -> None:
    """Raise if another answer went through the mailbox between the check of `queued` and its addition."""
    for answer in queued.answers:
        request_state = state.requests[answer["request_id"]]
        if request_state.outcome and request_state.command_id != queued.id:
            raise _build_resolved_error(answer["request_id"], request_state.outcome, request_state.by)


def _read_decision(request_state: RequestState, decision: Decision) -> CheckedAnswer:
    request = request_state.request
    outcome: Outcome
    given: object
    match decision, request.kind:
        case Approve(args=Mapping() | None), "approval":
            outcome = "approved"
            given = decision.args
        case Answer(), "ask":
            outcome = "answered"
            given = decision.value
        case Deny(reason=str() | None), "approval" | "ask":
            outcome = "denied"
            given = decision.reason
        case _:
            raise InvalidAnswerError(
                f"Request {request.id} is of kind {request.kind!r} and takes {_ACCEPTED_ANSWERS[request.kind]}. "
                f"It cannot take this {type(decision).__name__}, and is still open."
            )
    try:
        value = to_json(given, "The answer")
        by = None if decision.by is None else to_json(str(decision.by), "by")
    except (ConfigError, LimitError) as error:
        raise InvalidAnswerError(f"{error} Request {request.id} is still open.") from None
    return CheckedAnswer(request_state, outcome, by, value)


def _redact_answer(redactor: Redactor, answer: CheckedAnswer) -> CheckedAnswer:
    """Free text is redacted. Data that code acts on is refused instead, since it would act on a placeholder."""
    request = answer.request_state.request
    redacted = redactor.redact_value(answer.value)
    is_typed = answer.outcome == "approved" or (answer.outcome == "answered" and bool(request.schema))
    if is_typed and redacted != answer.value:
        raise InvalidAnswerError(
            "The answer holds text that redact= would change, so it cannot be stored. "
            f"Request {request.id} is still open."
        )
    return answer._replace(value=redacted)


def _check_value(registry: AgentRegistry, state: SessionState, answer: CheckedAnswer) -> CheckedAnswer:
    request = answer.request_state.request
    call = answer.request_state.call
    assert call is not None
    config = registry.configs.get(call.agent)
    if config is None and not _may_answer_for(registry, state, call, answer.runs_call):
        raise registry.build_unknown_agent_error(call.agent)
    try:
        if answer.outcome == "approved":
            _check_approval(config, answer)
        elif answer.outcome == "answered":
            return answer._replace(value=validate_answer(registry, answer.request_state, answer.value))
    except ToolChangedError as error:
        raise ConfigError(f"Request {request.id} cannot be approved, and is still open: {error}") from None
    except ToolError as error:
        raise InvalidAnswerError(
            f"The answer does not fit request {request.id}, which is still open. {error}"
        ) from None
    return answer


def validate_answer(registry: AgentRegistry, request_state: RequestState, value: Json) -> Json:
    """The validated answer to a question, or data of a signal. `ToolError` says why `value` does not fit."""
    request = request_state.request
    config = registry.configs.get(request.agent)
    tool = config.tools.by_name.get(request.tool or "") if config else None
    return tool.validate_answer(request.schema, value) if tool else AnswerTypes().validate(request.schema, value)


def _may_answer_for(registry: AgentRegistry, state: SessionState, call: ToolCallState, runs_call: bool) -> bool:
    """Whether an answer can be stored for the call of an agent that `registry` lacks."""
    if call.is_detached and not runs_call:
        return True
    # A single agent may pass on an answer for the agent that it waits on, or that held the session before it.
    branch = state.root
    involved = [branch.active_agent] if call.is_detached else state.list_waiting_senders()
    return not registry.is_team and registry.entry in involved


def _check_approval(config: AgentConfig | None, answer: CheckedAnswer) -> None:
    request = answer.request_state.request
    edited_arguments = None if answer.value is None else dump_json(answer.value)
    if config is None:
        if edited_arguments and (violation := find_violation(request.schema or {}, answer.value)):
            raise ToolError(violation)
        return
    if mismatch := find_schema_mismatch(config, request):
        raise ToolChangedError(mismatch)
    parse_approved_arguments(config.tools.by_name[request.tool or ""], answer.request_state, edited_arguments)


def parse_approved_arguments(tool: Tool, request_state: RequestState, edited_arguments: str | None) -> dict[str, Any]:
    """The arguments with which an approved call runs: the approver's own, or exactly those that were shown."""
    call = request_state.call
    shown = request_state.request.args
    assert call is not None
    if edited_arguments and edited_arguments != dump_json(shown):
        return tool.parameters.parse(read_arguments(edited_arguments))
    if not request_state.has_validated_args:
        return tool.parameters.parse(call.arguments)
    args = tool.parameters.restore(call.arguments, shown or {})
    if args is None:
        raise ToolChangedError(prompts.TOOL_CHANGED)
    return args


def find_schema_mismatch(config: AgentConfig, request: Request) -> str | None:
    """Why the agent could not run an approved call as it was requested, or None."""
    name = request.tool or ""
    tool = config.tools.by_name.get(name)
    if tool is None:
        suggestion = suggest_name(name, config.tools.by_name)
        return f"{config.name!r} has no tool {name!r} any more.{suggestion} Restore it, or deny the request."
    if not tool.parameters.matches_schema(request.schema):
        return f"the schema of tool {name!r} has changed since the request. Restore it, or deny the request."
    return None
