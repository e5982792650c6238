"""Finds the values in a tool's result that are meant for the engine, and not for the model."""

import dataclasses
from collections import deque
from collections.abc import Iterable, ValuesView
from itertools import islice
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from gravity._handoffs.values import Exit, Handoff, Named, Parallel
from gravity.pauses import Ask, Wait

type ControlValue = Handoff | Parallel | Ask | Wait | Named | Exit

_MAX_VISITS = 200_000
_SCALAR_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


def find_control_values(value: object) -> list[ControlValue]:
    """Each distinct control value that `value` is or contains, outermost first. No iterator is consumed."""
    if type(value) in _SCALAR_TYPES:
        return []
    found: list[ControlValue] = []
    visited_ids = set()
    remaining_visits = _MAX_VISITS
    queue = [value]
    for item in queue:
        if id(item) in visited_ids:
            continue
        visited_ids.add(id(item))
        if isinstance(item, Handoff | Parallel | Ask | Wait | Named | Exit):
            found.append(item)
        elif remaining_visits:
            children = list(islice(_get_children(item), remaining_visits))
            remaining_visits -= len(children)
            queue += [child for child in children if type(child) not in _SCALAR_TYPES]
    return found


def _get_children(value: Any) -> Iterable[object]:
    if isinstance(value, list | tuple | set | frozenset | deque | ValuesView):
        return value
    if isinstance(value, dict | frozendict):
        return value.values()
    if isinstance(value, BaseModel | SimpleNamespace):
        return vars(value).values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()
