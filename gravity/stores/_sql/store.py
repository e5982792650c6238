"""The `Store` methods, on the tables that both SQL stores share."""

import copy
import math
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Self

from gravity._runtime.forks import ProcessLocal
from gravity._validation.json_data import to_seconds
from gravity.aliases import Duration
from gravity.errors import ConfigError, StoreError
from gravity.stores._arguments import check_namespace
from gravity.stores._mailbox import CommandSubscription, check_command, get_mailbox_limit
from gravity.stores._polling import StoreSource
from gravity.stores._records import SessionQuery, StoredCommand
from gravity.stores._replay import PAGE_SIZE, read_encoded_events
from gravity.stores._session_lock import SessionLock
from gravity.stores._sql import statements
from gravity.stores._sql.backend import Backend, Row
from gravity.stores._sql.keys import WORK_MARKER, Namespace, encode_keys, hash_text, unescape_text
from gravity.stores._sql.leases import LeaseHolder
from gravity.stores._watcher import ChangeSource, ChangeWatcher
from gravity.stores.base import Batch, Claim, Listed, SessionInfo, Store

_namespace_lock = ProcessLocal(threading.Lock)


class SQLStore(Store):
    """A store in the tables of `schema`. A subclass supplies the `Backend`."""

    has_mailbox = True
    has_namespaces = True
    _namespace = Namespace()
    _namespace_repr = ""
    _root: Self | None = None
    """In a namespace, the plain store, which owns the backends."""

    def __init__(self, location: Hashable, lease: Duration) -> None:
        super().__init__(location)
        self._location = location
        self._namespace_stores: weakref.WeakValueDictionary[str, Self] = weakref.WeakValueDictionary()
        self.lease = to_seconds(lease, "lease")
        if not 0 < self.lease < math.inf:
            raise ConfigError(f"lease must be more than 0 seconds, and finite; got {lease!r}.")
        store = weakref.proxy(self)
        self._backends: ProcessLocal[Backend] = ProcessLocal(lambda: store._make_backend(LeaseHolder(store.lease)))
        weakref.finalize(self, _close_backend, self._backends)

    @abstractmethod
    def _make_backend(self, holder: LeaseHolder) -> Backend: ...

    def with_namespace(self, name: str) -> Self:
        check_namespace(name)
        namespace = self._namespace.make_child(name)
        # All namespaces share one lease owner, so two objects for one namespace would not exclude each other.
        with _namespace_lock.get():
            store = self._namespace_stores.get(namespace.name)
            if store is None:
                store = self._namespace_stores[namespace.name] = copy.copy(self)
                store._namespace_repr = f"{self._namespace_repr}.with_namespace({name!r})"
                store._enter_namespace(self._root or self, namespace)
        return store

    def _enter_namespace(self, root: Self, namespace: Namespace) -> None:
        self._root = root
        self._namespace = namespace
        self.session_lock = SessionLock((self._location, namespace.name))
        self.state_cache = root.state_cache.with_namespace(namespace.name)
        self.change_watcher = ChangeWatcher(self._make_change_source(), self._location, root.change_watcher)

    async def aclose(self) -> None:
        """Release threads and connections. Leases that are still held expire, unless the store is used again.

        On a namespace it does nothing, because the connections are those of the plain store.
        """
        if self._root is None and (backend := self._backends.get_existing()):
            await backend.aclose()

    async def claim(self, session_id: str, after: int) -> Claim | None:
        backend = self._backends.get()
        columns = self._namespace.make_key_columns(session_id)
        # Renewal must not wait for this task to wake, as its event loop may be blocked.
        backend.holder.start_renewing(columns.key)
        grant = None
        try:
            grant = await backend.claim(columns, after, PAGE_SIZE)
        finally:
            if grant is None:
                backend.holder.stop_renewing(columns.key)
        if grant is None:
            return None
        backend.holder.record_claim(columns.key, grant.epoch, grant.mailbox.last_position)
        if len(grant.events) == PAGE_SIZE:  # the rest is read without a write lock
            grant.events.extend(await read_encoded_events(self, session_id, after + PAGE_SIZE, None))
        return Claim(grant.epoch, grant.events, grant.mailbox.command_count > 0)

    async def append(self, batch: Batch) -> bool:
        backend = self._backends.get()
        key = self._namespace.make_key(batch.session_id)
        keeps_lease = not batch.release
        try:
            mailbox = await backend.append(self._namespace, key, batch)
            if mailbox is None:
                keeps_lease = False
                return False
            backend.holder.report_position(key, mailbox.last_position)
        except StoreError:
            keeps_lease = True  # the caller may repeat the batch
            raise
        finally:
            if not keeps_lease:
                backend.holder.stop_renewing(key, batch.epoch)
        has_due_commands = mailbox.command_count > len(batch.consumed) and mailbox.last_position > batch.parked_through
        self.change_watcher.notify_append(batch, has_due_commands)
        return True

    async def add_command(
        self, session_id: str, text: str, keys: Sequence[str], *, is_bounded: bool = True
    ) -> StoredCommand:
        check_command(text, keys)
        backend = self._backends.get()
        columns = self._namespace.make_key_columns(session_id)
        limit = get_mailbox_limit(is_bounded)
        added = await backend.add_command(columns, text, list(set(map(hash_text, keys))), limit)
        if added is None:
            raise limit.make_error(session_id)
        backend.holder.report_position(columns.key, added.command.position)
        self.change_watcher.notify_session(session_id)
        if not added.is_leased:
            self.change_watcher.notify_work()
        return added.command

    async def read_commands(self, session_id: str, after: int = 0) -> list[StoredCommand]:
        rows = await self._backends.get().query(statements.READ_COMMANDS, self._namespace.make_key(session_id), after)
        return [StoredCommand(*row) for row in rows]

    async def remove_command(self, session_id: str, position: int) -> bool:
        is_removed = await self._backends.get().remove_command(self._namespace.make_key(session_id), position)
        if is_removed:
            self.change_watcher.notify_session(session_id)
        return is_removed

    def subscribe_commands(self, session_id: str, callback: Callable[[], object]) -> CommandSubscription:
        return self._backends.get().holder.subscribe_commands(self._namespace.make_key(session_id), callback)

    async def release(self, session_id: str) -> None:
        backend = self._backends.get()
        key = self._namespace.make_key(session_id)
        backend.holder.stop_renewing(key)
        await backend.release(key)
        self.change_watcher.notify_session(session_id)

    async def read(self, session_id: str, after: int, limit: int | None) -> list[str]:
        row_count = statements.NO_LIMIT if limit is None else limit
        rows = await self._backends.get().query(
            statements.READ_EVENTS, self._namespace.make_key(session_id), after, row_count
        )
        return [row[0] for row in rows]

    async def erase(self, session_id: str, epoch: int) -> bool:
        backend = self._backends.get()
        key = self._namespace.make_key(session_id)
        backend.holder.stop_renewing(key, epoch)
        deletion = await backend.delete_sessions(key, statements.SELECT_CLAIMED, key, backend.holder.owner, epoch)
        if deletion.row_count:
            await backend.purge_deleted_text()
            return True
        return deletion.was_repeated and not await self.read(session_id, 0, 1)

    async def erase_idle(self, idle: float) -> int:
        backend = self._backends.get()
        [(now,)] = await backend.query("SELECT {now}")
        await self._erase_updated_between(0.0, 0.0)  # claimed and never written: these were no sessions
        erased_count = await self._erase_updated_between(1.0, now - idle)
        await backend.purge_deleted_text()
        return erased_count

    async def list_sessions(self, limit: int | None, after: str | None, recent: bool) -> list[SessionInfo]:
        return await self._list_matching_sessions(SessionQuery(limit, after, recent))

    async def list_requests(self, limit: int | None, after: str | None) -> list[Listed]:
        return await self._list_matching_requests(limit, after, "")

    async def locate(self, request_id: str) -> str | None:
        rows = await self._backends.get().query(statements.LOCATE_REQUEST, self._namespace.make_key(request_id))
        return unescape_text(rows[0][0]) if rows else None

    async def list_due(self, now: float) -> list[SessionInfo]:
        rows = await self._read_due_rows(now)
        # With an ORDER BY, SQLite would scan all sessions by age.
        return sorted(map(_make_session_info, rows), key=lambda info: info.updated)

    def _make_change_source(self) -> ChangeSource:
        return _SQLSource(self, self._namespace)

    async def _read_due_rows(self, now: float) -> Sequence[Row]:
        return await self._backends.get().query(statements.LIST_DUE, now, self._namespace.name)

    async def _list_matching_sessions(self, query: SessionQuery) -> list[SessionInfo]:
        statement = statements.build_session_listing(self._namespace, query)
        rows = await self._backends.get().query(statement.text, *statement.arguments)
        return [_make_session_info(row) for row in rows]

    async def _list_matching_requests(self, limit: int | None, after: str | None, prefix: str) -> list[Listed]:
        statement = statements.build_request_listing(self._namespace, limit, after, prefix)
        rows = await self._backends.get().query(statement.text, *statement.arguments)
        return [Listed(unescape_text(id), unescape_text(session_id), *rest) for id, session_id, *rest in rows]

    async def _erase_updated_between(self, earliest: float, latest: float) -> int:
        backend = self._backends.get()
        erased_count = 0
        while rows := await backend.query(statements.FIND_FIRST_IDLE, earliest, latest, self._namespace.name):
            earliest = rows[0][0]  # so that the sessions which are kept are scanned only once
            deletion = await backend.delete_sessions(
                None, statements.SELECT_IDLE, earliest, latest, self._namespace.name
            )
            erased_count += deletion.row_count
        return erased_count


