"""The schema of the answer to a question, and the validation of that answer in any process."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic_core
from pydantic import TypeAdapter

from gravity._validation.core_schemas import Node, list_nodes, transform_schema
from gravity._validation.dumping import dump_value
from gravity._validation.json_data import dump_json, map_objects, replace_surrogates
from gravity._validation.json_schema import SCALAR_KEYWORD, find_violation
from gravity._validation.schemas import Schema, SchemaGenerator, build_schema, strip_annotations
from gravity._validation.type_validator import TypeValidator
from gravity.aliases import Json
from gravity.errors import ConfigError, ToolError

VALIDATORS_KEYWORD = "x-validators"
"""Marks a schema that does not suffice. Its value tells apart the annotated types of one tool."""


class UncheckableAnswerError(ConfigError):
    """The type of an answer has validators that another process could not find."""


_WHAT = "The schema of Ask"
_PLAIN_STRING = {"type": "string"}
_TEXT_SCALARS = frozenset({"complex", "decimal", "fraction", "multi-host-url", "url"})
"""Types whose JSON Schema allows text that they refuse."""
_CONSTRAINED_SCALARS = frozenset({"date", "datetime", "time", "timedelta", "uuid"})
_SCALAR_CONSTRAINTS = frozenset(
    {"allow_inf_nan", "decimal_places", "max_digits", "multiple_of", "ge", "gt", "le", "lt"}
    | {"allowed_schemes", "host_required", "max_length", "now_op", "now_utc_offset", "tz_constraint", "version"}
)
_BUILTIN_VALIDATORS = (
    "collections.",
    "pydantic._internal._generate_schema.",
    "pydantic._internal._validators.",
    "pydantic.networks.",
    "pydantic.types.Secret",
    "pydantic.types._SecretField.",
)
"""The functions with which pydantic builds standard types. A schema's `format` or `SCALAR_KEYWORD` checks as much."""


class _AnswerSchemaGenerator(SchemaGenerator):
    def build_schema_type_to_method(self) -> dict[Any, Any]:
        methods: dict[Any, Any] = super().build_schema_type_to_method()
        for kind in _TEXT_SCALARS | _CONSTRAINED_SCALARS:
            methods[kind] = functools.partial(_add_scalar_keyword, methods[kind])
        return methods


def _add_scalar_keyword(generate: Callable[[Node], Schema], node: Node) -> Schema:
    constraints = {key: value for key, value in node.items() if key in _SCALAR_CONSTRAINTS}
    if node["type"] in _CONSTRAINED_SCALARS and not constraints:
        return generate(node)
    return {**generate(node), SCALAR_KEYWORD: pydantic_core.to_jsonable_python({"type": node["type"], **constraints})}


@dataclass(frozen=True)
class _AnswerType:
    kind: Any
    label: str | None
    """The value of `VALIDATORS_KEYWORD`, or None if the type has no validators."""


class AnswerTypes:
    """The types `T` of each `Ask[T]` in a tool's return annotation. A bare `Ask` is `Ask[Any]`."""

    def __init__(self, annotated: Sequence[Any] = ()) -> None:
        self._has_bare_ask = Any in annotated
        self._types: list[_AnswerType] = []
        labels: list[str] = []
        for kind in annotated:
            label = _describe_validators(kind) if kind is not Any else ""
            labels.append(label)
            if label and labels.count(label) > 1:
                label = f"{label} ({labels.count(label)})"
            if kind is not Any:
                self._types.append(_AnswerType(kind, label or None))

    def build_schema(self, kind: Any) -> Schema | None:
        """The schema to store for `Ask(schema=kind)`. Without a `kind`, the only annotated type applies."""
        if kind is None and len(self._types) == 1 and not self._has_bare_ask:
            kind = self._types[0].kind
        if kind is None:
            return None
        schema = _build_answer_schema(kind)
        validators = "" if isinstance(kind, Mapping) else _describe_validators(kind)
        if not validators:
            return schema
        # An `Annotated[...]` that is written twice is not always equal to itself, since `Field(...)` is not.
        matches = [each for each in self._types if each.kind == kind] or [
            each for each in self._types if each.label == validators and "<lambda>" not in validators
        ]
        if not matches:
            name = kind.__name__ if isinstance(kind, type) else "ThatType"
            raise UncheckableAnswerError(
                f"The schema of Ask has validators ({validators}) that JSON Schema cannot express, so another process "
                f"could not check the answer. Annotate the tool's return type as Ask[{name}]."
            )
        return {**schema, VALIDATORS_KEYWORD: matches[0].label}

    def validate(self, schema: Schema | None, value: Json) -> Json:
        """The validated answer, as JSON. `ToolError` says why `value` does not fit the stored `schema`."""
        if not schema:
            return value
        answer_type = self._find_type(schema)
        if answer_type is None:
            schema = dict(map_objects(schema, _mark_decimal))
        if violation := find_violation(schema, value):
            raise ToolError(violation)
        if answer_type is None:
            return value
        try:
            validated = TypeValidator(answer_type.kind).validate(replace_surrogates(dump_json(value)))
        except ToolError:
            raise
        except Exception as error:  # a validator raised something that pydantic does not catch
            raise ToolError(f"value: a validator raised {type(error).__name__}") from error
        return dump_value(validated, value)

    def _find_type(self, schema: Schema) -> _AnswerType | None:
        if label := schema.get(VALIDATORS_KEYWORD):
            for each in self._types:
                if each.label == label:
                    return each
            raise ConfigError(
                f"The answer must pass validators ({label}) that this code does not have. Answer through the agent "
                "whose tool asked, with the tool's Ask[...] annotation as it was, or deny the request."
            )
        # Format 1 has no label, so a type with validators can only be recognised by its schema.
        stored = strip_annotations(schema)
        for each in sorted(self._types, key=lambda each: each.label is not None):
            is_ambiguous = each.label is not None and self._has_bare_ask
            if not is_ambiguous and stored in _list_stored_forms(each.kind):
                return each
        return None


