"""Validates JSON data against a JSON Schema. No `$ref` is ever fetched."""

import functools
import re
from collections.abc import Callable
from datetime import datetime, time, timedelta
from ipaddress import IPv4Interface, IPv4Network, IPv6Interface, IPv6Network
from typing import Any
from uuid import UUID
lazy from fractions import Fraction
lazy from zoneinfo import ZoneInfo

import pydantic
import pydantic_core
lazy import jsonschema_rs

from gravity._validation.json_data import (
    dump_json,
    format_path,
    format_validation_error,
    map_objects,
    replace_surrogates,
    truncate_text,
)
from gravity.aliases import Json
from gravity.errors import ConfigError

SCALAR_KEYWORD = "x-pydantic"
"""Holds pydantic's constraints on a scalar where JSON Schema has no keyword for them, such as a date's bounds."""

_MAX_DETAILED_LENGTH = 20_000
"""For a longer value only the verdict is computed: under `anyOf`, the details take kilobytes for each wrong item."""
_DIALECT = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/20(19-09|20-12))/schema#?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LEAP_SECOND = re.compile(r"(?<=\d\d:\d\d:)60")
_UNCHECKED_FORMATS = (
    "hostname idn-hostname iri iri-reference json-pointer relative-json-pointer uri uri-reference uri-template"
)
"""Servers use these loosely, as `uri` for a path. The specification makes checking a format optional."""


def check_schema(schema: dict[str, Json], what: str) -> None:
    """Raise `ConfigError` unless `schema` is a JSON Schema. An unresolved `$ref` is an error only when it is used."""
    try:
        _compile_schema(schema)
    except jsonschema_rs.ValidationError as error:
        if not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
            raise ConfigError(f"{what} is not a valid JSON Schema: {truncate_text(error.message, 1000)}") from None


def find_violation(schema: dict[str, Json], value: Json) -> str | None:
    """Why `value` does not fit `schema`, or None if it does."""
    return SchemaValidator(schema).find_violation(value)


class SchemaValidator:
    """A schema that is compiled once, on first use."""

    def __init__(self, schema: dict[str, Json]) -> None:
        self._schema = schema

    @functools.cached_property
    def _validator(self) -> Any:
        try:
            return _compile_schema(self._schema)
        except jsonschema_rs.ValidationError as error:
            raise ConfigError(
                f"A schema cannot be used: {truncate_text(error.message, 1000)}. Each $ref must point inside it."
            ) from None

    def find_violation(self, value: Json) -> str | None:
        """Why `value` does not fit, or None if it does."""
        text = dump_json(value)
        if not text.isascii() and _SURROGATE.search(text):
            value = pydantic_core.from_json(replace_surrogates(text))
        if self._validator.is_valid(value):
            return None
        if len(text) > _MAX_DETAILED_LENGTH:
            return f"{self._find_invalid_member(value)}: does not fit the schema"
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            cause = _find_deepest_error(error)
            return truncate_text(f"{format_path(cause.instance_path)}: {cause.message}", 1000)
        return "value: does not fit the schema"

    def _find_invalid_member(self, value: Json) -> str:
        if isinstance(value, dict):
            kept_keywords = ("$schema", "$id", "$defs", "definitions", "properties")
            members_only = SchemaValidator({key: self._schema[key] for key in kept_keywords if key in self._schema})
            for name in self._schema.get("properties", ()):
                if name in value and not members_only._validator.is_valid({name: value[name]}):
                    return str(name)
        return "value"


def _find_deepest_error(error: Any) -> Any:
    """Under a union, the error of the alternative that the value came closest to."""
    while alternatives := getattr(error.kind, "context", None):
        causes = [cause for alternative in alternatives for cause in alternative]
        if not causes:
            break
        error = max(causes, key=lambda cause: (len(cause.instance_path), cause.schema_path[-1:] != ["type"]))
    return error


def _compile_schema(schema: dict[str, Json]) -> Any:
    if not _DIALECT.fullmatch(str(schema.get("$schema"))):
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    build = functools.partial(
        jsonschema_rs.validator_for,
        offline=True,
        validate_formats=True,
        formats=_get_formats(),
        keywords={SCALAR_KEYWORD: _ScalarKeyword},
    )
    try:
        return build(schema)
    except jsonschema_rs.ValidationError:  # servers write patterns in their own language's syntax
        engine_syntax = jsonschema_rs.FancyRegexOptions(syntax="engine")
        return build(map_objects(schema, _escape_hyphens), pattern_options=engine_syntax)


def _escape_hyphens(node: dict[str, Json]) -> dict[str, Json]:
    r"""JavaScript reads the hyphen in `[\w-.]` as itself, where Rust sees an invalid range."""
    if isinstance(node.get("pattern"), str):
        node["pattern"] = re.sub(r"(\\[dswDSW])-", r"\1\\-", node["pattern"])
    return node


class _ScalarKeyword:
    """The validator of `SCALAR_KEYWORD`, whose value is a pydantic core schema."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._validator = pydantic_core.SchemaValidator(value)

    def validate(self, instance: Json) -> None:
        if isinstance(instance, dict | list):
            return  # the `type` keyword refuses these
        try:
            self._validator.validate_python(instance)
        except pydantic.ValidationError as error:
            raise ValueError(format_validation_error(error).removeprefix("value: ")) from None


@functools.cache
def _get_formats() -> dict[str, Callable[[str], bool]]:
    """The formats that pydantic writes, each checked as pydantic reads it, and the ones that are not checked."""
    types_by_format = {
        "base64": pydantic.Base64Bytes,
        "fraction": Fraction,
        "ipv4interface": IPv4Interface,
        "ipv4network": IPv4Network,
        "ipv6interface": IPv6Interface,
        "ipv6network": IPv6Network,
        "ipvanyaddress": pydantic.IPvAnyAddress,
        "ipvanyinterface": pydantic.IPvAnyInterface,
        "ipvanynetwork": pydantic.IPvAnyNetwork,
        "duration": timedelta,
        "uuid": UUID,
        "zoneinfo": ZoneInfo,
    }
    formats = {name: functools.partial(_is_valid_as, kind) for name, kind in types_by_format.items()}
    return {
        **formats,
        **dict.fromkeys(_UNCHECKED_FORMATS.split(), lambda text: True),
        "date-time": functools.partial(_is_iso_format, datetime.fromisoformat),
        "time": functools.partial(_is_iso_format, time.fromisoformat),
    }


_get_adapter = functools.cache(pydantic.TypeAdapter)


def _is_valid_as(kind: Any, text: str) -> bool:
    try:
        _get_adapter(kind).validate_python(text)
    except ValueError, ArithmeticError, OSError:
        return False
    return True


def _is_iso_format(parse: Callable[[str], object], text: str) -> bool:
    """RFC 3339, which allows lower case and leap seconds, or ISO 8601, which needs no offset."""
    try:
        parse(_LEAP_SECOND.sub("59", text.upper(), count=1))
    except ValueError:
        return False
    return True
