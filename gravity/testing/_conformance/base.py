"""What the conformance tests share."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import anyio
import anyio.to_thread

from gravity.stores.base import Batch, Listed, Status, Store

UNUSUAL_TEXTS = (
    *("", " ", "a", "A", "a ", "a\0", "a\0b", "a\x01", "a\x010000", "\\", "%", "_", "'; --", "007", "7", "7.0"),
    *("\xe9", "e\u0301", "\ud7ff", "\ud800", "\udfff", "\ud7ffd800", "\ud83d\ude00", "\U0001f600", "\uffff"),
    *("x" * 100_000, "x" * 100_000 + "y", "".join(chr(0x4E00 + n * n % 20_011) for n in range(30_000))),
)


class Writer:
    """A holder of one session, which keeps count of its events."""

    def __init__(self, store: Store, session_id: str, epoch: int, length: int) -> None:
        self.store = store
        self.id = session_id
        self.epoch = epoch
        self.length = length

    async def append(self, *events: str, agent: str = "A", status: Status = "idle", **options: Any) -> bool:
        stored = await self.store.append(Batch(self.id, self.epoch, self.length, events, agent, status, **options))
        self.length += len(events) if stored else 0
        return stored

    async def open_request(self, request_id: str, expires_at: float | None = None, **options: Any) -> Listed:
        request = Listed(request_id, self.id, self.length + 1, f"request {self.length}", expires_at)
        assert await self.append(request.fact, opened=[request], **options)
        return request


async def claim_session(store: Store, session_id: str = "s") -> Writer:
    claim = await store.claim(session_id, 0)
    assert claim is not None, "a session that nobody else holds could not be claimed"
    return Writer(store, session_id, claim.epoch, len(claim.facts))


async def store_session(store: Store, session_id: str, **options: Any) -> None:
    assert await (await claim_session(store, session_id)).append("event", release=True, **options)


async def read_all(store: Store, session_id: str = "s") -> list[str]:
    return await store.read(session_id, 0, None)


async def list_ids(store: Store) -> list[str]:
    return sorted(info.id for info in await store.sessions())


async def run_concurrently(*calls: Callable[[], Coroutine[Any, Any, object]]) -> None:
    async with anyio.create_task_group() as group:
        for call in calls:
            group.start_soon(call)


class ConformanceBase:
    def open_store(self, lease: float) -> Store:
        raise NotImplementedError

    @contextlib.asynccontextmanager
    async def _open_stores(self, count: int, lease: float = 60.0) -> AsyncIterator[Sequence[Store]]:
        async with contextlib.AsyncExitStack() as stack:
            first = await stack.enter_async_context(self.open_store(lease))
            others = [self.open_store(lease) if first.durable else first for _ in range(count - 1)]
            yield [first, *[await stack.enter_async_context(store) for store in others]]


type _Test[Suite] = Callable[[Suite], Coroutine[Any, Any, None]]


def requires_feature[Suite: ConformanceBase](*flags: str) -> Callable[[_Test[Suite]], _Test[Suite]]:
    """The test checks nothing unless the store's attributes `flags` are true. Not every runner can skip a test."""

    def decorate(test: _Test[Suite]) -> _Test[Suite]:
        @functools.wraps(test)
        async def run_if_supported(self: Suite) -> None:
            async with self.open_store(60) as store:
                is_supported = all(getattr(store, flag) for flag in flags)
            if is_supported:
                await test(self)

        return run_if_supported

    return decorate
