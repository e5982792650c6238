"""The three state machines of a session. Each table maps a state to the states that may follow it."""

from collections.abc import Mapping
from typing import Literal

type CallStage = Literal["new", "waiting", "approved", "started", "handoff_pending", "delegated", "done"]

CALL_TRANSITIONS: Mapping[CallStage, tuple[CallStage, ...]] = {
    # The model made the call.
    "new": ("waiting", "started", "done"),
    # Its request is open.
    "waiting": ("approved", "done"),
    # It was approved, or its question with a continuation was answered.
    "approved": ("started", "done"),
    # Its body was entered. An idempotent call starts again after a crash, and `Ask` opens a request.
    "started": ("started", "waiting", "handoff_pending", "done"),
    # It returned a handoff, which is taken or rejected once the other calls of the reply have ended.
    "handoff_pending": ("delegated", "done"),
    # It waits for the answer to its returning handoff.
    "delegated": ("done",),
    "done": (),
}

RUNNABLE_STAGES: tuple[CallStage, ...] = ("new", "approved", "started")

type RunPhase = Literal["suspended", "running", "submitted", "stopped", "cancelled", "abandoned"]

RUN_TRANSITIONS: Mapping[RunPhase, tuple[RunPhase, ...]] = {
    # The latest run ended without an error, the turn was cancelled, or there was no run yet. A fork stops an open turn.
    "suspended": ("suspended", "running", "submitted", "stopped", "abandoned"),
    # A run is open. Without a live lease, its worker has died.
    "running": ("suspended", "submitted", "stopped", "cancelled", "abandoned"),
    # A worker owes the next run.
    "submitted": ("suspended", "running", "submitted", "abandoned"),
    # The caller got an error, or cancelled, and may resume.
    "stopped": ("suspended", "running", "submitted", "abandoned"),
    "cancelled": ("suspended", "running", "submitted", "abandoned"),
    # Workers gave up, and an operator may resume.
    "abandoned": ("suspended", "running", "submitted", "abandoned"),
}

type TurnStatus = Literal["open", "escalated", "completed", "failed", "detached", "superseded", "cancelled"]

TURN_TRANSITIONS: Mapping[TurnStatus, tuple[TurnStatus, ...]] = {
    "open": ("escalated", "completed", "failed", "detached", "superseded", "cancelled"),
    # A `Human` holds the session.
    "escalated": ("completed", "failed", "detached", "superseded", "cancelled"),
    # An operator can close an ended turn again, and a guard can refuse the run of a detached call in it.
    "completed": ("completed", "failed"),
    # A person gets the session back if the agent that they handed it to refuses it.
    "failed": ("completed", "failed", "escalated"),
    # A later turn began while requests of this one stayed open.
    "detached": ("superseded", "cancelled"),
    # A later turn answers for this one.
    "superseded": (),
    # It was stopped, or a later message cancelled its requests.
    "cancelled": ("completed", "failed"),
}


class IllegalTransitionError(ValueError):
    """An event does not fit the state that it is applied to."""


def check_transition[S](table: Mapping[S, tuple[S, ...]], current: S, following: S) -> S:
    """Return `following` if `table` allows it after `current`."""
    if following not in table[current]:
        raise IllegalTransitionError(f"The state {following!r} cannot follow {current!r}.")
    return following
