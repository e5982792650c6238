"""Parsing a value that was typed on the command line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

_BOOLEANS = {
    **dict.fromkeys(("y", "yes", "true", "on", "1"), True),
    **dict.fromkeys(("n", "no", "false", "off", "0"), False),
}
_INTEGER = re.compile(r"[+-]?\d+")
_DECIMAL = re.compile(r"[+-]?(\d+\.\d*|\.\d+)")


@dataclass(frozen=True)
class Interpretations:
    """What a text may stand for.

    Attributes:
        values: The likeliest first. The first that the request accepts is used.
        syntax_error: Why the text is not JSON, if it was evidently meant to be.
    """

    values: list[Any]
    syntax_error: str | None = None


def parse_json(text: str) -> Any:
    """Parse JSON, or a number as people type it, such as `+5` or `.5`. Raises `ValueError`."""
    if _INTEGER.fullmatch(text.strip()):
        return int(text)
    if _DECIMAL.fullmatch(text.strip()):
        return float(text)
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def interpret_text(text: str, schema: dict[str, Any] | None, property_name: str | None = None) -> Interpretations:
    """Interpret `text` as a value of `schema`, or as one property of it. Without a schema it is a string."""
    values = []
    syntax_error = None
    try:
        values.append(parse_json(text))
    except ValueError as error:
        if _is_meant_as_json(text, schema or {}, property_name):
            syntax_error = str(error)
    values.append(text)
    if not schema:
        return Interpretations([value for value in values if isinstance(value, str)])
    folded = text.strip().casefold()
    if folded in _BOOLEANS:
        values.append(_BOOLEANS[folded])
    values += [choice for choice in _iterate_choices(schema) if choice.casefold() == folded]
    return Interpretations(values, syntax_error)


def _is_meant_as_json(text: str, schema: dict[str, Any], property_name: str | None) -> bool:
    value_schema = schema
    if property_name is not None:
        value_schema = schema.get("properties", {}).get(property_name)
    expected_type = value_schema.get("type") if isinstance(value_schema, dict) else None
    if expected_type == "string":
        return False
    return expected_type in ("object", "array") or text.lstrip(" \t\r\n'").startswith(("{", "[", '"'))


def _iterate_choices(schema: object) -> Iterator[str]:
    """The strings in every `enum` and `const` of `schema`."""
    if isinstance(schema, list):
        for item in schema:
            yield from _iterate_choices(item)
    elif isinstance(schema, dict):
        choices = schema.get("enum", [schema.get("const")])
        if isinstance(choices, list):
            yield from (choice for choice in choices if isinstance(choice, str))
        yield from _iterate_choices(list(schema.values()))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
