"""`follow`, `watch`, `wait_for_work` and waiting for a lease."""

import asyncio
import threading
import time
from contextlib import aclosing

import anyio
import pytest
lazy import asyncpg

from gravity import Agent, MemoryStore, SessionBusyError, StoreError, Team
from gravity.stores.base import Batch, Store
from gravity.testing import CrashingStore, FunctionModel
from tests.backends import connect_postgres, make_store, run_on_portal
from tests.helpers import WAIT_TIMEOUT, wait_until
from tests.stores.refunds import append_events


class CustomStore(CrashingStore):
    """Has only the abstract methods and the default watcher, like a user's store."""

    def __init__(self, store):
        super().__init__(store)
        Store.__init__(self)
        self.has_mailbox = False


@pytest.fixture(params=["memory", "sqlite", "postgres", "custom"])
def backend(request):
    return request.param


@pytest.fixture
def store(backend, open_store):
    return CustomStore(open_store()) if backend == "custom" else open_store()


@pytest.fixture
def remote_store(location, open_store):
    """The same data, through a store object that cannot wake `store` directly, like one in another process."""
    if location is None:
        yield open_store()
        return
    remote = make_store(location, lease=1)
    remote.change_watcher = MemoryStore().change_watcher
    yield remote
    run_on_portal(remote.aclose())


async def run_turn(store, text="Hello"):
    await Team([Agent("A")], model=FunctionModel(lambda request: "Hi"), store=store).run(text, "s")
    return await store.session("s").events()


async def collect_events(events, collected):
    async for event in events:
        collected.append(event)


async def wait_for_length(items, length):
    with anyio.fail_after(WAIT_TIMEOUT):
        while len(items) < length:
            await anyio.sleep(0.005)


async def settle_watch(watch):
    while await watch.wait(0):
        pass


async def test_followers_get_every_event_and_end_when_the_session_is_deleted(store, remote_store):
    followed = [[] for _ in range(5)]
    with anyio.fail_after(WAIT_TIMEOUT):
        async with anyio.create_task_group() as group:
            for collected in followed:
                group.start_soon(collect_events, store.session("s").follow(), collected)
            for _ in range(3):
                stored = await run_turn(remote_store)
                for collected in followed:
                    await wait_for_length(collected, len(stored))
            await remote_store.session("s").delete()
    assert followed == [stored] * 5


@pytest.mark.parametrize("new_turn_count", [0, 1, 2])
@pytest.mark.parametrize("after", [0, 2])
async def test_follow_ends_when_the_session_is_replaced_between_two_reads(store, remote_store, new_turn_count, after):
    stored = await run_turn(remote_store)
    async with aclosing(store.session("s").follow(after)) as events:
        first = await anext(events)
        await remote_store.session("s").delete()
        for _ in range(new_turn_count):
            await run_turn(remote_store, "Another customer")
        with anyio.fail_after(WAIT_TIMEOUT):
            assert [first] + [event async for event in events] == stored[after:]


async def test_follow_ends_when_the_session_is_pruned(store, remote_store):
    stored = await run_turn(remote_store)
    collected = []
    with anyio.fail_after(WAIT_TIMEOUT):
        async with anyio.create_task_group() as group:
            group.start_soon(collect_events, store.session("s").follow(), collected)
            await wait_for_length(collected, len(stored))
            assert await remote_store.prune(idle=0) == 1
    assert collected == stored


async def test_follow_ends_at_once_from_a_position_in_a_deleted_session(store, remote_store):
    await run_turn(remote_store)
    length = len(await run_turn(remote_store))
    await remote_store.session("s").delete()
    await run_turn(remote_store, "Another customer")
    with anyio.fail_after(WAIT_TIMEOUT):
        assert [event async for event in store.session("s").follow(length)] == []


async def test_a_watch_times_out_when_only_other_sessions_change(store, remote_store):
    await append_events(remote_store, "s", "one")
    with store.session("s").watch() as watch:
        await settle_watch(watch)
        await append_events(remote_store, "other", "one")
        assert not await watch.wait(0.4)
        await append_events(remote_store, "s", "two")
        assert await watch.wait(WAIT_TIMEOUT)


async def test_a_waiter_takes_over_polling_from_one_that_leaves(store, remote_store):
    with store.session("first").watch() as first, store.session("second").watch() as second:
        await settle_watch(first)
        await settle_watch(second)

        async def wait_briefly_then_append():
            await first.wait(0.05)
            await append_events(remote_store, "second", "one")

        async with anyio.create_task_group() as group:
            group.start_soon(wait_briefly_then_append)
            await anyio.wait_all_tasks_blocked()
            assert await second.wait(WAIT_TIMEOUT)


@pytest.mark.parametrize("backend", ["custom"])
async def test_a_change_is_noticed_among_more_than_one_listing_holds(store, remote_store):
    with store.session("s").watch() as watch:
        await append_events(remote_store, "s", "one")
        await settle_watch(watch)
        for session_id in ("s", *map(str, range(150))):
            await append_events(remote_store, session_id, "two")
        assert await watch.wait(WAIT_TIMEOUT)