class _SQLSource(StoreSource[SQLStore]):
    """Notifications are requested before each read, so a change is either read or notified."""

    def __init__(self, store: SQLStore, namespace: Namespace) -> None:
        super().__init__(store)
        self._namespace = namespace
        self.work_topic: str = WORK_MARKER + namespace.name

    def make_topic(self, session_id: str) -> str:
        return self._namespace.make_key(session_id)

    async def read_versions(self, topics: Collection[str]) -> Mapping[str, object]:
        backend = self._store._backends.get()
        await backend.request_notifications(topics)
        rows = await backend.query(statements.READ_VERSIONS, encode_keys(topics))
        return {key: version for key, *version in rows}

    async def read_work_version(self) -> frozenset[object]:
        await self._store._backends.get().request_notifications([self.work_topic])
        return frozenset(map(tuple, await self._store._read_due_rows(time.time())))

    async def read_store_version(self) -> object:
        return await self._store._backends.get().read_store_version()


def _make_session_info(row: Row) -> SessionInfo:
    session_id, agent, status, length, updated, *_ = row
    return SessionInfo.of(unescape_text(session_id), unescape_text(agent), status, length, updated)


def _close_backend(backends: ProcessLocal[Backend]) -> None:
    if backend := backends.get_existing():
        backend.close_soon()
    _inherited_backends.extend(backends.list_inherited())


_inherited_backends: list[Backend] = []
"""Never finalised, because the parent process still uses their connections."""
