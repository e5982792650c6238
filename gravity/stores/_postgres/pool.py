"""The connections of one store. Everything here runs on the background event loop."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

lazy import asyncpg

from gravity._runtime.backoff import Backoff
from gravity.errors import ConfigError
from gravity.stores._postgres import schema
from gravity.stores._postgres.dsn import ConnectionSettings
from gravity.stores._postgres.errors import is_connection_error
from gravity.stores._postgres.schema import Connection
from gravity.stores._sql.schema import GET_VERSION, VERSION, check_version

_MAX_CONNECTIONS = 10
ATTEMPT_TIMEOUT = 10.0
_TOTAL_TIMEOUT = 25.0
"""For one operation, on top of `connect_timeout`."""
_MIGRATION_TIMEOUT = 600.0
_RECONNECT_TIMEOUT = 3.0
"""Seconds for which a database that has gone away is tried again."""
_RECONNECT_BACKOFF = Backoff(initial=0.01, maximum=0.25)
_SET_TIMEOUTS = "SET lock_timeout = '5s'; SET statement_timeout = '9s'"

type Operation[T] = Callable[[Connection], Awaitable[T]]


class Outcome[T](NamedTuple):
    value: T
    was_repeated: bool
    """The operation was sent more than once, so an earlier attempt may have been committed."""


@functools.cache
def load_connection_class() -> type[Connection]:
    try:
        base = asyncpg.Connection
    except ImportError:
        raise ConfigError('PostgresStore needs asyncpg. Run: pip install "gravity-handoff[postgres]"') from None
    # The driver's finaliser would close the connection even in a forked child, on its parent's socket.
    return type("Connection", (base,), {"__del__": lambda _: None})


class ConnectionPool:
    """Runs operations, each of which must be one statement that is safe to repeat."""

    def __init__(self, settings: ConnectionSettings) -> None:
        self.database = f"PostgreSQL at {settings.address}"
        self.is_direct = False
        """False behind a pooler such as pgbouncer, where a connection has no state: no prepared statement or LISTEN."""
        self._settings = settings
        self._connection_class = load_connection_class()
        self._idle: list[Connection] = []
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._drain_lock = asyncio.Lock()
        self._write_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._is_prepared = False
        self._preparation: asyncio.Task[None] | None = None

    async def run[T](self, operation: Operation[T], key: str | None) -> Outcome[T]:
        """Run `operation` after earlier ones with the same `key`."""
        if not self._is_prepared or self._preparation:
            await self.prepare()
        write_lock = contextlib.nullcontext() if key is None else self._write_locks.setdefault(key, asyncio.Lock())
        async with asyncio.timeout(_TOTAL_TIMEOUT + self._settings.connect_timeout), write_lock, self._slots:
            return await self.run_with_retries(operation, ATTEMPT_TIMEOUT)

    async def run_with_retries[T](self, operation: Operation[T], timeout: float) -> Outcome[T]:
        """Takes no slot. `timeout` is for each attempt."""
        deadline = time.monotonic() + _RECONNECT_TIMEOUT
        sent_count = 0
        for attempt in itertools.count():
            was_idle = bool(self._idle)
            try:
                connection = self._idle.pop() if was_idle else await self.open_connection()
                sent_count += 1
                return Outcome(await self._attempt(connection, operation, timeout), sent_count > 1)
            except Exception as error:
                if not is_connection_error(error):
                    raise
                self.close_idle()  # whatever broke this connection has probably broken them all
                if not was_idle and time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RECONNECT_BACKOFF.get_delay(attempt))
        raise AssertionError("unreachable")

    async def _attempt[T](self, connection: Connection, operation: Operation[T], timeout: float) -> T:
        try:
            async with asyncio.timeout(timeout):
                value = await operation(connection)
        except BaseException as error:
            was_closed = connection.is_closed()
            connection.terminate()
            if was_closed and isinstance(error, Exception) and not is_connection_error(error):
                raise ConnectionResetError("the connection was closed") from None
            raise
        self._idle.append(connection)
        return value

    async def prepare(self) -> None:
        """Detect a pooler and migrate the tables, once. Concurrent callers share one attempt, and resume in order."""
        if not self._is_prepared and self._preparation is None:
            self._preparation = asyncio.create_task(self._inspect_database())
        if preparation := self._preparation:
            try:
                await preparation
            finally:
                if self._preparation is preparation:
                    self._preparation = None

    async def _inspect_database(self) -> None:
        connection = await self._connect(statement_cache_size=0)
        try:
            async with asyncio.timeout(ATTEMPT_TIMEOUT):
                # A pooler shows itself by a made-up process id.
                self.is_direct = await connection.fetchval("SELECT pg_backend_pid()") == connection.get_server_pid()
                version = await schema.read_version(connection, self.database)
            if version < VERSION:
                async with asyncio.timeout(_MIGRATION_TIMEOUT):
                    await schema.migrate(connection, self.database)
        finally:
            connection.terminate()
        self._is_prepared = True

    async def open_connection(self) -> Connection:
        """A connection that the caller owns. Call `prepare` first."""
        connection = await self._connect(statement_cache_size=100 if self.is_direct else 0)
        try:
            async with asyncio.timeout(ATTEMPT_TIMEOUT):
                if self.is_direct:
                    await connection.execute(_SET_TIMEOUTS)
                version = check_version(await connection.fetchval(GET_VERSION), self.database)
            self._is_prepared = version == VERSION  # an older backup may have been restored
        except BaseException as error:
            connection.terminate()
            if isinstance(error, asyncpg.UndefinedTableError):
                self._is_prepared = False
            raise
        return connection

    async def _connect(self, statement_cache_size: int) -> Connection:
        return await asyncpg.connect(
            self._settings.driver_dsn,
            connection_class=self._connection_class,
            timeout=self._settings.connect_timeout,
            ssl=self._settings.uses_system_certificates or None,
            statement_cache_size=statement_cache_size,
        )

    @contextlib.asynccontextmanager
    async def drain(self) -> AsyncIterator[None]:
        """Wait for the running operations, and admit no other during the block."""
        async with self._drain_lock, contextlib.AsyncExitStack() as stack:
            for _ in range(_MAX_CONNECTIONS):
                await stack.enter_async_context(self._slots)
            yield

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()
