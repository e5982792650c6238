"""The operations of `SQLStore` on SQLite."""

import contextlib
import functools
import itertools
import sqlite3
import time
from collections.abc import Sequence

import anyio

from gravity._runtime.backoff import Backoff
from gravity.errors import StoreError
from gravity.stores._mailbox import MailboxLimit
from gravity.stores._records import Batch, StoredCommand
from gravity.stores._sql import statements
from gravity.stores._sql.backend import (
    AddedCommand,
    Backend,
    Deletion,
    LeaseGrant,
    MailboxCounters,
    Row,
    make_advance_arguments,
)
from gravity.stores._sql.keys import KeyColumns, Namespace, encode_keys
from gravity.stores._sql.leases import LeaseHolder
from gravity.stores._sqlite import erasure
from gravity.stores._sqlite.connection import render_sql
from gravity.stores._sqlite.worker import Worker
from gravity.stores._sqlite.writer import Writer

_PURGE_TIMEOUT = 30.0
_PURGE_BACKOFF = Backoff(initial=0.02, maximum=0.5)

_READ_SESSION = "SELECT epoch, length, last_position, command_count FROM gravity_sessions WHERE id = ?"
_INSERT_EVENT = "INSERT INTO gravity_facts VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_OPEN_REQUEST = """INSERT INTO gravity_requests (id, long_id, namespace, session_id, seq, expires_at, waiting)
    VALUES (?, ?, ?, ?, ?, ?, 1) ON CONFLICT DO NOTHING"""
_CLOSE_REQUEST = "UPDATE gravity_requests SET waiting = 0 WHERE id = ? AND session_id = ?"
_CREATE_SESSION = """INSERT INTO gravity_sessions (id, long_id, namespace, owner, epoch)
    VALUES (?, ?, ?, '', 0) ON CONFLICT DO NOTHING"""
_READ_MAILBOX = """SELECT last_position, command_count, command_size, coalesce(lease_until > clock(), 0)
    FROM gravity_sessions WHERE id = ?"""
_FIND_COMMAND = """SELECT position, command FROM gravity_commands WHERE session_id = ?1 AND position = (
    SELECT min(+position) FROM gravity_command_keys
    WHERE session_id = ?1 AND key_hash IN (SELECT value FROM json_each(?2)))"""
_INSERT_COMMAND = "INSERT INTO gravity_commands SELECT ?, ?, ?, zeroblob(page_size), ? FROM pragma_page_size"
_INSERT_COMMAND_KEY = "INSERT INTO gravity_command_keys VALUES (?, ?, ?)"
_TOUCH_EMPTY_SESSION = "UPDATE gravity_sessions SET updated = clock() WHERE id = ? AND length = 0"
_DELETE_COMMAND = "DELETE FROM gravity_commands WHERE session_id = ? AND position = ?"


class SQLiteBackend(Backend):
    """Reads and purges have threads of their own, so that neither they nor writes wait for one another's jobs."""

    def __init__(self, path: str, holder: LeaseHolder) -> None:
        super().__init__(holder)
        self._path = path
        self._reader = Worker(path, "reader")
        self._purger = Worker(path, "purger")
        self._writer = Writer(path, holder)

    async def query(self, statement: str, /, *args: object) -> Sequence[Row]:
        return await self._reader.run(lambda db: db.execute(render_sql(statement), args).fetchall())

    async def claim(self, columns: KeyColumns, after: int, limit: int) -> LeaseGrant | None:
        def take_lease(db: sqlite3.Connection) -> LeaseGrant | None:
            grace = statements.LEASE_GRACE if self._writer.was_just_stalled() else 0
            args = (columns.key, self.holder.owner, self.holder.lease, columns.long_id, columns.namespace, grace)
            if not db.execute(render_sql(statements.TAKE_LEASE), args).rowcount:
                return None
            [(epoch, length, *counters)] = db.execute(_READ_SESSION, (columns.key,))
            events = []
            if length > after:
                events = [
                    text for (text,) in db.execute(render_sql(statements.READ_EVENTS), (columns.key, after, limit))
                ]
            return LeaseGrant(epoch, events, MailboxCounters(*counters))

        return await self._writer.run(take_lease)

    async def append(self, namespace: Namespace, key: str, batch: Batch) -> MailboxCounters | None:
        # Copied now: a caller that is cancelled may change its lists before the writer reaches them.
        advance_arguments = make_advance_arguments(self.holder, key, batch)
        events = [(key, seq, text) for seq, text in enumerate(batch.facts, batch.start + 1)]
        opened = [(*namespace.make_key_columns(each.id), key, each.seq, each.expires_at) for each in batch.opened]
        closed = [(namespace.make_key(request_id), key) for request_id in batch.closed]
        consumed = [(key, position) for position in batch.consumed]
        writes = (
            (_INSERT_EVENT, events),
            (_OPEN_REQUEST, opened),
            (_CLOSE_REQUEST, closed),
            (_DELETE_COMMAND, consumed),
        )

        def write_batch(db: sqlite3.Connection) -> MailboxCounters | None:
            if not db.execute(render_sql(statements.ADVANCE_SESSION), advance_arguments).rowcount:
                return None
            [(_, _, *counters)] = db.execute(_READ_SESSION, (key,))
            for statement, rows in writes:
                if rows:
                    db.executemany(statement, rows)
            return MailboxCounters(*counters)

        return await self._writer.run(write_batch)

    async def add_command(
        self, columns: KeyColumns, text: str, key_hashes: list[str], limit: MailboxLimit
    ) -> AddedCommand | None:
        key = columns.key

        def insert_command(db: sqlite3.Connection) -> AddedCommand | None:
            db.execute(_CREATE_SESSION, columns)
            [(last_position, command_count, command_size, is_leased)] = db.execute(_READ_MAILBOX, (key,))
            if duplicates := db.execute(_FIND_COMMAND, (key, encode_keys(key_hashes))).fetchall():
                return AddedCommand(StoredCommand(*duplicates[0]), is_leased)
            if limit.is_reached(command_count, command_size):
                return None
            position = last_position + 1
            db.execute(_INSERT_COMMAND, (key, position, len(text), text))
            db.executemany(_INSERT_COMMAND_KEY, [(key, key_hash, position) for key_hash in key_hashes])
            db.execute(_TOUCH_EMPTY_SESSION, (key,))
            return AddedCommand(StoredCommand(position, text), is_leased)

        return await self._writer.run(insert_command)

    async def remove_command(self, key: str, position: int) -> bool:
        return await self._writer.run(lambda db: db.execute(_DELETE_COMMAND, (key, position)).rowcount > 0)

    async def release(self, key: str) -> None:
        await self._writer.run(
            lambda db: db.execute(render_sql(statements.RELEASE_LEASE), (key, self.holder.owner)).rowcount
        )

    async def delete_sessions(self, key: str | None, selection: str, /, *args: object) -> Deletion:
        return Deletion(await self._writer.run(lambda db: erasure.delete_sessions(db, selection, args)))

    async def purge_deleted_text(self) -> None:
        counters = await self._reader.run(erasure.read_counters)
        if counters.purged >= counters.deleted:
            return
        if counters.purged < counters.unsafe:
            await self._purger.run(lambda db: db.execute("VACUUM").close())
        await self._truncate_log()
        await self._writer.run(lambda db: erasure.record_purge(db, counters.deleted))

    async def _truncate_log(self) -> None:
        deadline = time.monotonic() + _PURGE_TIMEOUT
        for attempt in itertools.count():
            delay = _PURGE_BACKOFF.get_delay(attempt)
            if await self._purger.run(functools.partial(erasure.truncate_log, timeout=delay)):
                return
            if time.monotonic() >= deadline:
                raise StoreError(
                    f"The sessions are deleted, but their text is still in {self._path!r} or its log, because another "
                    f"connection kept a transaction open for {_PURGE_TIMEOUT:g} s. End it, and delete or prune again.",
                    retryable=True,
                )
            await anyio.sleep(delay)

    async def read_store_version(self) -> object:
        return await self.query("PRAGMA data_version")

    async def aclose(self) -> None:
        # One after the other, so that the last connection knows it is the last, and merges the log into the file.
        async with contextlib.AsyncExitStack() as stack:
            for worker in (self._writer, self._purger, self._reader):
                stack.push_async_callback(worker.aclose)

    def close_soon(self) -> None:
        for worker in (self._reader, self._purger, self._writer):
            worker.close_soon()
