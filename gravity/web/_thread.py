"""A stored thread, as a run's messages are compared with it: what is new, a retry, an edit or a regenerate."""

from collections.abc import Sequence
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from gravity import Event, MessageConflictError, Team, events
from gravity.transcript import Message, drop_withdrawn_events, extract_messages
from gravity.web._access import Caller, Customer
from gravity.web._content import Content, is_same_content
from gravity.web._supervisor import Rewind


@dataclass(frozen=True)
class StoredMessage:
    message: Message
    event: Event

    @property
    def run_id(self) -> str | None:
        """The AG-UI run that brought the message, if one did."""
        return self.user_event.tag if self.user_event else None

    @property
    def user_event(self) -> events.UserMessage | None:
        """The event, unless the message is a reply or part of an imported history. Only then can it be withdrawn."""
        event = self.event
        return event if isinstance(event, events.UserMessage) and event.messages is None else None


class StoredThread:
    """`messages` has the messages by id, including the refused ones, which the client's thread still holds."""

    def __init__(self, team: Team, stored_events: Sequence[Event]) -> None:
        self.events = stored_events
        self.messages: dict[str, StoredMessage] = {}
        self._team = team
        self._kept_events = drop_withdrawn_events(stored_events)
        for event in self._kept_events:
            self.messages.update(
                (message.id, StoredMessage(message, event)) for message in extract_messages(team, event)
            )
            if isinstance(event, events.UserMessage) and event.refused and event.message_id:
                message = Message(event.message_id, None, event.content or "")
                self.messages[message.id] = StoredMessage(message, event)

    def list_open_requests(self) -> list[events.RequestOpened]:
        closed_ids = {event.request_id for event in self.events if isinstance(event, events.RequestResolved)}
        opened = [event for event in self._kept_events if isinstance(event, events.RequestOpened)]
        return [request for request in opened if request.request_id not in closed_ids]

    def is_edited(self, message: Message) -> bool:
        """Whether the thread has other content under the id of `message`."""
        stored = self.messages.get(message.id)
        if stored is None or is_same_content(message.content, stored.message.content):
            return False
        return not is_same_content(self._redact_content(message.content), stored.message.content)

    def check_not_withdrawn(self, message_id: str, run_id: str) -> None:
        """A late retry of a run must not undo the edit that replaced it."""
        stored = self.messages.get(message_id)
        if stored and stored.run_id == run_id:
            return
        for event in self.events:
            if isinstance(event, events.UserMessage) and (event.message_id, event.tag) == (message_id, run_id):
                raise HTTPException(409, "This run's message was withdrawn since. Use a new runId to send it again.")

    def plan_rewind(self, message_id: str, caller: Caller) -> Rewind:
        """Raises unless `caller` may withdraw the turn of this stored message, and all later ones."""
        stored = self.messages[message_id]
        if stored.user_event is None:
            raise MessageConflictError(
                f"The message {message_id!r:.100} is a reply or was imported, so it cannot be edited."
            )
        seq = stored.event.seq or 0
        if isinstance(caller, Customer) and not caller.may_rewind and self._has_effects(seq, caller):
            raise HTTPException(403, "This message cannot be edited or regenerated any more. Send a new message.")
        if stored.user_event.same_turn:
            raise MessageConflictError(
                f"The message {message_id!r:.100} joined a turn that had begun, so it cannot be edited or regenerated."
            )
        return Rewind(seq, expected_length=self.events[-1].seq or 0)

    def _has_effects(self, seq: int, customer: Customer) -> bool:
        """Whether a rewind to `seq` would withdraw more than conversation, or cancel an earlier turn's request."""
        transfer_call_ids: set[str] = set()
        for event in self._kept_events:
            if (event.seq or 0) < seq:
                continue
            if isinstance(event, events.ModelFinished):
                transfer_call_ids.update(call["id"] for call in event.calls if call.get("transfer"))
            elif _is_effect(event, transfer_call_ids, customer):
                return True
        return bool(self.list_open_requests())

    def _redact_content(self, content: Content) -> Content:
        redact = self._team.redact_text
        if isinstance(content, str):
            return redact(content)
        return [part | {"text": redact(part["text"])} if part["type"] == "text" else part for part in content]


def _is_effect(event: Event, transfer_call_ids: set[str], customer: Customer) -> bool:
    match event:
        case events.ToolStarted():
            return event.call_id not in transfer_call_ids
        case events.CallbackStarted() | events.RequestOpened() | events.RequestJoined() | events.RequestResolved():
            return True
        case events.SignalReceived() | events.PromptFired():
            return True
        case events.PromptScheduled():
            return not event.cancel_on_message
        case events.AgentMessage() | events.HandoffStarted():
            return event.by is not None
        case events.RunCancelled():
            return event.by not in (None, customer.name)
    return False
