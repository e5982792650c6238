"""The change source for a store that has only the abstract methods."""

import itertools
import math
import time
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from gravity.stores._records import SessionInfo
from gravity.stores._watcher import ChangeSource

_LISTING_SIZE = 100
_DELETION_CHECKS_PER_POLL = 4
_RETENTION_SECONDS = 5.0

_version_numbers = itertools.count()


class ListingStore(Protocol):
    """The part of `Store` that this module uses."""

    async def read(self, session_id: str, after: int, limit: int | None) -> list[str]: ...

    async def list_sessions(self, limit: int | None, after: str | None, recent: bool) -> list[SessionInfo]: ...

    async def list_due(self, now: float) -> list[SessionInfo]: ...


class StoreSource[StoreT: ListingStore](ChangeSource):
    """A source that queries its store. The reference is weak, so that an unused store is closed at once."""

    def __init__(self, store: StoreT) -> None:
        self._store: StoreT = weakref.proxy(store)

    async def read_work_version(self) -> frozenset[object]:
        return frozenset((info.id, info.length) for info in await self._store.list_due(time.time()))


@dataclass(slots=True)
class _Observation:
    version: int
    requested_at: float = 0.0
    listed_as: tuple[int, float] | None = None
    first_event_hash: int | None = None
    checked_at: float = 0.0


class PollingSource(StoreSource[ListingStore]):
    """Finds appends in one listing of the most recent sessions. Deletions are checked for a few sessions at a time."""

    max_claim_delay = 0.1  # no listing shows leases

    def __init__(self, store: ListingStore) -> None:
        super().__init__(store)
        self._observations: dict[str, _Observation] = {}
        self._newest_update = -math.inf
        self._evict_at = 0.0

    async def read_versions(self, topics: Collection[str]) -> Mapping[str, object]:
        now = time.monotonic()
        self._evict_observations(now)
        requested = {}
        for session_id in topics:
            observation = self._observations.setdefault(session_id, _Observation(next(_version_numbers)))
            observation.requested_at = now
            requested[session_id] = observation
        await self._observe_appends()
        for session_id in sorted(requested, key=lambda each: requested[each].checked_at)[:_DELETION_CHECKS_PER_POLL]:
            await self._observe_deletion(session_id, requested[session_id])
        return {session_id: observation.version for session_id, observation in requested.items()}

    async def _observe_appends(self) -> None:
        listing = await self._store.list_sessions(_LISTING_SIZE, None, True)
        if len(listing) == _LISTING_SIZE and listing[-1].updated >= self._newest_update:
            for each in self._observations.copy().values():  # more sessions may have changed than the listing holds
                each.version = next(_version_numbers)
        for info in listing:
            observation = self._observations.get(info.id)
            if observation and observation.listed_as != (info.length, info.updated):
                observation.listed_as = (info.length, info.updated)
                observation.version = next(_version_numbers)
        self._newest_update = listing[0].updated if listing else -math.inf

    async def _observe_deletion(self, session_id: str, observation: _Observation) -> None:
        first_event_hash = hash(tuple(await self._store.read(session_id, 0, 1)))
        observation.checked_at = time.monotonic()
        if first_event_hash != observation.first_event_hash:
            observation.first_event_hash = first_event_hash
            observation.version = next(_version_numbers)

    def _evict_observations(self, now: float) -> None:
        if now < self._evict_at:
            return
        self._evict_at = now + _RETENTION_SECONDS
        for session_id, observation in self._observations.copy().items():
            if observation.requested_at < now - _RETENTION_SECONDS:
                self._observations.pop(session_id, None)
