"""The reducers that `gravity.state` offers."""

from typing import Any


def append(old: list[Any], new: Any) -> list[Any]:
    """A reducer: add an item, or the items of a list, to the end."""
    return [*old, *new] if isinstance(new, list) else [*old, new]


def add(old: Any, new: Any) -> Any:
    """A reducer: add a number."""
    return old + new
