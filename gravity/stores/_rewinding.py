"""Rewinding and forking a session. They need no team, and run no agent."""

import os
import time
from typing import Any, Protocol

from gravity import events as e
from gravity._journal.codec import decode_event, encode_event
from gravity._journal.reducer.rewinds import find_withdrawn_ranges
from gravity._journal.scheduler import get_due_time, get_status
from gravity._journal.state import SessionState
from gravity._runtime.portal import run_shielded
from gravity.errors import ConfigError, SessionBusyError
from gravity.stores._lease import LeaseStore, SessionLease
from gravity.stores._records import Batch
from gravity.stores._replay import catch_up, read_encoded_events


class WritableStore(LeaseStore, Protocol):
    async def append(self, batch: Batch) -> bool: ...


async def rewind_session(store: WritableStore, session_id: str, seq: int, expected_length: int | None) -> None:
    lease = await _acquire_at_once(store, session_id)
    try:
        state = lease.state
        if expected_length not in (None, state.length):
            raise SessionBusyError(f"Session {session_id!r} has changed since it was read. Nothing was rewound.")
        records = await read_encoded_events(store, session_id, 0, None)
        _check_message(records, session_id, seq)
        added = [*_encode_closings(state), _encode(e.Rewound, state.root.active_agent, message=seq)]
        await _append(store, lease, records + added, len(records), list(state.open_requests))
    finally:
        await run_shielded(lease.release)
        lease.unlock()


async def fork_session(store: WritableStore, source_id: str, target_id: str, at: int | None) -> None:
    records = await read_encoded_events(store, source_id, 0, None)
    if not records:
        raise ConfigError(f"Session {source_id!r} has no events, so there is nothing to fork.")
    if not target_id:
        raise ConfigError('The id of a fork must not be "". Pass an id, or None.')
    if at is not None:
        _check_message(records, source_id, at)
    source = await catch_up(store, SessionState(source_id), records)
    agent = source.root.active_agent
    records += _encode_closings(source)
    if at is not None:
        records.append(_encode(e.Rewound, agent, message=at))
    records.append(_encode(e.Forked, agent, source=source_id, id=os.urandom(12).hex()))
    lease = await _acquire_at_once(store, target_id)
    try:
        if lease.state.length or lease.has_commands:
            raise ConfigError(f"Session {target_id!r} exists already. Give the fork another id.")
        await _append(store, lease, records, 0, [])
    finally:
        await run_shielded(lease.release)
        lease.unlock()


async def _acquire_at_once(store: WritableStore, session_id: str) -> SessionLease:
    lease = await SessionLease.try_acquire(store, session_id)
    if lease is None:
        raise SessionBusyError(f"Session {session_id!r} is running. Nothing was changed. Wait, or call cancel_turn().")
    return lease


def _check_message(records: list[str], session_id: str, seq: int) -> None:
    is_stored = type(seq) is int and 1 <= seq <= len(records)
    event = decode_event(records[seq - 1], session_id, seq) if is_stored else None
    if not isinstance(event, e.UserMessage):
        found = f"has the type {event.type}" if event else "does not exist"
        raise ConfigError(f"Event {seq!r} of session {session_id!r} {found}. Pass the seq of a user_message.")
    if event.same_turn:
        raise ConfigError(
            f"The user_message {seq} of session {session_id!r} joined a turn that had begun. "
            "Pass the seq of the user_message that began the turn."
        )
    if any(seq in withdrawn for withdrawn in find_withdrawn_ranges(records)):
        raise ConfigError(f"The user_message {seq} of session {session_id!r} is withdrawn already.")


def _encode_closings(state: SessionState) -> list[str]:
    """The events that cancel the open requests, and close the open runs."""
    records = []
    for request_id, request_state in state.open_requests.items():
        records.append(
            _encode(e.RequestResolved, request_state.request.agent, request_id=request_id, outcome="cancelled")
        )
    for branch in (*reversed(state.branches.values()), state.root):
        if branch.run:
            records.append(_encode(e.RunCancelled, branch.run.agent, run_id=branch.run.id, branch=branch.id))
    return records


def _encode(cls: type[e.Event], agent: str, **fields: Any) -> str:
    return encode_event(
        {"v": e.FORMAT, "type": cls.type, "run_id": None, "agent": agent, "time": time.time(), **fields}
    )


async def _append(store: WritableStore, lease: SessionLease, records: list[str], start: int, closed: list[str]) -> None:
    """Store the part of the whole journal `records` that follows the first `start`."""
    session_id = lease.state.session_id
    state = await catch_up(store, SessionState(session_id), records)
    status = get_status(state)
    agent = state.root.active_agent
    due_at = get_due_time(state, status)
    batch = Batch(session_id, lease.epoch, start, records[start:], agent, status, (), closed, True, due_at)
    if not await store.append(batch):
        raise SessionBusyError(f"Another worker took session {session_id!r} meanwhile. Nothing was changed.")
    store.state_cache.put(state)
