"""History filters: what a receiver is shown (`Handoff(history=...)`), and an agent's window (`Agent(history=...)`).

A filter is any function, sync or async, from a list of exchanges to a list of exchanges. It may drop them, change
them with `dataclasses.replace`, or make new ones. Whatever it returns, the request stays valid.
"""

import json
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from gravity.aliases import Json
from gravity.errors import ConfigError
from gravity.models.base import Model

__all__ = ["Call", "Exchange", "Filter", "last", "none", "summary", "without_tools"]


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call with its result, which is None while the call is unfinished. `arguments` is JSON text."""

    name: str
    arguments: str = "{}"
    result: str | None = None
    id: str = ""

    @property
    def args(self) -> dict[str, Json]:
        """The arguments as data."""
        args: dict[str, Json] = json.loads(self.arguments)
        return args


@dataclass(frozen=True, slots=True)
class Exchange:
    """A user message, or one model reply with all its tool results.

    Attributes:
        role: `user`, `assistant`, or `summary`.
        agent: Who replied. None for a user message and for an imported reply.
        content: Text, or for a user message perhaps a list of content parts.
    """

    role: str
    agent: str | None = None
    content: str | list[dict[str, Json]] = ""
    calls: tuple[Call, ...] = ()
    origin: Any = field(default=None, repr=False, compare=False, kw_only=True)


type Filter = Callable[[list[Exchange]], Iterable[Exchange] | Awaitable[Iterable[Exchange]]]


def last(n: int) -> Callable[[list[Exchange]], list[Exchange]]:
    """A filter that keeps the last `n` exchanges."""
    _check_count("n", n)
    return lambda items: items[-n:] if n else []


def without_tools(items: list[Exchange]) -> list[Exchange]:
    """A filter that keeps what was said, and drops tool calls and their results."""
    return [replace(item, calls=()) if item.calls else item for item in items if item.content or not item.calls]


def none(items: list[Exchange]) -> list[Exchange]:
    """A filter that keeps nothing. A receiver still gets the brief and the payload."""
    return []


@dataclass(frozen=True)
class Summary:
    """The filter that `summary` returns."""

    model: str | Model
    keep: int
    over: int | None

    async def __call__(self, items: list[Exchange]) -> list[Exchange]:
        summarize = current_summarizer.get(None)
        if summarize is None:
            raise ConfigError("A summary filter works inside a run only: pass it as history=.")
        return await summarize(self, items)


current_summarizer: ContextVar[Callable[[Summary, list[Exchange]], Awaitable[list[Exchange]]]] = ContextVar(
    "gravity_current_summarizer"
)
"""Set by the engine around a filter, as it alone calls models and stores events."""


def summary(model: str | Model, *, keep: int = 4, over: int | None = None) -> Summary:
    """A filter that replaces all but the last `keep` exchanges with a summary, once there are more than `over`.

    The summary is stored, and its model call is counted. In a window, the next one is made when more than `over`
    exchanges follow it. By default `over` is 0 on a handoff, and `keep + 40` in a window.
    """
    _check_count("keep", keep)
    if over is not None:
        _check_count("over", over)
    if not isinstance(model, str) and not hasattr(model, "complete"):
        raise ConfigError(f"summary needs a model or a model's name, not {type(model).__name__}.")
    return Summary(model, keep, over)


def check_filter(history: object) -> None:
    if history is last or history is summary:
        raise ConfigError("Call the filter first: history=last(3), or history=summary(model).")
    if history is not None and not callable(history):
        raise ConfigError(f"history must be a filter, such as gravity.history.last(3), not {history!r}.")


def _check_count(name: str, value: int) -> None:
    if type(value) is not int or value < 0:
        raise ConfigError(f"{name} must be a whole number, 0 or more; got {value!r}.")
