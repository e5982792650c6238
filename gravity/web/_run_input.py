"""Reading an AG-UI run: new or edited messages, and answers. The journal is the history, so the rest is ignored."""

import re
from typing import Annotated, Any

from ag_ui import core as agui
from pydantic import BaseModel, FailFast, Field
from pydantic.alias_generators import to_camel
from starlette.exceptions import HTTPException

from gravity import Answer, Deny, Session, Team, events
from gravity.pauses import Decision
from gravity.transcript import GENERATED_ID_PREFIX, Message
from gravity.web._access import Caller
from gravity.web._client_tools import is_client_tool_request
from gravity.web._content import is_same_content, parse_content
from gravity.web._requests import parse_resume_entries
from gravity.web._supervisor import TurnInput
from gravity.web._thread import StoredThread

type _List[T] = Annotated[list[T], FailFast()]

_MAX_NEW_MESSAGES = 100
_MAX_RUN_ID_LENGTH = 1_000
_GENERATED_ID = re.compile(rf"{GENERATED_ID_PREFIX}([0-9]{{1,15}})")


class _ClientMessage(BaseModel, alias_generator=to_camel, populate_by_name=True):
    id: str
    role: str
    content: Any = None
    tool_call_id: str | None = None
    error: Any = None


class RunInput(BaseModel, alias_generator=to_camel, populate_by_name=True):
    """AG-UI's `RunAgentInput`, with validation that stops at a list's first error."""

    thread_id: str
    run_id: str = Field(max_length=_MAX_RUN_ID_LENGTH)
    messages: _List[_ClientMessage]
    tools: _List[agui.Tool] | None = None
    context: _List[agui.Context] | None = None
    resume: _List[agui.ResumeEntry] | None = None

    def index_tool_results(self) -> dict[str, _ClientMessage]:
        return {each.tool_call_id: each for each in self.messages if each.role == "tool" and each.tool_call_id}


async def read_turn_input(team: Team, session: Session, caller: Caller, run_input: RunInput) -> TurnInput:
    """Select and check what is to be stored. It raises before anything is."""
    client_messages = _list_unanswered_messages(run_input.messages)
    if await _is_plain_message(session, run_input, client_messages):
        return TurnInput([_parse_message(client_messages[0])], tag=run_input.run_id)

    thread = StoredThread(team, await session.events())
    answers = parse_resume_entries(team, run_input.resume or [], thread.events, caller)
    if client_messages:
        thread.check_not_withdrawn(client_messages[-1].id, run_input.run_id)
    known_messages = [_parse_message(each, thread) for each in client_messages if each.id in thread.messages]
    if edited := next(filter(thread.is_edited, known_messages), None):
        if any(not isinstance(answer, Deny) for answer in answers.values()):
            raise HTTPException(409, "The thread has a different message with that id, and an edit takes no answers.")
        index = [message.id for message in client_messages].index(edited.id)
        messages = _parse_messages(client_messages[index:], thread)
        return TurnInput(messages, tag=run_input.run_id, rewind=thread.plan_rewind(edited.id, caller))

    new_messages = _parse_messages(_drop_stored_messages(client_messages, thread), thread)
    answers |= _parse_tool_results(team, run_input, thread, caller, denies_missing=bool(new_messages))
    if not new_messages and not thread.events:
        raise HTTPException(422, "A new thread needs a user's message as its last message.")
    if new_messages or answers or run_input.resume or not client_messages:
        return TurnInput(new_messages, answers, tag=run_input.run_id)
    return await _read_repeat(team, session, caller, thread, known_messages[-1], run_input.run_id)


async def _read_repeat(
    team: Team, session: Session, caller: Caller, thread: StoredThread, message: Message, run_id: str
) -> TurnInput:
    """A run that ends with a stored message: a regenerate, or a retry."""
    stored = thread.messages[message.id]
    if is_same_content(message.content, stored.message.content):
        message = stored.message  # with the attachments that a snapshot replaced with placeholders
    if stored.user_event is None:
        return TurnInput()
    if stored.run_id != run_id and await _can_regenerate(team, session, stored.user_event):
        return TurnInput([message], tag=run_id, rewind=thread.plan_rewind(message.id, caller))
    if stored.user_event.message_id is None:
        return TurnInput()
    return TurnInput([message])  # the engine returns this message's own turn


