"""Commands: what a call asks of a session."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from gravity._handoffs.values import Handoff
from gravity._validation.inputs import UserInput
from gravity.aliases import Json
from gravity.emitter import Emitter
from gravity.limits import Limits
from gravity.pauses import Decision
from gravity.stores.base import Session

type OnPending = Literal["raise", "cancel", "keep"]
type OnBusy = Literal["queue", "steer", "interrupt"]


@dataclass(frozen=True, slots=True, kw_only=True)
class CallOptions:
    """A call's `RunOptions`, validated."""

    deps: Any = None
    state: dict[str, Json] | None = None
    limits: Limits | None = None
    events: Emitter | None = None
    message_id: str | None = None
    tag: str | None = None
    on_pending: OnPending = "raise"
    on_busy: OnBusy = "queue"
    submit_on_cancel: bool = False


DEFAULT_OPTIONS = CallOptions()


@dataclass(slots=True)
class Command:
    session: Session
    options: CallOptions


@dataclass(slots=True)
class InputCommand(Command):
    """Brings a message, answers, both or neither.

    With `passes_queue`, the mailbox's messages are neither waited for nor taken up.
    """

    message: UserInput | None
    answers: Mapping[str, Decision] | None
    _: KW_ONLY
    passes_queue: bool = False


@dataclass(slots=True)
class RunCommand(InputCommand):
    """Store the input and work on it: `run`, `resume` and `stream`.

    Attributes:
        expected_origin: The origin of the journal that holds the handoff which this call is meant to take.
        ticket: The position of the call's ticket in the mailbox, if it had to queue.
        joins_earlier_work: Submitted work that came first is answered in the same turn, and not in one of its own.
    """

    expected_origin: object = None
    ticket: int | None = None
    joins_earlier_work: bool = False


@dataclass(slots=True)
class SubmitCommand(InputCommand):
    """Store the input, and leave the work to a worker. `command_id` is set for input from the mailbox."""

    queue: bool = False
    alias: str | None = None
    command_id: str | None = None


@dataclass(slots=True)
class SweepCommand(Command):
    """Do the work that is due in a session, as a worker.

    `is_isolated` says that this worker runs no other session that is suspected of killing workers.
    """

    is_isolated: bool


@dataclass(slots=True)
class SayCommand(Command):
    """Speak as the person who holds the session."""

    text: str
    by: str
    message_id: str | None = None
    request_id: str | None = None


@dataclass(slots=True)
class TransferCommand(Command):
    """Hand the session on as an operator."""

    handoff: Handoff
    by: str
    request_id: str | None = None
    ticket: int | None = None
