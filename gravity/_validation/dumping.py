"""Turns a validated value back into JSON: as an approver is shown it, or in a canonical form for comparing calls."""

import dataclasses
import enum
import hashlib
import json
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any, NamedTuple

import pydantic
import pydantic_core
from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic.fields import FieldInfo

from gravity.aliases import Json

ABSENT = sentinel("ABSENT")
"""In place of the JSON that a value was validated from, where there is none or it is not known."""

_MAX_INTEGER_DIGITS = 400
"""Above the largest `float`. `Decimal("1e999999")` must not be expanded."""
_EXACT_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


def dump_value(value: object, source: Json) -> Json:
    """`value`, which was validated from `source`, as JSON that can be validated again.

    Unlike `model_dump`, it hides nothing: serializers, exclusions and the masks of secrets do not apply.
    """
    return _Dumper().dump(value, source)


def compute_identity(value: object, source: Json, generated_keys: Collection[str] = ()) -> str:
    """A digest that is equal for equal values, apart from what a `default_factory` generated.

    `generated_keys` are the members of a `TypedDict` that have a factory, which its instances do not show.
    """
    return compute_digest(_CanonicalDumper(generated_keys).dump(value, source))


def compute_digest(data: Json) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


class _OpaqueValueError(Exception):
    """A validator made an object that has no JSON form."""


class _Field(NamedTuple):
    key: str
    value: object
    source: Json
    is_set: bool
    default_factory: Callable[[], object] | None


class _Dumper:
    def dump(self, value: Any, source: Json) -> Json:
        """For an object without a JSON form, the nearest enclosing JSON that is known stands in."""
        try:
            return self._dump_by_type(value, source)
        except _OpaqueValueError:
            if source is ABSENT:
                raise
            return self.dump(source, ABSENT)

    def _dump_by_type(self, value: Any, source: Json) -> Json:
        if value is None or type(value) in (str, bool, int):
            return value
        if type(value) is float:
            return self.dump_scalar(value)
        if isinstance(value, Mapping):
            return self.dump_mapping(value, source)
        if isinstance(value, list | tuple | deque):
            is_aligned = isinstance(source, list) and len(source) == len(value)
            return [self.dump(item, source[index] if is_aligned else ABSENT) for index, item in enumerate(value)]
        if isinstance(value, set | frozenset):
            return sorted(
                (self.dump(item, ABSENT) for item in value), key=lambda item: json.dumps(item, sort_keys=True)
            )
        if isinstance(value, RootModel):
            return self.dump(value.root, source)
        if isinstance(value, BaseModel):
            return self._dump_fields(_list_model_fields(value, source))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._dump_fields(_list_dataclass_fields(value, source))
        if isinstance(value, enum.Enum):
            return self.dump(value.value, source)
        if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
            return self.dump(value.get_secret_value(), source)
        return self.dump_scalar(value)

    def dump_mapping(self, mapping: Mapping[Any, Any], source: Json) -> dict[str, Json]:
        return {self._dump_key(key): self.dump(member, _get_member(source, key)) for key, member in mapping.items()}

    def _dump_key(self, key: object) -> str:
        dumped = self.dump(key, ABSENT)
        return dumped if isinstance(dumped, str) else json.dumps(dumped)

    def _dump_fields(self, fields: Iterable[_Field]) -> Json:
        members = {}
        for field in fields:
            if self.is_ignored(field):
                continue
            try:
                members[field.key] = self.dump(field.value, field.source)
            except _OpaqueValueError:
                if field.is_set:  # otherwise it is a default, which applies again when the member is left out
                    raise
        return members

    def is_ignored(self, field: _Field) -> bool:
        return False

    def dump_scalar(self, value: object) -> Json:
        if isinstance(value, Iterator):  # reading it would leave nothing for the tool
            raise _OpaqueValueError
        if isinstance(value, float) and not math.isfinite(value):
            return json.dumps(value)
        try:
            return pydantic_core.to_jsonable_python(value)
        except ValueError:
            raise _OpaqueValueError from None


class _CanonicalDumper(_Dumper):
    def __init__(self, generated_keys: Collection[str]) -> None:
        self._generated_keys = generated_keys

    def dump_mapping(self, mapping: Mapping[Any, Any], source: Json) -> dict[str, Json]:
        members = super().dump_mapping(mapping, source)
        for key in self._generated_keys:
            if isinstance(source, dict) and key not in source:
                members.pop(key, None)
        # The prefix keeps a mapping from imitating the tagged forms of `dump_scalar`.
        return {f".{key}": member for key, member in members.items()}

    def is_ignored(self, field: _Field) -> bool:
        if field.default_factory is None:
            return False
        # A default that is spelled out, such as `[]`, equals one that is left out.
        return not field.is_set or field.value == field.default_factory()

    def dump_scalar(self, value: object) -> Json:
        if isinstance(value, int | float | Decimal):
            return _normalize_number(value)
        if isinstance(value, datetime) and value.utcoffset() is not None:
            return {"$instant": str(value - datetime.fromtimestamp(0, UTC))}
        return super().dump_scalar(value)


def _normalize_number(number: int | float | Decimal) -> Json:
    """One form for each number: an `int` or else a `float` where that is exact, and otherwise tagged text."""
    if type(number) is float and math.isfinite(number) and not number.is_integer():
        return number
    exact = Decimal(repr(float(number))) if isinstance(number, float) else Decimal(number)
    if not exact.is_finite():
        return {"$number": str(exact)}
    if exact.adjusted() < _MAX_INTEGER_DIGITS and exact == exact.to_integral_value():
        return int(exact)
    if Decimal(repr(float(exact))) == exact:
        return float(exact)
    return {"$number": str(exact.normalize(_EXACT_CONTEXT))}


def _get_member(source: Json, key: object) -> Json:
    return source.get(key, ABSENT) if isinstance(source, dict) else ABSENT


def _list_model_fields(model: BaseModel, source: Json) -> Iterator[_Field]:
    uses_aliases = model.model_config.get("validate_by_alias", True)
    for name, info in type(model).model_fields.items():
        key = _get_input_key(name, info) if uses_aliases else name
        is_set = name in model.model_fields_set
        yield _Field(key, vars(model).get(name), _get_member(source, key), is_set, _get_factory(info))
    for key, value in (model.model_extra or {}).items():
        yield _Field(key, value, _get_member(source, key), True, None)


def _list_dataclass_fields(instance: Any, source: Json) -> Iterator[_Field]:
    infos = getattr(instance, "__pydantic_fields__", {})
    for field in dataclasses.fields(instance):
        if not field.init:
            continue
        info = infos.get(field.name) or FieldInfo.from_annotated_attribute(Any, field)
        key = _get_input_key(field.name, info)
        is_set = not isinstance(source, dict) or key in source or field.name in source
        yield _Field(key, getattr(instance, field.name), _get_member(source, key), is_set, _get_factory(info))


def _get_factory(info: FieldInfo) -> Any:
    """A factory that reads the other fields is left out: its value follows from them."""
    return None if info.default_factory_takes_validated_data else info.default_factory


def _get_input_key(name: str, info: FieldInfo) -> str:
    alias = info.validation_alias
    for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
        if isinstance(choice, str):
            return choice
        if isinstance(choice, AliasPath) and len(choice.path) == 1:
            return str(choice.path[0])
    return name
