"""The `Handoff` value and its targets."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Final, Self

from gravity._validation.json_data import to_json
from gravity.aliases import Json
from gravity.errors import ConfigError
from gravity.history import Filter, check_filter

MAX_BRANCHES = 5_000
"""The branches in one turn, at all depths."""


class Exit(enum.Enum):
    """The targets that are not agents."""

    END = "END"
    PARENT = "PARENT"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


END: Final = Exit.END
"""The target that finishes the turn, with the payload as its output."""
PARENT: Final = Exit.PARENT
"""The target that gives the payload to the agent that is waiting; with none, `END`."""


class Named:
    """The base of what can be a target: an agent, a router, a person or a team."""

    name: str
    description: str | None


type Target = str | Named | Exit


@dataclass(frozen=True, init=False)
class Handoff:
    """Return it from a tool or a router to pass the conversation on.

    Attributes:
        target: Given as a name or an agent, and read as a name; or `END` or `PARENT`.
        payload: Data for the target, read back as JSON.
        history: A filter that narrows what the target is shown.
        update: A state update, applied only if the handoff is taken.
        returns: The sender waits, and the target's answer becomes the result of its call.
    """

    target: Any
    payload: Json = None
    history: Filter | None = field(default=None, repr=False)
    update: dict[str, Json] | None = None
    returns: bool = False
    member: Named | None = field(default=None, init=False, repr=False, compare=False)

    def __init__(
        self,
        target: Target,
        payload: Any = None,
        *,
        history: Filter | None = None,
        update: Mapping[str, Any] | None = None,
        returns: bool = False,
    ) -> None:
        if not isinstance(target, str | Named | Exit):
            raise ConfigError(f"A handoff's target is an agent, a name, END or PARENT, not {type(target).__name__}.")
        check_returns(target, returns)
        check_filter(history)
        set_field = super().__setattr__  # the class is frozen
        set_field("target", _get_target_name(target))
        set_field("payload", _read_payload(payload))
        set_field("history", history)
        set_field("update", _read_update(update))
        set_field("returns", returns)
        set_field("member", target if isinstance(target, Named) else None)

    def __replace__(self, /, **changes: Any) -> Self:
        """For `copy.replace`. It keeps `member`, and takes `payload` and `update` as JSON data, without a copy."""
        arguments: dict[str, Any] = {
            "target": self.member or self.target,
            "history": self.history,
            "returns": self.returns,
        }
        data = {name: changes.pop(name, getattr(self, name)) for name in ("payload", "update")}
        changed = type(self)(**(arguments | changes))
        for name, value in data.items():
            object.__setattr__(changed, name, value)
        return changed


@dataclass(frozen=True, init=False)
class Parallel:
    """Return it from a tool or a router to run several handoffs at the same time, each in a branch of its own.

    The list of their answers, in the order given, is the call's result, or the router's next `ctx.payload`.

    Attributes:
        handoffs: One agent may be the target of many.
        max_concurrency: The branches that run at once.
    """

    handoffs: tuple[Handoff, ...]
    max_concurrency: int

    def __init__(self, handoffs: Iterable[Handoff], max_concurrency: int = 16) -> None:
        if isinstance(handoffs, str) or not isinstance(handoffs, Iterable):
            raise ConfigError(f"Parallel takes a list of Handoff values, not one {type(handoffs).__name__}.")
        if type(max_concurrency) is not int or max_concurrency < 1:
            raise ConfigError(f"max_concurrency must be a whole number, 1 or more; got {max_concurrency!r}.")
        items = tuple(islice(handoffs, MAX_BRANCHES + 1))  # the engine refuses that many, also from an endless iterator
        for index, item in enumerate(items):
            if not isinstance(item, Handoff) or isinstance(item.target, Exit):
                raise ConfigError(f"Item {index} of Parallel must be a Handoff to a member; got {item!r:.100}.")
        object.__setattr__(self, "handoffs", items)
        object.__setattr__(self, "max_concurrency", max_concurrency)


def check_returns(target: object, returns: bool) -> None:
    if returns and isinstance(target, Exit):
        raise ConfigError(f"Nothing can return from {target}. Leave out returns=True.")


def _get_target_name(target: Target) -> str | Exit:
    if isinstance(target, Named):
        return target.name
    # A member of a string enum stands for its value.
    return str.__str__(target) if isinstance(target, str) else target


def _read_payload(payload: object) -> Json:
    return None if payload is None else to_json(payload, "The handoff's payload")


def _read_update(update: object) -> Json:
    if not isinstance(update, Mapping | None):
        raise ConfigError(f"A handoff's update maps fields to values; got a {type(update).__name__}.")
    return to_json(update, "The handoff's update") if update else None
