"""Events as stored records: JSON text, which is checked against the event's class when it is read."""

import functools
import json
import typing
from dataclasses import MISSING, fields
from typing import Any, NotRequired, TypedDict, cast

import pydantic_core
from pydantic import TypeAdapter

from gravity.aliases import Json
from gravity.errors import StoreError
from gravity.events import FORMAT, TYPES, AnyEvent, Event
from gravity.usage import Tokens


def build_event[E: Event](cls: type[E], values: dict[str, Any]) -> E:
    """An event that takes `values` as its attributes. The frozen dataclass's constructor costs ten times as much."""
    event = object.__new__(cls)
    object.__setattr__(event, "__dict__", values)
    return event


def encode_event(values: dict[str, Any]) -> str:
    """The record for an event's `values`. It is ASCII, so that NUL and lone surrogates survive every database."""
    try:
        return pydantic_core.to_json(values, ensure_ascii=True).decode()
    except ValueError:  # a lone surrogate, which only the slower encoder can write
        return json.dumps(values, separators=(",", ":"))


def decode_event(record: str, session_id: str, seq: int) -> AnyEvent:
    """The event in `record`. Raises `StoreError` if it is damaged or has a newer format."""
    try:
        values = json.loads(record)
        version = values["v"]
        if version > FORMAT:
            raise StoreError(
                f"Session {session_id!r} was written by a newer Gravity (format {version}; this one reads up to "
                f"{FORMAT}). Nothing was changed. Upgrade Gravity to open it.",
                retryable=False,
            )
        cls = TYPES[values["type"]]
        if version == 1 and "usage" in values:  # format 1 stored it as the model gave it
            values["usage"] = normalize_usage(values["usage"])
        _get_adapter(cls.type).validate_python(values, strict=True)
    except ValueError, KeyError, TypeError, AttributeError, RecursionError:
        raise build_damage_error(session_id, seq) from None
    values["session_id"] = session_id
    values["seq"] = seq
    return cast(AnyEvent, build_event(cls, values))


def mark_internal[E: Event](event: E) -> E:
    return build_event(type(event), vars(event) | {"internal": True})


def build_damage_error(session_id: str, seq: int) -> StoreError:
    return StoreError(f"Event {seq} of session {session_id!r} is damaged. Restore it from a backup.", retryable=False)


def normalize_usage(usage: Json) -> Tokens | None:
    """The usage that a model reported, in the stored form. A custom model may omit a count, or give a float."""
    if not usage:
        return None
    normalized = {"input_tokens": None, "output_tokens": None, "cached_tokens": None, **usage}
    for name, value in usage.items():
        if value is None or (type(value) is int and name != "cost"):
            continue
        if name == "cost":
            normalized[name] = str(value)
        elif name in Tokens.__annotations__:
            normalized[name] = int(value)
    return cast(Tokens, normalized)


@functools.cache
def _get_adapter(event_type: str) -> TypeAdapter[Any]:
    """A validator for the records of `event_type`, in which a field that has a default may be missing."""
    cls = TYPES[event_type]
    hints = typing.get_type_hints(cls)
    required = {each.name: hints[each.name] for each in fields(cls) if each.default is MISSING}
    optional = {each.name: NotRequired[hints[each.name]] for each in fields(cls) if each.name not in required}
    return TypeAdapter(cast(Any, TypedDict)(cls.__name__, required | optional))
