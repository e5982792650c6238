"""Waiting for changes in a store, at a cost that does not depend on the number of waiters.

A change reaches a waiter in two ways. A back end that knows of it calls `notify`. And one waiter in each event loop
polls for all, so there is no task or thread to start or stop.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from typing import Self
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel

from gravity._runtime.forks import ProcessLocal
from gravity._runtime.portal import ThreadSafeQueue
from gravity._validation.json_data import to_seconds
from gravity.aliases import Duration
from gravity.errors import StoreError
from gravity.stores._records import Batch

type Topic = str | None
"""What a watch waits for: a source's name for one session, or its `work_topic`."""

_POLL_INTERVAL = 0.15
_REFRESH_INTERVAL = 1.0
"""Versions are read at least this often, because a lease expires without a write."""
_UNKNOWN = sentinel("_UNKNOWN")


class ChangeSource(ABC):
    """How a back end finds out what other processes changed."""

    max_claim_delay = 5.0
    """How long a caller that waits for a lease relies on the versions before it claims again."""
    work_topic: Topic = None
    """The topic of the sessions that are due."""

    def make_topic(self, session_id: str) -> str:
        """Distinct for all sessions of a database, in any namespace."""
        return session_id

    @abstractmethod
    async def read_versions(self, topics: Collection[str]) -> Mapping[str, object]:
        """For each existing session, a value that differs after any write, a deletion, or the end of a lease."""

    @abstractmethod
    async def read_work_version(self) -> frozenset[object]:
        """An element for each session that is due."""

    async def read_store_version(self) -> object | None:
        """A cheap value that stays equal while `notify` has reported every write. None if there is no such value."""
        return None


