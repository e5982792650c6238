"""Finds the commands that other processes add to leased sessions. It runs on the background event loop."""

import asyncio
import contextlib
import contextvars
import logging
import time

from gravity.stores._postgres.listener import Listener
from gravity.stores._postgres.pool import ConnectionPool
from gravity.stores._postgres.schema import render_sql
from gravity.stores._sql import statements
from gravity.stores._sql.keys import encode_keys
from gravity.stores._sql.leases import LeaseHolder

_logger = logging.getLogger("gravity")

_START_DELAY = 0.03
"""A process that has released its leases by then needs no connection to listen on."""
_POLL_INTERVAL = 0.15
_REFRESH_INTERVAL = 1.0
"""How often the request to the listener is repeated."""


class CommandWatcher:
    """Reads the mailboxes' positions after a notification, after a new connection, or at intervals without one."""

    def __init__(self, pool: ConnectionPool, listener: Listener, holder: LeaseHolder) -> None:
        self._pool = pool
        self._listener = listener
        self._holder = holder
        self._wakeup = asyncio.Event()
        self.task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Idempotent. The task ends at the first interval without a lease."""
        if self.task is None:
            self.task = asyncio.create_task(self._watch(), context=contextvars.Context())

    def close(self) -> None:
        if self.task is not None:
            self.task.cancel()
            self.task = None

    async def _watch(self) -> None:
        await asyncio.sleep(_START_DELAY)
        current_connection: int | None = None
        while self._holder.has_leases():
            started_at = time.monotonic()
            if self._pool.is_direct:
                await self._listener.request_commands(self._holder.owner, self._wakeup.set)
            connection_number = self._listener.get_connection_number()
            is_current = connection_number is not None and connection_number == current_connection
            if self._wakeup.is_set() or not is_current:
                self._wakeup.clear()
                current_connection = connection_number if await self._report_positions() else None
            interval = _POLL_INTERVAL if current_connection is None else _REFRESH_INTERVAL
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(started_at + interval - time.monotonic(), _START_DELAY)):
                    await self._wakeup.wait()
        self.task = None

    async def _report_positions(self) -> bool:
        """False if the database failed, which the holder's next append reports."""
        statement = render_sql(statements.READ_LAST_POSITIONS)
        keys = encode_keys(self._holder.list_keys())
        try:
            outcome = await self._pool.run(lambda connection: connection.fetch(statement, keys), None)
        except Exception as error:
            _logger.debug("Reading the mailboxes failed with %s", type(error).__name__)
            return False
        for key, last_position in outcome.value:
            self._holder.report_position(key, last_position)
        return True
