"""The store that lives in one process."""

import bisect
import copy
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Self
from weakref import WeakValueDictionary

from gravity._journal.state import SessionState
from gravity.stores._arguments import check_namespace
from gravity.stores._mailbox import CommandSubscription, check_command, get_mailbox_limit, notify_subscribers
from gravity.stores._polling import StoreSource
from gravity.stores._records import SessionQuery, StoredCommand
from gravity.stores._state_cache import StateCache
from gravity.stores._watcher import ChangeSource
from gravity.stores.base import Batch, Claim, Listed, Session, SessionInfo, Status, Store, generate_session_id

_epochs = itertools.count(1)
_STATUSES_WITH_WORK = frozenset(("ready", "running", "waiting"))


class _Mailbox:
    """The commands of one session, in order."""

    def __init__(self) -> None:
        self.commands: dict[int, StoredCommand] = {}
        self.last_position = 0
        self.character_count = 0
        self._positions_by_key: dict[str, int] = {}
        self._keys_by_position: dict[int, set[str]] = {}

    def find_command(self, keys: Sequence[str]) -> StoredCommand | None:
        positions = [self._positions_by_key[key] for key in keys if key in self._positions_by_key]
        return self.commands[min(positions)] if positions else None

    def add_command(self, text: str, keys: Sequence[str]) -> StoredCommand:
        self.last_position += 1
        self.character_count += len(text)
        command = self.commands[self.last_position] = StoredCommand(self.last_position, text)
        self._keys_by_position[command.position] = set(keys)
        self._positions_by_key |= dict.fromkeys(keys, command.position)
        return command

    def remove_command(self, position: int) -> bool:
        command = self.commands.pop(position, None)
        if command is None:
            return False
        self.character_count -= len(command.text)
        for key in self._keys_by_position.pop(position):
            del self._positions_by_key[key]
        return True

    def list_commands(self, after: int) -> list[StoredCommand]:
        newest_first = itertools.takewhile(lambda command: command.position > after, reversed(self.commands.values()))
        return list(newest_first)[::-1]


class _Journal:
    """One session. The defaults are class attributes, which makes a new one cheap."""

    epoch = 0
    is_leased = False
    agent = ""
    status: Status = "idle"
    updated = 0.0
    due_at: float | None = None
    parked_through = 0
    mailbox: _Mailbox | None = None
    has_new_commands = False
    """A command was added since the latest claim."""

    def __init__(self, session_id: str, is_named: bool) -> None:
        self.id = session_id
        self.is_named = is_named
        self.events: list[str] = []
        self.cached_states: list[SessionState] = []
        self.open_requests: dict[str, Listed] = {}
        self.subscriptions: set[CommandSubscription] = set()

    def get_info(self) -> SessionInfo:
        return SessionInfo.of(self.id, self.agent, self.get_status(), len(self.events), self.updated)

    def get_status(self) -> Status:
        """The stored status, or "ready" if commands wait for a worker."""
        if self.status == "running" or not self.has_commands():
            return self.status
        return "waiting" if self.status == "waiting" and not self.has_due_commands() else "ready"

    def is_listed(self) -> bool:
        return bool(self.events) or self.has_commands()

    def has_commands(self) -> bool:
        return self.mailbox is not None and bool(self.mailbox.commands)

    def has_due_commands(self) -> bool:
        return self.mailbox is not None and next(reversed(self.mailbox.commands), 0) > self.parked_through

    def has_work(self) -> bool:
        """Whether a worker, a person or another system must still act."""
        if self.open_requests or self.status in _STATUSES_WITH_WORK:
            return True
        return self.due_at is not None or self.has_commands()

    def is_due(self, now: float) -> bool:
        if self.is_leased:
            return False
        if self.status == "running" or self.has_due_commands():
            return True
        if self.due_at is None and self.status == "ready":
            return True
        if self.due_at is not None and self.due_at <= now:
            return True
        return any(each.expires_at is not None and each.expires_at <= now for each in self.open_requests.values())


