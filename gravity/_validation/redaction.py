"""Applying the application's `redact` functions to the shapes in which text enters a session."""

import inspect
import json
from collections.abc import Callable, Iterable

from gravity._validation.inputs import UserInput
from gravity._validation.json_data import MAX_INPUT, dump_json, to_json
from gravity.aliases import Json
from gravity.errors import ConfigError

type Redact = Callable[[str], str]

_BINARY_FIELDS = ("data", "file_data")


def check_redact(redact: object) -> None:
    if redact is not None and (not callable(redact) or inspect.iscoroutinefunction(redact)):
        raise ConfigError("redact must be a function, not async, that takes text and returns text.")


def _parse_json(text: str) -> Json:
    """None if `text` is not JSON."""
    try:
        return to_json(json.loads(text), "A tool's result", limit=MAX_INPUT, lenient=True)
    except ValueError, RecursionError:
        return None


class Redactor:
    """Applies each of `functions` in turn. If one raises, so does the method, and nothing is returned."""

    def __init__(self, functions: Iterable[Redact]) -> None:
        self._functions = tuple(functions)

    def redact_text(self, text: str) -> str:
        for function in self._functions:
            text = function(text)
            if not isinstance(text, str):
                raise ConfigError(f"redact must return text, not {type(text).__name__}.")
        return text

    def redact_value(self, value: Json) -> Json:
        """Every string in JSON data, keys included."""
        if isinstance(value, str):
            return self.redact_text(value)
        if isinstance(value, list):
            return [self.redact_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        redacted: dict[str, Json] = {}
        for key, item in value.items():
            name = self.redact_text(key)
            if name in redacted:  # two keys got one placeholder
                name = f"{name} ({len(redacted) + 1})"
            redacted[name] = self.redact_value(item)
        return redacted

    def redact_result(self, text: str) -> str:
        """A tool's result. In JSON, escapes could hide a match, so its strings are redacted too."""
        if "\\" in text and text.startswith(("{", "[")):
            data = _parse_json(text)
            if (redacted := self.redact_value(data)) != data:
                text = dump_json(redacted)
        return self.redact_text(text)

    def redact_arguments(self, text: str) -> str:
        """A call's arguments, which stay valid JSON."""
        data = _parse_json(text)
        if data is None:
            return self.redact_text(text)
        redacted = self.redact_value(data)
        return text if redacted == data else dump_json(redacted)

    def redact_content(self, content: Json) -> Json:
        """Text, or content parts. The bytes of an attachment are no text, and stay as they are."""
        if not isinstance(content, list):
            return self.redact_value(content)
        return [self._redact_part(part) for part in content]

    def _redact_part(self, part: dict[str, Json]) -> dict[str, Json]:
        redacted = {}
        for name, value in part.items():
            if name == "type" or name in _BINARY_FIELDS or (name == "url" and str(value).startswith("data:")):
                redacted[name] = value
            else:
                redacted[name] = self._redact_part(value) if isinstance(value, dict) else self.redact_value(value)
        return redacted

    def redact_input(self, input: UserInput) -> UserInput:
        if input.messages is None:
            return UserInput(self.redact_content(input.content), None)
        return UserInput(None, [self._redact_message(message) for message in input.messages])

    def _redact_message(self, message: dict[str, Json]) -> dict[str, Json]:
        redacted = message | {"content": self.redact_content(message["content"])}
        if "tool_calls" in message:
            redacted["tool_calls"] = [
                call | {"arguments": self.redact_arguments(call["arguments"])} for call in message["tool_calls"]
            ]
        return redacted
