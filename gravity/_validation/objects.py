"""Unwraps a Python object by one level, into a mapping, an iterable or a scalar."""

import contextlib
import dataclasses
import enum
import inspect
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pydantic_core
from pydantic import BaseModel

_EXPORT_METHODS = ("_asdict", "model_dump", "to_dict", "as_dict", "tolist")
"""How namedtuples, database rows, SDK objects, data frames and arrays give their values."""


def unwrap_object(value: Any) -> object:
    """The data in `value`, in a form that its own type would validate again. Raises if there is none."""
    if isinstance(value, Mapping | list | tuple | set | frozenset | Iterator):
        return value
    if isinstance(value, BaseModel):
        try:
            return value.model_dump(mode="json", by_alias=True)
        except ValueError:  # a lone surrogate, bytes that are not text, or a field of an arbitrary type
            return value.model_dump(by_alias=True)
    if _is_dataclass_instance(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Collection) and type(value).__module__ in ("builtins", "collections", "array"):
        is_text = isinstance(value, bytes | bytearray | memoryview) or _has_own_str(value)
        if not is_text:
            return value
    return pydantic_core.to_jsonable_python(value)


def unwrap_result_object(value: Any) -> object:
    """The data in `value` that is meant for a reader: no private attribute, and no `repr`. Raises if there is none."""
    if isinstance(value, bytes | bytearray | memoryview):
        return f"[binary data, {len(value):,} bytes]"
    if isinstance(value, type | types.ModuleType) or inspect.isroutine(value):
        raise TypeError("code is not data")
    if isinstance(value, Mapping | BaseModel | enum.Enum | str):
        return unwrap_object(value)
    if (record := _read_record(value)) is not None:
        return record
    with contextlib.suppress(pydantic_core.PydanticSerializationError):
        return unwrap_object(value)
    if _has_own_str(value):
        return str(value)
    if isinstance(value, Iterable):
        return value
    if attributes := _read_attributes(value):
        return attributes
    raise TypeError("the object has no public attributes")


def _read_record(value: Any) -> object:
    """The values of an object that declares its fields, or None."""
    kind = type(value)
    if _is_dataclass_instance(value):
        return _select_public(value, [field.name for field in dataclasses.fields(value)])
    if hasattr(kind, "__attrs_attrs__"):
        return _select_public(value, [field.name for field in kind.__attrs_attrs__])
    if hasattr(kind, "__struct_fields__"):
        return _select_public(value, kind.__struct_fields__)
    for name in _EXPORT_METHODS:
        if callable(getattr(kind, name, None)):
            return getattr(value, name)()
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        return _read_row(value)
    return None


def _read_row(row: Any) -> dict[object, object]:
    """A row such as `sqlite3.Row`. A join can give two columns one name, and then only their indexes differ."""
    names = list(row.keys())
    if len({str(name).casefold() for name in names}) == len(names):
        return {name: row[name] for name in names}
    columns: dict[object, object] = {}
    for index, name in enumerate(names):
        columns[f"{name} ({index + 1})" if name in columns else name] = row[index]
    return columns


def _read_attributes(value: object) -> dict[str, object]:
    """The public attributes of a plain object. A client or a settings object keeps credentials among them."""
    names = list(getattr(value, "__dict__", ()))
    for base in type(value).__mro__:
        names += [name for name, member in vars(base).items() if isinstance(member, types.MemberDescriptorType)]
    public = _select_public(value, names)
    return {name: "[hidden]" if _is_credential_name(name) else member for name, member in public.items()}


def _is_credential_name(name: str) -> bool:
    suffixes = ("password", "passwd", "secret", "token", "apikey", "secretkey", "privatekey", "accesskey", "dsn")
    folded = name.casefold().replace("_", "")
    return folded.endswith(suffixes) or folded.startswith(("password", "credential", "authorization"))


def _select_public(value: object, names: Iterable[str]) -> dict[str, object]:
    return {name: getattr(value, name) for name in names if not name.startswith("_") and hasattr(value, name)}


def _is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _has_own_str(value: object) -> bool:
    return type(value).__str__ is not object.__str__
