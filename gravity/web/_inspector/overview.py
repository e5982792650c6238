"""The inbox and the latest sessions, read once for all open pages."""

import time
from dataclasses import dataclass

from gravity import Request
from gravity.stores.base import SessionInfo, Store

_RECENT_SESSION_COUNT = 50
_MAX_INBOX_AGE = 10.0
"""Seconds. The deletion of an old session changes the inbox, and does not show among the recent sessions."""


@dataclass(frozen=True)
class Overview:
    """Not filtered by operator. The times are those of `time.monotonic` before each read."""

    recent_sessions: list[SessionInfo]
    requests: list[Request]
    sessions_read_at: float
    requests_read_at: float


class OverviewCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: Overview | None = None

    async def read_overview(self, max_age: float) -> Overview:
        """An overview that is at most `max_age` seconds old. It rereads the inbox only if a session has changed."""
        now = time.monotonic()
        latest = self._latest
        if latest and now - latest.sessions_read_at < max_age:
            return latest
        sessions = await self._store.sessions(limit=_RECENT_SESSION_COUNT, recent=True)
        is_inbox_recent = latest is not None and now - latest.requests_read_at < _MAX_INBOX_AGE
        if latest and is_inbox_recent and get_versions(sessions) == get_versions(latest.recent_sessions):
            self._latest = Overview(sessions, latest.requests, now, latest.requests_read_at)
        else:
            self._latest = Overview(sessions, await self._store.pending(), now, now)
        return self._latest


def get_versions(sessions: list[SessionInfo]) -> list[str]:
    """For each session, a text that differs once it has changed."""
    return [f"{info.length} {info.updated} {info.status} {info.id}" for info in sessions]
