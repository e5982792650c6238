"""The operations of `SQLStore` on PostgreSQL. They cross to the background event loop, which owns the connections."""

import asyncio
import contextvars
import functools
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from gravity._runtime import portal
from gravity._runtime.backoff import Backoff
from gravity.errors import StoreError
from gravity.stores._mailbox import MailboxLimit
from gravity.stores._postgres.command_watcher import CommandWatcher
from gravity.stores._postgres.dsn import ConnectionSettings
from gravity.stores._postgres.errors import translate_error
from gravity.stores._postgres.listener import Listener
from gravity.stores._postgres.pool import ATTEMPT_TIMEOUT, ConnectionPool, Outcome
from gravity.stores._postgres.schema import ALLOW_DELETION, Connection, render_sql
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
from gravity.stores._sql.keys import KeyColumns, Namespace
from gravity.stores._sql.leases import LeaseHolder
from gravity.stores._watcher import Subscriptions

_RENEWAL_BACKOFF = Backoff(initial=0.02, maximum=0.5)
_MIN_RENEWAL_TIMEOUT = 6.0
"""Longer than the server's lock timeout, so that a lock does not cost the connection."""

# A statement sees the tables as they were at its start. So the lease is taken only if the session is still as it was
# then, or else the events could be out of date; whoever changed it held the lease in between.
_CLAIM = f"""WITH taken AS (
        {statements.TAKE_LEASE} AND (s.epoch, s.length) = (SELECT epoch, length FROM gravity_sessions WHERE id = $1)
        RETURNING epoch, length, last_position, command_count)
    SELECT epoch, ARRAY(SELECT fact FROM gravity_facts
        WHERE session_id = $1 AND seq > $6 AND seq <= taken.length ORDER BY seq LIMIT $7), last_position, command_count
    FROM taken"""
_INSERT_EVENTS = f"""WITH advanced AS (
        {statements.ADVANCE_SESSION} RETURNING id, namespace, last_position, command_count),
    events AS (INSERT INTO gravity_facts SELECT id, $5 + n, fact
        FROM advanced, unnest($12::text[]) WITH ORDINALITY AS added (fact, n) ON CONFLICT DO NOTHING)"""
_APPEND = f"{_INSERT_EVENTS} SELECT last_position, command_count FROM advanced"
# One statement cannot see a row that it inserts, so a request that the batch opens and closes is inserted as closed.
_APPEND_WITH_INDEXES = f"""{_INSERT_EVENTS},
    opened AS (INSERT INTO gravity_requests (id, long_id, namespace, session_id, seq, expires_at, waiting)
        SELECT added.id, long_id, namespace, advanced.id, seq::bigint, expires_at::float8, added.id <> ALL($13::text[])
        FROM advanced,
            unnest($14::text[], $15::text[], $16::text[], $17::text[]) AS added (id, long_id, seq, expires_at)
        ON CONFLICT DO NOTHING),
    closed AS (UPDATE gravity_requests r SET waiting = FALSE FROM advanced
        WHERE r.id = ANY($13) AND r.session_id = advanced.id),
    consumed AS (DELETE FROM gravity_commands
        WHERE session_id = (SELECT id FROM advanced) AND position = ANY($18::text[]::bigint[]))
    SELECT last_position, command_count FROM advanced"""
_ADD_COMMAND = "SELECT * FROM gravity_add_command($1, $2, $3, $4, $5, $6, $7)"
# Every writer locks the session before a command, so none can deadlock.
_REMOVE_COMMAND = """DELETE FROM gravity_commands
    WHERE session_id = (SELECT id FROM gravity_sessions WHERE id = $1 FOR NO KEY UPDATE) AND position = $2
    RETURNING 1"""
