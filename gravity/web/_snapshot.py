"""A whole thread as one AG-UI event."""

import json
from collections.abc import Sequence

from ag_ui import core as agui

from gravity import Event, Team, events
from gravity.transcript import GENERATED_ID_PREFIX, Message, extract_messages, select_transcript_events
from gravity.web._client_tools import is_client_tool_request
from gravity.web._content import convert_content


def build_snapshot(team: Team, stored_events: Sequence[Event]) -> agui.MessagesSnapshotEvent:
    """The transcript, and the calls of the client's own tools, which a client may render as part of the thread."""
    messages: list[agui.Message] = []
    client_call_ids = set()
    for event in select_transcript_events(stored_events):
        message_id = f"{GENERATED_ID_PREFIX}{event.seq}"
        match event:
            case events.RequestOpened(call_id=str(call_id), tool=str(tool)) if is_client_tool_request(event):
                client_call_ids.add(call_id)
                call = agui.ToolCall(
                    id=call_id, function=agui.FunctionCall(name=tool, arguments=json.dumps(event.args))
                )
                messages.append(agui.AssistantMessage(id=message_id, name=event.agent, tool_calls=[call]))
            case events.ToolFinished() if event.call_id in client_call_ids:
                messages.append(agui.ToolMessage(id=message_id, tool_call_id=event.call_id, content=event.result))
            case _:
                messages += map(_convert_message, extract_messages(team, event))
    return agui.MessagesSnapshotEvent(messages=messages)


def _convert_message(message: Message) -> agui.UserMessage | agui.AssistantMessage:
    if message.agent is not None:
        return agui.AssistantMessage(id=message.id, name=message.agent, content=message.text)
    return agui.UserMessage(id=message.id, content=convert_content(message.content))
