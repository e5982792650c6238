"""JSON data: how values become it, and how large it may be."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from pydantic import ValidationError

from gravity._validation.objects import unwrap_object, unwrap_result_object
from gravity.aliases import Duration, Json
from gravity.errors import ConfigError, LimitError

log = logging.getLogger("gravity")

MAX_DEPTH = 100
MAX_VALUE = 4_000_000
"""Characters in a payload, a state, an answer, a call's arguments or a tool's result."""
MAX_INPUT = 32_000_000
"""Characters in the input of one call, images and imported messages included."""
MAX_CONTAINERS = 250_000
"""Objects and arrays in one value. Each takes two characters as text, but up to 200 bytes in memory."""

_MAX_DECIMAL_BITS = 14_000
"""Python refuses to write a longer integer in decimal."""
_MIN_BULK_LENGTH = 32
_BULK_LENGTH = 10_000
_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})

dump_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def to_json(value: object, what: str, *, limit: int = MAX_VALUE, lenient: bool = False) -> Json:
    """A copy of `value` as plain JSON data. `what` names it in errors.

    With `lenient` nothing is refused: what does not fit becomes a marker. That is for values whose effect has happened.
    """
    converter = _LenientConverter(what, limit) if lenient else _Converter(what, limit)
    return converter.convert(value, 0)


class _Converter:
    """Copies a value, and raises at the first limit that it exceeds."""

    __slots__ = ("container_count", "limit", "remaining", "what")

    def __init__(self, what: str, limit: int) -> None:
        self.what = what
        self.limit = limit
        self.remaining = limit
        self.container_count = 0

    def convert(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if kind is str:
            self.remaining -= len(value) + 2
        elif kind is int and value.bit_length() >= _MAX_DECIMAL_BITS:
            return self.convert(hex(value), depth)
        elif kind is float and not math.isfinite(value):
            return self.convert(json.dumps(value), depth)
        elif kind is int or kind is float:
            self.remaining -= len(repr(value)) + 1
        else:
            self.remaining -= 2
        if self.remaining < 0:
            self.on_size_exceeded()
        if kind in _SCALAR_TYPES:
            return value
        if depth >= MAX_DEPTH:
            return self.on_depth_exceeded()
        if kind is not dict and kind is not list:
            return self.convert_object(value, depth)
        return self.convert_mapping(value, depth + 1) if kind is dict else self.convert_list(value, depth + 1)

    def convert_object(self, value: object, depth: int) -> Json:
        unwrapped = self.unwrap(value)
        if isinstance(unwrapped, Mapping):
            return self.convert_mapping(unwrapped, depth + 1)
        if isinstance(unwrapped, Iterable) and not isinstance(unwrapped, str):
            return self.convert_items(unwrapped, depth + 1)
        return self.convert(unwrapped, depth + (type(unwrapped) not in _SCALAR_TYPES))

    def convert_mapping(self, mapping: Mapping[Any, Any], depth: int) -> Json:
        self.count_container()
        members: dict[str, Json] = {}
        for key, member in mapping.items():
            if self.remaining < 0:
                members["[cut]"] = "too large"
                break
            name = self.convert(key, depth)
            if type(name) is not str:
                name = dump_json(name)
            if name in members:
                name = self.on_duplicate_key(name, len(members))
            members[name] = self.convert(member, depth)
        return members

    def convert_list(self, items: list[Any], depth: int) -> Json:
        if len(items) >= _MIN_BULK_LENGTH and (size := _measure_scalars(items, self.remaining)):
            self.count_container()
            self.remaining -= size
            return items.copy()
        return self.convert_items(items, depth)

    def convert_items(self, items: Iterable[Any], depth: int) -> Json:
        self.count_container()
        converted = []
        for item in items:
            if self.remaining < 0:
                converted.append("[cut: too large]")
                break
            converted.append(self.convert(item, depth))
        return converted

    def unwrap(self, value: object) -> object:
        try:
            return unwrap_object(value)
        except Exception:
            raise ConfigError(f"{self.what} holds a {type(value).__name__}, which cannot be stored as JSON.") from None

    def count_container(self) -> None:
        self.container_count += 1
        if self.container_count > MAX_CONTAINERS:
            raise LimitError(f"{self.what} has more than {MAX_CONTAINERS:,} objects and arrays.")

    def on_size_exceeded(self) -> None:
        raise LimitError(
            f"{self.what} is larger than {self.limit:,} characters. Keep it elsewhere and pass a reference."
        )

    def on_depth_exceeded(self) -> Json:
        raise LimitError(f"{self.what} is nested more than {MAX_DEPTH} levels deep, or contains itself.")

    def on_duplicate_key(self, name: str, index: int) -> str:
        raise ConfigError(f"{self.what} has two keys that are both {name!r:.100} in JSON.")


class _LenientConverter(_Converter):
    """Copies a value, with a marker in place of whatever does not fit."""

    __slots__ = ("logged_types",)

    def __init__(self, what: str, limit: int) -> None:
        super().__init__(what, limit)
        self.logged_types: set[type] = set()

    def unwrap(self, value: object) -> object:
        try:
            return unwrap_result_object(value)
        except Exception as error:
            return self.describe_unreadable(value, error)

    def convert_object(self, value: object, depth: int) -> Json:
        try:
            return super().convert_object(value, depth)
        except Exception as error:  # raised by its iterator
            return self.describe_unreadable(value, error)

    def describe_unreadable(self, value: object, error: Exception) -> str:
        kind = type(value)
        if kind not in self.logged_types:
            self.logged_types.add(kind)
            log.warning(
                "%s holds a %s.%s, which cannot be converted to JSON (%s). Use its values instead.",
                self.what,
                kind.__module__,
                kind.__qualname__,
                type(error).__name__,
            )
        return f"[a value of type {kind.__name__} that cannot be shown]"

    def count_container(self) -> None:
        pass

    def on_size_exceeded(self) -> None:
        pass

    def on_depth_exceeded(self) -> Json:
        self.remaining -= self.limit // 100  # bounds the traversal of a value that contains itself
        return "[nested too deeply]"

    def on_duplicate_key(self, name: str, index: int) -> str:
        return f"{name} ({index + 1})"


def _measure_scalars(items: list[Any], limit: int) -> int | None:
    """The size of a list of JSON scalars, measured in C. None if it has other items, or is larger than `limit`."""
    kinds = set(map(type, items))
    if kinds == {str}:
        size = sum(map(len, items)) + 2 * len(items)
        return size if size <= limit else None
    if not kinds <= _SCALAR_TYPES:
        return None
    if str in kinds and sum(len(item) for item in items if type(item) is str) > limit:
        return None
    size = 0
    for start in range(0, len(items), _BULK_LENGTH):
        try:
            size += len(_dump_compact(items[start : start + _BULK_LENGTH])) - 1
        except ValueError:  # an infinite float, or a very long integer
            return None
        if size > limit:
            return None
    return size


_dump_compact = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def copy_json(value: Json) -> Json:
    """A deep copy of plain JSON data."""
    if type(value) is dict:
        return {key: copy_json(member) for key, member in value.items()}
    if type(value) is list:
        return [copy_json(member) for member in value]
    return value


def map_objects(value: Json, transform: Callable[[dict[str, Json]], Json]) -> Json:
    """A copy of JSON data in which `transform` was applied to each object, innermost first."""
    if isinstance(value, dict):
        return transform({key: map_objects(member, transform) for key, member in value.items()})
    if isinstance(value, list):
        return [map_objects(item, transform) for item in value]
    return value


def truncate_text(text: str, limit: int) -> str:
    """`text` within about `limit` characters: its start and its end, with a marker between them."""
    if len(text) <= limit:
        return text
    tail_length = limit // 4
    head = text[: limit - tail_length]
    tail = text[len(text) - tail_length :]
    return f"{head}\n[... truncated: {len(text) - limit:,} characters were cut here ...]\n{tail}"


def replace_surrogates(text: str) -> str:
    """`text` with each lone surrogate replaced, so that it can be written as UTF-8."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_seconds(duration: Duration, what: str) -> float:
    """A duration, given as seconds or a `timedelta`, in seconds."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not (is_number and seconds >= 0):
        raise ConfigError(f"{what} must be seconds or a timedelta, and not negative; got {duration!r}.")
    return float(seconds)


def format_validation_error(error: ValidationError) -> str:
    """The first errors that pydantic found, without the values, which may be large or secret."""
    if error.error_count() > 10_000:  # listing them costs a kilobyte each
        return f"{error.error_count():,} values do not fit"
    details = error.errors(include_url=False, include_input=False)[:10]
    return truncate_text("; ".join(f"{format_path(each['loc'])}: {each['msg']}" for each in details), 2000)


def format_path(path: Iterable[str | int]) -> str:
    """The location of a value inside another, such as `items.0.name`."""
    return ".".join(map(str, path)) or "value"