class _JournalStateCache(StateCache):
    """Keeps each state with its journal, so that the two are collected together."""

    def __init__(self, journals: Mapping[str, _Journal]) -> None:
        self._journals = journals

    def take(self, session_id: str) -> SessionState:
        journal = self._journals.get(session_id)
        if journal and journal.cached_states:  # tested first, as an exception for each new session is slow
            try:
                return journal.cached_states.pop()
            except IndexError:  # another thread was first
                pass
        return SessionState(session_id)

    def put(self, state: SessionState) -> None:
        if journal := self._journals.get(state.session_id):
            states = journal.cached_states
            states.append(state)
            del states[:-2]


class _SortedKeys:
    """The keys of a mapping in order, for paging. They are sorted on demand, so a write only calls `invalidate`."""

    def __init__(self, mapping: Mapping[str, object]) -> None:
        self._mapping = mapping
        self._keys: list[str] | None = None

    def invalidate(self) -> None:
        self._keys = None

    def iterate(self, after: str | None, prefix: str = "") -> Iterator[str]:
        """The keys greater than `after` that start with `prefix`. Some may have left the mapping since."""
        keys = self._keys = self._keys or sorted(self._mapping)
        start = bisect.bisect_left(keys, prefix)
        if after is not None:
            start = max(start, bisect.bisect_right(keys, after))
        following = (keys[index] for index in range(start, len(keys)))
        return itertools.takewhile(lambda key: key.startswith(prefix), following)