@pytest.mark.parametrize("backend", ["custom"])
async def test_every_follower_gets_the_error_of_a_failed_store(store):
    stored = await run_turn(store)
    collected = []

    async def follow_until_error():
        with pytest.raises(StoreError, match="crashed"):
            await collect_events(store.session("s").follow(), collected)

    with anyio.fail_after(WAIT_TIMEOUT):
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(follow_until_error)
            await wait_for_length(collected, 3 * len(stored))
            store.dead = True


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("backend", ["memory", "sqlite", "custom"])
async def test_no_task_or_thread_outlives_the_waiters(store):
    await run_turn(store)
    tasks = asyncio.all_tasks()
    threads = set(threading.enumerate())
    with anyio.move_on_after(0.3):
        await collect_events(store.session("s").follow(), [])
    assert asyncio.all_tasks() == tasks
    assert set(threading.enumerate()) <= threads


async def test_wait_for_work_reports_new_work_once(store, remote_store):
    assert not await store.wait_for_work(0)
    await append_events(remote_store, "idle", "one")
    assert not await store.wait_for_work(0)
    await append_events(remote_store, "s", "one", status="ready")
    assert await store.wait_for_work(WAIT_TIMEOUT)
    await append_events(remote_store, "s", status="ready")  # a worker claims it, and cannot run it
    assert not await store.wait_for_work(0.3)


async def test_wait_for_work_returns_when_a_retry_becomes_due(store, remote_store):
    due_at = time.time() + 0.5
    await append_events(remote_store, "s", "one", status="ready", due_at=due_at)
    assert await store.wait_for_work(WAIT_TIMEOUT)
    assert time.time() >= due_at
    assert await store.list_due(time.time()) == ["s"]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
@pytest.mark.parametrize("ending", ["release", "expiry"])
async def test_a_caller_gets_the_lease_when_it_ends(store, remote_store, ending):
    await append_events(remote_store, "s", "one", release=False)
    with pytest.raises(SessionBusyError):
        await store.session("s").delete(wait=0.2)
    store.change_watcher.max_claim_delay = 2 * WAIT_TIMEOUT
    with anyio.fail_after(WAIT_TIMEOUT):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: store.session("s").delete(wait=2 * WAIT_TIMEOUT))
            await anyio.sleep(0.3)  # past the first quick attempts
            await (remote_store.release("s") if ending == "release" else remote_store.aclose())
    assert await store.sessions() == []


@pytest.mark.parametrize("backend", ["postgres"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
class TestNotifications:
    @pytest.fixture
    def run_sql(self, location):
        with connect_postgres(location) as run:
            yield run

    @pytest.fixture
    def without_polling(self, monkeypatch):
        monkeypatch.setattr("gravity.stores._watcher._POLL_INTERVAL", 2 * WAIT_TIMEOUT)
        monkeypatch.setattr("gravity.stores._postgres.listener._RETENTION", 2 * WAIT_TIMEOUT)

    @staticmethod
    def list_listeners(run_sql):
        return run_sql("SELECT DISTINCT pid FROM pg_locks WHERE classid = 'gravity_sessions'::regclass")

    @pytest.mark.usefixtures("without_polling")
    async def test_they_report_an_append_a_release_and_a_deletion(self, store, remote_store):
        with store.session("s\0").watch() as watch:
            await settle_watch(watch)
            await watch.wait(0.3)  # the only poll
            claim = await remote_store.claim("s\0", 0)
            for change in (
                lambda: remote_store.append(Batch("s\0", claim.epoch, 0, ["one"], "A", "idle")),
                lambda: remote_store.release("s\0"),
                lambda: remote_store.prune(idle=0),
            ):
                await change()
                assert await watch.wait(WAIT_TIMEOUT)

    @pytest.mark.usefixtures("without_polling")
    async def test_they_report_work(self, store, remote_store):
        assert not await store.wait_for_work(0.3)
        waiting = asyncio.create_task(store.wait_for_work(WAIT_TIMEOUT))
        await anyio.sleep(0.2)  # past its first read
        await append_events(remote_store, "s", "one", status="ready")
        assert await waiting

    async def test_none_is_sent_while_nobody_waits(self, store, location, run_sql):
        await append_events(store, "s", "one")
        [(channel,)] = run_sql("SELECT 'gravity_' || 'gravity_sessions'::regclass::oid")
        payloads = asyncio.Queue()
        connection = await asyncpg.connect(location)
        try:
            await connection.add_listener(channel, lambda *args: payloads.put_nowait(args[-1]))
            await append_events(store, "s", "two", status="ready")
            await store.session("s").delete()
            run_sql("SELECT pg_notify($1, 'end')", channel)
            assert await payloads.get() == "end"
        finally:
            await connection.close()

    async def test_a_lost_listener_misses_nothing_and_an_unused_one_closes(self, store, remote_store, run_sql):
        with store.session("s").watch() as watch:
            await settle_watch(watch)
            [(pid,)] = self.list_listeners(run_sql)
            run_sql("SELECT pg_terminate_backend($1)", pid)
            await append_events(remote_store, "s", "one")
            assert await watch.wait(WAIT_TIMEOUT)
        wait_until(lambda: not self.list_listeners(run_sql))
