"""Reads the input of a call: one user message, or a conversation to import."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gravity._validation.arguments import read_arguments
from gravity._validation.content import get_text, normalize_content, read_content
from gravity._validation.json_data import MAX_CONTAINERS, MAX_INPUT, dump_json, to_json
from gravity.aliases import Json
from gravity.errors import ConfigError, LimitError, ToolError

_ROLES = ("user", "assistant", "tool", "system", "developer")
_MESSAGE_OVERHEAD = 30
"""Characters of JSON around the content of a message."""
_UNSUPPORTED_KEYS = (
    "attachments", "audio", "experimental_attachments", "files", "functionCall", "function_call", "images",
    "toolCalls", "toolInvocations", "tool_results",
)  # fmt: skip
"""Where other formats keep a part of the conversation."""
_CONTENT_KEYS = ("content", "parts", "refusal")
_TEXT_KEYS = ("text", "message", "body")
_METADATA_KEYS = frozenset(
    {"role", "id", "type", "name", "status", "index", "metadata", "created_at", "createdAt", "timestamp"}
    | {"tool_call_id", "tool_calls", "refusal", "reasoning", "reasoning_content", "thinking_blocks"}
)


class UserInput(NamedTuple):
    """The `content` of a user message, or the `messages` of a conversation to import."""

    content: Json = None
    messages: list[Json] | None = None


def read_input(input: object) -> UserInput:
    """Checked copies of what a caller gave as input. Whatever cannot be kept is refused, with its index."""
    if isinstance(input, str):
        return UserInput(to_json(str.__str__(input), "The message", limit=MAX_INPUT))
    items = [input] if isinstance(input, dict) else input
    if not isinstance(items, list | tuple) or not items:
        given = "an empty list" if isinstance(items, list | tuple) else type(input).__name__
        raise ConfigError(
            f"The input must be text, a list of content parts, or a list of messages; got {given}. "
            "To carry on without input, call resume()."
        )
    if len(items) > MAX_CONTAINERS:
        raise LimitError(f"The input has more than {MAX_CONTAINERS:,} messages or content parts.")
    if hasattr(items[0], "role") or any(isinstance(item, dict) and "role" in item for item in items):
        return UserInput(messages=_read_messages(items))
    return UserInput(read_content(items))


def _read_messages(items: Sequence[Any]) -> list[Json]:
    messages = []
    size = 0
    container_count = 0
    for index, item in enumerate(items):
        if _is_plain_message(item):
            message = {"role": item["role"], "content": item["content"]}
            size += len(item["content"]) + _MESSAGE_OVERHEAD
        else:
            what = f"Message {index} of the input"
            message = _read_message(to_json(item, what, limit=MAX_INPUT), what)
            size += len(dump_json(message))
            container_count += len(message.get("tool_calls", ()))
            if isinstance(message["content"], list):
                container_count += len(message["content"])
        container_count += 1
        if size > MAX_INPUT:
            raise LimitError(f"The input is larger than {MAX_INPUT:,} characters. Import fewer messages.")
        if container_count > MAX_CONTAINERS:
            raise LimitError(f"The input has more than {MAX_CONTAINERS:,} messages, content parts and tool calls.")
        messages.append(message)
    return messages


def _is_plain_message(item: object) -> bool:
    if type(item) is not dict or len(item) != 2:
        return False
    return type(item.get("content")) is str and item.get("role") in ("user", "assistant")


def _read_message(message: Json, what: str) -> Json:
    role = message.get("role") if isinstance(message, dict) else None
    role = "assistant" if role == "model" else role
    if role not in _ROLES:
        raise ConfigError(f"{what} needs a role, one of: {', '.join(_ROLES)}.")
    if message.keys() != {"role", "content"}:
        _check_keys(message, role, what)
    content = _read_message_content(message, what)
    if role != "user" and isinstance(content, list):
        if any(part["type"] != "text" for part in content):
            raise ConfigError(f"{what} has an attachment, which only a user message can have. Move it to one.")
        content = get_text(content)
    result = {"role": role, "content": content}
    if role == "tool":
        result["tool_call_id"] = str(message.get("tool_call_id"))
    if message.get("tool_calls"):
        try:
            result["tool_calls"] = [_read_call(call) for call in message["tool_calls"]]
        except KeyError, TypeError, AttributeError:
            raise ConfigError(f"{what} has a tool call without a function that has a name.") from None
    return result


def _check_keys(message: dict[str, Json], role: str, what: str) -> None:
    unsupported = [key for key in _UNSUPPORTED_KEYS if message.get(key)]
    if role != "assistant" and message.get("tool_calls"):
        unsupported.append("tool_calls")
    unsupported += [key for key in _TEXT_KEYS if message.get(key) and message[key] != message.get("content")]
    if not any(message.get(key) for key in (*_CONTENT_KEYS, "tool_calls")):
        unsupported += [key for key, value in message.items() if value and key not in _METADATA_KEYS]
    if unsupported:
        raise ConfigError(
            f"{what} has {unsupported[0]!r:.100}, which a chat-completions {role} message does not have, and which "
            "would be lost. Convert it to content or tool_calls."
        )


def _read_message_content(message: dict[str, Json], what: str) -> Json:
    """All that is in `content`, `parts` and `refusal`. Some formats repeat the text of `parts` in `content`."""
    sources = [normalize_content(message[key], what) for key in _CONTENT_KEYS if message.get(key) not in (None, "", [])]
    if len(sources) < 2:
        return sources[0] if sources else ""
    part_lists = [read_content([source]) if isinstance(source, str) else source for source in sources]
    texts = ["".join(get_text(parts).split()) for parts in part_lists]
    if isinstance(sources[0], str) and texts[0] == texts[1]:
        del part_lists[0]
    return [part for parts in part_lists for part in parts]


def _read_call(call: Json) -> Json:
    given = call["function"].get("arguments")
    text = given if isinstance(given, str) else dump_json(given or {})
    try:
        arguments = read_arguments(text)
    except ToolError:
        arguments = dump_json({"unparsed": text})
    return {"id": str(call.get("id")), "tool": str(call["function"]["name"]), "arguments": arguments}
