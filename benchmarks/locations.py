"""Opens the durable store that a command line names, and makes temporary PostgreSQL locations."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

lazy import asyncpg

from gravity import PostgresStore, SQLiteStore, Store


def open_store(location: str, **options) -> Store:
    """`location` is a PostgreSQL DSN, or the path of a SQLite file."""
    store_type = PostgresStore if location.startswith("postgres") else SQLiteStore
    return store_type(location, **options)


@contextlib.asynccontextmanager
async def create_schema(dsn: str) -> AsyncIterator[str]:
    """Yield the DSN of a new schema, which is dropped afterwards."""
    schema = f"benchmark_{os.urandom(8).hex()}"
    connection = await asyncpg.connect(dsn)
    try:
        await connection.execute(f"CREATE SCHEMA {schema}")
        yield f"{dsn}{'&' if '?' in dsn else '?'}search_path={schema}"
    finally:
        await connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
        await connection.close()


def find_pgbouncer() -> str | None:
    return shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin")


@contextlib.contextmanager
def run_pgbouncer(dsn: str) -> Iterator[str]:
    """Yield the DSN of a pgbouncer in transaction mode, in front of the schema that `dsn` has as its `search_path`."""
    parts = urlsplit(dsn)
    [schema] = parse_qs(parts.query)["search_path"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    target = f"host={parts.hostname} port={parts.port} dbname={parts.path[1:]} user={parts.username}"
    with tempfile.TemporaryDirectory() as directory:
        settings = Path(directory, "pgbouncer.ini")
        settings.write_text(
            f"[databases]\npooled = {target} connect_query='SET search_path={schema}'\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        user_arguments = ["-u", "postgres"] if os.getuid() == 0 else []
        with subprocess.Popen([find_pgbouncer(), "-q", *user_arguments, settings]) as pooler:
            try:
                while not _is_listening(port):
                    if pooler.poll() is not None:
                        raise RuntimeError(f"pgbouncer exited with status {pooler.returncode}.")
                    time.sleep(0.005)
                yield f"postgresql://me@127.0.0.1:{port}/pooled"
            finally:
                pooler.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
