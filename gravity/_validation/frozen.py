"""Read-only JSON data, for `ctx.state`: a change to a copy of the state would be lost in silence."""

from typing import Any, NoReturn

from gravity.aliases import Json
from gravity.errors import ConfigError


def _refuse_change(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise ConfigError("ctx.state cannot be changed in place. Call ctx.update(name=new_value).")


class FrozenDict(dict[str, Json]):
    """A `dict` that raises on every change. Its copies are plain, at every depth."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = update = setdefault = pop = popitem = clear = _refuse_change

    def copy(self) -> dict[str, Json]:
        return {key: _thaw_json(member) for key, member in self.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


class FrozenList(list[Json]):
    """A `list` that raises on every change. Its copies are plain, at every depth."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = extend = insert = remove = pop = clear = sort = reverse = _refuse_change

    def copy(self) -> list[Json]:
        return [_thaw_json(item) for item in self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)


def freeze_json(value: Json) -> Json:
    """A read-only deep copy of JSON data."""
    if isinstance(value, dict):
        return FrozenDict({key: freeze_json(member) for key, member in value.items()})
    if isinstance(value, list):
        return FrozenList([freeze_json(item) for item in value])
    return value


def _thaw_json(value: Json) -> Json:
    return value.copy() if isinstance(value, FrozenDict | FrozenList) else value
