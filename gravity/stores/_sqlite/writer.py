"""The worker that writes: it commits waiting jobs together, renews leases, and polls their mailboxes."""

import math
import sqlite3
import time

from gravity.stores._sql.keys import encode_keys
from gravity.stores._sql.leases import LeaseHolder
from gravity.stores._sql.statements import READ_LAST_POSITIONS
from gravity.stores._sqlite.connection import is_busy_error, render_sql
from gravity.stores._sqlite.worker import Job, Worker

_RENEW_LEASE = """UPDATE gravity_sessions SET lease_until = {now} + $3
    WHERE id = $1 AND owner = $2 AND lease_until IS NOT NULL"""
_RENEWAL_RETRY_DELAY = 0.25
_STALL_SECONDS = 0.25
_MAILBOX_POLL_INTERVAL = 0.1


class Writer(Worker):
    _max_group_size = 500

    def __init__(self, path: str, holder: LeaseHolder) -> None:
        super().__init__(path, "writer")
        self._holder = holder
        self._renew_at: float | None = None
        self._poll_at = 0.0
        self._polled_version: int | None = None
        self._first_busy_at = -math.inf
        self._last_busy_at = -math.inf

    def was_just_stalled(self) -> bool:
        """Whether a long lock has ended so recently that other workers may not have renewed their leases yet."""
        was_long = self._last_busy_at - self._first_busy_at > _STALL_SECONDS
        return was_long and time.monotonic() - self._last_busy_at < _STALL_SECONDS

    def _get_idle_timeout(self) -> float | None:
        if not self._holder.has_leases():
            self._renew_at = None
            return None
        now = time.monotonic()
        if self._renew_at is None:
            self._renew_at = now + self._holder.renewal_interval
        return min(max(self._renew_at - now, 0), _MAILBOX_POLL_INTERVAL)

    def disconnect(self) -> None:
        super().disconnect()
        self._polled_version = None  # each connection has its own numbers

    def _execute(self, db: sqlite3.Connection, jobs: list[Job]) -> list[object]:
        holder = self._holder
        now = time.monotonic()
        if now >= self._poll_at:
            self._poll_at = now + _MAILBOX_POLL_INTERVAL
            self._poll_mailboxes(db)
        renews = self._renew_at is not None and self._renew_at <= now
        if not (jobs or renews):
            return []
        db.execute("BEGIN IMMEDIATE")
        if renews:
            db.executemany(render_sql(_RENEW_LEASE), [(key, holder.owner, holder.lease) for key in holder.list_keys()])
        outcomes = super()._execute(db, jobs)
        db.execute("COMMIT")
        if renews:
            self._renew_at = now + holder.renewal_interval
        return outcomes

    def _poll_mailboxes(self, db: sqlite3.Connection) -> None:
        [(version,)] = db.execute("PRAGMA data_version")  # differs after a commit by another connection
        if version == self._polled_version:
            return
        rows = db.execute(render_sql(READ_LAST_POSITIONS), (encode_keys(self._holder.list_keys()),)).fetchall()
        self._polled_version = version
        for key, last_position in rows:
            self._holder.report_position(key, last_position)

    def _record_failure(self, error: Exception) -> None:
        """A renewal that met a lock stays due, so it is repeated for as long as the lock lasts."""
        now = time.monotonic()
        if is_busy_error(error):
            if now - self._last_busy_at > _STALL_SECONDS:
                self._first_busy_at = now
            self._last_busy_at = now
        elif self._renew_at is not None and self._renew_at <= now:
            self._renew_at = now + min(_RENEWAL_RETRY_DELAY, self._holder.renewal_interval)
