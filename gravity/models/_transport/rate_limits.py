"""What calls to one endpoint share, across models, threads and event loops: `Retry-After` and a concurrency cap."""

import random
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from weakref import WeakValueDictionary

import anyio

from gravity._runtime.forks import ProcessLocal
from gravity._runtime.portal import ThreadSafeQueue

_MAX_JITTER = 0.1


class ConcurrencyLimiter:
    """A first-in, first-out semaphore for tasks on any thread and event loop."""

    def __init__(self, limit: int) -> None:
        self._lock = threading.Lock()
        self._free_count = limit
        self._waiters: OrderedDict[ThreadSafeQueue[None], None] = OrderedDict()

    async def __aenter__(self) -> None:
        with self._lock:
            if self._free_count:
                self._free_count -= 1
                return
            waiter: ThreadSafeQueue[None] = ThreadSafeQueue()
            self._waiters[waiter] = None
        try:
            await waiter.get()
        except BaseException:
            with self._lock:
                was_granted = waiter not in self._waiters
                self._waiters.pop(waiter, None)
            if was_granted:
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        with self._lock:
            if self._waiters:
                waiter, _ = self._waiters.popitem(last=False)
                waiter.put(None)
            else:
                self._free_count += 1


class RateLimits:
    """One process's limits, by `Endpoint.key`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocked_until: dict[Hashable, float] = {}
        self._limiters: WeakValueDictionary[Hashable, ConcurrencyLimiter] = WeakValueDictionary()

    def get_limiter(self, key: Hashable, limit: int) -> ConcurrencyLimiter:
        with self._lock:
            return self._limiters.setdefault((key, limit), ConcurrencyLimiter(limit))

    def block(self, key: Hashable, seconds: float) -> None:
        """Hold back calls to the endpoint for `seconds`."""
        now = time.monotonic()
        with self._lock:
            blocked_until = {other: deadline for other, deadline in self._blocked_until.items() if deadline > now}
            blocked_until[key] = max(blocked_until.get(key, now), now + seconds)
            self._blocked_until = blocked_until

    def get_delay(self, key: Hashable) -> float:
        """The seconds until the endpoint may be called."""
        deadline = self._blocked_until.get(key)
        return 0.0 if deadline is None else max(0.0, deadline - time.monotonic())

    async def wait(self, key: Hashable) -> None:
        """Sleep until the endpoint may be called, also if the block is extended meanwhile."""
        awaited_deadline = None
        while (deadline := self._blocked_until.get(key)) != awaited_deadline and (delay := self.get_delay(key)):
            awaited_deadline = deadline
            await anyio.sleep(delay * (1 + _MAX_JITTER * random.random()))


rate_limits = ProcessLocal(RateLimits)
