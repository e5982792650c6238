"""A tool's parameters: their JSON Schema, and how the arguments of a call are parsed, shown and compared."""

import contextlib
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from gravity._validation.coercion import Coercer
from gravity._validation.core_schemas import Transform, forbid_unknown_members
from gravity._validation.dumping import compute_digest, compute_identity, dump_value
from gravity._validation.json_data import MAX_DEPTH, copy_json, dump_json, replace_surrogates
from gravity._validation.json_schema import SchemaValidator
from gravity._validation.schemas import (
    Schema,
    build_schema,
    get_allowed_types,
    get_item_schema,
    get_json_type,
    list_alternatives,
    select_alternative,
    strip_annotations,
)
from gravity._validation.type_validator import TypeValidator
from gravity.aliases import Json
from gravity.errors import ConfigError, ToolError

EMPTY_SCHEMA: Schema = {"type": "object", "properties": {}}


class Arguments(dict[str, Any]):
    """The keyword arguments of a call, with the `text` that they were parsed from and its `validated` value."""

    __slots__ = ("text", "validated")

    def __init__(self, keywords: Any, text: str, validated: Any) -> None:
        super().__init__(keywords)
        self.text = text
        self.validated = validated

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


class Parameters(ABC):
    """Each `text` is a JSON object, as `read_arguments` returns it."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @abstractmethod
    def validate(self, text: str) -> Arguments:
        """The arguments, without repairs. `ToolError` says why they do not fit."""

    def parse(self, text: str) -> Arguments:
        """The arguments, repaired if they do not fit as sent. `ToolError` says why they still do not."""
        try:
            return self.validate(text)
        except ToolError as error:
            problem = str(error)
        if repaired := self._repair(text):
            try:
                return self.validate(repaired)
            except ToolError as error:
                problem = str(error)
        raise ToolError(f"Invalid arguments: {problem}")

    def _repair(self, text: str) -> str | None:
        coercer = Coercer(self.schema)
        repaired = coercer.coerce(json.loads(text), self.schema)
        return replace_surrogates(dump_json(repaired)) if coercer.has_changed else None

    def dump(self, parsed: Arguments) -> dict[str, Json]:
        """What an approver is shown: the arguments that will run, in a form that can be edited and sent back."""
        shown: dict[str, Json] = dump_value(parsed.validated, json.loads(parsed.text))
        return shown

    def get_identity(self, text: str) -> str:
        """A digest that is equal for calls whose validated arguments are equal."""
        try:
            return self._compute_identity(self.parse(text))
        except Exception:  # the call fails, and reports that itself
            return compute_digest(["invalid", json.loads(text)])

    def _compute_identity(self, parsed: Arguments) -> str:
        return compute_identity(parsed.validated, json.loads(parsed.text))

    def restore(self, text: str, shown: Mapping[str, Json]) -> Arguments | None:
        """The arguments whose `dump` is `shown`, as it was when `text` was first parsed. None if there are none now.

        Parsing `text` again would call each `default_factory` again, and parsing `shown` would apply each validator
        twice. So the generated values are taken from `shown`, and all others from `text`.
        """
        with contextlib.suppress(ToolError):
            parsed = self.parse(text)
            current = self.dump(parsed)
            if current == shown:
                return parsed
            for candidate in (_add_generated_values(json.loads(parsed.text), current, shown), shown):
                parsed = self.parse(dump_json(candidate))
                if self.dump(parsed) == shown:
                    return parsed
        return None

    def matches_schema(self, stored: Schema | None) -> bool:
        """Whether a request that was opened with the schema `stored` still has the same meaning."""
        return bool(strip_annotations(self.schema) == strip_annotations(stored))


def _add_generated_values(source: Json, current: Json, shown: Json) -> Json:
    """`source`, with each member that it omits and whose `current` value differs from the one `shown`."""
    values = (source, current, shown)
    if all(isinstance(value, list) and len(value) == len(source) for value in values):
        return [_add_generated_values(*items) for items in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return source
    merged = dict(source)
    for key, value in shown.items():
        if current.get(key) != value:
            merged[key] = _add_generated_values(source[key], current.get(key), value) if key in source else value
    return merged


class NoParameters(Parameters):
    """Some providers make a model invent a parameter for a tool that has none, so whatever arrives is ignored."""

    def __init__(self) -> None:
        super().__init__(EMPTY_SCHEMA)

    def validate(self, text: str) -> Arguments:
        return Arguments((), "{}", {})


class ModelParameters(Parameters):
    """The fields of a pydantic model. `names` are the keywords that they are passed as, by default their own."""

    def __init__(
        self,
        model: type[BaseModel],
        schema: Schema,
        *,
        names: Sequence[str] | None = None,
        extra_policy: Transform | None = forbid_unknown_members,
    ) -> None:
        super().__init__(schema)
        self._names = names
        self._validator = TypeValidator(model, extra_policy)

    def validate(self, text: str) -> Arguments:
        instance = self._validator.validate(text)
        if self._names is None:
            return Arguments(iter(instance), text, instance)
        return Arguments(zip(self._names, vars(instance).values(), strict=True), text, instance)

    def _compute_identity(self, parsed: Arguments) -> str:
        return compute_identity(parsed.validated, json.loads(parsed.text), self._validator.generated_keys)


class SchemaParameters(Parameters):
    """The properties of a JSON Schema. A `default` in it describes the tool, and is passed only after an approval."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._validator = SchemaValidator(schema)

    def validate(self, text: str) -> Arguments:
        data = json.loads(text)
        if violation := self._validator.find_violation(data):
            raise ToolError(violation)
        return Arguments(data, text, data)

    def dump(self, parsed: Arguments) -> dict[str, Json]:
        shown: dict[str, Json] = self._add_defaults(json.loads(parsed.text), self.schema, 0)
        if self._validator.find_violation(shown):  # a default contradicts the schema
            shown = json.loads(parsed.text)
        return shown

    def _compute_identity(self, parsed: Arguments) -> str:
        data = self._add_defaults(json.loads(parsed.text), self.schema, 0)
        return compute_identity(data, data)

    def restore(self, text: str, shown: Mapping[str, Json]) -> Arguments | None:
        with contextlib.suppress(ToolError):
            return self.validate(dump_json(shown))
        return None

    def _add_defaults(self, value: Json, schema: Json, depth: int) -> Json:
        if not isinstance(value, dict | list) or depth >= MAX_DEPTH:
            return value
        selected = select_alternative(list_alternatives(schema, self.schema), value) or {}
        if isinstance(value, list):
            return [
                self._add_defaults(item, get_item_schema(selected, index), depth + 1)
                for index, item in enumerate(value)
            ]
        for name, member_schema in selected.get("properties", {}).items():
            if name in value:
                value[name] = self._add_defaults(value[name], member_schema, depth + 1)
            elif self._has_usable_default(member_schema):
                value[name] = copy_json(member_schema["default"])
        return value

    def _has_usable_default(self, schema: Json) -> bool:
        """Many generators write `"default": null` beside a type that does not allow it."""
        if not isinstance(schema, dict) or "default" not in schema:
            return False
        return get_json_type(schema["default"]) in get_allowed_types(list_alternatives(schema, self.schema))


def build_parameters(schema: Any, what: str) -> Parameters:
    """The parameters that a pydantic model or a JSON Schema describes."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return _build_model_parameters(schema)
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ConfigError(f"{what} must be a pydantic model, or the JSON Schema of an object.")
    return SchemaParameters(EMPTY_SCHEMA | build_schema(schema, what))


@functools.lru_cache(maxsize=1024)
def _build_model_parameters(model: type[BaseModel]) -> Parameters:
    return ModelParameters(model, build_schema(model, model.__name__))
