"""The tests that every store must pass."""

import time
from functools import partial

import anyio
import anyio.to_thread

from gravity.stores.base import Listed, Store
from gravity.testing._conformance.base import (
    UNUSUAL_TEXTS,
    Writer,
    claim_session,
    list_ids,
    read_all,
    run_concurrently,
    store_session,
)
from gravity.testing._conformance.mailbox import MailboxConformance
from gravity.testing._conformance.namespaces import NamespaceConformance


class StoreConformance(MailboxConformance, NamespaceConformance):
    """Subclass it under a name that pytest collects, and write `open_store`.

    The tests are coroutines, for anyio's pytest plugin or any other runner. Those about several workers have nothing
    to check in a store that is not `durable`, and those about the mailbox and namespaces run only if the store sets
    `has_mailbox` or `has_namespaces`.
    """

    short_lease = 1.0
    """The lease, in seconds, in the tests that wait for one to expire. Raise it for a slow back end."""

    def open_store(self, lease: float) -> Store:
        """A new store object. Those of one test share their data, and each test starts with none."""
        raise NotImplementedError("Write open_store(self, lease) in your subclass of StoreConformance.")

    async def test_a_new_store_is_empty(self) -> None:
        async with self.open_store(60) as store:
            assert await read_all(store) == []
            assert await store.locate("r") is None
            await store.release("s")
            await claim_session(store)
            assert await store.sessions() == await store.sessions(recent=True) == []
            await store.release("s")
            assert await store.list_requests(None, None) == []
            assert await store.list_due(time.time()) == []
            assert await store.erase_idle(0) == 0

    async def test_events_come_back_in_order(self) -> None:
        events = [f'{{"n":{n},"text":"\\u0000 \'{"x" * 3_000_000 * (n == 7)}"}}' for n in range(120)]
        async with self._open_stores(2) as (store, other):
            writer = await claim_session(store)
            assert await writer.append(events[0])
            assert await writer.append(*events[1:], release=True)
            assert await read_all(other) == events
            assert await other.read("s", 9, 3) == events[9:12]
            assert await other.read("s", 118, 5) == events[118:]
            assert await other.read("s", 0, 0) == await other.read("s", 2**62 - 1, 2**62 - 1) == []
            for after in (0, 110, 120, 2**31 - 1):
                claim = await other.claim("s", after)
                assert claim is not None and claim.facts == events[after:]

    async def test_a_repeated_batch_is_stored_once(self) -> None:
        async with self.open_store(60) as store:
            writer = await claim_session(store)
            request = await writer.open_request("r")
            for _ in range(2):
                writer.length = 0
                assert await writer.append(request.fact, "two", opened=[request], closed=["r"], release=True)
                assert await read_all(store) == [request.fact, "two"]
                assert await store.list_requests(None, None) == []

    async def test_a_batch_at_the_wrong_position_changes_nothing(self) -> None:
        async with self.open_store(60) as store:
            writer = await claim_session(store)
            request = await writer.open_request("r")
            assert await writer.append("two")
            for writer.length in (0, 3):
                stray = Listed("stray", "s", writer.length + 1, "x", None)
                assert not await writer.append("x", agent="B", opened=[stray], closed=["r"])
            assert await read_all(store) == [request.fact, "two"]
            assert await store.list_requests(None, None) == [request]
            assert [info.agent for info in await store.sessions()] == ["A"]

    async def test_a_new_claim_fences_the_old_one(self) -> None:
        async with self.open_store(60) as store:
            old = await claim_session(store)
            assert await old.append("one")
            new = await claim_session(store)
            assert not await old.append("stale")
            assert not await old.append(release=True)
            assert not await store.erase("s", old.epoch)
            assert await new.append("two")
            assert await read_all(store) == ["one", "two"]

    async def test_deleting_a_session_revives_no_old_holder(self) -> None:
        async with self._open_stores(2) as (store, other):
            for successor in (store, other):
                old = await claim_session(store)
                await store.release("s")
                assert await other.erase("s", (await claim_session(other)).epoch)
                assert not await old.append("stale")
                new = await claim_session(successor)
                assert not await old.append("stale")
                assert await successor.erase("s", new.epoch)

    async def test_a_lease_keeps_others_out_until_it_is_released(self) -> None:
        async with self._open_stores(2) as (store, other):
            writer = await claim_session(store)
            assert await writer.append("one")
            if store.durable:
                await other.release("s")
                assert await other.claim("s", 0) is None
            await store.release("s")
            assert await writer.append("two"), "release alone must not fence"
            assert await (await claim_session(other)).append("three", release=True)
            assert not await writer.append("stale")
            assert (await claim_session(store)).length == 3

    async def test_workers_that_race_are_serialised(self) -> None:
        async def append_ten(store: Store) -> None:
            for _ in range(10):
                while (claim := await store.claim("s", 0)) is None:
                    await anyio.sleep(0.001)
                length = len(claim.facts)
                assert await Writer(store, "s", claim.epoch, length).append(str(length), release=True)

        async with self._open_stores(5) as stores:
            racers = stores if stores[0].durable else stores[:1]
            with anyio.fail_after(60):
                await run_concurrently(*(partial(append_ten, store) for store in racers))
            assert await read_all(stores[0]) == [str(n) for n in range(10 * len(racers))]

    async def test_a_lease_is_renewed_while_its_holder_lives_and_no_longer(self) -> None:
        async with self._open_stores(2, self.short_lease) as (store, other):
            if not store.durable:
                return
            writer = await claim_session(store)
            assert await writer.append("one", status="running")
            time.sleep(self.short_lease * 1.3)  # blocks the event loop, as a careless tool does
            assert await other.claim("s", 0) is None
            assert await other.list_due(time.time()) == []
            await store.aclose()
            with anyio.fail_after(self.short_lease * 20):
                while await other.list_due(time.time()) != ["s"]:
                    await anyio.sleep(self.short_lease / 20)
            await claim_session(other)
            assert not await writer.append("stale")

    async def test_a_cancelled_write_is_whole_and_in_order(self) -> None:
        async with self._open_stores(2) as (store, other):
            writer = await claim_session(store)
            for delay in (0, 0.0001, 0.001):
                start = writer.length
                with anyio.move_on_after(delay):
                    await writer.append("a", "b")
                assert len(await read_all(store)) in (start, start + 2)
                writer.length = start
                assert await writer.append("a", "b", "c")
            with anyio.move_on_after(0):
                await store.claim("s", 0)
            await store.release("s")
            await claim_session(other)
            assert await read_all(other) == ["a", "b", "c"] * 3

    async def test_many_tasks_and_threads_share_one_store(self) -> None:
        async def write(name: str) -> None:
            writer = await claim_session(store, name)
            for n in range(3):
                assert await writer.append(f"{name} {n}", release=n == 2)

        async def write_in_thread(name: str) -> None:
            await anyio.to_thread.run_sync(anyio.run, write, name)

        names = [f"s{n:02}" for n in range(30)]
        async with self.open_store(60) as store:
            async with anyio.create_task_group() as group:
                for n, name in enumerate(names):
                    group.start_soon(write if n % 10 else write_in_thread, name)
            for name in names:
                assert await read_all(store, name) == [f"{name} {n}" for n in range(3)]

    async def test_any_text_is_an_id_or_a_name(self) -> None:
        async with self.open_store(60) as store:
            requests = {
                await (await claim_session(store, text)).open_request(text, agent=text, release=True)
                for text in UNUSUAL_TEXTS
            }
            assert set(await store.list_requests(None, None)) == requests
            for recent in (False, True):
                listed = await store.sessions(recent=recent)
                assert sorted((info.id, info.agent) for info in listed) == sorted(
                    (text, text) for text in UNUSUAL_TEXTS
                )
                for n, info in enumerate(listed):
                    assert await store.sessions(limit=1, after=info, recent=recent) == listed[n + 1 : n + 2]
            for text in UNUSUAL_TEXTS:
                assert await store.locate(text) == text
                assert await store.locate(text + "?") is None
                assert await store.erase(text, (await claim_session(store, text)).epoch)
            assert await list_ids(store) == []

    async def test_sessions_are_described_and_paged(self) -> None:
        async with self.open_store(60) as store:
            for name in "cadbe":
                await store_session(store, name)
                await anyio.sleep(0.002)
            await store_session(store, "d", agent="B", status="waiting")
            assert await (await claim_session(store, "c")).append(release=True)
            recent = await store.sessions(recent=True)
            assert recent == list("debac")
            assert (recent[0].agent, recent[0].status, recent[0].length) == ("B", "waiting", 2)
            assert abs(recent[0].updated - time.time()) < 3600
            listed = await store.sessions()
            assert await store.sessions(limit=2) == listed[:2]
            assert await store.sessions(limit=0) == []
            assert await store.erase(listed[1].id, (await claim_session(store, listed[1].id)).epoch)
            assert await store.sessions(limit=2, after=listed[1]) == listed[2:4]

    async def test_the_inbox_lists_open_requests_by_id(self) -> None:
        async with self._open_stores(2) as (store, other):
            one = await claim_session(store, "one")
            two = await claim_session(store, "two")
            b = await one.open_request("r-b", 1e9 + 0.123456)
            a = await two.open_request("r-a")
            capital = await two.open_request("r-Z")
            c = await one.open_request("r-c")
            await one.open_request("r-d", closed=["r-d"])
            assert await other.list_requests(None, None) == [capital, a, b, c]
            assert await one.append("answer", closed=["r-b"])
            assert await other.list_requests(2, None) == [capital, a]
            assert await other.list_requests(1, "r-Z") == [a]
            assert await other.list_requests(None, "r-b") == [c]
            assert [await other.locate(id) for id in ("r-a", "r-b", "r-d")] == ["two", "one", "one"]

    async def test_erasing_leaves_nothing(self) -> None:
        async with self._open_stores(2) as (store, other):
            kept = await (await claim_session(store, "kept")).open_request("kept")
            writer = await claim_session(store)
            await writer.open_request("closed", closed=["closed"])
            await writer.open_request("open", 1.0, status="running")
            assert await store.erase("s", writer.epoch)
            assert await list_ids(other) == ["kept"]
            assert await other.list_requests(None, None) == [kept]
            assert await other.list_due(time.time()) == []
            await store_session(other, "s")
            assert await read_all(store) == ["event"]
            assert await other.locate("open") is await other.locate("closed") is None

    async def test_due_and_idle_sessions(self) -> None:
        async with self._open_stores(2) as (store, other):
            for status in ("ready", "running", "handoff", "stopped", "idle"):
                await store_session(store, status, status=status)
            await (await claim_session(store, "late")).open_request("late", 100.0, status="waiting", release=True)
            await (await claim_session(store, "both")).open_request("both", 100.0, status="ready", release=True)
            await (await claim_session(store, "early")).open_request("early", 101.0, status="waiting", release=True)
            await (await claim_session(store, "kept open")).open_request("kept open", status="idle", release=True)
            await (await claim_session(store, "answered")).open_request(
                "answered", 1.0, closed=["answered"], release=True
            )
            await (await claim_session(store, "held late")).open_request("held late", 1.0, status="running")
            assert await (await claim_session(store, "held")).append("event")
            assert sorted(await other.list_due(100.0)) == ["both", "late", "ready", "running"]
            assert await other.erase_idle(3600) == await other.erase_idle(float("inf")) == 0
            assert await other.erase_idle(0) == 4
            assert await list_ids(store) == [
                "both",
                "early",
                "held",
                "held late",
                "kept open",
                "late",
                "ready",
                "running",
            ]
            assert await read_all(store, "idle") == []
            assert await store.locate("answered") is None

    async def test_a_batch_without_events_updates_the_request_index(self) -> None:
        async with self._open_stores(2) as (store, other):
            await store_session(store, "s")
            alias = Listed("alias", "s", 1, "event", None)
            writer = await claim_session(store)
            assert await writer.append(agent="B", opened=[alias], closed=["alias"], release=True)
            assert await other.locate("alias") == "s"
            assert await other.list_requests(None, None) == []
            assert [(info.agent, info.length) for info in await other.sessions()] == [("A", 1)]

    async def test_a_retry_is_due_at_its_time_and_is_not_pruned(self) -> None:
        async with self._open_stores(2) as (store, other):
            await store_session(store, "retry", status="ready", due_at=100.0)
            await store_session(store, "failed", status="failed")
            assert await other.list_due(100.0) == ["retry"]
            assert await other.sessions(status="failed") == ["failed"]
            await store_session(store, "retry", status="ready")
            assert await other.list_due(0.0) == ["retry"]
            assert await other.erase_idle(0) == 1
            assert await list_ids(other) == ["retry"]

    async def test_listings_are_filtered_by_prefix_and_status(self) -> None:
        async with self.open_store(60) as store:
            for index, text in enumerate(UNUSUAL_TEXTS):
                writer = await claim_session(store, text)
                await writer.open_request(f"r{index}", status="waiting" if index % 2 else "idle", release=True)
            for recent in (False, True):
                listed = await store.sessions(recent=recent)
                for prefix in (*UNUSUAL_TEXTS, "x" * 256, "\U0010ffff"):
                    expected = [info for info in listed if info.startswith(prefix)]
                    assert await store.sessions(prefix=prefix, recent=recent) == expected
                idle = [info for info in listed if info.status == "idle"]
                assert await store.sessions(status="idle", recent=recent, limit=3, after=idle[0]) == idle[1:4]

    async def test_a_watch_notices_appends_and_deletion_by_another_worker(self) -> None:
        async with self._open_stores(2) as (store, other):
            with anyio.fail_after(60), store.session("s").watch() as watch:
                for length in (1, 2, 0):
                    while await watch.wait(0):  # a watch may report changes that did not happen
                        pass
                    await (store_session(other, "s") if length else other.session("s").delete())
                    assert await watch.wait()
                    assert len(await read_all(store)) == length

    async def test_a_closed_store_opens_again(self) -> None:
        async with self.open_store(60) as store:
            await store.aclose()
            writer = await claim_session(store)
            assert await writer.append("one")
            await run_concurrently(store.aclose, store.aclose)
            assert await writer.append("two")
            assert await read_all(store) == ["one", "two"]
