"""Messages and values as span attributes of a bounded size."""

import json

from gravity.aliases import Json
from gravity.toolkit import truncate_text

_MAX_TEXT_LENGTH = 16_000
_MAX_MESSAGES = 50


def dump_text(value: Json) -> str:
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return truncate_text(value, _MAX_TEXT_LENGTH)


def dump_messages(messages: list[Json], **extra_fields: str) -> str:
    """The first and the latest chat-completions messages, as JSON in the format of the conventions."""
    if len(messages) > _MAX_MESSAGES:
        messages = [messages[0], *messages[1 - _MAX_MESSAGES :]]
    converted = [{"role": message["role"], "parts": _convert_parts(message), **extra_fields} for message in messages]
    return json.dumps(converted, ensure_ascii=False)


def _convert_parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    if message["role"] == "tool":
        response = dump_text(content or "")
        return [{"type": "tool_call_response", "id": message.get("tool_call_id"), "response": response}]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    parts = []
    for part in content:
        if part["type"] == "text":
            parts.append({"type": "text", "content": dump_text(part["text"])})
        else:
            parts.append({"type": part["type"]})
    for call in message.get("tool_calls", ()):
        # A request has calls in the chat-completions format, and an event in Gravity's.
        function = call.get("function") or {"name": call["tool"], "arguments": call["arguments"]}
        arguments = dump_text(function["arguments"])
        parts.append({"type": "tool_call", "id": call["id"], "name": function["name"], "arguments": arguments})
    return parts
