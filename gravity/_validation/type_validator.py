"""Validates data against a Python type, at a cost that a wrong value cannot inflate."""

import functools
import json
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from gravity._validation.core_schemas import (
    Transform,
    keep_structure_only,
    limit_member_count,
    list_nodes,
    memoize_unions,
    stop_at_first_error,
    transform_schema,
    union_verdicts,
)
from gravity._validation.json_data import copy_json, format_validation_error
from gravity.errors import ToolError

_MAX_FULL_REPORT_LENGTH = 4000
"""Longer text is validated up to its first error: in JSON mode, pydantic copies the input into every error."""
_MAX_UNCHECKED_DEPTH = 8
"""In a recursive union, the errors of a wrong value double with each level, so its structure is checked first."""


def _build_validator(schema: Any, *transforms: Transform) -> SchemaValidator:
    for transform in transforms:
        schema = transform_schema(schema, transform)
    # By default, a nested model would use the validator of its class, and not its transformed schema.
    return SchemaValidator(schema, _use_prebuilt=False)


class FailFastValidator:
    """Validates against a pydantic core schema, and reports only the first wrong item of each collection."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema

    @functools.cached_property
    def needs_json_mode(self) -> bool:
        """Whether JSON text can pass where the same data in Python does not, as a date does in a strict field."""
        nodes = list_nodes(self._schema)
        is_strict = any(node.get("strict") or node.get("config", {}).get("strict") for node in nodes)
        return is_strict or any(node["type"] == "json-or-python" for node in nodes)

    def check_structure(self, data: object, by_name: bool | None = None) -> None:
        """Raise `ValidationError` for wrong types and members, without building the value. It may change `data`."""
        with union_verdicts.set({}):
            self._structure_validator.validate_python(data, strict=False, by_name=by_name)

    def validate_python(self, data: object, by_name: bool | None = None, is_large: bool = False) -> Any:
        """With `is_large`, a wrong item is found before the objects for the items in front of it are built."""
        if is_large and not self.needs_json_mode:
            self.check_structure(copy_json(data), by_name)
        return self._python_validator.validate_python(data, by_name=by_name)

    def validate_json(self, text: str, by_name: bool | None = None) -> Any:
        self.check_structure(json.loads(text), by_name)
        return self._json_validator.validate_json(text, by_name=by_name)

    @functools.cached_property
    def _structure_validator(self) -> SchemaValidator:
        return _build_validator(
            self._schema, keep_structure_only, stop_at_first_error, limit_member_count, memoize_unions
        )

    @functools.cached_property
    def _python_validator(self) -> SchemaValidator:
        return _build_validator(self._schema, stop_at_first_error, limit_member_count)

    @functools.cached_property
    def _json_validator(self) -> SchemaValidator:
        return _build_validator(self._schema, stop_at_first_error)


class TypeValidator:
    """Turns JSON text into a value of a type. `extra_policy` changes which unknown members are errors."""

    def __init__(self, kind: Any, extra_policy: Transform | None = None) -> None:
        adapter = TypeAdapter(kind)
        schema = adapter.core_schema
        self._validator: Any = adapter.validator
        if extra_policy:
            schema = transform_schema(schema, extra_policy)
            self._validator = _build_validator(schema)
        self._schema = schema
        self._has_definitions = schema["type"] == "definitions"
        self._fail_fast = FailFastValidator(schema)

    @functools.cached_property
    def generated_keys(self) -> list[str]:
        """The members of each `TypedDict` in the type that have a `default_factory`."""
        records = [node["fields"] for node in list_nodes(self._schema) if node["type"] == "typed-dict"]
        return [name for fields in records for name, field in fields.items() if "default_factory" in field["schema"]]

    def validate(self, text: str) -> Any:
        """The value that valid JSON `text` stands for. `ToolError` says why it does not fit."""
        try:
            if len(text) <= _MAX_FULL_REPORT_LENGTH:
                if self._has_definitions and text.count("{") + text.count("[") > _MAX_UNCHECKED_DEPTH:
                    self._fail_fast.check_structure(json.loads(text))
                return self._validator.validate_json(text)
            if self._fail_fast.needs_json_mode:
                return self._fail_fast.validate_json(text)
            self._fail_fast.check_structure(json.loads(text))
            return self._fail_fast.validate_python(json.loads(text))
        except ValidationError as error:
            problem = format_validation_error(error)
        # Raised out here, the error does not keep the input alive through its context.
        raise ToolError(problem)
