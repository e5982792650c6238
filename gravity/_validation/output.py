"""Reads an agent's typed output from the text of a reply."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gravity._validation.core_schemas import forbid_discarded_members
from gravity._validation.json_data import MAX_VALUE, dump_json, replace_surrogates
from gravity._validation.json_text import DuplicateKeyError, load_json, load_json_at
from gravity._validation.schemas import build_schema, get_allowed_types, get_json_type, list_alternatives
from gravity._validation.type_validator import TypeValidator
from gravity.aliases import Json
from gravity.errors import LimitError, ToolError

_MAX_CANDIDATES = 200
_AMBIGUOUS = "it has more than one JSON value. Send only the final one"
_FENCED = re.compile(r"```(?:(?:json|text)\b)?((?:(?!```).)*+)```", re.DOTALL | re.IGNORECASE)
_OBJECT_START = r"""\{\s*+(?:["'}]|\w++\s*+:)"""
_ARRAY_START = r"""\[\s*+(?:["'{\[\]]|-?\d|true\b|false\b|null\b)"""
_SCALAR = r"""(?<![\w.])(?:-?\d++(?:\.\d++)?(?:e[+-]?\d++)?(?!\w)|(?:true|false|null)\b)|"[^"\n]*+\""""
_CONTAINER_START = re.compile(f"{_OBJECT_START}|{_ARRAY_START}")
_VALUE_START = re.compile(f"{_OBJECT_START}|{_ARRAY_START}|{_SCALAR}", re.IGNORECASE)
_SCALAR_PREFIX = re.compile(r"(?:\A|\n|:|=|\bis|```(?:json)?)[\s*`]*\Z", re.IGNORECASE)
_SCALAR_SUFFIX = re.compile(r"[ \t*`.]*+(?:\r?\n|\Z)")


class ParsedOutput(NamedTuple):
    """An answer as a `value` of the output type, and as the JSON `data` that is stored."""

    value: Any
    data: Json


class _Candidate(NamedTuple):
    value: Json
    is_statement: bool
    """False for a scalar inside a sentence, whose other words can change its meaning, as in "not true"."""


class OutputParser:
    """The type of an agent's answer. A reply must have exactly one reading as that type, and lose nothing by it."""

    def __init__(self, kind: Any) -> None:
        self.schema = build_schema(kind, "output=")
        self._kind = kind
        self._validator = TypeValidator(kind, forbid_discarded_members)
        self._allowed_types = get_allowed_types(list_alternatives(self.schema, self.schema))

    def parse(self, text: str) -> ParsedOutput:
        """The answer in a reply's `text`. `ToolError` says why there is none."""
        if len(text) > MAX_VALUE:
            raise ToolError(f"it is larger than {MAX_VALUE:,} characters")
        text = replace_surrogates(text).strip()
        try:
            encoded = replace_surrogates(dump_json(self._extract_value(text)))
        except LimitError as error:
            raise ToolError(f"it {error}") from None
        except ValueError as error:
            raise ToolError(f"it is not valid JSON ({error})") from None
        return ParsedOutput(self._validator.validate(encoded), json.loads(encoded))

    def load(self, data: Json) -> Any:
        """The value of the type for stored `data`. Raises `ToolError` if the type has changed too much."""
        return self._stored_validator.validate(replace_surrogates(dump_json(data)))

    @functools.cached_property
    def _stored_validator(self) -> TypeValidator:
        """Stored data may have members that the type discards."""
        return TypeValidator(self._kind)

    def _extract_value(self, text: str) -> Json:
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1].strip()
        if self._allowed_types - {"null"} == {"string"}:
            return self._extract_text(text)
        try:
            return load_json(text)
        except DuplicateKeyError:
            raise
        except ValueError:
            return self._find_only_value(text)

    def _extract_text(self, text: str) -> Json:
        """Asked for one of a few words, or for a date, models reply without the quotes."""
        if text.startswith('"') or (text == "null" and "null" in self._allowed_types):
            return load_json(text)
        is_closed_set = all("enum" in node or "format" in node for node in list_alternatives(self.schema, self.schema))
        if is_closed_set and '"' in text:
            return self._find_only_value(text)
        if (fenced := _FENCED.search(text)) and text.count("```") == 2:
            content = fenced[1].strip()
            if content.startswith('"'):
                return self._find_only_value(text)
            if is_closed_set and not self._mentions_other_choice(text, content):
                return content
        return text

    def _mentions_other_choice(self, text: str, choice: str) -> bool:
        choices = [each for node in list_alternatives(self.schema, self.schema) for each in node.get("enum", ())]
        return any(each != choice and re.search(rf"\b{re.escape(str(each))}\b", text, re.I) for each in choices)

    def _find_only_value(self, text: str) -> Json:
        found: _Candidate | None = None
        for candidate in self._find_candidates(text):
            if found is not None and _dump_sorted(candidate.value) != _dump_sorted(found.value):
                raise ToolError(_AMBIGUOUS)
            if found is None or candidate.is_statement:
                found = candidate
        if found is None or not found.is_statement:
            raise ToolError("it has no JSON value of that type")
        return found.value

    def _find_candidates(self, text: str) -> Iterator[_Candidate]:
        """The values in `text` that could be meant as the answer. One that is malformed raises `ValueError`."""
        pattern = _CONTAINER_START if self._allowed_types <= {"object", "array"} else _VALUE_START
        index = 0
        for _ in range(_MAX_CANDIDATES):
            match = pattern.search(text, index)
            if match is None:
                return
            if self._is_citation(match[0]):
                index = match.end()
            elif match[0].startswith(("{", "[")):
                value, index = load_json_at(text, match.start())
                if value or get_json_type(value) in self._allowed_types:
                    yield _Candidate(value, is_statement=True)
            else:
                index = match.end()
                value = load_json(match[0] if match[0].startswith('"') else match[0].lower())
                if get_json_type(value) in self._allowed_types:
                    yield _Candidate(value, _is_statement(text, match))
        raise ToolError(_AMBIGUOUS)

    def _is_citation(self, start: str) -> bool:
        """Whether this begins something like `[1]` or `[2-4]`, where the answer cannot be an array."""
        return start.startswith("[") and start[-1].isdigit() and "array" not in self._allowed_types


def _is_statement(text: str, match: re.Match[str]) -> bool:
    prefix = text[max(0, match.start() - 40) : match.start()]
    return bool(_SCALAR_PREFIX.search(prefix) and _SCALAR_SUFFIX.match(text, match.end()))


def _dump_sorted(value: Json) -> str:
    """For comparing values, where Python's `1 == True` would hide a difference."""
    return json.dumps(value, sort_keys=True)
