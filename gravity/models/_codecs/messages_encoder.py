"""Requests of Anthropic's Messages API."""

import base64

from gravity.models._codecs.attachments import Media, read_media
from gravity.models._codecs.chat_encoder import find_chain_start
from gravity.models._codecs.json_text import JsonObject, parse_arguments
from gravity.models._codecs.layout import Segment, split_message
from gravity.models._codecs.prompt import Prompt
from gravity.models._codecs.replay import THINKING_TYPES

DEFAULT_MAX_TOKENS = 64_000
MAX_UNSTREAMED_TOKENS = 21_000
"""The API requires a stream for a reply that may be longer."""

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def encode_request(
    model: str, prompt: Prompt, params: JsonObject, provider_tools: list[JsonObject], cache: bool
) -> JsonObject:
    messages = prompt.messages
    body: JsonObject = {"model": model, "max_tokens": prompt.dialect.max_output_tokens or DEFAULT_MAX_TOKENS, **params}
    if messages[0]["role"] == "system":
        body["system"] = [{"type": "text", "text": messages[0]["content"]}]
        messages = messages[1:]
    body["messages"] = _encode_messages(messages)
    if tools := [_encode_tool(tool["function"]) for tool in prompt.request.tools] + provider_tools:
        body["tools"] = tools
        if not prompt.request.is_first_call and "tool_choice" in body:
            body["tool_choice"] = _relax_tool_choice(body["tool_choice"])
    else:
        body.pop("tool_choice", None)
    if cache and prompt.dialect.sends_cache_options:
        _add_cache_markers(body)
    if prompt.output is not None:
        output_format = {"type": "json_schema", "schema": prompt.output.schema}
        body["output_config"] = body.get("output_config", {}) | {"format": output_format}
    if "thinking" in body and body["thinking"].get("type") == "enabled" and _began_without_thinking(messages):
        del body["thinking"]  # Claude refuses to start thinking with a budget in the middle of a chain of calls
    if prompt.is_streamed or body["max_tokens"] > MAX_UNSTREAMED_TOKENS:
        body["stream"] = True
    return body


def can_encode(media: Media) -> bool:
    """The API reads four image formats, PDFs and plain text."""
    if media.mime_type is None or media.mime_type in (*_IMAGE_TYPES, "application/pdf"):
        return True
    if not media.is_inline:
        return not media.mime_type.startswith(("audio/", "video/"))
    return _decode_text(media) is not None


def _encode_tool(function: JsonObject) -> JsonObject:
    tool = {"name": function["name"], "input_schema": function.get("parameters") or {"type": "object"}}
    if function.get("description"):
        tool["description"] = function["description"]
    return tool


def _relax_tool_choice(choice: JsonObject) -> JsonObject:
    if choice.get("type") not in ("any", "tool"):
        return choice
    return {key: value for key, value in choice.items() if key != "name"} | {"type": "auto"}


def _add_cache_markers(body: JsonObject) -> None:
    """The top-level marker follows the conversation. The one before the messages lets sessions share that prefix."""
    marker = body.setdefault("cache_control", {"type": "ephemeral"})
    if shared_prefix := body.get("system") or body.get("tools"):
        shared_prefix[-1] = {"cache_control": marker} | shared_prefix[-1]


def _began_without_thinking(messages: list[JsonObject]) -> bool:
    first_reply = find_chain_start(messages)
    return first_reply is not None and _encode_reply(first_reply)[0]["type"] not in THINKING_TYPES


def _encode_messages(messages: list[JsonObject]) -> list[JsonObject]:
    encoded: list[JsonObject] = []
    previous_role = None
    for message in messages:
        role = message["role"]
        if role == "tool":
            if previous_role != "tool":
                encoded.append({"role": "user", "content": []})
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            encoded[-1]["content"].append(result)
        elif len(message) == 2 and type(message["content"]) is str:
            encoded.append(message)
        elif role == "assistant":
            encoded.append({"role": role, "content": _encode_reply(message)})
        else:
            encoded.append({"role": role, "content": [_encode_part(part) for part in message["content"]]})
        previous_role = role
    return encoded


def _encode_reply(message: JsonObject) -> list[JsonObject]:
    segments = _split_chat_message(message) if "thinking_blocks" in message else split_message(message)
    blocks = []
    for segment in segments:
        if segment.call is not None:
            function = segment.call["function"]
            arguments = parse_arguments(function["arguments"])
            call = {"type": "tool_use", "id": segment.call["id"], "name": function["name"], "input": arguments}
            blocks.append(call | segment.item)
        elif segment.text is None:
            blocks.append(segment.item)
        elif segment.text.strip():
            blocks.append({"type": "text", "text": segment.text, **segment.item})
    return blocks


def _split_chat_message(message: JsonObject) -> list[Segment]:
    """The segments of a reply that litellm received. It marks where each thinking block stood."""
    text = message.get("content") or ""
    calls = [Segment({}, call=call) for call in reversed(message.get("tool_calls") or ())]
    segments: list[Segment] = []
    offset = 0
    for block in message["thinking_blocks"]:
        if block.get("text_offset", 0) > offset:
            segments.append(Segment({}, text[offset : block["text_offset"]]))
            offset = block["text_offset"]
        while calls and segments and len(segments) < block.get("index", 0):
            segments.append(calls.pop())
        if block.get("type") == "redacted_thinking":
            segments.append(Segment({"type": "redacted_thinking", "data": block.get("data", "")}))
        elif block.get("signature"):
            thinking = {"type": "thinking", "thinking": block.get("thinking", ""), "signature": block["signature"]}
            segments.append(Segment(thinking))
    return [*segments, Segment({}, text[offset:]), *reversed(calls)]


def _encode_part(part: JsonObject) -> JsonObject:
    if part["type"] == "text":
        return part
    media = read_media(part)
    assert media is not None
    if media.file_id is not None:
        source = {"type": "file", "file_id": media.file_id}
    elif not media.is_inline:
        source = {"type": "url", "url": media.location}
    elif (text := _decode_text(media)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text}
    else:
        source = {"type": "base64", "media_type": media.mime_type or "", "data": media.get_data()}
    is_image = media.mime_type in _IMAGE_TYPES if media.is_inline or part["type"] == "file" else True
    if is_image:
        return {"type": "image", "source": source}
    document = {"type": "document", "source": source}
    return document | {"title": media.filename} if media.filename else document


def _decode_text(media: Media) -> str | None:
    if not (media.mime_type or "").startswith(("text/", "application/json", "application/xml")):
        return None
    try:
        return base64.b64decode(media.get_data()).decode()
    except ValueError:
        return None
