"""Requests of OpenAI's Responses API."""

from hashlib import sha256
lazy import mimetypes

from gravity.models._codecs.attachments import read_media
from gravity.models._codecs.chat_encoder import set_tools
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.layout import Segment, split_message
from gravity.models._codecs.prompt import Prompt

_ENCRYPTED_REASONING = "reasoning.encrypted_content"


def encode_request(
    model: str, prompt: Prompt, params: JsonObject, provider_tools: list[JsonObject], cache: bool
) -> JsonObject:
    request = prompt.request
    messages = prompt.messages
    body: JsonObject = {"model": model, "store": False}
    if messages[0]["role"] == "system":
        body["instructions"] = messages[0]["content"]
        messages = messages[1:]
    body["input"] = _encode_messages(messages)
    if prompt.dialect.sends_cache_options:
        if not cache:
            body["prompt_cache_options"] = {"mode": "explicit"}
        elif request.session_id:
            body["prompt_cache_key"] = sha256(request.session_id.encode(errors="replace")).hexdigest()[:32]
    body |= params
    included = body.get("include", [])
    if prompt.dialect.requests_reasoning and _ENCRYPTED_REASONING not in included:
        body["include"] = [*included, _ENCRYPTED_REASONING]
    set_tools(body, [_encode_tool(tool["function"]) for tool in request.tools] + provider_tools, request.is_first_call)
    if prompt.output is not None:
        text_format = {"type": "json_schema", "name": "output", "schema": prompt.output.schema, "strict": True}
        body["text"] = body.get("text", {}) | {"format": text_format}
    if prompt.is_streamed:
        body["stream"] = True
    else:
        body.pop("stream_options", None)
    return body


def _encode_tool(function: JsonObject) -> JsonObject:
    # Without `strict`, the server would make every optional parameter required.
    return {"type": "function", "strict": False, "parameters": None, **function}


def _encode_messages(messages: list[JsonObject]) -> list[JsonObject]:
    items = []
    for message in messages:
        role = message["role"]
        if role == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
        elif role == "assistant":
            items += _encode_reply(message)
        elif type(message["content"]) is str:
            items.append(message)
        else:
            items.append({"role": role, "content": [_encode_part(part) for part in message["content"]]})
    return items


def _encode_reply(message: JsonObject) -> list[JsonObject]:
    # `reasoning_items` were stored by a chat-completions route.
    items = [{"type": "reasoning", "summary": []} | item for item in message.get("reasoning_items", ())]
    items += [_encode_segment(segment) for segment in split_message(message) if segment.text != ""]
    while items and items[-1].get("type") == "reasoning":  # refused without the item that followed it
        items.pop()
    return items


def _encode_segment(segment: Segment) -> JsonObject:
    if segment.call is not None:
        return {"type": "function_call", "call_id": segment.call["id"], **segment.call["function"], **segment.item}
    if segment.text is None:
        return segment.item
    if "id" not in segment.item:
        return {"type": "message", "role": "assistant", "content": segment.text, **segment.item}
    content = [{"type": "output_text", "text": segment.text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **segment.item}


def _encode_part(part: JsonObject) -> JsonObject:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    media = read_media(part)
    assert media is not None
    if part["type"] == "image_url" or (media.mime_type or "").startswith("image/"):
        detail = part[part["type"]].get("detail") or "auto"
        if media.file_id is not None:
            return {"type": "input_image", "file_id": media.file_id, "detail": detail}
        url = media.get_data_url() if media.is_inline else media.location
        return {"type": "input_image", "image_url": url, "detail": detail}
    if media.file_id is not None:
        return {"type": "input_file", "file_id": media.file_id}
    if not media.is_inline:
        return {"type": "input_file", "file_url": media.location}
    filename = media.filename or f"file{mimetypes.guess_extension(media.mime_type or '') or ''}"
    return {"type": "input_file", "filename": filename, "file_data": media.get_data_url()}
