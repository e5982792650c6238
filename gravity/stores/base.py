"""`Store`, the interface that a back end implements, and `Session`, the handle on one journal in it.

They share a module because each refers to the other.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from typing import Self

import anyio.lowlevel
import anyio.to_thread

from gravity._journal.codec import decode_event
from gravity._journal.render import export_messages
from gravity._journal.scheduler import get_due_time, get_status
from gravity._journal.state import SessionState
from gravity._runtime.portal import run_shielded
from gravity._validation.json_data import copy_json, to_seconds
from gravity.aliases import Duration, Json
from gravity.errors import ConfigError, SessionBusyError
from gravity.events import AnyEvent, RequestOpened
from gravity.limits import DEFAULT_LIMITS
from gravity.pauses import Request
from gravity.stores._arguments import check_page, check_status, check_text
from gravity.stores._lease import SessionLease
from gravity.stores._mailbox import CommandSubscription
from gravity.stores._polling import PollingSource
from gravity.stores._records import Batch, Claim, Listed, SessionInfo, SessionQuery, Status, StoredCommand
from gravity.stores._replay import (
    PAGE_SIZE,
    decode_events,
    load_state,
    process_in_slices,
    read_encoded_events,
    read_state,
)
from gravity.stores._rewinding import fork_session, rewind_session
from gravity.stores._session_lock import SessionLock
from gravity.stores._state_cache import StateCache
from gravity.stores._watcher import ChangeSource, ChangeWatcher, Watch
from gravity.usage import Usage

__all__ = [
    "Batch",
    "Claim",
    "CommandSubscription",
    "Listed",
    "Session",
    "SessionInfo",
    "Status",
    "Store",
    "StoredCommand",
    "Watch",
]

_FOLLOW_PAGE_SIZE = 500
_MAX_INLINE_TRANSCRIPT_EVENTS = 5_000


class Store(ABC):
    """Keeps journals. `gravity.testing.StoreConformance` checks an implementation of the abstract methods.

    Every method may be called from any thread, under asyncio or trio, and raises `StoreError` when the back end fails.
    Writes to one session take effect in the order of the calls, also when a caller is cancelled meanwhile.
    """

    lease: float = float("inf")
    """Seconds after which the lease of a holder that stopped renewing it expires."""
    durable: bool = True
    """Whether other processes see what is stored."""
    has_mailbox: bool = False
    """Whether the store implements `add_command` and the three methods after it. If not, callers wait for the lease."""
    has_namespaces: bool = False
    """Whether the store implements `with_namespace`."""

    def __init__(self, location: Hashable | None = None) -> None:
        """`location` is equal for store objects that reach the same data."""
        location = object() if location is None else location
        self.session_lock = SessionLock(location)
        self.state_cache = StateCache()
        self.change_watcher = ChangeWatcher(self._make_change_source(), location)

    def session(self, id: str | None = None) -> Session:
        """A handle on the session with this id, which may be any text; without one, on a new session."""
        return Session(self, generate_session_id() if id is None else id)

    def with_namespace(self, name: str) -> Self:
        """A store with its own sessions and requests, on this store's connections. Neither sees those of the other.

        `name` is any non-empty text. A namespace of a namespace is nested in it.
        """
        raise ConfigError(f"{type(self).__name__} does not support namespaces. Use a separate store for each tenant.")

    async def sessions(
        self,
        *,
        limit: int | None = None,
        after: str | Session | None = None,
        recent: bool = False,
        status: Status | None = None,
        prefix: str | None = None,
    ) -> list[SessionInfo]:
        """The stored sessions, in a stable order, or with `recent` from the one changed last.

        Args:
            after: The last item of the previous page, or its id.
            status: Only sessions with this status, such as `"failed"`.
            prefix: Only sessions whose id starts with this text.
        """
        after_id = after.id if isinstance(after, Session) else after
        check_page(limit)
        check_text("after", after_id)
        check_status(status)
        check_text("prefix", prefix)
        after_updated = after.updated if recent and isinstance(after, SessionInfo) else None
        query = SessionQuery(limit, after_id, recent, status, prefix or "", after_updated)
        if query == SessionQuery(limit, after_id, recent):
            return await self.list_sessions(limit, after_id, recent)
        return await self._list_matching_sessions(query)

    async def pending(
        self, *, limit: int | None = None, after: str | Request | None = None, prefix: str | None = None
    ) -> list[Request]:
        """The inbox: the open requests of all sessions, oldest first.

        Args:
            after: The last request of the previous page, or its id.
            prefix: Only requests whose session id starts with this text.
        """
        after_id = after.id if isinstance(after, Request) else after
        check_page(limit)
        check_text("after", after_id)
        check_text("prefix", prefix)
        if prefix:
            rows = await self._list_matching_requests(limit, after_id, prefix)
        else:
            rows = await self.list_requests(limit, after_id)
        requests: list[Request] = []
        await process_in_slices(rows, lambda part: requests.extend(_decode_requests(part)))
        return requests

    async def prune(self, *, idle: Duration) -> int:
        """Delete the sessions unchanged for `idle`, and return their number. Waiting or unfinished work is kept."""
        return await self.erase_idle(to_seconds(idle, "idle"))

    async def wait_for_work(self, timeout: Duration | None = None) -> bool:
        """True as soon as a session may have become due since the previous call; False after `timeout`.

        A session that stays due and unchanged does not end the wait again, so a worker cannot spin on it.
        """
        return await self.change_watcher.wait_for_work(timeout)

    async def aclose(self) -> None:  # noqa: B027 (optional for a back end)
        """Release threads and connections. A store that is used again opens again."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @abstractmethod
    async def claim(self, session_id: str, after: int) -> Claim | None:
        """Take the lease, with a new epoch, and keep renewing it. None if another store object holds a live one.

        Callers of one store object are serialised already, so a lease of its own may always be taken again.
        The events are read after the lease is taken. A session without events or commands appears in no listing.
        """

    @abstractmethod
    async def append(self, batch: Batch) -> bool:
        """Apply `batch` durably and atomically. False, with nothing changed, if the lease was lost.

        It is lost once anyone has claimed or erased the session since, and not by expiry or release alone. A batch
        may repeat events that an earlier one of its epoch stored: they are stored once. If the journal's length is
        outside `start` to `start + len(facts)`, the result is False too.
        """

    @abstractmethod
    async def release(self, session_id: str) -> None:
        """Release this store object's lease, if it has one. Renewal stops even if this raises."""

    @abstractmethod
    async def read(self, session_id: str, after: int, limit: int | None) -> list[str]:
        """The encoded events that follow the first `after`, in order."""

    @abstractmethod
    async def erase(self, session_id: str, epoch: int) -> bool:
        """Remove a claimed session with its events, requests, commands and lease. False if the lease was lost."""

    @abstractmethod
    async def erase_idle(self, idle: float) -> int:
        """Remove the sessions without a new event for `idle` seconds, and return their number.

        Keep those with a live lease, an open request, a command, a `due_at`, or the status `ready`, `running` or
        `waiting`.
        """

    @abstractmethod
    async def list_sessions(self, limit: int | None, after: str | None, recent: bool) -> list[SessionInfo]:
        """A page of sessions that follows the id `after`. Unless `recent`, that session need not exist any more."""

    @abstractmethod
    async def list_requests(self, limit: int | None, after: str | None) -> list[Listed]:
        """A page of the open requests whose id is greater than `after`, by id."""

    @abstractmethod
    async def locate(self, request_id: str) -> str | None:
        """The id of the session that has this request, open or closed."""

    @abstractmethod
    async def list_due(self, now: float) -> list[SessionInfo]:
        """The sessions without a live lease that are `ready` or `running`, or have an open request due by `now`.

        A store that keeps `Batch.due_at` does not count a session as `ready` before that time, and lists a session of
        any other status from that time on. A command after `Batch.parked_through` makes any session due.
        """

    async def add_command(
        self, session_id: str, text: str, keys: Sequence[str], *, is_bounded: bool = True
    ) -> StoredCommand:
        """Add ASCII `text` to the session's mailbox, durably and without its lease. The session need not exist.

        If a stored command of the session has one of `keys`, nothing is added, and the first such command is returned.
        A command never becomes visible after one with a higher position.

        Raises:
            LimitError: The mailbox holds 1,000 commands or 64 million characters; twice that unless `is_bounded`.
        """
        raise self._make_mailbox_error()

    async def read_commands(self, session_id: str, after: int = 0) -> list[StoredCommand]:
        """The commands whose position is greater than `after`, in order."""
        raise self._make_mailbox_error()

    async def remove_command(self, session_id: str, position: int) -> bool:
        """Remove a command without the lease. True for exactly one of several concurrent callers."""
        raise self._make_mailbox_error()

    def subscribe_commands(self, session_id: str, callback: Callable[[], object]) -> CommandSubscription:
        """While this store object holds the lease, call `callback` on commands that any process adds after the claim.

        It may be called from any thread, and without a new command. An `append` whose transaction saw a command that
        was not reported yet calls it before it returns. Every turn subscribes, so this must be cheap.
        """
        raise self._make_mailbox_error()

    def _make_mailbox_error(self) -> ConfigError:
        return ConfigError(f"{type(self).__name__} has no mailbox. Use a built-in store, or implement has_mailbox.")

    # The built-in stores override these defaults, which use the abstract methods only.

    def _make_change_source(self) -> ChangeSource:
        return PollingSource(self)

    async def _list_matching_sessions(self, query: SessionQuery) -> list[SessionInfo]:
        if query.status is None and not query.prefix:
            return await self.list_sessions(query.limit, query.after, query.recent)
        return await _filter_pages(
            lambda after: self.list_sessions(PAGE_SIZE, after, query.recent), query.matches, query.limit, query.after
        )

    async def _list_matching_requests(self, limit: int | None, after: str | None, prefix: str) -> list[Listed]:
        return await _filter_pages(
            lambda after: self.list_requests(PAGE_SIZE, after),
            lambda row: row.session_id.startswith(prefix),
            limit,
            after,
        )


