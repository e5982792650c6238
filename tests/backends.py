"""Fixtures for the three stores. Each test gets data of its own, and whatever it opened is closed after it."""

import asyncio
import os
from contextlib import contextmanager

import pytest
lazy import asyncpg

from gravity._runtime import portal
from gravity.stores.memory import MemoryStore
from gravity.stores.postgres import PostgresStore
from gravity.stores.sqlite import SQLiteStore


def run_on_portal(coroutine):
    """Wait for a coroutine from synchronous code, whether or not this thread runs an event loop."""
    return asyncio.run_coroutine_threadsafe(coroutine, portal.get_background_loop()).result(60)


@contextmanager
def connect_postgres(dsn):
    """Yield a function that runs SQL on a dedicated connection and returns the rows."""
    db = run_on_portal(asyncpg.connect(dsn))
    try:
        yield lambda statement, *args: [tuple(row) for row in run_on_portal(db.fetch(statement, *args))]
    finally:
        run_on_portal(db.close())


def make_store(location, **options):
    """Return a store for `location`, a PostgreSQL DSN or a SQLite path."""
    return (PostgresStore if location.startswith("postgres") else SQLiteStore)(location, **options)


@pytest.fixture(scope="session")
def postgres_admin(service):
    with connect_postgres(service("GRAVITY_TEST_POSTGRES")) as run:
        run("SET synchronous_commit = off")
        yield run


@pytest.fixture
def postgres_dsn(service, postgres_admin):
    """The DSN of an empty schema."""
    server = service("GRAVITY_TEST_POSTGRES")
    schema = f"test_{os.urandom(8).hex()}"
    postgres_admin(f"CREATE SCHEMA {schema}")
    yield f"{server}{'&' if '?' in server else '?'}search_path={schema}&application_name={schema}"
    postgres_admin(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def backend(request):
    """The kind of store. Narrow it with `@pytest.mark.parametrize("backend", ["sqlite", "postgres"])`."""
    return request.param


@pytest.fixture
def location(backend, request):
    """The path or DSN of this test's data, for other processes; None in memory."""
    if backend == "sqlite":
        return str(request.getfixturevalue("tmp_path") / "sessions.db")
    return request.getfixturevalue("postgres_dsn") if backend == "postgres" else None


@pytest.fixture
def open_store(location):
    """`open_store(lease=...)` is another store object on this test's data. In memory it is always the same one."""
    memory = MemoryStore()
    opened = []

    def open_store(**options):
        opened.append(make_store(location, **options) if location else memory)
        return opened[-1]

    yield open_store
    for store in opened:
        run_on_portal(store.aclose())


@pytest.fixture
def store(open_store):
    return open_store()
