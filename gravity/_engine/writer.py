"""The lease on a session, and the buffer of events that are not stored yet."""

import math
import time
from typing import Any, Protocol

import anyio

from gravity import events as e
from gravity._journal.codec import build_event, encode_event
from gravity._journal.reducer import apply_event
from gravity._journal.scheduler import get_due_time, get_status
from gravity._journal.state import SessionState
from gravity._runtime.backoff import Backoff
from gravity.errors import SessionBusyError, StoreError
from gravity.stores.base import Batch, Listed, Store

_RETRY_BACKOFF = Backoff(initial=0.05, maximum=1.0)


class Lease(Protocol):
    """The part of `SessionLease` that the writer uses."""

    epoch: int
    has_commands: bool
    state: SessionState

    async def release(self) -> None: ...

    def unlock(self) -> None: ...


class SessionWriter:
    """`append` applies an event to the state at once, and `write` stores all that was appended.

    Attributes:
        stored_length: The number of events in the store.
        failure: Why a write failed. The state is then ahead of the journal, so nothing more may be written.
    """

    def __init__(self, store: Store, lease: Lease, acquired_at: float) -> None:
        self.state = lease.state
        self.stored_length = lease.state.length
        self._store = store
        self._lease = lease
        self._confirmed_at = acquired_at
        self._records: list[str] = []
        self._opened_requests: list[Listed] = []
        self._closed_request_ids: list[str] = []
        self._consumed_positions: list[int] = []
        self.failure: Exception | None = None
        self.is_released = False
        self._parked_through = 0
        self._parked_until: float | None = None
        self._is_locked = True
        self._holds_outcome = False
        """The buffer records the outcome of an effect, which would be unknown if it were lost."""

    def append[E: e.Event](self, cls: type[E], values: dict[str, Any]) -> E:
        state = self.state
        record = encode_event(values)
        values["session_id"] = state.session_id
        values["seq"] = state.length + 1
        event = build_event(cls, values)
        apply_event(state, event, record)
        self._records.append(record)
        if cls is e.RequestOpened and values["kind"] != "signal":  # a wait for a signal is in no inbox
            listed = Listed(values["request_id"], state.session_id, state.length, record, values.get("expires_at"))
            self._opened_requests.append(listed)
        elif cls is e.RequestResolved:
            self._closed_request_ids.append(values["request_id"])
        return event

    def add_alias(self, alias: str) -> None:
        """Index `alias` as a closed request, which `Store.locate` finds and no listing shows."""
        state = self.state
        self._opened_requests.append(Listed(alias, state.session_id, state.length, state.last_record, None))
        self._closed_request_ids.append(alias)

    def consume_command(self, position: int) -> None:
        self._consumed_positions.append(position)

    def park_commands(self, through: int, until: float | None) -> None:
        """Store with the next write that the commands up to `through` need no worker, at least before `until`."""
        self._parked_through = through
        self._parked_until = until

    def mark_outcome(self) -> None:
        """Make the next write outlast a retryable error of the store, for as long as the lease lasts."""
        self._holds_outcome = True

    def has_unstored(self) -> bool:
        return bool(self._records or self._opened_requests or self._consumed_positions or self.failure)

    def may_have_stalled(self) -> bool:
        """Whether the latest write is so old that another worker may have taken the lease since."""
        return time.monotonic() - self._confirmed_at > self._store.lease / 3

    async def write(self, release: bool = False) -> None:
        """Store the buffer. With an empty one, this verifies the lease."""
        if self.failure:
            raise self.failure
        batch = self._build_batch(release)
        started_at = time.monotonic()
        try:
            if not await self._append_batch(batch):
                raise SessionBusyError(
                    f"This worker lost its lease on session {batch.session_id!r}, and another has taken over. "
                    "It stored nothing since. Call resume() for the current result."
                )
        except Exception as error:
            self.failure = error
            raise
        # After a cancelled write the buffer is sent again at the same position, and the store keeps it once.
        del self._records[: len(batch.facts)]
        if batch.opened or batch.closed or batch.consumed:
            del self._opened_requests[: len(batch.opened)]
            del self._closed_request_ids[: len(batch.closed)]
            del self._consumed_positions[: len(batch.consumed)]
        self.stored_length += len(batch.facts)
        self._holds_outcome = self._holds_outcome and bool(self._records)
        self._confirmed_at = started_at
        self.is_released = release

    def _build_batch(self, release: bool) -> Batch:
        state = self.state
        status = get_status(state)
        due_at = get_due_time(state, status)
        if self._parked_until and status != "ready":
            due_at = min(due_at or math.inf, self._parked_until)
        return Batch(
            state.session_id,
            self._lease.epoch,
            self.stored_length,
            self._records.copy(),
            state.root.active_agent,
            status,
            self._opened_requests.copy(),
            self._closed_request_ids.copy(),
            release,
            due_at,
            self._consumed_positions.copy(),
            self._parked_through,
        )

    async def _append_batch(self, batch: Batch) -> bool:
        attempt = 0
        deadline = math.inf
        while True:
            try:
                return await self._store.append(batch)
            except StoreError as error:
                may_retry = error.retryable and self._holds_outcome and math.isfinite(self._store.lease)
                if not may_retry or time.monotonic() >= deadline:
                    raise
            deadline = min(deadline, time.monotonic() + self._store.lease)
            await anyio.sleep(_RETRY_BACKOFF.get_delay(attempt))
            attempt += 1

    async def release_lease(self) -> None:
        """Release the lease without writing. If the store fails, the lease lapses."""
        await self._lease.release()
        self.is_released = True

    def unlock(self, cache_state: bool = False) -> None:
        """Admit this process's next caller. `cache_state` says that the state equals the journal."""
        if self._is_locked:
            self._is_locked = False
            if cache_state:
                self._store.state_cache.put(self.state)
            self._lease.unlock()
