"""Requests of Gemini's generateContent API."""

import base64
import re

from gravity.aliases import Json
from gravity.models._codecs.attachments import read_media
from gravity.models._codecs.chat_encoder import STAND_IN_SIGNATURE
from gravity.models._codecs.json_text import JsonObject, parse_arguments
from gravity.models._codecs.layout import split_message
from gravity.models._codecs.prompt import Prompt
from gravity.models._codecs.replay import SIGNATURE_SEPARATOR

_ENCODED_STAND_IN = base64.b64encode(STAND_IN_SIGNATURE.encode()).decode()
_MERGED_SECTIONS = ("generationConfig", "thinkingConfig", "toolConfig", "functionCallingConfig")


def convert_to_camel_case(params: JsonObject) -> JsonObject:
    """Convert the sections that Gravity adds to: the API takes either spelling of a member, but not both at once."""
    converted = {}
    for name, value in params.items():
        name = re.sub("_([a-z])", lambda match: match[1].upper(), name)
        converted[name] = convert_to_camel_case(value) if name in _MERGED_SECTIONS and type(value) is dict else value
    return converted


def encode_tool_name(name: str) -> str:
    """A name must start with a letter or an underscore. No tool of Gravity's has a colon, so this cannot collide."""
    return name if name[:1].isalpha() or name.startswith("_") else f"_:{name}"


def decode_tool_name(name: str) -> str:
    return name.removeprefix("_:")


def encode_request(prompt: Prompt, params: JsonObject, provider_tools: list[JsonObject], cache: bool) -> JsonObject:
    messages = prompt.messages
    body = dict(params)
    if messages[0]["role"] == "system":
        body["systemInstruction"] = {"parts": [{"text": messages[0]["content"]}]}
        messages = messages[1:]
    body["contents"] = _encode_messages(messages)
    _set_tools(body, prompt, provider_tools)
    config = dict(body.get("generationConfig", ()))
    if prompt.output is not None:
        config |= {"responseMimeType": "application/json", "responseJsonSchema": prompt.output.schema}
    if prompt.request.on_reasoning is not None and prompt.dialect.requests_reasoning:
        config["thinkingConfig"] = {"includeThoughts": True} | config.get("thinkingConfig", {})
    if config:
        body["generationConfig"] = config
    if not cache and prompt.dialect.sends_cache_options:
        body.setdefault("cacheControl", {"mode": "OFF"})
    return body


def _set_tools(body: JsonObject, prompt: Prompt, provider_tools: list[JsonObject]) -> None:
    declarations = [_encode_tool(tool["function"]) for tool in prompt.request.tools]
    tools = [{"functionDeclarations": declarations}, *provider_tools] if declarations else provider_tools
    if tools:
        body["tools"] = tools
    config = dict(body.pop("toolConfig", ()))
    is_forced = str(config.get("functionCallingConfig", {}).get("mode")).upper() == "ANY"
    if not declarations or (is_forced and not prompt.request.is_first_call):
        config.pop("functionCallingConfig", None)
    if declarations and provider_tools:  # the API requires it for this combination
        config.setdefault("includeServerSideToolInvocations", True)
    if config:
        body["toolConfig"] = config


def _encode_tool(function: JsonObject) -> JsonObject:
    declaration: JsonObject = {
        "name": encode_tool_name(function["name"]),
        "description": function.get("description", ""),
    }
    if function.get("parameters"):
        declaration["parametersJsonSchema"] = function["parameters"]
    return declaration


def _encode_messages(messages: list[JsonObject]) -> list[JsonObject]:
    contents: list[JsonObject] = []
    parts: list[JsonObject]
    unanswered_calls: list[JsonObject] = []
    for message in messages:
        content = message["content"]
        if message["role"] == "tool":
            if contents[-1]["role"] == "model":
                contents.append({"role": "user", "parts": []})
            call = unanswered_calls.pop()
            response = {"id": call["id"], "name": call["name"], "response": {"output": content}}
            contents[-1]["parts"].append({"functionResponse": response})
        elif message["role"] == "user":
            parts = [{"text": content}] if type(content) is str else [_encode_part(part) for part in content]
            contents.append({"role": "user", "parts": parts})
        elif len(message) == 2:
            contents.append({"role": "model", "parts": [{"text": content}]})
        else:
            parts = _encode_reply(message)
            contents.append({"role": "model", "parts": parts})
            unanswered_calls = [part["functionCall"] for part in reversed(parts) if "functionCall" in part]
    return contents


def _encode_reply(message: JsonObject) -> list[JsonObject]:
    parts = []
    for segment in split_message(message):
        if segment.call is not None:
            parts.append(_encode_call(segment.call) | segment.item)
        elif segment.text is None:
            parts.append(segment.item)
        elif segment.text or segment.item:
            parts.append({"text": segment.text, **segment.item})
    # litellm stores the signatures of a reply in its message, and also in its calls.
    signatures: list[Json] = message.get("provider_specific_fields", {}).get("thought_signatures") or []
    first_call = next((part for part in parts if "functionCall" in part), None)
    if first_call is not None:
        first_call.setdefault("thoughtSignature", signatures[0] if signatures else _ENCODED_STAND_IN)
    elif signatures:
        parts[-1]["thoughtSignature"] = signatures[-1]
    return parts


def _encode_call(call: JsonObject) -> JsonObject:
    function = call["function"]
    call_id, _, signature = call["id"].partition(SIGNATURE_SEPARATOR)
    name = encode_tool_name(function["name"])
    part: JsonObject = {"functionCall": {"id": call_id, "name": name, "args": parse_arguments(function["arguments"])}}
    if signature := call.get("provider_specific_fields", {}).get("thought_signature") or signature:
        part["thoughtSignature"] = signature
    return part


def _encode_part(part: JsonObject) -> JsonObject:
    if part["type"] == "text":
        return {"text": part["text"]}
    media = read_media(part)
    assert media is not None
    if media.is_inline:
        return {"inlineData": {"mimeType": media.mime_type, "data": media.get_data()}}
    default_type = "image/jpeg" if part["type"] == "image_url" else "application/pdf"
    return {"fileData": {"mimeType": media.mime_type or default_type, "fileUri": media.file_id or media.location}}
