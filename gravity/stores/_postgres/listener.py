"""The connection that receives notifications. It runs on the background event loop; `schema` has the protocol."""

import asyncio
import contextvars
import functools
import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gravity.stores._postgres.pool import ConnectionPool
from gravity.stores._postgres.schema import BUCKET_COUNT, WORK_BUCKET, Connection
from gravity.stores._sql.keys import WORK_MARKER
from gravity.stores._watcher import Subscriptions

_logger = logging.getLogger("gravity")

_RETENTION = 2.0
"""Seconds after which a topic that was not requested again is dropped. Waiters repeat their request every second."""
_TIMEOUT = 1.0
_RECONNECT_DELAY = 2.0

_GET_TABLE_OID = "SELECT 'gravity_sessions'::regclass::oid::bigint"
_LOCK_BUCKETS = "SELECT pg_advisory_lock_shared($1::bigint::oid::int, b::int) FROM unnest($2::text[]) AS b"
_UNLOCK_BUCKETS = "SELECT pg_advisory_unlock_shared($1::bigint::oid::int, b::int) FROM unnest($2::text[]) AS b"


class _Request(NamedTuple):
    wake: Callable[[], None]
    bucket: int | None
    expires_at: float


class Listener:
    """Forwards notifications to `subscriptions`. It is an optimisation: when it fails, waiters poll."""

    def __init__(self, pool: ConnectionPool, subscriptions: Subscriptions) -> None:
        self._pool = pool
        self._subscriptions = subscriptions
        self._lock = asyncio.Lock()
        self._connection: Connection | None = None
        self._connection_number = 0
        self._reconnect_at = 0.0
        self._table_oid = 0
        self._requests: dict[str, _Request] = {}
        """By payload."""
        self._locked_buckets: set[int] = set()
        self._needs_unlock = False
        self._on_disconnect: Callable[[], None] = lambda: None
        self._expiry_timer: asyncio.TimerHandle | None = None

    def get_connection_number(self) -> int | None:
        """Equal for as long as no notification can have been lost; None while not listening. For any thread."""
        connection = self._connection
        return None if connection is None or connection.is_closed() else self._connection_number

    async def request_topics(self, topics: Iterable[str]) -> None:
        """Each topic is a session's key, or the work topic of a namespace."""
        expires_at = time.monotonic() + _RETENTION
        requests = {}
        for topic in topics:
            digest = hashlib.sha256(topic.encode()).digest()
            bucket = WORK_BUCKET if topic.startswith(WORK_MARKER) else digest[0] % BUCKET_COUNT
            requests[digest.hex()] = _Request(functools.partial(self._subscriptions.notify, topic), bucket, expires_at)
        await self._listen(requests)

    async def request_commands(self, owner: str, wake: Callable[[], None]) -> None:
        """Call `wake` when a command is added to a session that `owner` has leased, or when the connection is lost."""
        self._on_disconnect = wake
        await self._listen({owner: _Request(wake, None, time.monotonic() + _RETENTION)})

    def close(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection = None
        if self._expiry_timer is not None:
            self._expiry_timer.cancel()
            self._expiry_timer = None
        self._requests = {}
        self._locked_buckets = set()

    async def _listen(self, requests: dict[str, _Request]) -> None:
        async with self._lock:
            if time.monotonic() < self._reconnect_at:
                return
            try:
                connection = await self._get_connection()
                self._requests |= requests
                buckets = {request.bucket for request in requests.values() if request.bucket is not None}
                async with asyncio.timeout(_TIMEOUT):
                    await self._update_locks(connection, buckets)
            except Exception as error:
                _logger.debug("LISTEN failed with %s, so waiters poll", type(error).__name__)
                self.close()
                self._reconnect_at = time.monotonic() + _RECONNECT_DELAY
            else:
                self._schedule_expiry()

    async def _get_connection(self) -> Connection:
        if self._connection is not None and not self._connection.is_closed():
            return self._connection
        self.close()
        connection = await self._pool.open_connection()
        self._connection_number += 1
        self._connection = connection
        connection.add_termination_listener(lambda _: self._on_disconnect())
        async with asyncio.timeout(_TIMEOUT):
            self._table_oid = await connection.fetchval(_GET_TABLE_OID)
            await connection.add_listener(f"gravity_{self._table_oid}", self._receive)
        return connection

    async def _update_locks(self, connection: Connection, requested: set[int]) -> None:
        if missing := requested - self._locked_buckets:
            await connection.execute(_LOCK_BUCKETS, self._table_oid, list(map(str, missing)))
            self._locked_buckets |= missing
        if self._needs_unlock:  # once in each retention period; it also detects a dead connection
            self._needs_unlock = False
            unused = self._locked_buckets - {request.bucket for request in self._requests.values()}
            await connection.execute(_UNLOCK_BUCKETS, self._table_oid, list(map(str, unused)))
            self._locked_buckets -= unused

    def _receive(self, connection: object, pid: int, channel: str, payload: object) -> None:
        if request := self._requests.get(str(payload)):
            request.wake()

    def _schedule_expiry(self) -> None:
        if self._expiry_timer is None:
            loop = asyncio.get_running_loop()
            self._expiry_timer = loop.call_later(_RETENTION, self._expire_requests, context=contextvars.Context())

    def _expire_requests(self) -> None:
        now = time.monotonic()
        self._expiry_timer = None
        self._requests = {payload: each for payload, each in self._requests.items() if each.expires_at > now}
        self._needs_unlock = True
        if self._requests or self._lock.locked():
            self._schedule_expiry()
        else:
            self.close()
