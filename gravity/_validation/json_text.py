"""Parses JSON text from a model, within the limits on nesting and on containers."""

import json
import math
from typing import NoReturn

from gravity._validation.json_data import MAX_CONTAINERS, MAX_DEPTH
from gravity.aliases import Json
from gravity.errors import LimitError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_TO_SQUARE_BRACKETS = bytes.maketrans(b"{}", b"[]")


class DuplicateKeyError(ValueError):
    """An object has two different values for one key, and so more than one reading."""


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _parse_finite_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        _reject_constant(text[:20])
    return number


def _build_object(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] != value:
                raise DuplicateKeyError(f"the key {key!r:.100} has more than one value")
    return members


# With strict=False, a raw line break inside a string stands for itself.
_DECODER = json.JSONDecoder(
    parse_constant=_reject_constant, parse_float=_parse_finite_float, object_pairs_hook=_build_object, strict=False
)


def check_structure(text: str) -> None:
    """Raise `LimitError` if JSON `text` has too many containers or levels, before it costs the memory to parse it."""
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    structure = unescaped.encode("ascii", "ignore").translate(_TO_SQUARE_BRACKETS, _NOT_STRUCTURE)
    # Of the text, only quotes and brackets remain. Every second piece between quotes is the inside of a string.
    brackets = "".join(structure.decode().replace('""', "").split('"')[::2])
    if "[" * (MAX_DEPTH + 1) in brackets:
        raise _build_depth_error()
    if brackets.count("[") > MAX_CONTAINERS:
        raise _build_count_error()
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace("[]", "")
    if "[]" in brackets or brackets.count("[") > MAX_DEPTH:
        raise _build_depth_error()


def _build_count_error() -> LimitError:
    return LimitError(f"has more than {MAX_CONTAINERS:,} objects and arrays")


def _build_depth_error() -> LimitError:
    return LimitError(f"is nested more than {MAX_DEPTH} levels deep")


def load_json(text: str) -> Json:
    """The one JSON value in `text`. Raises `ValueError` or `LimitError`."""
    check_structure(text)
    return _DECODER.decode(text)


def load_json_at(text: str, index: int) -> tuple[Json, int]:
    """The JSON value that starts at `index`, and the index after it."""
    # The text around the value may have unpaired quotes, so brackets inside strings count too.
    if len(text) > MAX_CONTAINERS and text.count("{", index) + text.count("[", index) > MAX_CONTAINERS:
        raise _build_count_error()
    try:
        value, end = _DECODER.raw_decode(text, index)
    except RecursionError:
        raise _build_depth_error() from None
    check_structure(text[index:end])
    return value, end
