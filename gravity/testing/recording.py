"""Recording events, and asserting on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

from gravity._validation.suggestions import suggest_name
from gravity.driver import Driver
from gravity.emitter import Emitter
from gravity.errors import ConfigError
from gravity.events import TYPES, Event


class Recording(list[Event]):
    """The events that were emitted, in order. A failed assertion shows expected and actual side by side."""

    @property
    def types(self) -> list[str]:
        return [event.type for event in self]

    def of(self, type: str) -> list[Any]:
        """The events of one type."""
        _check_event_types(type)
        return [event for event in self if event.type == type]

    def assert_types(self, *types: str) -> None:
        """Exactly these types were emitted, in this order."""
        __tracebackhide__ = True
        if list(_check_event_types(*types)) != self.types:
            raise _make_mismatch_error("The events differ.", types, self.types)

    def assert_order(self, *types: str) -> None:
        """These types were emitted in this order, with any others between them."""
        __tracebackhide__ = True
        remaining_types = iter(self.types)
        if not all(type in remaining_types for type in _check_event_types(*types)):
            raise _make_mismatch_error("The events did not come in this order.", types, self.types)

    def assert_emitted(self, type: str, /, **fields: Any) -> Any:
        """An event of this type with these fields was emitted. Returns the first."""
        __tracebackhide__ = True
        if matches := self._find_matching(type, fields):
            return matches[0]
        raise _make_mismatch_error(
            "No such event was emitted.", [_format_event(type, fields)], self._format_events(type, fields) or self.types
        )

    def assert_not_emitted(self, type: str, /, **fields: Any) -> None:
        """No event of this type with these fields was emitted."""
        __tracebackhide__ = True
        if self._find_matching(type, fields):
            raise _make_mismatch_error(
                "The event was emitted.", [f"no {_format_event(type, fields)}"], self._format_events(type, fields)
            )

    def assert_handoffs(self, *hops: tuple[str, str]) -> None:
        """Exactly these handoffs were made, each given as `(sender, target)`."""
        __tracebackhide__ = True
        actual = [(event.agent, event.target) for event in self.of("handoff_started")]
        if actual != [tuple(hop) for hop in hops]:
            expected_lines = [" -> ".join(hop) for hop in hops]
            raise _make_mismatch_error("The handoffs differ.", expected_lines, [" -> ".join(hop) for hop in actual])

    def _find_matching(self, type: str, fields: dict[str, Any]) -> list[Any]:
        events = self.of(type)
        known_fields = TYPES[type].__dataclass_fields__
        for name in fields.keys() - known_fields.keys():
            raise ConfigError(f"{type} has no field {name!r}.{suggest_name(name, known_fields)}")
        return [event for event in events if all(getattr(event, name) == value for name, value in fields.items())]

    def _format_events(self, type: str, fields: dict[str, Any]) -> list[str]:
        return [_format_event(type, {name: getattr(event, name) for name in fields}) for event in self.of(type)]


@contextmanager
def record(*sources: Driver | Emitter) -> Iterator[Recording]:
    """Record the events of agents, teams or emitters during the block. Each event is recorded once."""
    emitters = {source.events if isinstance(source, Driver) else source for source in sources}
    if not emitters or not all(isinstance(emitter, Emitter) for emitter in emitters):
        raise ConfigError("record() takes an agent, a team or an emitter.")
    events = Recording()
    # Holding each event keeps its id unique, even if the test clears the recording.
    events_by_id: dict[int, Event] = {}

    def record_event(event: Event) -> None:
        if id(event) not in events_by_id:
            events_by_id[id(event)] = event
            events.append(event)

    for emitter in emitters:
        emitter.on("*", record_event)
    try:
        yield events
    finally:
        for emitter in emitters:
            if record_event in emitter.listeners("*"):
                emitter.remove_listener("*", record_event)


def _check_event_types(*types: str) -> Sequence[str]:
    """A mistyped name would make an assertion of absence pass silently."""
    for type in types:
        if type not in TYPES:
            raise ConfigError(f"There is no event {type!r}.{suggest_name(str(type), TYPES)}")
    return types


def _format_event(type: str, fields: dict[str, Any]) -> str:
    return " ".join([type, *(f"{name}={value!r}" for name, value in fields.items())])


def _make_mismatch_error(headline: str, expected: Sequence[str], actual: Sequence[str]) -> AssertionError:
    rows = [(" ", "expected", "actual")]
    matcher = SequenceMatcher(None, expected, actual, autojunk=False)
    for opcode, expected_start, expected_end, actual_start, actual_end in matcher.get_opcodes():
        marker = " " if opcode == "equal" else "!"
        pairs = zip_longest(expected[expected_start:expected_end], actual[actual_start:actual_end], fillvalue="")
        rows += [(marker, left, right) for left, right in pairs]
    width = max(len(left) for _, left, _ in rows)
    lines = [f"{marker} {left:<{width}} | {right}" for marker, left, right in rows]
    return AssertionError("\n".join([headline, *lines]))
