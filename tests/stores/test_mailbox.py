"""The mailbox, namespaces and `try_acquire`, beyond what the conformance suite requires of every store."""

import contextlib
import contextvars
import threading
import time

import anyio
import anyio.to_thread
import pytest

from gravity import Agent, ConfigError, LimitError, MemoryStore, SessionBusyError, StoreError, Team
from gravity.stores._lease import SessionLease
from gravity.stores._mailbox import MailboxLimit
from gravity.stores.base import Batch
from gravity.testing import Crash, CrashingStore, FunctionModel
from tests.backends import connect_postgres, make_store
from tests.helpers import WAIT_TIMEOUT
from tests.stores.proxy import run_proxy

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def make_team(store):
    return Team([Agent("A")], model=FunctionModel(lambda request: "Hi"), store=store)


async def wait_for_event(event):
    assert await anyio.to_thread.run_sync(event.wait, WAIT_TIMEOUT)
    event.clear()


@pytest.mark.parametrize(("text", "keys"), [("é", ["k"]), ("\0", ["k"]), ("text", []), ("text", "k"), ("text", [1])])
async def test_an_invalid_command_is_refused(store, text, keys):
    with pytest.raises(ConfigError):
        await store.add_command("s", text, keys)
    assert await store.sessions() == []


async def test_the_character_limit_counts_the_commands_that_remain(store, monkeypatch):
    monkeypatch.setattr("gravity.stores._mailbox._LIMIT", MailboxLimit(1_000, 10))
    first = await store.add_command("s", "x" * 9, ["1"])
    await store.add_command("s", "x", ["2"])
    with pytest.raises(LimitError, match="mailbox of session 's' is full"):
        await store.add_command("s", "x", ["3"])
    await store.remove_command("s", first.position)
    assert (await store.add_command("s", "y", ["3"])).text == "y"


async def test_a_callback_that_raises_fails_no_write(store, caplog):
    claim = await store.claim("s", 0)
    with contextlib.closing(store.subscribe_commands("s", lambda: 1 / 0)):
        await store.add_command("s", "text", ["key"])
        assert await store.append(Batch("s", claim.epoch, 0, ["event"], "A", "idle"))
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("stored", [False, True])
async def test_adding_a_command_is_a_write_that_can_crash(stored):
    store = MemoryStore()
    with pytest.raises(StoreError, match="write 1"):
        await CrashingStore(store, Crash(1, stored)).add_command("s", "text", ["key"])
    assert len(await store.read_commands("s")) == stored


async def test_try_acquire_returns_none_while_the_session_is_held(store, open_store):
    lease = await SessionLease.try_acquire(store, "s")
    assert store.session_lock.is_held_by_current_context("s")
    assert not contextvars.Context().run(store.session_lock.is_held_by_current_context, "s")
    assert await SessionLease.try_acquire(store, "s") is None
    assert await SessionLease.try_acquire(open_store(), "s") is None
    await store.add_command("s", "text", ["key"])
    await lease.release()
    lease.unlock()
    assert not lease.has_commands
    assert (await SessionLease.try_acquire(store, "s")).has_commands


async def test_a_caller_that_found_the_session_locked_is_woken_by_the_unlock(store):
    lease = await SessionLease.try_acquire(store, "s")
    with store.session("s").watch() as watch:
        await lease.release()
        while await watch.wait(0):
            pass
        assert contextvars.Context().run(store.session_lock.try_acquire, "s") is None
        lease.unlock()
        assert await watch.wait(0)


async def test_namespaces_with_equal_names_share_a_lock_and_others_share_no_state(store):
    await make_team(store.with_namespace("a")).run("For a", "s")
    await make_team(store).run("For the default", "s")
    await make_team(store.with_namespace("a")).run("Again", "s")
    assert [each["content"] for each in await store.session("s").messages()] == ["For the default", "Hi"]
    assert len(await store.with_namespace("a").session("s").messages()) == 4
    assert store.with_namespace("a").session("s") == store.with_namespace("a").session("s") != store.session("s")
    lease = await SessionLease.try_acquire(store.with_namespace("a"), "s")
    with pytest.raises(SessionBusyError):
        await store.with_namespace("a").session("s").delete(wait=0)
    await store.session("s").delete(wait=0)
    assert lease.state.length == len(await store.with_namespace("a").session("s").events())


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_the_repr_names_the_namespace(store):
    assert repr(store.with_namespace("a").with_namespace("b")) == f"{store!r}.with_namespace('a').with_namespace('b')"


async def test_the_due_time_is_that_of_the_earliest_scheduled_prompt(store):
    team = make_team(store)
    await team.run("Hello", "s")
    assert await store.session("s").get_due_time() is None
    started_at = time.time()
    for delay in (7200, 3600):
        await team.schedule_prompt("s", "Follow up.", delay=delay)
    assert started_at + 3600 <= await store.session("s").get_due_time() <= time.time() + 3600


@pytest.mark.parametrize("name", ["", None, 7])
async def test_an_invalid_namespace_is_refused(store, name):
    with pytest.raises(ConfigError, match="non-empty string"):
        store.with_namespace(name)


async def test_a_store_without_namespaces_says_so():
    with pytest.raises(ConfigError, match="CrashingStore does not support namespaces"):
        CrashingStore(MemoryStore()).with_namespace("a")


@pytest.mark.parametrize("backend", ["postgres"])
async def test_the_holder_misses_no_command_when_its_listener_is_lost(store, open_store, location):
    other = open_store()
    notified = threading.Event()
    await store.claim("s", 0)
    with contextlib.closing(store.subscribe_commands("s", notified.set)), connect_postgres(location) as run_sql:
        await other.add_command("s", "one", ["one"])
        await wait_for_event(notified)
        terminated = run_sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid() "
            "AND application_name = current_setting('application_name') AND query LIKE 'LISTEN%'"
        )
        assert terminated == [(True,)]
        await other.add_command("s", "two", ["two"])
        await wait_for_event(notified)


@pytest.mark.parametrize("backend", ["postgres"])
async def test_a_connection_that_breaks_after_the_commit_repeats_no_command(location):
    faults = []

    def get_fault(data):
        return faults.pop() if faults and b"marked session" in data else None

    with run_proxy(location, get_fault) as dsn:
        async with make_store(dsn) as store:
            faults.append("after")
            command = await store.add_command("marked session", "text", ["key"])
            assert not faults and await store.read_commands("marked session") == [command]
            faults.append("after")
            with pytest.raises(StoreError, match="unknown which caller"):
                await store.remove_command("marked session", command.position)
