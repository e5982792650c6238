"""Where listeners subscribe."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol
lazy from difflib import get_close_matches

from pyee import EventEmitter

from gravity.errors import ConfigError
from gravity.events import TYPES, Event
from gravity.models.base import Model, ModelRequest

if TYPE_CHECKING:
    from gravity._listener_types import Subscribe

type Listener = Callable[[Event], Any]


class Observer(Protocol):
    """Follows one call from inside, as a tracer must. It is called in the task that acts, and must not raise."""

    def begin(self, agent: str, run_id: str, previous: str | None) -> str | None:
        """A run opens. What this returns is stored as its `trace`, and is `previous` for the turn's next run."""

    def hear(self, event: Event) -> None:
        """An event was created. It is not stored yet, and may never be."""

    def around_model(self, model: Model, request: ModelRequest) -> AbstractContextManager[object]:
        """Encloses a model call."""

    def around_tool(self, call_id: str) -> AbstractContextManager[object]:
        """Encloses a tool's body."""

    def close(self, error: BaseException | None) -> None:
        """The call is over. This runs in the task that called `begin`."""


class Emitter(EventEmitter):
    """A `pyee.EventEmitter` for Gravity's events. Listen to one type by its name, or to all with `"*"`.

    Listeners may be sync or async. They are called one at a time, in the order they were added.
    """

    observer: Callable[[str], Observer] | None = None
    """Makes a call's `Observer`, given the entry's name. Of a run's emitters, the outermost that has one counts."""

    if TYPE_CHECKING:
        on: Subscribe  # type: ignore[assignment]
        once: Subscribe  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__()
        self._order: dict[tuple[str, Callable[..., Any]], None] = {}
        self._by_type: dict[str, tuple[Listener, ...]] = {}
        self.has_listeners = False

    def _add_event_handler(self, event: str, k: Callable[..., Any], v: Callable[..., Any]) -> None:
        _check_listener(event, k)
        super()._add_event_handler(event, k, v)
        with self._lock:
            self._order[event, k] = None
            self.has_listeners = True
            self._by_type = {}

    def _remove_listener(self, event: str, f: Callable[..., Any]) -> None:
        super()._remove_listener(event, f)
        self._order.pop((event, f), None)
        self.has_listeners = bool(self._order)
        self._by_type = {}

    def remove_all_listeners(self, event: str | None = None) -> None:
        with self._lock:
            for name, f in [key for key in self._order if event in (None, key[0])]:
                self._remove_listener(name, f)

    def listeners_of(self, type: str) -> tuple[Listener, ...]:
        """What to call for an event of this type. pyee's own `emit` neither awaits nor survives a listener."""
        found = self._by_type.get(type)
        if found is None:
            with self._lock:
                # pyee maps each listener to the function to call, which for `once` also unsubscribes it.
                found = tuple(self._events[name][f] for name, f in self._order if name in (type, "*"))
                self._by_type[type] = found
        return found


def _check_listener(event: str, listener: object) -> None:
    if not isinstance(event, str) or not callable(listener):
        raise ConfigError('A listener takes an event type and a function: events.on("handoff_started", print).')
    if event not in TYPES and event != "*":
        for suggestion in get_close_matches(event.lower(), TYPES, n=1, cutoff=0.85):
            raise ConfigError(
                f"There is no event {event!r}, so its listener would never run. Did you mean {suggestion!r}?"
            )


def check_emitter(events: object) -> Emitter | None:
    if events is None or isinstance(events, Emitter):
        return events
    raise ConfigError(f"events must be a gravity.Emitter, not {type(events).__name__}.")
