"""The commands that wait in a session's mailbox, and their stored form."""

import json
import sys
import time
from dataclasses import dataclass, field
from typing import TypedDict

from gravity._engine.commands import OnPending
from gravity.aliases import Json
from gravity.errors import StoreError
from gravity.events import FORMAT, Outcome, StoredLimits
from gravity.stores.base import Session, StoredCommand, generate_session_id


@dataclass(kw_only=True)
class QueuedCommand:
    """`entry` names the sender's entry agent, which tells workers whose work a session without events is."""

    entry: str
    id: str = field(default_factory=generate_session_id)
    time: float = field(default_factory=lambda: time.time())


@dataclass(kw_only=True)
class Ticket(QueuedCommand):
    """The position in the queue of a caller who waits, and who stores and runs its input itself.

    Attributes:
        interrupts: A running turn is stopped while the ticket waits.
        length: Only a turn that began within this many events is stopped.
        operator: The ticket is for this operator's transfer, which passes all queued messages.
    """

    message_id: str | None = None
    interrupts: bool = False
    length: int = sys.maxsize
    operator: str | None = None


@dataclass(kw_only=True)
class QueuedMessage(QueuedCommand):
    """A message with its options.

    Attributes:
        length: As for a `Ticket`.
        steers: It joins a running turn.
        has_caller: Its caller waits. Unless it joins a running turn, it counts as that caller's ticket.
    """

    content: Json
    messages: list[Json] | None
    message_id: str | None
    tag: str | None = None
    on_pending: OnPending
    state: dict[str, Json] | None
    limits: StoredLimits | None
    interrupts: bool
    length: int = sys.maxsize
    steers: bool
    has_caller: bool


class QueuedAnswer(TypedDict):
    request_id: str
    outcome: Outcome
    by: str | None
    value: Json


@dataclass(kw_only=True)
class QueuedAnswers(QueuedCommand):
    answers: list[QueuedAnswer]
    state: dict[str, Json] | None
    limits: StoredLimits | None


@dataclass(kw_only=True)
class QueuedCancellation(QueuedCommand):
    """Cancels the turn that was open when the journal had `length` events, and no later one."""

    length: int
    by: str | None


@dataclass(kw_only=True)
class QueuedSignal(QueuedCommand):
    signal: str
    data: Json
    message_id: str | None


@dataclass(kw_only=True)
class QueuedPrompt(QueuedCommand):
    text: str
    due_at: float
    cancel_on_message: bool


_CLASSES: dict[str, type[QueuedCommand]] = {
    "ticket": Ticket,
    "message": QueuedMessage,
    "answers": QueuedAnswers,
    "cancellation": QueuedCancellation,
    "signal": QueuedSignal,
    "prompt": QueuedPrompt,
}
_TYPE_NAMES = {cls: name for name, cls in _CLASSES.items()}


def decode_command(stored: StoredCommand, session_id: str) -> QueuedCommand:
    try:
        values = json.loads(stored.text)
        if values.pop("v") <= FORMAT:
            return _CLASSES[values.pop("type")](**values)
    except ValueError, KeyError, TypeError, AttributeError:
        pass
    raise StoreError(
        f"Command {stored.position} in the mailbox of session {session_id!r} is damaged, or has a newer format.",
        retryable=False,
    )


async def add_command(session: Session, command: QueuedCommand) -> tuple[int, QueuedCommand]:
    """Returns the position and the stored command: `command`, or an earlier one for the same message or request."""
    text = json.dumps({"v": FORMAT, "type": _TYPE_NAMES[type(command)], **vars(command)}, separators=(",", ":"))
    # A full mailbox must not keep anyone from stopping the turn, or from closing the requests that block it.
    is_transfer = isinstance(command, Ticket) and command.operator is not None
    is_bounded = not (is_transfer or isinstance(command, QueuedAnswers | QueuedCancellation))
    stored = await session.store.add_command(session.id, text, _list_keys(command), is_bounded=is_bounded)
    return stored.position, command if stored.text == text else decode_command(stored, session.id)


def _list_keys(command: QueuedCommand) -> list[str]:
    match command:
        case QueuedAnswers():
            return [f"request:{answer['request_id']}" for answer in command.answers]
        case QueuedMessage(message_id=str(), has_caller=False):
            return [f"message:{command.message_id}"]
        case QueuedSignal(message_id=str()):
            return [f"signal:{command.message_id}"]
    return [f"command:{command.id}"]
