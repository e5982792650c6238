"""Which errors are retryable, and what a long lock does to a lease."""

import sqlite3
import time
from contextlib import closing, contextmanager

import anyio
import pytest

from gravity import PostgresStore, SQLiteStore, StoreError
from gravity.stores.base import Batch
from tests.backends import connect_postgres
from tests.helpers import find_free_port
from tests.stores.refunds import append_events

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])
sql_backends = pytest.mark.parametrize("backend", ["sqlite", "postgres"])


@contextmanager
def lock_database(location):
    if location.startswith("postgres"):
        with connect_postgres(location) as run_sql:
            run_sql("BEGIN")
            run_sql("LOCK gravity_sessions IN EXCLUSIVE MODE")
            yield
    else:
        with closing(sqlite3.connect(location, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield


@pytest.fixture
def short_lock_timeout(monkeypatch):
    monkeypatch.setattr("gravity.stores._sqlite.connection.BUSY_TIMEOUT", 0.2)
    monkeypatch.setattr("gravity.stores._postgres.pool._SET_TIMEOUTS", "SET lock_timeout = '200ms'")


async def catch_store_error(awaitable):
    with pytest.raises(StoreError) as caught:
        await awaitable
    return caught.value


@sql_backends
@pytest.mark.usefixtures("short_lock_timeout")
async def test_a_batch_that_met_a_lock_can_be_repeated_and_its_lease_is_still_renewed(open_store, location):
    store = open_store(lease=1)
    claim = await store.claim("s", 0)
    batch = Batch("s", claim.epoch, 0, ["result"], "A", "idle", release=True)
    with lock_database(location):
        for _ in range(3):
            assert (await catch_store_error(store.append(batch))).retryable
    time.sleep(1.3)  # longer than the lease
    assert await open_store().claim("s", 0) is None
    assert await store.append(batch)


@sql_backends
async def test_a_lease_survives_a_lock_that_lasts_longer_than_it(open_store, location):
    store = open_store(lease=1)
    rival = open_store()
    await append_events(rival, "other", "event")
    claim = await store.claim("s", 0)

    async def claim_as_rival():
        assert await rival.claim("s", 0) is None

    async with anyio.create_task_group() as group:
        with lock_database(location):
            group.start_soon(claim_as_rival)
            await anyio.sleep(1.5)
    assert await store.append(Batch("s", claim.epoch, 0, ["result"], "A", "idle"))


async def test_an_unreachable_server_is_retryable():
    async with PostgresStore(f"postgresql://me@127.0.0.1:{find_free_port()}/db") as store:
        assert (await catch_store_error(store.sessions())).retryable


async def test_a_missing_role_is_not_retryable(postgres_dsn):
    async with PostgresStore(f"{postgres_dsn}&user=nobody") as store:
        assert not (await catch_store_error(store.sessions())).retryable


async def test_a_damaged_file_and_a_newer_format_are_not_retryable(tmp_path):
    (tmp_path / "damaged.db").write_text("not a database")
    with closing(sqlite3.connect(tmp_path / "newer.db", isolation_level=None)) as db:
        db.execute("CREATE TABLE gravity_format AS SELECT 99 AS version")
    for name in ("damaged.db", "newer.db"):
        async with SQLiteStore(tmp_path / name) as store:
            assert not (await catch_store_error(store.sessions())).retryable


async def test_a_damaged_event_is_not_retryable_and_its_session_can_be_deleted(store):
    await append_events(store, "s", "not JSON")
    assert not (await catch_store_error(store.session("s").messages())).retryable
    await store.session("s").delete()
    assert await store.sessions() == []