class Watch:
    """A subscription to changes, from `Session.watch`. One task at a time may wait on it."""

    def __init__(self, poller: _Poller, topic: Topic, version: object = _UNKNOWN, keep_alive: object = None) -> None:
        self._poller = poller
        self._keep_alive = keep_alive
        self._topic = topic
        self._version = version
        self._poll_number = -1
        self._is_changed = False
        self._wakeups: ThreadSafeQueue[None] | None = None

    def __enter__(self) -> Self:
        self._poll_number = -1  # it was notified of nothing until now
        self._poller.subscriptions.add(self._topic, self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._poller.subscriptions.remove(self._topic, self)

    async def wait(self, timeout: Duration | None = None) -> bool:
        """True once the session may have changed since `wait` last returned; False after `timeout`.

        It can be True without a change, as it is soon after the watch opens. After False there is no need to read.
        """
        seconds = math.inf if timeout is None else to_seconds(timeout, "timeout")
        await anyio.lowlevel.checkpoint()
        if not self._is_changed:
            self._wakeups = ThreadSafeQueue()
            try:
                await self._poller.wait_for_change(self, self._wakeups, time.monotonic() + seconds)
            finally:
                self._wakeups = None
        if not self._is_changed:
            return False
        self._is_changed = False
        return True

    def _mark_changed(self) -> None:
        if not self._is_changed:
            self._is_changed = True
            self._wake()

    def _wake(self) -> None:
        if wakeups := self._wakeups:
            wakeups.put(None)

    def _record_poll(self, version: object, poll_number: int) -> None:
        self._poll_number = poll_number
        if version != self._version:
            self._version = version
            self._mark_changed()


class Subscriptions:
    """The open watches on one database in this process, through any store object."""

    def __init__(self) -> None:
        # Reentrant, because the garbage collector can close a generator that holds a watch.
        self._mutex = threading.RLock()
        self.watches: dict[Topic, set[Watch]] = {}

    def add(self, topic: Topic, watch: Watch) -> None:
        with self._mutex:
            self.watches[topic] = self.watches.get(topic) or set()
            self.watches[topic].add(watch)

    def remove(self, topic: Topic, watch: Watch) -> None:
        with self._mutex:
            watches = self.watches.get(topic, set())
            watches.discard(watch)
            if not watches:
                self.watches.pop(topic, None)

    def notify(self, topic: Topic) -> None:
        """Wake the watches of `topic`. Any thread may call it."""
        if watches := self.watches.get(topic):
            for watch in watches.copy():
                watch._mark_changed()

    def notify_all(self) -> None:
        for topic in self.watches.copy():
            self.notify(topic)


class _Poller(ABC):
    """Compares the versions of the watches that are waiting. The first waiter in each event loop keeps the timer."""

    def __init__(self, source: ChangeSource, subscriptions: Subscriptions) -> None:
        self.subscriptions = subscriptions
        self._source = source
        self._mutex = threading.RLock()
        self._waiting: dict[object, OrderedDict[Watch, None]] = {}
        self._next_poll_at = 0.0
        self._poll_number = 0

    @abstractmethod
    async def _poll(self) -> None:
        """Bring all waiting watches up to date."""

    @abstractmethod
    async def _compare_versions(self, watches: list[Watch]) -> None: ...

    async def wait_for_change(self, watch: Watch, wakeups: ThreadSafeQueue[None], deadline: float) -> None:
        loop = anyio.lowlevel.current_token()
        with self._mutex:
            queue = self._waiting.setdefault(loop, OrderedDict())
            queue[watch] = None
        try:
            if watch._poll_number != self._poll_number:
                await self._compare_versions([watch])
            while not watch._is_changed and (now := time.monotonic()) < deadline:
                wake_at = min(deadline, self._next_poll_at) if next(iter(queue)) is watch else deadline
                if wake_at > now:
                    with anyio.move_on_after(wake_at - now):
                        await wakeups.get()
                else:
                    self._next_poll_at = now + _POLL_INTERVAL
                    await self._poll()
                    self._next_poll_at = time.monotonic() + _POLL_INTERVAL  # a slow store gets a pause too
        finally:
            self._leave_queue(loop, watch)

    def _leave_queue(self, loop: object, watch: Watch) -> None:
        with self._mutex:
            queue = self._waiting[loop]
            kept_timer = next(iter(queue)) is watch
            del queue[watch]
            if not queue:
                del self._waiting[loop]
            elif kept_timer:
                next(iter(queue))._wake()

    async def _compare_all_versions(self) -> None:
        with self._mutex:
            self._poll_number += 1
            watches = [watch for queue in self._waiting.values() for watch in queue]
        try:
            await self._compare_versions(watches)
        except StoreError:
            for watch in watches:  # so that each meets the error in its own read, and none waits in vain
                watch._mark_changed()
            raise


class _SessionPoller(_Poller):
    _store_version: object | None = None
    _refresh_at = 0.0

    async def _poll(self) -> None:
        started_at = time.monotonic()
        store_version = await self._source.read_store_version()
        is_unchanged = store_version is not None and store_version == self._store_version
        if is_unchanged and started_at < self._refresh_at:
            return
        await self._compare_all_versions()
        self._store_version = store_version
        self._refresh_at = started_at + _REFRESH_INTERVAL

    async def _compare_versions(self, watches: list[Watch]) -> None:
        poll_number = self._poll_number
        versions = await self._source.read_versions({str(watch._topic) for watch in watches})
        for watch in watches:
            watch._record_poll(versions.get(str(watch._topic)), poll_number)


class _WorkPoller(_Poller):
    async def _poll(self) -> None:
        await self._compare_all_versions()  # a session becomes due without a write, too

    async def _compare_versions(self, watches: list[Watch]) -> None:
        poll_number = self._poll_number
        version = await self._source.read_work_version()
        for watch in watches:
            watch._record_poll(version, poll_number)


_subscriptions_by_location = ProcessLocal(WeakValueDictionary[Hashable, Subscriptions])


class _ProcessWatcher:
    def __init__(self, source: ChangeSource, location: Hashable, parent: ChangeWatcher | None) -> None:
        self.subscriptions: Subscriptions
        self.session_poller: _SessionPoller
        if parent is None:
            self.subscriptions = _subscriptions_by_location.get().setdefault(location, Subscriptions())
            self.session_poller = _SessionPoller(source, self.subscriptions)
        else:
            self.subscriptions = parent.subscriptions
            self.session_poller = parent._local.get().session_poller
        self.work_poller = _WorkPoller(source, self.subscriptions)
        self.idle_work_watches: list[Watch] = []


class ChangeWatcher:
    """The one watcher of a store object. That of a namespace has its sessions polled by the `parent` watcher."""

    def __init__(self, source: ChangeSource, location: Hashable, parent: ChangeWatcher | None = None) -> None:
        self.max_claim_delay = source.max_claim_delay
        self._source = source
        self._local = ProcessLocal(lambda: _ProcessWatcher(source, location, parent))

    @property
    def subscriptions(self) -> Subscriptions:
        return self._local.get().subscriptions

    def notify_session(self, session_id: str) -> None:
        self.subscriptions.notify(self._source.make_topic(session_id))

    def notify_work(self) -> None:
        self.subscriptions.notify(self._source.work_topic)

    def notify_append(self, batch: Batch, has_due_commands: bool = False) -> None:
        if not self._local.get().subscriptions.watches:
            return
        made_progress = bool(batch.facts or batch.consumed)
        if made_progress or batch.release:
            self.notify_session(batch.session_id)
        is_runnable = batch.status == "running" or (batch.status == "ready" and batch.due_at is None)
        # Not without progress, or a worker that releases a session it cannot run would wake itself.
        if made_progress and batch.release and (is_runnable or has_due_commands):
            self.notify_work()

    def watch_session(self, session_id: str, store: object) -> Watch:
        """The watch keeps `store` alive, which the source does not."""
        return Watch(self._local.get().session_poller, self._source.make_topic(session_id), keep_alive=store)

    async def wait_for_work(self, timeout: Duration | None) -> bool:
        """Watches are reused, so that a call notices what changed since the one before, and nothing older."""
        local = self._local.get()
        try:
            watch = local.idle_work_watches.pop()
        except IndexError:
            watch = Watch(local.work_poller, self._source.work_topic, version=frozenset())
        try:
            with watch:
                return await watch.wait(timeout)
        finally:
            local.idle_work_watches.append(watch)