# A locked row must not hold up the other leases. The result is the keys that were skipped.
_RENEW_LEASES = """WITH own AS (
        SELECT id FROM gravity_sessions WHERE id = ANY($1::text[]) AND owner = $2 AND lease_until IS NOT NULL),
    renewed AS (UPDATE gravity_sessions SET lease_until = {now} + $3 WHERE id = ANY(ARRAY(
        SELECT id FROM gravity_sessions WHERE id = ANY($1::text[]) AND owner = $2 AND lease_until IS NOT NULL
        FOR NO KEY UPDATE SKIP LOCKED)) RETURNING id)
    SELECT ARRAY(SELECT id FROM own EXCEPT SELECT id FROM renewed)"""
_READ_SNAPSHOT = "SELECT txid_current_snapshot()::text"


class PostgresBackend(Backend):
    def __init__(self, settings: ConnectionSettings, holder: LeaseHolder, subscriptions: Subscriptions) -> None:
        super().__init__(holder)
        self._pool = ConnectionPool(settings)
        self._listener = Listener(self._pool, subscriptions)
        self._command_watcher = CommandWatcher(self._pool, self._listener, holder)
        self._loop = portal.get_background_loop()
        self._renewal: asyncio.Task[None] | None = None

    async def query(self, statement: str, /, *args: object) -> Sequence[Row]:
        return (await self._fetch(None, statement, *args)).value

    async def claim(self, columns: KeyColumns, after: int, limit: int) -> LeaseGrant | None:
        args = (columns.key, self.holder.owner, self.holder.lease, columns.long_id, columns.namespace, after, limit)
        rows = (await self._fetch(columns.key, _CLAIM, *args)).value
        if not rows:
            return None
        [(epoch, events, *counters)] = rows
        return LeaseGrant(epoch, events, MailboxCounters(*counters))

    async def append(self, namespace: Namespace, key: str, batch: Batch) -> MailboxCounters | None:
        events = list(batch.facts)
        args = (*make_advance_arguments(self.holder, key, batch), events)
        if batch.opened or batch.closed or batch.consumed:
            outcome = await self._fetch(key, _APPEND_WITH_INDEXES, *args, *_make_index_arrays(namespace, batch))
        else:
            outcome = await self._fetch(key, _APPEND, *args)
        if outcome.value:
            return MailboxCounters(*outcome.value[0])
        if outcome.was_repeated and batch.release and events:
            # The first attempt may have been committed and released the lease, which another worker then took.
            rows = await self.query(statements.READ_EVENTS, key, batch.start, len(events))
            if events == [row[0] for row in rows]:
                return MailboxCounters(0, 0)  # the mailbox is that worker's now
        return None

    async def add_command(
        self, columns: KeyColumns, text: str, key_hashes: list[str], limit: MailboxLimit
    ) -> AddedCommand | None:
        rows = (await self._fetch(columns.key, _ADD_COMMAND, *columns, text, key_hashes, *limit)).value
        if not rows:
            return None
        [(position, earlier_text, is_leased)] = rows
        return AddedCommand(StoredCommand(position, text if earlier_text is None else earlier_text), is_leased)

    async def remove_command(self, key: str, position: int) -> bool:
        outcome = await self._fetch(key, _REMOVE_COMMAND, key, position)
        if outcome.was_repeated and not outcome.value:
            raise StoreError(
                f"The connection to {self._pool.database} broke, so it is unknown which caller removed command "
                f"{position}. Try again."
            )
        return bool(outcome.value)

    async def release(self, key: str) -> None:
        await self._fetch(key, statements.RELEASE_LEASE, key, self.holder.owner)

    async def delete_sessions(self, key: str | None, selection: str, /, *args: object) -> Deletion:
        # Epoch and length are compared again, so that a session which is claimed or written meanwhile is kept.
        condition = f"(id, epoch, length) IN ({selection}) AND {ALLOW_DELETION}"
        if key is None:  # adding a command changes neither
            condition += " AND command_count = 0"
        statement = f"DELETE FROM gravity_sessions WHERE {condition} RETURNING 1"
        outcome = await self._fetch(key, statement, *args)
        return Deletion(len(outcome.value), outcome.was_repeated)

    async def request_notifications(self, topics: Collection[str]) -> None:
        async def listen() -> None:
            await self._pool.prepare()
            if self._pool.is_direct:
                await self._listener.request_topics(topics)

        await self._run_in_background(listen)

    async def read_store_version(self) -> object:
        """The snapshot differs after any commit on the server."""
        return self._listener.get_connection_number() or (await self.query(_READ_SNAPSHOT))[0][0]

    async def aclose(self) -> None:
        async def close() -> None:
            async with self._pool.drain():
                tasks = [task for task in (self._renewal, self._command_watcher.task) if task]
                self._close_now()
                if tasks:
                    await asyncio.wait(tasks)

        await portal.finish_on_portal(close)

    def close_soon(self) -> None:
        self._loop.call_soon_threadsafe(self._close_now)

    def _close_now(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            self._renewal = None
        self._command_watcher.close()
        self._listener.close()
        self._pool.close_idle()

    async def _fetch(self, key: str | None, statement: str, /, *args: object) -> Outcome[Sequence[Row]]:
        """Run `statement` after earlier writes to the session `key`."""

        async def operation(connection: Connection) -> Sequence[Any]:
            return await connection.fetch(render_sql(statement), *args)

        async def fetch() -> Outcome[Sequence[Row]]:
            if self.holder.has_leases() and self._renewal is None:
                self._renewal = self._loop.create_task(self._keep_renewing(), context=contextvars.Context())
            outcome = await self._pool.run(operation, key)
            if self.holder.has_leases():  # only now is it known whether the connection can listen
                self._command_watcher.start()
            return outcome

        return await self._run_in_background(fetch)

    async def _run_in_background[T](self, work: Callable[[], Awaitable[T]]) -> T:
        """The work is finished even if the caller is cancelled."""

        async def run() -> T | StoreError:
            try:
                return await work()
            except Exception as error:
                return translate_error(error, self._pool.database)  # returned, so that `error` is not chained to it

        if isinstance(outcome := await portal.finish_on_portal(run), StoreError):
            raise outcome
        return outcome

    async def _keep_renewing(self) -> None:
        await asyncio.sleep(self.holder.renewal_interval)
        while self.holder.has_leases():
            await self._renew_until(self._loop.time() + self.holder.renewal_interval)
        self._renewal = None

    async def _renew_until(self, deadline: float) -> None:
        """Renew every lease once, repeating what fails, and return at `deadline`. A busy pool does not delay it."""
        keys = self.holder.list_keys()
        timeout = min(max(self.holder.renewal_interval, _MIN_RENEWAL_TIMEOUT), ATTEMPT_TIMEOUT)
        attempt = 0
        while keys and self._loop.time() < deadline:
            try:
                keys = (await self._pool.run_with_retries(functools.partial(self._renew_leases, keys), timeout)).value
            except Exception:  # the holder's next append reports it
                keys = self.holder.list_keys()
            if keys:
                await asyncio.sleep(min(_RENEWAL_BACKOFF.get_delay(attempt), deadline - self._loop.time()))
            attempt += 1
        await asyncio.sleep(deadline - self._loop.time())

    async def _renew_leases(self, keys: list[str], connection: Connection) -> list[str]:
        skipped: list[str] = await connection.fetchval(
            render_sql(_RENEW_LEASES), keys, self.holder.owner, self.holder.lease
        )
        return skipped


def _make_index_arrays(namespace: Namespace, batch: Batch) -> list[Sequence[str | None]]:
    """Numbers are sent as text, because the driver must ask the server about any other array type."""
    columns = [namespace.make_key_columns(request.id) for request in batch.opened]
    return [
        [namespace.make_key(request_id) for request_id in batch.closed],
        [each.key for each in columns],
        [each.long_id for each in columns],
        [str(request.seq) for request in batch.opened],
        [None if request.expires_at is None else repr(request.expires_at) for request in batch.opened],
        [str(position) for position in batch.consumed],
    ]
