"""The in-process lock on each session of a store object."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextvars import ContextVar

import anyio

from gravity._runtime.forks import ProcessLocal
from gravity._runtime.portal import ThreadSafeQueue
from gravity.errors import SessionBusyError

type _Waiters = OrderedDict[ThreadSafeQueue[None], None]


class LockToken:
    """Proof that a caller has locked one session. `is_held` is false once it has unlocked it."""

    __slots__ = ("is_held", "location", "session_id")

    def __init__(self, location: Hashable, session_id: str) -> None:
        self.location = location
        self.session_id = session_id
        self.is_held = True


_context_tokens: ContextVar[tuple[LockToken, ...]] = ContextVar("gravity_lock_tokens", default=())
"""The locks of the calls that the current code runs inside."""


class _LockTable:
    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.waiters: dict[str, _Waiters | None] = {}
        """Has a key for each locked session. The value is None until another caller asks for the lock."""

    def get_queue(self, session_id: str) -> _Waiters:
        queue = self.waiters.get(session_id)
        if queue is None:
            queue = self.waiters[session_id] = OrderedDict()
        return queue


class SessionLock:
    """Admits one caller at a time to each session, in arrival order, from any thread or event loop."""

    def __init__(self, location: Hashable) -> None:
        self._location = location
        self._table = ProcessLocal(_LockTable)

    def is_held_by_current_context(self, session_id: str) -> bool:
        """Whether the caller runs inside the holder, through any store object for the same data."""
        return any(
            token.is_held and token.session_id == session_id and token.location == self._location
            for token in _context_tokens.get()
        )

    def try_acquire(self, session_id: str) -> LockToken | None:
        """None if the session is locked, also by the current context."""
        enclosing = _get_held_tokens()
        if enclosing and self.is_held_by_current_context(session_id):
            return None
        table = self._table.get()
        with table.mutex:
            if session_id in table.waiters:
                table.get_queue(session_id)  # so that `release` reports the contention
                return None
            table.waiters[session_id] = None
        token = LockToken(self._location, session_id)
        _context_tokens.set((*enclosing, token))
        return token

    async def acquire(self, session_id: str, timeout: float) -> LockToken:
        """Raises `SessionBusyError` after `timeout` seconds, or at once if the caller runs inside the holder."""
        if token := self.try_acquire(session_id):
            return token
        if self.is_held_by_current_context(session_id):
            raise SessionBusyError(
                f"Session {session_id!r} is held by the run that this tool or listener is part of, so waiting "
                "would never end. Read the session here, and drive it after the call has returned."
            )
        table = self._table.get()
        grant = ThreadSafeQueue[None]()
        with table.mutex:
            is_locked = session_id in table.waiters  # another thread may have unlocked it since
            waiters = table.get_queue(session_id)
            if is_locked:
                waiters[grant] = None
        if is_locked:
            await self._wait_for_grant(session_id, waiters, grant, timeout)
        token = LockToken(self._location, session_id)
        _context_tokens.set((*_get_held_tokens(), token))
        return token

    def release(self, token: LockToken) -> bool:
        """Idempotent. True if the session is unlocked now, and a caller was refused it meanwhile."""
        if not token.is_held:
            return False
        token.is_held = False
        return self._grant_next(token.session_id)

    async def _wait_for_grant(
        self, session_id: str, waiters: _Waiters, grant: ThreadSafeQueue[None], timeout: float
    ) -> None:
        try:
            with anyio.move_on_after(timeout):
                return await grant.get()
            raise make_busy_error(session_id, timeout)
        except BaseException:
            with self._table.get().mutex:
                was_granted = grant not in waiters
                waiters.pop(grant, None)
            if was_granted:
                self._grant_next(session_id)
            raise

    def _grant_next(self, session_id: str) -> bool:
        table = self._table.get()
        with table.mutex:
            if waiters := table.waiters.get(session_id):
                grant, _ = waiters.popitem(last=False)
                grant.put(None)
                return False
            return table.waiters.pop(session_id, None) is not None


def _get_held_tokens() -> list[LockToken]:
    return [token for token in _context_tokens.get() if token.is_held]


def make_busy_error(session_id: str, timeout: float) -> SessionBusyError:
    return SessionBusyError(
        f"Session {session_id!r} was still held by another call after {timeout:g} s. Nothing was stored. "
        "Try again, or raise Limits(wait=...)."
    )
