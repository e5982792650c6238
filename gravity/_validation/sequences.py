"""The lists that a member is constructed with."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from gravity.errors import ConfigError


class _ReadOnlyList[T](list[T]):
    """A change would be listed and never take effect, so it raises."""

    def _refuse_change(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            "An agent's lists cannot change once it is built. To refer to an agent that is defined later, use its "
            'name, as in handoffs=["Triage"]. For any other change, use agent.clone(...).'
        )

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse_change
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change

    def __eq__(self, other: object) -> bool:
        """It reads back as equal to the list or the tuple that was given."""
        return super().__eq__(list(other) if isinstance(other, tuple) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


def read_sequence[T](items: Iterable[T], parameter: str) -> Sequence[T]:
    """A read-only copy of `items`."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise ConfigError(f"{parameter} must be a list, not one {type(items).__name__}. Write {parameter}=[...].")
    return _ReadOnlyList(items)