class MemoryStore(Store):
    """Keeps sessions in this process.

    A session that was given no id lives only as long as a handle on it, an open request, or unfinished or failed work.
    """

    durable = False
    has_mailbox = True
    has_namespaces = True

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._journals: WeakValueDictionary[str, _Journal] = WeakValueDictionary()
        self._retained: dict[str, _Journal] = {}
        self._active: dict[str, _Journal] = {}
        """The journals that are leased or have work."""
        self._open_requests: dict[str, Listed] = {}
        self._journals_by_request: WeakValueDictionary[str, _Journal] = WeakValueDictionary()
        self._session_ids = _SortedKeys(self._journals)
        self._request_ids = _SortedKeys(self._open_requests)
        self._namespaces: dict[str, Self] = {}
        self.state_cache = _JournalStateCache(self._journals)

    def with_namespace(self, name: str) -> Self:
        check_namespace(name)
        with self._lock:
            if name not in self._namespaces:
                # A copy keeps the attributes of a subclass, whose constructor may take arguments.
                namespace = self._namespaces[name] = copy.copy(self)
                MemoryStore.__init__(namespace)
            return self._namespaces[name]

    def session(self, id: str | None = None) -> Session:
        if id is not None:
            return Session(self, id, self._journals.get(id) if isinstance(id, str) else None)
        with self._lock:
            journal = self._add_journal(generate_session_id(), is_named=False)
        return Session(self, journal.id, journal)

    async def claim(self, session_id: str, after: int) -> Claim:
        with self._lock:
            journal = self._journals.get(session_id) or self._add_journal(session_id, is_named=True)
            self._active[session_id] = journal
            journal.epoch = next(_epochs)
            journal.is_leased = True
            journal.has_new_commands = False
            return Claim(journal.epoch, journal.events[after:], journal.has_commands())

    async def append(self, batch: Batch) -> bool:
        with self._lock:
            journal = self._active.get(batch.session_id) or self._journals.get(batch.session_id)
            if journal is None or journal.epoch != batch.epoch:
                return False
            repeated_count = len(journal.events) - batch.start
            if not 0 <= repeated_count <= len(batch.facts):
                return False
            if repeated_count < len(batch.facts):
                journal.events += batch.facts[repeated_count:] if repeated_count else batch.facts
                journal.agent = batch.agent
                journal.status = batch.status
                journal.updated = time.time()
            journal.due_at = batch.due_at
            journal.parked_through = batch.parked_through
            has_due_commands = False
            if journal.mailbox is not None:
                for position in batch.consumed:
                    journal.mailbox.remove_command(position)
                has_due_commands = journal.has_due_commands()
            if batch.opened or batch.closed:
                self._index_requests(journal, batch)
            if batch.release or not journal.is_leased:
                self._release_journal(journal)
        self.change_watcher.notify_append(batch, has_due_commands)
        return True

    async def release(self, session_id: str) -> None:
        with self._lock:
            journal = self._journals.get(session_id)
            if journal is not None:
                self._release_journal(journal)
        self.change_watcher.notify_session(session_id)

    async def add_command(
        self, session_id: str, text: str, keys: Sequence[str], *, is_bounded: bool = True
    ) -> StoredCommand:
        check_command(text, keys)
        limit = get_mailbox_limit(is_bounded)
        with self._lock:
            journal = self._journals.get(session_id) or self._add_journal(session_id, is_named=True)
            mailbox = journal.mailbox = journal.mailbox or _Mailbox()
            if duplicate := mailbox.find_command(keys):
                return duplicate
            if limit.is_reached(len(mailbox.commands), mailbox.character_count):
                raise limit.make_error(session_id)
            command = mailbox.add_command(text, keys)
            self._active[session_id] = journal
            if not journal.events:
                journal.updated = time.time()
            journal.has_new_commands = True
            notify_subscribers(journal.subscriptions)  # under the lock, so that no later append returns first
        self.change_watcher.notify_session(session_id)
        if not journal.is_leased:
            self.change_watcher.notify_work()
        return command

    async def read_commands(self, session_id: str, after: int = 0) -> list[StoredCommand]:
        with self._lock:
            journal = self._active.get(session_id)
            return journal.mailbox.list_commands(after) if journal and journal.mailbox else []

    async def remove_command(self, session_id: str, position: int) -> bool:
        with self._lock:
            journal = self._active.get(session_id)
            if not (journal and journal.mailbox and journal.mailbox.remove_command(position)):
                return False
            if not journal.is_leased:
                self._release_journal(journal)
        self.change_watcher.notify_session(session_id)
        return True

    def subscribe_commands(self, session_id: str, callback: Callable[[], object]) -> CommandSubscription:
        journal = self._active.get(session_id)
        if journal is None:
            return CommandSubscription(set(), callback)
        subscription = CommandSubscription(journal.subscriptions, callback)
        if journal.has_new_commands:
            callback()
        return subscription

    async def read(self, session_id: str, after: int, limit: int | None) -> list[str]:
        journal = self._journals.get(session_id)
        end = None if limit is None else after + limit
        return journal.events[after:end] if journal else []

    async def erase(self, session_id: str, epoch: int) -> bool:
        with self._lock:
            journal = self._journals.get(session_id)
            if journal is None or journal.epoch != epoch:
                return False
            self._erase_journal(journal)
            return True

    async def erase_idle(self, idle: float) -> int:
        cutoff = time.time() - idle
        with self._lock:
            inactive = [each for each in self._journals.values() if each.id not in self._active]
            expired = [each for each in inactive if (each.events or each.mailbox) and each.updated <= cutoff]
            session_count = sum(bool(each.events) for each in expired)
            for journal in expired:
                self._erase_journal(journal)
        return session_count

    async def list_sessions(self, limit: int | None, after: str | None, recent: bool) -> list[SessionInfo]:
        return await self._list_matching_sessions(SessionQuery(limit, after, recent))

    async def list_requests(self, limit: int | None, after: str | None) -> list[Listed]:
        return await self._list_matching_requests(limit, after, "")

    async def locate(self, request_id: str) -> str | None:
        journal = self._journals_by_request.get(request_id)
        return journal.id if journal and journal.events else None

    async def list_due(self, now: float) -> list[SessionInfo]:
        with self._lock:
            due = [journal.get_info() for journal in self._active.values() if journal.is_due(now)]
        return sorted(due, key=lambda info: info.updated)

    def __repr__(self) -> str:
        return "MemoryStore()"

    def _make_change_source(self) -> ChangeSource:
        return _MemorySource(self)

    async def _list_matching_sessions(self, query: SessionQuery) -> list[SessionInfo]:
        with self._lock:
            session_ids = self._session_ids.iterate(None if query.recent else query.after, query.prefix)
            journals = filter(None, map(self._journals.get, session_ids))
            matching = (each for each in journals if each.is_listed() and query.status in (None, each.get_status()))
            page = self._select_recent(matching, query) if query.recent else itertools.islice(matching, query.limit)
            return [journal.get_info() for journal in page]

    def _select_recent(self, journals: Iterator[_Journal], query: SessionQuery) -> list[_Journal]:
        def get_rank(journal: _Journal) -> tuple[float, str]:
            return journal.updated, journal.id

        if query.after is not None:
            previous = self._journals.get(query.after)
            updated = query.after_updated or (previous.updated if previous else 0.0)
            journals = (journal for journal in journals if get_rank(journal) < (updated, query.after))
        return heapq.nlargest(len(self._journals) if query.limit is None else query.limit, journals, key=get_rank)

    async def _list_matching_requests(self, limit: int | None, after: str | None, prefix: str) -> list[Listed]:
        with self._lock:
            rows = filter(None, map(self._open_requests.get, self._request_ids.iterate(after)))
            return list(itertools.islice((row for row in rows if row.session_id.startswith(prefix)), limit))

    def _add_journal(self, session_id: str, is_named: bool) -> _Journal:
        journal = self._journals[session_id] = _Journal(session_id, is_named)
        self._session_ids.invalidate()
        return journal

    def _read_work_version(self) -> frozenset[object]:
        now = time.time()
        with self._lock:
            due = [journal for journal in self._active.values() if journal.is_due(now)]
            return frozenset(
                (each.id, len(each.events), each.due_at, each.mailbox and each.mailbox.last_position) for each in due
            )

    def _index_requests(self, journal: _Journal, batch: Batch) -> None:
        for request in batch.opened:
            indexed = self._journals_by_request.get(request.id)
            if indexed is None or not indexed.events:
                self._journals_by_request[request.id] = journal
                self._open_requests[request.id] = journal.open_requests[request.id] = request
                self._request_ids.invalidate()
        for request_id in batch.closed:
            if journal.open_requests.pop(request_id, None):
                del self._open_requests[request_id]

    def _release_journal(self, journal: _Journal) -> None:
        journal.is_leased = False
        if journal.has_work():
            self._active[journal.id] = journal
        else:
            self._active.pop(journal.id, None)
        is_used = journal.events or journal.mailbox  # an empty mailbox still has the last position
        if is_used and (journal.is_named or journal.status == "failed"):
            self._retained[journal.id] = journal
        else:
            self._retained.pop(journal.id, None)

    def _erase_journal(self, journal: _Journal) -> None:
        for request_id in journal.open_requests:
            del self._open_requests[request_id]
        self._retained.pop(journal.id, None)
        self._active.pop(journal.id, None)
        del self._journals[journal.id]
        # A handle may keep the object alive.
        journal.events = []
        journal.cached_states = []
        journal.open_requests = {}
        journal.mailbox = None
        self._session_ids.invalidate()
        self.change_watcher.notify_session(journal.id)


class _MemorySource(StoreSource[MemoryStore]):
    """Every write calls `notify`, so no version of a session ever differs."""

    async def read_versions(self, topics: Collection[str]) -> Mapping[str, object]:
        return {}

    async def read_work_version(self) -> frozenset[object]:
        return self._store._read_work_version()

    async def read_store_version(self) -> object:
        return 0
