"""Chat-completions requests."""

import re
from functools import lru_cache

from gravity.aliases import Json
from gravity.models._codecs.dialect import Dialect
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.prompt import Prompt
from gravity.models._codecs.tool_schemas import simplify_tool

STAND_IN_SIGNATURE = "skip_thought_signature_validator"
"""Gemini requires a signature on the first call of each reply, and documents this one for other models' calls."""

_ENFORCING_MODELS = re.compile(r"(^|[/:])(gpt-(?!oss)|o[0-9]|grok-)")


@lru_cache(256)
def get_chat_dialect(name: str, has_response_format: bool) -> Dialect:
    """What the model's name implies. `has_response_format` is true if the user's parameters set one."""
    name = name.lower()
    is_gemini = "gemini" in name
    is_deepseek = "deepseek" in name
    # Servers of open models enforce a schema with a grammar: the model does not see it, and can no longer call a tool.
    has_native_enforcement = _ENFORCING_MODELS.search(name) is not None
    return Dialect(
        enforces_output=not has_response_format and not is_deepseek,
        enforces_output_with_tools=has_native_enforcement,
        prompts_output=not has_native_enforcement,
        needs_signatures=is_gemini and "gemini-1" not in name and "gemini-2" not in name,
        needs_reasoning_content=is_deepseek,
        needs_plain_schemas=is_gemini,
    )


def encode_request(model: str, prompt: Prompt, params: JsonObject, provider_tools: list[JsonObject]) -> JsonObject:
    dialect = prompt.dialect
    tools = prompt.request.tools
    messages = prompt.messages
    if dialect.needs_plain_schemas:
        tools = [simplify_tool(tool) for tool in tools]
    if dialect.needs_signatures:
        messages = [_add_stand_in_signature(message) for message in messages]
    if dialect.needs_reasoning_content and tools:
        messages = [_add_reasoning_content(message) for message in messages]
    body = {"model": model, "messages": messages, **params}
    set_tools(body, tools + provider_tools, prompt.request.is_first_call)
    stream_options = body.pop("stream_options", {"include_usage": True})
    if prompt.is_streamed:
        body["stream"] = True
        if stream_options and dialect.sends_stream_options:
            body["stream_options"] = stream_options
    if prompt.output is not None:
        json_schema = {"name": "output", "schema": prompt.output.schema, "strict": True}
        body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    if dialect.needs_max_completion_tokens and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
    return body


def set_tools(body: JsonObject, tools: list[JsonObject], is_first_call: bool) -> None:
    """Set the tools of a chat-completions or Responses body, and remove the options that do not apply."""
    if not tools:
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)
        return
    body["tools"] = tools
    if not is_first_call and body.get("tool_choice"):
        body["tool_choice"] = relax_tool_choice(body["tool_choice"])


def relax_tool_choice(choice: Json) -> Json:
    """`choice` without forcing a call, since a model that must always call a tool never answers."""
    if type(choice) is not dict:
        return "none" if choice == "none" else "auto"
    if "allowed_tools" in choice:
        return choice | {"allowed_tools": choice["allowed_tools"] | {"mode": "auto"}}
    if choice.get("type") == "allowed_tools":
        return choice | {"mode": "auto"}
    return choice if choice.get("type") in ("auto", "none") else "auto"


def has_thinking_budget(model: str, params: JsonObject) -> bool:
    thinking = params.get("thinking")
    return type(thinking) is dict and thinking.get("type") == "enabled" and is_claude(model)


def is_claude(model: str) -> bool:
    return re.search("(?i)claude|anthropic|arn:aws", model) is not None


def find_chain_start(messages: list[JsonObject]) -> JsonObject | None:
    """The first assistant message of the chain of tool calls that the request continues, if it continues one."""
    first_reply = None
    for message in reversed(messages):
        if message["role"] == "user":
            break
        if message["role"] == "assistant":
            first_reply = message
    return first_reply


def disable_late_thinking(body: JsonObject) -> None:
    """Claude refuses to start thinking with a budget in the middle of a chain of calls."""
    first_reply = find_chain_start(body["messages"])
    if first_reply is not None and not first_reply.get("thinking_blocks"):
        body.pop("thinking", None)
        body.pop("reasoning_effort", None)


def add_cache_markers(messages: list[JsonObject]) -> list[JsonObject]:
    """`messages` with Anthropic's cache markers on the system message and the last message."""
    messages = list(messages)
    for index in (0, -1) if messages[0]["role"] == "system" else (-1,):
        content = messages[index]["content"]
        parts = [{"type": "text", "text": content}] if type(content) is str else list(content)
        parts[-1] = parts[-1] | {"cache_control": {"type": "ephemeral"}}
        messages[index] = messages[index] | {"content": parts}
    return messages


def _add_reasoning_content(message: JsonObject) -> JsonObject:
    """DeepSeek requires the field on replies that it did not write, too. A space is the least that it accepts."""
    return {"reasoning_content": " "} | message if message["role"] == "assistant" else message


def _add_stand_in_signature(message: JsonObject) -> JsonObject:
    calls = message.get("tool_calls")
    if not calls:
        return message
    stand_in = {"extra_content": {"google": {"thought_signature": STAND_IN_SIGNATURE}}}
    return message | {"tool_calls": [stand_in | calls[0], *calls[1:]]}
