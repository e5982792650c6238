"""The streams that only follow a thread, and ending them at a shutdown."""

import asyncio
import contextlib
from collections.abc import Iterator

import anyio

from gravity.stores.base import Watch


class Follower:
    """One stream's wait for changes, which `close` interrupts."""

    def __init__(self) -> None:
        self.is_closed = False
        self._loop = asyncio.get_running_loop()
        self._cancel_scope: anyio.CancelScope | None = None

    async def wait_for_change(self, watch: Watch, timeout: float) -> bool:
        """False after `timeout` seconds without a change, or once the follower is closed."""
        if not self.is_closed:
            with anyio.CancelScope() as self._cancel_scope:
                return await watch.wait(timeout)
        return False

    def close(self) -> None:
        """Safe in any thread, and in a signal handler."""
        self.is_closed = True
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._cancel_wait)

    def _cancel_wait(self) -> None:
        if self._cancel_scope:
            self._cancel_scope.cancel()


class FollowerRegistry:
    def __init__(self) -> None:
        self._followers: set[Follower] = set()

    @contextlib.contextmanager
    def register(self) -> Iterator[Follower]:
        follower = Follower()
        self._followers.add(follower)
        try:
            yield follower
        finally:
            self._followers.discard(follower)

    def close_all(self) -> None:
        for follower in self._followers.copy():
            follower.close()
