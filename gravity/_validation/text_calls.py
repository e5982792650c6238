"""Recognising a reply whose text is only a tool call, as servers without a tool-call parser return it."""

import json
import re
from collections.abc import Container

from gravity.aliases import Json

_MAX_LENGTH = 200_000
_MARKUP = re.compile(
    r"```(?:json|tool_code|tool_call)?|</?(?:tool_call|tool_calls|function_call)>|<\|python_tag\|>|\[TOOL_CALLS\]",
    re.IGNORECASE,
)
_NAMED_CALL = re.compile(
    r"<function=(?P<tag>[\w-]+)>.*</function>|\[?(?:functions\.)?(?P<call>[\w-]+)(?:\((?:[\w]+\s*=.*|\{.*\})?\)|\s*\{.*\})\]?",
    re.DOTALL,
)
_LAST_CHARACTERS = "}])>`"
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_decoder = json.JSONDecoder()


def is_tool_call_text(text: str, tool_names: Container[str]) -> bool:
    """Whether `text` consists of one or more calls to the tools in `tool_names`, and nothing else."""
    text = text.rstrip()
    if not text or text[-1] not in _LAST_CHARACTERS or len(text) > _MAX_LENGTH:
        return False
    text = _MARKUP.sub(" ", text).strip()
    if match := _NAMED_CALL.fullmatch(text):
        return (match["tag"] or match["call"]) in tool_names
    calls: list[Json] = []
    while text:
        try:
            value, end = _decoder.raw_decode(text)
        except ValueError, RecursionError:
            return False
        if isinstance(value, dict) and value.keys() == {"tool_calls"}:
            value = value["tool_calls"]
        values = value if isinstance(value, list) else [value]
        if not all(_is_call(each, tool_names) for each in values) or len(calls) > 100:
            return False
        calls += values or [None]
        text = text[end:].lstrip(" \t\r\n,;")
    return any(calls)


def _is_call(value: Json, tool_names: Container[str]) -> bool:
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name = value.get("name") or value.get("tool") or value.get("function")
    has_arguments = any(key in value for key in _ARGUMENT_KEYS)
    return has_arguments and isinstance(name, str) and name.removeprefix("functions.") in tool_names
