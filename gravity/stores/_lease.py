"""Exclusive access to one session: the in-process lock, the store's lease, and the current state."""

import contextlib
import time
from typing import Protocol, Self

import anyio

from gravity._journal.state import SessionState
from gravity._runtime.backoff import Backoff
from gravity._runtime.portal import run_shielded
from gravity.errors import StoreError
from gravity.stores._records import Claim
from gravity.stores._replay import JournalReader, catch_up, get_overlap_position, load_state, read_state
from gravity.stores._session_lock import LockToken, SessionLock, make_busy_error
from gravity.stores._watcher import ChangeWatcher

__all__ = ["SessionLease", "load_state", "read_state"]

_PAST_THE_END = 2**31 - 1
# Most leases are released within milliseconds, which is sooner than a watch is worth starting.
_QUICK_ATTEMPTS = 4
_QUICK_BACKOFF = Backoff(initial=0.005, maximum=0.04)


class LeaseStore(JournalReader, Protocol):
    """The part of `Store` that this module uses."""

    session_lock: SessionLock
    change_watcher: ChangeWatcher

    async def claim(self, session_id: str, after: int) -> Claim | None: ...

    async def release(self, session_id: str) -> None: ...


class SessionLease:
    """The right to write one session. End it with `release`, or a batch that releases, and then `unlock`."""

    __slots__ = ("_store", "_token", "epoch", "has_commands", "state")

    epoch: int
    has_commands: bool
    """Whether the mailbox held a command when the lease was taken."""
    state: SessionState
    """The stored events, replayed. The holder owns it, and may put it into `store.state_cache` when it is done."""

    def __init__(self, store: LeaseStore, token: LockToken) -> None:
        self._store = store
        self._token = token

    @classmethod
    async def acquire(cls, store: LeaseStore, session_id: str, wait: float, *, replay: bool = True) -> Self:
        """Lock, claim and replay a session, or raise `SessionBusyError` after `wait` seconds.

        With `replay=False` no event is read and `state` is empty, so that a damaged session can be deleted.
        """
        deadline = time.monotonic() + wait
        lease = cls(store, await store.session_lock.acquire(session_id, wait))
        if await lease._claim(deadline, replay):
            return lease
        raise make_busy_error(session_id, wait)

    @classmethod
    async def try_acquire(cls, store: LeaseStore, session_id: str) -> Self | None:
        """As `acquire`, without waiting. None if the session is held, also by the current context."""
        token = store.session_lock.try_acquire(session_id)
        if token is None:
            return None
        lease = cls(store, token)
        return lease if await lease._claim(None, True) else None

    async def _claim(self, deadline: float | None, replay: bool) -> bool:
        """Claim and replay the locked session. Unless the result is True, the session is unlocked again."""
        store = self._store
        session_id = self._token.session_id
        try:
            state = store.state_cache.take(session_id) if replay else SessionState(session_id)
            after = get_overlap_position(state) if replay else _PAST_THE_END
            claim = await store.claim(session_id, after)
            if claim is None and deadline is not None:
                claim = await _wait_for_claim(store, session_id, after, deadline)
            if claim is not None:
                self.epoch = claim.epoch
                self.has_commands = claim.has_commands
                self.state = await catch_up(store, state, claim.facts) if claim.facts or state.length else state
                return True
        except BaseException:
            try:
                await run_shielded(self.release)
            finally:
                self.unlock()
            raise
        store.state_cache.put(state)
        # No watch is woken: callers that wait for another process would keep waking one another.
        store.session_lock.release(self._token)
        return False

    async def release(self) -> None:
        """Release the store's lease. If the store fails, the lease expires instead."""
        with contextlib.suppress(StoreError):
            await self._store.release(self._token.session_id)

    def unlock(self) -> None:
        """Admit this process's next caller. Idempotent."""
        if self._store.session_lock.release(self._token):
            # A caller that the release of the lease woke may have found the session still locked.
            self._store.change_watcher.notify_session(self._token.session_id)
            self._store.change_watcher.notify_work()


async def _wait_for_claim(store: LeaseStore, session_id: str, after: int, deadline: float) -> Claim | None:
    """Repeat a refused claim until `deadline`, on the monotonic clock."""
    watcher = store.change_watcher
    attempt = 0
    with watcher.watch_session(session_id, store) as watch:
        while (remaining := deadline - time.monotonic()) > 0:
            if attempt < _QUICK_ATTEMPTS:
                await anyio.sleep(min(_QUICK_BACKOFF.get_delay(attempt), remaining))
            else:
                await watch.wait(min(watcher.max_claim_delay, remaining))
            if claim := await store.claim(session_id, after):
                return claim
            attempt += 1
    return None
