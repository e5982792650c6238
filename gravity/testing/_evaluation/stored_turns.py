"""The turns of a stored session, as routing cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gravity import events as e
from gravity._journal.codec import decode_event
from gravity._journal.reducer import begin_replay, replay_records
from gravity.aliases import Json
from gravity.testing._evaluation.cases import RoutingCase


@dataclass(frozen=True)
class RecordedCall:
    """A tool call of a stored turn. `updates` includes those that the tool made before it asked a question."""

    arguments: str
    outcome: e.ToolFinished
    updates: list[dict[str, Json]]


@dataclass
class StoredTurn:
    """What a replay needs of a turn.

    Attributes:
        records: The session's journal, of which the first `prefix_length` records precede the turn.
        charge_count: The model calls in those records.
        state: The values that were set together with the message, before any model or tool ran.
    """

    session_id: str
    records: Sequence[str]
    prefix_length: int
    charge_count: int
    message: e.UserMessage
    state: dict[str, Json] = field(default_factory=dict)
    calls: list[RecordedCall] = field(default_factory=list)
    answered_by: str = ""

    def to_case(self) -> RoutingCase:
        source = f"session {self.session_id!r}, event {self.message.seq}"
        imported = [_restore_message(message) for message in self.message.messages or ()]
        return RoutingCase(imported or self.message.content or "", self.answered_by, source)


def _restore_message(stored: dict[str, Json]) -> dict[str, Json]:
    """An imported message in the chat-completions form that it was given in."""
    if "tool_calls" not in stored:
        return stored
    calls = [
        {"id": call["id"], "type": "function", "function": {"name": call["tool"], "arguments": call["arguments"]}}
        for call in stored["tool_calls"]
    ]
    return stored | {"tool_calls": calls}


def list_stored_turns(session_id: str, records: list[str]) -> list[StoredTurn]:
    """The turns that a user's message began, and that ended with an answer or a handoff to a person."""
    collector = _TurnCollector(session_id, records)
    for seq, record in enumerate(records, 1):
        collector.add_event(decode_event(record, session_id, seq), record)
    return collector.turns


class _TurnCollector:
    _turn: StoredTurn | None = None
    _previous: e.Event | None = None

    def __init__(self, session_id: str, records: list[str]) -> None:
        self.turns: list[StoredTurn] = []
        self._records = records
        self._state = begin_replay(session_id, records)
        self._arguments: dict[str, str] = {}
        self._updates: dict[str, list[dict[str, Json]]] = {}
        """By call id. A call that was refused, as for invalid arguments, is absent: a replay refuses it by itself."""

    def add_event(self, event: e.AnyEvent, record: str) -> None:
        is_withdrawn = any(event.seq in each for each in self._state.withdrawn_ranges[-1:])
        replay_records(self._state, [record])
        match event:
            case _ if is_withdrawn:
                self._turn = None
            case e.UserMessage(refused=True):
                pass
            case e.UserMessage(same_turn=False):
                self._begin_turn(event)
            case e.UserMessage() | e.PromptFired() | e.HandoffStarted(by=str()):
                self._turn = None  # whoever answers now was not chosen by the turn's first message alone
            case e.RunFailed(ends_turn=True) | e.RunCancelled(ends_turn=True):
                self._turn = None
            case _ if self._turn:
                self._add_to_turn(self._turn, event)
        self._previous = event

    def _begin_turn(self, message: e.UserMessage) -> None:
        state = self._state
        self._arguments.clear()
        own_event_count = 2 if isinstance(self._previous, e.RunStarted) else 1
        prefix_length = state.length - own_event_count
        self._turn = StoredTurn(state.session_id, self._records, prefix_length, len(state.charges), message)

    def _add_to_turn(self, turn: StoredTurn, event: e.AnyEvent) -> None:
        match event:
            case e.StateChanged(call_id=None) if self._previous is turn.message:
                names = [*event.changes, *(str(operation["path"][0]) for operation in event.patch or ())]
                turn.state = {name: self._state.root.values[name] for name in names}
            case e.ModelFinished():
                self._arguments |= {call["id"]: call["arguments"] for call in event.calls}
            case e.ToolStarted():
                self._updates.setdefault(event.call_id, [])
            case e.RequestOpened(call_id=str(call_id)):
                self._updates.setdefault(call_id, []).extend(event.updates or ())
            case e.ToolFinished() if event.call_id in self._updates and event.call_id in self._arguments:
                updates = self._updates.pop(event.call_id) + (event.updates or [])
                turn.calls.append(RecordedCall(self._arguments.pop(event.call_id), event, updates))
            case e.RunCompleted() | e.RequestOpened(kind="human"):
                turn.answered_by = event.agent
                self.turns.append(turn)
                self._turn = None