def _build_answer_schema(kind: Any) -> Schema:
    schema: Schema = map_objects(build_schema(kind, _WHAT, _AnswerSchemaGenerator), _list_text_first)
    return schema


def _list_stored_forms(kind: Any) -> list[Json]:
    return [strip_annotations(_build_answer_schema(kind)), strip_annotations(build_schema(kind, _WHAT))]


def _describe_validators(kind: Any) -> str:
    """The names of the functions that take part in validating `kind`, or "" if its schema says everything."""
    try:
        schema = TypeAdapter(kind).core_schema
    except Exception as error:
        raise ConfigError(f"{_WHAT} has no JSON Schema: {str(error).splitlines()[0]}") from error
    names = []
    for node in list_nodes(transform_schema(schema, _select_json_branch)):
        if node["type"].startswith("function-") and not _is_builtin_validator(node["function"]["function"]):
            names.append(_get_function_name(node["function"]["function"]))
        elif node.get("custom_init") or _has_own_post_init(node):
            names.append(node["cls"].__name__)
    return ", ".join(dict.fromkeys(names))


def _has_own_post_init(node: Node) -> bool:
    if not node.get("post_init"):
        return False
    # pydantic installs one of its own to initialise private attributes.
    return bool(node["type"] == "dataclass" or node["cls"].model_post_init.__name__ != "init_private_attributes")


def _select_json_branch(node: Node) -> Node:
    branch_key = {"json-or-python": "json_schema", "lax-or-strict": "lax_schema"}.get(node["type"])
    return node[branch_key] if branch_key else node


def _is_builtin_validator(function: Any) -> bool:
    function = _unwrap_partial(function)
    qualified_name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
    return qualified_name.startswith(_BUILTIN_VALIDATORS)


def _get_function_name(function: Any) -> str:
    function = _unwrap_partial(function)
    return str(getattr(function, "__qualname__", type(function).__name__)).rpartition("<locals>.")[2]


def _unwrap_partial(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def _is_format_1_decimal(node: Schema) -> bool:
    """Format 1 stored a `Decimal` as a number or any text, exactly as it stored `float | str`."""
    members = node.get("anyOf")
    if not isinstance(members, list) or SCALAR_KEYWORD in node or _PLAIN_STRING not in members[1:]:
        return False
    previous = members[members.index(_PLAIN_STRING, 1) - 1]
    return isinstance(previous, dict) and previous.get("type") == "number" and members[0] != _PLAIN_STRING


def _list_text_first(node: Schema) -> Schema:
    """Reorder a union that really allows any text, so that it is not read as a format 1 `Decimal`."""
    if _is_format_1_decimal(node):
        node["anyOf"] = sorted(node["anyOf"], key=lambda member: member != _PLAIN_STRING)
    return node


def _mark_decimal(node: Schema) -> Schema:
    """Make the text alternative of a format 1 `Decimal` check the number, with the bounds of its neighbour."""
    if _is_format_1_decimal(node):
        index = node["anyOf"].index(_PLAIN_STRING)
        number = node["anyOf"][index - 1]
        keywords = {"minimum": "ge", "exclusiveMinimum": "gt", "maximum": "le", "exclusiveMaximum": "lt"}
        bounds = {name: str(number[keyword]) for keyword, name in keywords.items() if keyword in number}
        node["anyOf"][index] = {**_PLAIN_STRING, SCALAR_KEYWORD: {"type": "decimal", **bounds}}
    return node
