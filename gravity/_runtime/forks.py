"""Fork handling: a child process must not use its parent's threads, locks or connections."""

import os
from collections.abc import Callable

_fork_count = 0


def register_fork_hooks(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which does not exist on Windows."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def get_fork_count() -> int:
    """The number of forks that led to this process."""
    return _fork_count


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


register_fork_hooks(after_in_child=_count_fork)


class ProcessLocal[T]:
    """A value that `factory` builds on first use in each process.

    If two threads race, `factory` may run twice, and both get the same value. A child keeps its parent's value
    referenced: finalising it would close sockets and selectors that the two processes share.
    """

    __slots__ = ("_factory", "_values")

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values: dict[int, T] = {}

    def get(self) -> T:
        value = self._values.get(_fork_count)
        if value is None:
            value = self._values.setdefault(_fork_count, self._factory())
        return value

    def get_existing(self) -> T | None:
        """The value of this process, or None if it was not built yet."""
        return self._values.get(_fork_count)

    def list_inherited(self) -> list[T]:
        """The values of this process's ancestors, for an owner that must keep them referenced after its own end."""
        return [value for fork_count, value in self._values.items() if fork_count != _fork_count]
