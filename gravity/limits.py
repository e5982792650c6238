"""The bounds of a turn."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Self, cast

from gravity._validation.json_data import to_seconds
from gravity.aliases import Duration
from gravity.errors import ConfigError
from gravity.events import StoredLimits

_MINIMUM_COUNTS = {"max_depth": 0, "max_visits": 1, "max_turns": 0, "max_tokens": 0, "max_result": 100}
_COST_FIELDS = ("max_cost", "max_session_cost")
_OPTIONAL_FIELDS = ("max_tokens", *_COST_FIELDS)
_NOT_GIVEN: Any = sentinel("NOT_GIVEN")


# `dataclasses.replace` passes every field back to the constructor. These types tell a default from an equal argument.
class _DefaultInt(int):
    pass


class _DefaultFloat(float):
    pass


@dataclass(frozen=True)
class Limits:
    """The bounds of a turn. They are stored with it, so they hold after a pause or a restart.

    A limit that is left out keeps its value: the turn's, else the team's, else the default. None lifts a limit
    that has no default.

    Attributes:
        max_depth: Handoffs in a turn. A return takes its handoffs off the count.
        max_visits: How often one agent may hold the conversation in a turn. Raise it to allow hand-backs.
        max_turns: Model calls in a turn.
        max_tokens: Reported tokens after which no further model call is made in the turn.
        wait: How long a call waits for a session that another holds.
        max_result: Characters of a tool result or payload that a model is shown. The journal keeps the rest.
        max_cost: US dollars after which no further model call is made in the turn.
        max_session_cost: The same for all turns of the session together.
    """

    max_depth: int = _DefaultInt(16)
    max_visits: int = _DefaultInt(1)
    max_turns: int = _DefaultInt(50)
    max_tokens: int | None = _NOT_GIVEN
    wait: Duration = field(default=_DefaultFloat(30.0))
    max_result: int = field(default=_DefaultInt(64_000), kw_only=True)
    max_cost: Decimal | float | None = field(default=_NOT_GIVEN, kw_only=True)
    max_session_cost: Decimal | float | None = field(default=_NOT_GIVEN, kw_only=True)
    _left_out: frozenset[str] = field(default=frozenset(), kw_only=True, repr=False, compare=False)
    """The optional fields that are None because they were not given."""

    def __post_init__(self) -> None:
        left_out = set()
        for name in _OPTIONAL_FIELDS:
            value = getattr(self, name)
            if value is _NOT_GIVEN or (value is None and name in self._left_out):
                left_out.add(name)
                object.__setattr__(self, name, None)
        object.__setattr__(self, "_left_out", frozenset(left_out))
        to_seconds(self.wait, "Limits.wait")
        for name, minimum in _MINIMUM_COUNTS.items():
            _check_count(name, getattr(self, name), minimum)
        for name in _COST_FIELDS:
            _check_cost(name, getattr(self, name))

    def __replace__(self, /, **changes: Any) -> Self:
        return type(self)(**(_get_given(self) | changes))

    def over(self, base: Limits | None) -> Limits:
        """These limits, with those of `base` where one was left out."""
        return self if base is None else Limits(**(_get_given(base) | _get_given(self)))


def _check_count(name: str, value: object, minimum: int) -> None:
    if value is None and name in _OPTIONAL_FIELDS:
        return
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise ConfigError(f"Limits.{name} must be a whole number, {minimum} or more; got {value!r}.")


def _check_cost(name: str, value: object) -> None:
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if value is not None and not (is_number and Decimal(str(value)).is_finite() and Decimal(str(value)) >= 0):
        raise ConfigError(f"Limits.{name} must be a number of US dollars, 0 or more; got {value!r}.")


def _get_given(limits: Limits) -> dict[str, Any]:
    left_out = {*limits._left_out, "_left_out"}
    return {
        name: value
        for name, value in vars(limits).items()
        if name not in left_out and not isinstance(value, _DefaultInt | _DefaultFloat)
    }


DEFAULT_LIMITS = Limits()


def dump_limits(limits: Limits) -> StoredLimits:
    """The limits that were given and that belong to the turn, as the journal keeps them."""
    given = _get_given(limits)
    given.pop("wait", None)
    for name in _COST_FIELDS:
        if given.get(name) is not None:
            given[name] = str(given[name])
    return cast(StoredLimits, given)


def load_limits(stored: StoredLimits | None, base: Limits) -> Limits:
    """`base`, with the `stored` limits in place of its own."""
    if not stored:
        return base
    given: dict[str, Any] = dict(stored)
    for name in _COST_FIELDS:
        if given.get(name) is not None:
            given[name] = Decimal(given[name])
    return Limits(**(_get_given(base) | given))
