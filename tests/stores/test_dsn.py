"""The forms and parameters of a PostgreSQL DSN."""

import socket
from urllib.parse import parse_qs, urlsplit

import pytest

from gravity import ConfigError, PostgresStore, StoreError
from tests.backends import connect_postgres
from tests.helpers import find_free_port
from tests.stores.refunds import append_events

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://{user}@{host}:{port}/{dbname}?search_path={schema}&connect_timeout=3",
        "postgres://{user}@{host}:{port}/{dbname}?options=-c%20search_path%3D{schema}&connect_timeout=0",
        "postgresql://{user}@{host}:{port}/{dbname}?search_path={schema}&keepalives=1&keepalives_idle=30"
        "&channel_binding=prefer&gssencmode=disable&fallback_application_name=x&client_encoding=LATIN1&sslsni=1",
        "postgresql:///{dbname}?host={host}&port={port}&user={user}&search_path={schema}",
        "postgresql://{user}@{host}:{unused_port}/{dbname}?port={port}&search_path={schema}",
        "postgresql://{user}@{host}:{port},{host}:{port}/{dbname}?target_session_attrs=read-write&search_path={schema}",
        " postgresql://{user}@{host}:{port}/{dbname}?search_path={schema}\n",
        "host={host} port={port} user={user} dbname={dbname} options='-c search_path={schema}' connect_timeout=3",
        r"hostaddr = {host} port = '{port}' user={user} password='it\'s a\\b' dbname={dbname} search_path={schema}",
    ],
)
async def test_a_libpq_connection_string_works(template, postgres_dsn):
    parts = urlsplit(postgres_dsn)
    [schema] = parse_qs(parts.query)["search_path"]
    dsn = template.format(
        user=parts.username,
        host=parts.hostname,
        port=parts.port,
        unused_port=find_free_port(),
        dbname=parts.path[1:],
        schema=schema,
    )
    async with PostgresStore(dsn) as store:
        await append_events(store, "josé ☀", "event")
    with connect_postgres(postgres_dsn) as run_sql:
        assert run_sql("SELECT id FROM gravity_sessions") == [("josé ☀",)]


@pytest.mark.parametrize(
    ("dsn", "cause"),
    [
        ("postgresql://127.0.0.1/db?channel_binding=require", "channel_binding"),
        ("postgresql://127.0.0.1/db?gssencmode=require", "gssencmode"),
        ("postgresql://127.0.0.1/db?connect_timeout=soon", "connect_timeout"),
        ("postgresql://127.0.0.1/db?sslrootcert=system&sslmode=require", "sslrootcert"),
        ("postgresql://127.0.0.1:99999/db", "port"),
        ("host=127.0.0.1 require_auth=scram-sha-256", "require_auth"),
        ("host=localhost hostaddr=127.0.0.1 sslmode=verify-full", "hostaddr"),
        ("postgresql+asyncpg://127.0.0.1/db", "postgresql\\+asyncpg"),
        ("'postgresql://127.0.0.1/db'", "Remove the quotes"),
    ],
)
async def test_what_cannot_work_is_named(dsn, cause):
    with pytest.raises(ConfigError, match=cause):
        PostgresStore(dsn)


async def test_an_unknown_parameter_is_named(postgres_dsn):
    async with PostgresStore(f"{postgres_dsn}&conect_timeout=3") as store:
        with pytest.raises(StoreError, match="conect_timeout") as caught:
            await store.sessions()
    assert not caught.value.retryable


async def test_connect_timeout_bounds_the_wait_for_a_silent_server(monkeypatch):
    monkeypatch.setattr("gravity.stores._postgres.dsn._DEFAULT_CONNECT_TIMEOUT", 3600)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dsn = f"postgresql://me@127.0.0.1:{listener.getsockname()[1]}/db?connect_timeout=0.2"
        async with PostgresStore(dsn) as store:
            with pytest.raises(StoreError, match="did not answer in time") as caught:
                await store.sessions()
    assert caught.value.retryable
