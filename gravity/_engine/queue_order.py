"""Which queued command may be handled now. These functions change nothing."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from gravity._engine.commands import OnPending
from gravity._engine.queued_commands import QueuedCancellation, QueuedCommand, QueuedMessage, Ticket
from gravity._journal.scheduler import get_status
from gravity._journal.state import SessionState

type Commands = Mapping[int, QueuedCommand]

CALLER_TIMEOUT = 5.0
"""The seconds for which a free session waits for the caller whose turn it is. After that it is taken for dead."""


class Stop(NamedTuple):
    """A request to stop the current turn."""

    by: str | None
    keeps_requests: bool


def find_stop(state: SessionState, commands: Commands) -> Stop | None:
    stop = None
    for command in commands.values():
        if isinstance(command, QueuedCancellation) and cancels_current_turn(state, command):
            return Stop(command.by, keeps_requests=False)
        if stop is None and isinstance(command, Ticket | QueuedMessage) and command.interrupts:
            is_repeat = command.message_id in state.messages_by_id
            is_running = get_status(state) == "running" and state.turn.status == "open"
            if is_running and state.turn.start_seq <= command.length and not is_repeat:
                stop = Stop(command.operator if isinstance(command, Ticket) else None, keeps_requests=True)
    return stop


def cancels_current_turn(state: SessionState, command: QueuedCancellation) -> bool:
    return state.turn.status in ("open", "escalated") and state.turn.start_seq <= command.length


def has_caller(command: QueuedCommand) -> bool:
    return isinstance(command, Ticket) or (isinstance(command, QueuedMessage) and command.has_caller)


def list_queue(commands: Commands) -> list[int]:
    """The positions of the messages and tickets, in the order in which they get the session."""
    positions = [position for position, command in commands.items() if isinstance(command, Ticket | QueuedMessage)]
    return sorted(positions, key=lambda position: getattr(commands[position], "operator", None) is None)


def get_caller_deadline(state: SessionState, command: QueuedCommand | None = None) -> float:
    """Until when the session waits for the caller of `command`, or for the caller's loop to take a handoff."""
    last_event_time: float = json.loads(state.last_record)["time"] if state.length else 0.0
    return max(last_event_time, command.time if command else 0.0) + CALLER_TIMEOUT


def has_turn_in_progress(state: SessionState, now: float) -> bool:
    """Whether a turn has begun and is certain to be continued, so that a queued message must wait for its end."""
    match get_status(state):
        case "running":
            return True
        case "ready":  # messages that no model has replied to yet get one reply together
            return bool(state.open_calls) or not state.unanswered_messages
        case "handoff":
            return now < get_caller_deadline(state)
    return False


class ReadyMessage(NamedTuple):
    position: int
    message: QueuedMessage
    on_pending: OnPending


def list_ready_messages(
    state: SessionState, commands: Commands, next_on_pending: OnPending = "raise"
) -> list[ReadyMessage]:
    """The submitted messages at the head of the queue, if they may begin a turn.

    Under `on_pending="raise"` a message waits for the open requests. It goes along with a later one that does not,
    such as the one that follows them with `next_on_pending`, so that the order holds.
    """
    messages: dict[int, QueuedMessage] = {}
    for position in list_queue(commands):
        command = commands[position]
        if not isinstance(command, QueuedMessage) or command.has_caller:
            break
        messages[position] = command
    is_blocked = any(each.request.kind in ("approval", "ask") for each in state.open_requests.values())
    is_blocked = is_blocked and not state.root.human_request_id
    ready: list[ReadyMessage] = []
    on_pending = next_on_pending
    for position, message in reversed(messages.items()):
        if message.on_pending != "raise":
            on_pending = message.on_pending
        if on_pending != "raise" or not is_blocked:
            ready.append(ReadyMessage(position, message, on_pending))
    return ready[::-1]


class Parking(NamedTuple):
    """The commands up to position `through` need no worker before `until`, or with None before the session changes."""

    through: int
    until: float | None


def find_parking(state: SessionState, commands: Commands, now: float) -> Parking:
    queue = list_queue(commands)
    if not queue or len(queue) < len(commands):
        return Parking(0, None)
    through = max(commands)
    if has_caller(commands[queue[0]]):
        return Parking(through, get_caller_deadline(state, commands[queue[0]]))
    if has_turn_in_progress(state, now):
        return Parking(through, get_caller_deadline(state) if get_status(state) == "handoff" else None)
    return Parking(0 if list_ready_messages(state, commands) else through, None)