class Session:
    """A session in a store. Reading it takes no lease, so it works while a run holds the session."""

    __slots__ = ("__weakref__", "_keep_alive", "id", "store")

    def __init__(self, store: Store, id: str, keep_alive: object = None) -> None:
        if not isinstance(id, str):
            raise ConfigError(f"A session id must be text, not {type(id).__name__}. Pass str(...) of it.")
        self.store = store
        self.id = str.__str__(id)
        self._keep_alive = keep_alive

    async def events(self, after: int = 0, *, limit: int | None = None) -> list[AnyEvent]:
        """The stored events whose `seq` is greater than `after`."""
        check_page(limit, after)
        return await decode_events(
            self.store, await read_encoded_events(self.store, self.id, after, limit), self.id, after
        )

    async def follow(self, after: int = 0) -> AsyncIterator[AnyEvent]:
        """The stored events after `after`, and then each new one from any worker.

        It ends when the session is deleted, and at once if the session has fewer than `after` events.
        """
        check_page(None, after)
        last_seen = await self.store.read(self.id, after - 1, 1) if after else []
        if after and not last_seen:
            return
        with self.watch() as watch:
            while True:
                # Each read starts at the last event seen, whose absence shows a deletion.
                overlap = len(last_seen)
                page = await self.store.read(self.id, after - overlap, _FOLLOW_PAGE_SIZE)
                if page[:overlap] != last_seen:
                    return
                for event in await decode_events(self.store, page[overlap:], self.id, after):
                    yield event
                after += len(page) - overlap
                last_seen = page[-1:]
                if len(page) < _FOLLOW_PAGE_SIZE:
                    await watch.wait()
                else:
                    await anyio.lowlevel.checkpoint()

    def watch(self) -> Watch:
        """A context manager whose `wait(timeout)` returns when the session's events, mailbox or lease may have changed.

        Read inside its block.
        """
        return self.store.change_watcher.watch_session(self.id, self.store)

    async def messages(self) -> list[dict[str, Json]]:
        """The conversation as chat-completions messages, unfiltered. An agent's message names it in `agent`."""
        state = await load_state(self.store, self.id)
        if state.length <= _MAX_INLINE_TRANSCRIPT_EVENTS:
            messages = export_messages(state)
        else:
            messages = await anyio.to_thread.run_sync(export_messages, state)
        self.store.state_cache.put(state)
        return messages

    async def state(self) -> dict[str, Json]:
        """What `ctx.state` holds."""
        values: dict[str, Json] = await read_state(self.store, self.id, lambda state: copy_json(state.root.values))
        return values

    async def pending(self) -> list[Request]:
        """The open requests, oldest first."""
        return await read_state(self.store, self.id, lambda state: state.list_pending())

    async def get_due_time(self) -> float | None:
        """The Unix time at which a retry, a scheduled prompt or a request's deadline next needs a worker, or None."""
        return await read_state(self.store, self.id, _find_earliest_due_time)

    async def get_usage(self) -> Usage:
        """The model calls of all turns."""
        return await read_state(self.store, self.id, lambda state: Usage(state.charges))

    async def rewind(self, seq: int, *, expected_length: int | None = None) -> None:
        """Withdraw the turn that the `user_message` at `seq` began, and all later ones. The journal loses nothing.

        Open requests are cancelled, and an agent is told of its calls that ran. Raises `SessionBusyError` if the
        session is running, or if `expected_length` is given and the number of its events differs.
        """
        await rewind_session(self.store, self.id, seq, expected_length)

    async def fork(self, at: int | None = None, id: str | None = None) -> Session:
        """An independent copy in the same store, rewound to the `user_message` at `at` if that is given."""
        # With an explicit id, a `MemoryStore` keeps the copy after its handle is dropped.
        copy = self.store.session(generate_session_id() if id is None else id)
        await fork_session(self.store, self.id, copy.id, at)
        return copy

    async def delete(self, *, wait: Duration = DEFAULT_LIMITS.wait) -> None:
        """Remove the session with its requests, once no run holds it."""
        lease = await SessionLease.acquire(self.store, self.id, to_seconds(wait, "wait"), replay=False)
        try:
            self.store.state_cache.discard(self.id)
            if not await self.store.erase(self.id, lease.epoch):
                raise SessionBusyError(f"Another worker took session {self.id!r} before it was deleted. Try again.")
        except BaseException:
            await run_shielded(lease.release)
            raise
        finally:
            lease.unlock()
            self.store.change_watcher.notify_session(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and self.id == other.id and self.store is other.store

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Session({self.id!r})"


def generate_session_id() -> str:
    return os.urandom(16).hex()


def check_store(store: object) -> Store | None:
    if store is None or isinstance(store, Store):
        return store
    raise ConfigError(f"store must be a store, such as SQLiteStore(path), not {type(store).__name__}.")


def _find_earliest_due_time(state: SessionState) -> float | None:
    deadlines = [each.request.expires_at for each in state.open_requests.values()]
    times = [get_due_time(state, get_status(state)), *deadlines]
    return min((each for each in times if each is not None), default=None)


def _decode_requests(rows: list[Listed]) -> list[Request]:
    events = (decode_event(row.fact, row.session_id, row.seq) for row in rows)
    return [Request.of(event) for event in events if isinstance(event, RequestOpened)]


async def _filter_pages[Row: (SessionInfo, Listed)](
    read_page: Callable[[str | None], Awaitable[list[Row]]],
    matches: Callable[[Row], bool],
    limit: int | None,
    after: str | None,
) -> list[Row]:
    rows: list[Row] = []
    while limit is None or len(rows) < limit:
        page = await read_page(after)
        rows += filter(matches, page)
        if len(page) < PAGE_SIZE:
            break
        after = page[-1].id
    return rows[:limit]
