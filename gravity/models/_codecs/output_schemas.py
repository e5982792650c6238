"""Adapts an output schema to what a provider enforces, and maps the reply back to the original schema."""

import json
import re
from functools import lru_cache
from typing import NamedTuple

from gravity._validation.json_data import dump_json
from gravity._validation.json_text import load_json
from gravity.aliases import Json
from gravity.errors import LimitError
from gravity.models._codecs.json_text import JsonObject, encode_json

_WRAPPER_KEY = "value"
_WRAPPED_TEXT = re.compile(rf'\s*\{{\s*"{_WRAPPER_KEY}"\s*:(.*)\}}\s*', re.DOTALL)
_DEFINITIONS = "#/$defs/"
_COPIED_KEYWORDS = frozenset({"type", "title", "description", "enum"})
_STRUCTURAL_KEYWORDS = frozenset(
    {"$defs", "$schema", "$id", "discriminator", "properties", "required", "additionalProperties", "items"}
    | {"prefixItems", "anyOf", "oneOf", "const"}
)
_COMMON_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"})


class SchemaRules(NamedTuple):
    """The subset of JSON Schema that a provider enforces.

    Attributes:
        constraints: The keywords that it takes. Others move into the description, and are validated by Gravity.
        is_closed: The root is an object, no object has unlisted properties, and there are no tuples.
        requires_all: Every property is required, so an optional one is sent as nullable.
    """

    constraints: frozenset[str]
    is_closed: bool
    requires_all: bool
    allows_recursion: bool


_BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})
OPENAI_RULES = SchemaRules(
    _BOUNDS | {"pattern", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"},
    is_closed=True,
    requires_all=True,
    allows_recursion=True,
)
ANTHROPIC_RULES = SchemaRules(frozenset(), is_closed=True, requires_all=False, allows_recursion=False)
GEMINI_RULES = SchemaRules(_BOUNDS, is_closed=False, requires_all=False, allows_recursion=True)


class OutputFormat(NamedTuple):
    """`schema` is `original` as the provider enforces it."""

    schema: JsonObject
    original: JsonObject
    is_wrapped: bool
    has_added_nulls: bool

    def get_prompt_schema(self) -> JsonObject:
        return self.schema if self.is_wrapped else self.original

    def restore_text(self, text: str) -> str:
        """A reply that fits `schema`, as text that fits `original`. Any other reply is returned as it is."""
        if not self.is_wrapped and not (self.has_added_nulls and "null" in text):
            return text
        value = _parse_text(text)
        if self.is_wrapped:
            match = _WRAPPED_TEXT.fullmatch(text)
            if match is None or type(value) is not dict or value.keys() != {_WRAPPER_KEY}:
                return text
            text = match[1].strip()
            value = value[_WRAPPER_KEY]
        if self.has_added_nulls and _remove_added_nulls(value, self.original, self.original):
            return dump_json(value)
        return text

    def is_json(self, text: str) -> bool:
        if self.original.get("type") == "object":
            return text.lstrip().startswith("{")
        return text.strip() == "null" or _parse_text(text) is not None


def _parse_text(text: str) -> Json:
    try:
        return load_json(text)
    except ValueError, LimitError:  # the engine sends such a reply back, so it must reach it unchanged
        return None


class _UnsupportedSchemaError(Exception):
    pass


def adapt_output_schema(schema: JsonObject, rules: SchemaRules) -> OutputFormat | None:
    """The format to send for `schema`, or None if `rules` cannot express it."""
    return _adapt_encoded_schema(encode_json(schema), rules)


@lru_cache(256)
def _adapt_encoded_schema(encoded: bytes, rules: SchemaRules) -> OutputFormat | None:
    original = json.loads(encoded)
    adapter = _SchemaAdapter(original, rules)
    try:
        schema = adapter.adapt(_dereference(original, original))
    except _UnsupportedSchemaError, RecursionError:
        return None
    is_wrapped = rules.is_closed and schema.get("type") != "object"
    if is_wrapped:
        properties = {_WRAPPER_KEY: schema}
        schema = {"type": "object", "properties": properties, "required": [_WRAPPER_KEY], "additionalProperties": False}
    if adapter.definitions:
        schema["$defs"] = adapter.definitions
    return OutputFormat(schema, original, is_wrapped, adapter.has_added_nulls)


class _SchemaAdapter:
    def __init__(self, root: JsonObject, rules: SchemaRules) -> None:
        self.definitions: dict[str, JsonObject] = {}
        self.has_added_nulls = False
        self._root = root
        self._rules = rules
        self._open_definitions: set[str] = set()

    def adapt(self, schema: Json) -> JsonObject:
        if type(schema) is not dict or schema.keys() & {"allOf", "patternProperties"}:
            raise _UnsupportedSchemaError
        if "$ref" in schema:
            reference = self._adapt_reference(schema["$ref"])
            # Providers refuse other keywords beside a reference.
            return (
                {"anyOf": [reference], "description": schema["description"]} if "description" in schema else reference
            )
        adapted = self._adapt_keywords(schema)
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            adapted["anyOf"] = [self.adapt(branch) for branch in branches]
        if _has_type(schema, "object"):
            adapted |= self._adapt_object(schema)
        if _has_type(schema, "array"):
            adapted |= self._adapt_array(schema)
        if self._rules.is_closed and not adapted.keys() & {"type", "anyOf", "enum"}:
            raise _UnsupportedSchemaError
        return adapted

    def _adapt_keywords(self, schema: JsonObject) -> JsonObject:
        adapted = {}
        unenforced = {}
        for keyword, value in schema.items():
            is_common_format = keyword == "format" and value in _COMMON_FORMATS
            if keyword in _COPIED_KEYWORDS or keyword in self._rules.constraints or is_common_format:
                adapted[keyword] = value
            elif keyword not in _STRUCTURAL_KEYWORDS:
                unenforced[keyword] = value
        if "const" in schema:
            adapted["enum"] = [schema["const"]]
        if unenforced:
            adapted["description"] = f"{schema.get('description', '')} {dump_json(unenforced)}".lstrip()
        return adapted

    def _adapt_reference(self, reference: str) -> JsonObject:
        name = reference.removeprefix(_DEFINITIONS)
        if name in self._open_definitions:
            if not self._rules.allows_recursion:
                raise _UnsupportedSchemaError
        elif name not in self.definitions:
            self._open_definitions.add(name)
            self.definitions[name] = self.adapt(self._root.get("$defs", {}).get(name))
            self._open_definitions.remove(name)
        return {"$ref": reference}

    def _adapt_object(self, schema: JsonObject) -> JsonObject:
        properties = {name: self.adapt(member) for name, member in schema.get("properties", {}).items()}
        required = schema.get("required", [])
        additional = schema.get("additionalProperties", "properties" not in schema)
        if additional is not False and self._rules.is_closed:
            raise _UnsupportedSchemaError
        if self._rules.requires_all:
            for name, member in schema.get("properties", {}).items():
                if name not in required and not _accepts_null(member, self._root):
                    properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
                    self.has_added_nulls = True
            required = list(properties)
        if type(additional) is dict:
            additional = self.adapt(additional)
        return {"properties": properties, "required": required, "additionalProperties": additional}

    def _adapt_array(self, schema: JsonObject) -> JsonObject:
        if "prefixItems" not in schema:
            return {"items": self.adapt(schema.get("items", {}))}
        if self._rules.is_closed or schema.get("items"):
            raise _UnsupportedSchemaError
        return {"prefixItems": [self.adapt(item) for item in schema["prefixItems"]]}


def _has_type(schema: JsonObject, name: str) -> bool:
    types = schema.get("type")
    return name in types if type(types) is list else types == name


def _dereference(schema: JsonObject, root: JsonObject) -> JsonObject:
    name = schema.get("$ref", "").removeprefix(_DEFINITIONS)
    definition: JsonObject = root.get("$defs", {}).get(name, schema)
    return definition


def _list_branches(schema: JsonObject, root: JsonObject) -> list[JsonObject]:
    """The alternatives of `schema`, through references and nested unions."""
    branches = []
    pending = [schema]
    visited: set[int] = set()
    while pending:
        current = pending.pop()
        if id(current) not in visited:
            visited.add(id(current))
            alternatives = (
                [_dereference(current, root)] if "$ref" in current else current.get("anyOf") or current.get("oneOf")
            )
            pending += alternatives or ()
            if not alternatives:
                branches.append(current)
    return branches[::-1]


def _accepts_null(schema: JsonObject, root: JsonObject) -> bool:
    return any(_has_type(branch, "null") or None in branch.get("enum", ()) for branch in _list_branches(schema, root))


def _remove_added_nulls(value: Json, schema: JsonObject, root: JsonObject) -> bool:
    """Delete each null in `value` that stands for an absent property. Returns True if there was one."""
    if type(value) not in (dict, list):
        return False
    has_removed = False
    for branch in _list_branches(schema, root):
        if type(value) is list and "items" in branch:
            for item in value:
                has_removed |= _remove_added_nulls(item, branch["items"], root)
        elif type(value) is dict and _matches_object(value, branch):
            for name, member in list(value.items()):
                member_schema = branch["properties"][name]
                if member is not None:
                    has_removed |= _remove_added_nulls(member, member_schema, root)
                elif name not in branch.get("required", ()) and not _accepts_null(member_schema, root):
                    del value[name]
                    has_removed = True
            break
    return has_removed


def _matches_object(value: JsonObject, schema: JsonObject) -> bool:
    """Whether `value` has the properties and the constants of this alternative of a union."""
    properties = schema.get("properties")
    if properties is None or not set(schema.get("required", ())) <= value.keys() <= properties.keys():
        return False
    return all(member is None or member == properties[name].get("const", member) for name, member in value.items())