async def _is_plain_message(session: Session, run_input: RunInput, client_messages: list[_ClientMessage]) -> bool:
    """Whether the run has one new message and nothing else. It reads only the events after the client's last reply."""
    if len(client_messages) != 1 or run_input.resume or client_messages[0].id.startswith(GENERATED_ID_PREFIX):
        return False
    reply_id = next((message.id for message in reversed(run_input.messages) if message.role == "assistant"), "")
    match = _GENERATED_ID.fullmatch(reply_id)
    for event in await session.events(int(match[1]) - 1 if match and int(match[1]) else 0):
        if isinstance(event, events.UserMessage) and event.message_id == client_messages[0].id:
            return False
        if isinstance(event, events.RequestOpened) and is_client_tool_request(event):
            return False
    return True


async def _can_regenerate(team: Team, session: Session, event: events.UserMessage) -> bool:
    """False where there is no reply to replace: the message was refused, or awaits the end of its turn or a person."""
    if event.refused:
        return False
    result = await team.peek(session, message_id=event.message_id)
    if event.same_turn and any(request.kind == "human" for request in result.pending):
        return False
    return result.status != "waiting" or bool(result.pending)


def _list_unanswered_messages(messages: list[_ClientMessage]) -> list[_ClientMessage]:
    """The user's messages after the last reply or tool result."""
    unanswered: list[_ClientMessage] = []
    for message in messages:
        if message.role == "user":
            unanswered.append(message)
        elif message.role in ("assistant", "tool"):
            unanswered.clear()
    return unanswered


def _drop_stored_messages(client_messages: list[_ClientMessage], thread: StoredThread) -> list[_ClientMessage]:
    """The messages after the last one that is stored."""
    new_messages: list[_ClientMessage] = []
    for message in client_messages:
        new_messages.append(message)
        if message.id in thread.messages:
            new_messages.clear()
    return new_messages


def _parse_messages(client_messages: list[_ClientMessage], thread: StoredThread) -> list[Message]:
    if len(client_messages) > _MAX_NEW_MESSAGES:
        raise HTTPException(413, f"A run may have at most {_MAX_NEW_MESSAGES} new messages.")
    if len({message.id for message in client_messages}) < len(client_messages):
        raise HTTPException(422, "Two new messages have the same id.")
    return [_parse_message(message, thread) for message in client_messages]


def _parse_message(message: _ClientMessage, thread: StoredThread | None = None) -> Message:
    if not message.id:
        raise HTTPException(422, "The message needs an id, which makes it safe to send again.")
    is_stored = thread is not None and message.id in thread.messages
    if message.id.startswith(GENERATED_ID_PREFIX) and not is_stored:
        raise HTTPException(422, f"Ids that start with {GENERATED_ID_PREFIX!r} are reserved for the server.")
    return Message(message.id, None, parse_content(message.content))


def _parse_tool_results(
    team: Team, run_input: RunInput, thread: StoredThread, caller: Caller, denies_missing: bool
) -> dict[str, Decision]:
    """The answers for the open calls of the client's own tools. All other tool messages are ignored.

    With `denies_missing`, a call without a result is closed, so that it does not block the user's next message.
    """
    results = run_input.index_tool_results()
    answers: dict[str, Decision] = {}
    for request in filter(is_client_tool_request, thread.list_open_requests()):
        result = results.get(request.call_id or "")
        if result is None:
            if denies_missing:
                answers[request.request_id] = Deny("The client sent no result.", caller.name)
        elif result.error:
            answers[request.request_id] = Deny(f"The client reported an error: {result.error}", caller.name)
        else:
            # The request has a schema, so the engine would refuse text that `redact` changes.
            text = team.redact_text(_parse_result_text(result.content))
            answers[request.request_id] = Answer(text, caller.name)
    return answers


def _parse_result_text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(
        isinstance(part, dict) and part.get("type") == "text" for part in content
    ):
        raise HTTPException(422, "The content of a tool's result must be text, or a list of text parts.")
    return Message("", None, parse_content(content)).text if content else ""
