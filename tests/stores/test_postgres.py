import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from gravity import ConfigError, PostgresStore, StoreError
from gravity._runtime import portal
from gravity.stores.base import Batch
from gravity.testing import StoreConformance
from tests.backends import connect_postgres, run_on_portal
from tests.helpers import find_free_port, wait_until
from tests.stores.proxy import run_proxy
from tests.stores.refunds import MESSAGE, append_events, audit_effects, finish_turn, make_refund_team

SECRET = "hunter2"


@pytest.fixture
def backend():
    return "postgres"


@pytest.fixture
def anyio_backend():
    """The driver runs on the portal's loop under either, and the conformance suite covers the crossing."""
    return "asyncio"


@pytest.fixture
def run_sql(location):
    with connect_postgres(location) as run:
        yield run


def format_error(error):
    assert error.__context__ is None
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "dsn",
    [
        None,
        "",
        f"host=127.0.0.1 password=x {SECRET}",
        f"postgresql+asyncpg://me:{SECRET}@127.0.0.1/db",
        f"postgresql://me:{SECRET}",
        *(f"postgresql://me:{start}{mark}{SECRET}@127.0.0.1/db" for mark in "@/?#[" for start in ("x", "1")),
    ],
)
def test_a_malformed_dsn_is_refused_without_showing_it(dsn):
    with pytest.raises(ConfigError, match="must be a URL") as caught:
        PostgresStore(dsn)
    assert SECRET not in format_error(caught.value)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("postgresql://me:{secret}@127.0.0.1:{closed}/db", "connection was refused"),
        ("postgres://127.0.0.1:{closed}/db?user=me&password=a@{secret}", "connection was refused"),
        ("postgresql://me:{secret}@127.0.0.1:{closed}/db?sslmode=maybe", "sslmode"),
        ("postgresql://nobody:{secret}@{server}/postgres", "nobody"),
    ],
)
async def test_a_failure_to_connect_names_the_cause_and_no_password(shape, cause, location):
    server = urlsplit(location).netloc.rpartition("@")[2]
    async with PostgresStore(shape.format(secret=SECRET, closed=find_free_port(), server=server)) as store:
        with pytest.raises(StoreError, match=cause) as caught:
            await store.sessions()
    assert SECRET not in format_error(caught.value) + repr(store)


def test_the_driver_is_imported_on_first_use_and_its_absence_explained():
    script = """
import asyncio, sys, threading
from gravity import PostgresStore
store = PostgresStore("postgresql://127.0.0.1:1/db")
assert "asyncpg" not in sys.modules and threading.active_count() == 1
sys.modules["asyncpg"] = None
asyncio.run(store.sessions())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.stderr.endswith(
        'ConfigError: PostgresStore needs asyncpg. Run: pip install "gravity-handoff[postgres]"\n'
    )


async def test_a_newer_database_is_left_unchanged(store, run_sql):
    run_sql("CREATE TABLE gravity_format AS SELECT 99 AS version")
    for use in (store.sessions, lambda: store.claim("s", 0)):
        with pytest.raises(StoreError, match=r"newer Gravity \(format 99"):
            await use()
    assert run_sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()") == [("gravity_format",)]


async def test_dropped_idle_connections_are_replaced(store, run_sql):
    others = "FROM pg_stat_activity WHERE application_name = current_schema() AND pid <> pg_backend_pid()"
    for n in range(3):
        await append_events(store, "s", str(n))
        assert run_sql(f"SELECT pg_terminate_backend(pid) {others}")
    assert await store.read("s", 0, None) == ["0", "1", "2"]


async def test_a_locked_table_fails_in_time_and_the_turn_resumes(open_store, run_sql, ledger, monkeypatch):
    store = open_store(lease=1)  # a result's write is repeated for this long
    monkeypatch.setattr("gravity.stores._postgres.pool._SET_TIMEOUTS", "SET lock_timeout = '300ms'")

    def lock(effect):
        run_sql("BEGIN")
        run_sql("LOCK gravity_facts")

    with pytest.raises(StoreError, match="lock timeout"):
        await make_refund_team(store, ledger, lock).run(MESSAGE, "s", message_id="m1")
    run_sql("ROLLBACK")
    team = make_refund_team(store, ledger)
    assert (await team.resume("s")).status == "waiting"
    await finish_turn(team, "s")
    await audit_effects(store, ledger, "s")


async def run_behind_writer(store, run_sql, work):
    """The outcome of `work`, which starts while a second event is being committed to a session."""
    await append_events(store, "s", "one")
    run_sql("BEGIN")
    run_sql("UPDATE gravity_sessions SET length = 2, updated = 4e9")
    run_sql("INSERT INTO gravity_facts VALUES ('s', 2, 'two')")
    outcome = asyncio.run_coroutine_threadsafe(work, portal.get_background_loop())
    wait_until(lambda: run_sql("SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"))
    run_sql("COMMIT")
    return outcome.result(60)


async def test_a_claim_that_waited_for_a_writer_misses_none_of_its_events(store, run_sql):
    claim = await run_behind_writer(store, run_sql, store.claim("s", 0)) or await store.claim("s", 0)
    assert claim.facts == ["one", "two"]


async def test_pruning_keeps_a_session_that_is_written_meanwhile(store, run_sql):
    assert await run_behind_writer(store, run_sql, store.prune(idle=0)) == 0
    assert await store.read("s", 0, None) == ["one", "two"]


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_connection_that_breaks_at_every_commit_of_a_turn_is_not_noticed(location, ledger, when):
    broken, committed = set(), []

    def fault(sent):
        events = sent[sent.find(b'{"') :]
        if b'"type":' in events and events not in broken:
            broken.add(events)
            return when

    with run_proxy(location, fault, lambda: committed.append(1)) as dsn:
        async with PostgresStore(dsn) as store:
            await finish_turn(make_refund_team(store, ledger), "s")
            assert await audit_effects(store, ledger, "s") == {"case": "ok", "refund": "ok"}
    assert len(broken) >= 5
    assert len(committed) == (len(broken) if when == "after" else 0)


@pytest.mark.parametrize("release", [True, False])
async def test_a_commit_whose_answer_is_lost_while_another_worker_takes_over(location, open_store, run_sql, release):
    other, faults = open_store(), ["after"]

    def take_over():
        run_sql("UPDATE gravity_sessions SET lease_until = NULL")
        run_on_portal(append_events(other, "s", "theirs"))

    with run_proxy(location, lambda sent: faults.pop() if b"the event" in sent and faults else None, take_over) as dsn:
        async with PostgresStore(dsn) as store:
            claim = await store.claim("s", 0)
            # A writer that had finished is format_error of its success. One that would go on learns that it must not.
            assert (
                await store.append(Batch("s", claim.epoch, 0, ["the event"], "A", "idle", release=release)) is release
            )
    assert await other.read("s", 0, None) == ["the event", "theirs"]


async def test_a_silent_connection_is_replaced(location, monkeypatch):
    faults = ["silence"]
    with run_proxy(location, lambda sent: faults.pop() if b"the event" in sent and faults else None) as dsn:
        async with PostgresStore(dsn) as store:
            await store.sessions()
            monkeypatch.setattr("gravity.stores._postgres.pool.ATTEMPT_TIMEOUT", 1.0)
            await append_events(store, "s", "the event")
            assert (faults, await store.read("s", 0, None)) == ([], ["the event"])


async def test_commits_are_synchronous_whatever_the_setting(location, store, run_sql):
    await store.sessions()
    run_sql("CREATE TABLE settings (value text)")
    run_sql(
        "CREATE FUNCTION record_setting() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN INSERT INTO settings VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$"
    )
    run_sql(
        "CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT OR UPDATE OR DELETE ON gravity_sessions "
        "INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION record_setting()"
    )
    async with PostgresStore(f"{location}&synchronous_commit=off") as asynchronous_store:
        await append_events(asynchronous_store, "s", "event")
        await asynchronous_store.session("s").delete()
    assert run_sql("SELECT value FROM settings") == [("on",)] * 4


@pytest.fixture
def private_cluster(service, pytestconfig):
    service("GRAVITY_TEST_POSTGRES")

    def control(*words):
        command = [pytestconfig.rootpath / ".ci" / "postgres", *words, directory]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout.strip()

    with tempfile.TemporaryDirectory() as directory:  # pytest's own directories are closed to the user `postgres`
        try:
            yield SimpleNamespace(dsn=control("start", str(find_free_port())), control=control)
        finally:
            control("stop")


async def test_a_database_that_crashes_during_a_turn(private_cluster, ledger, monkeypatch):
    def restart(effect):
        private_cluster.control("crash")
        private_cluster.control("revive")

    async with PostgresStore(private_cluster.dsn, lease=3) as store:
        await finish_turn(make_refund_team(store, ledger, restart), "brief")
        assert await audit_effects(store, ledger, "brief") == {"case": "ok", "refund": "ok"}

        monkeypatch.setattr("gravity.stores._postgres.pool._RECONNECT_TIMEOUT", 0.2)
        with pytest.raises(StoreError, match="connection was refused"):
            await finish_turn(
                make_refund_team(store, ledger, lambda it: it == "refund" and private_cluster.control("crash")), "long"
            )
        private_cluster.control("revive")
        assert (await make_refund_team(store, ledger).resume("long")).status == "completed"
        await audit_effects(store, ledger, "long")
        assert ledger.count_lines("long") == {"case": 1, "refund": 1}


class TestBehindPgbouncer(StoreConformance):
    @pytest.fixture(autouse=True)
    def _pooler(self, location, tmp_path):
        if not (program := shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("pgbouncer is not installed")
        parts, port = urlsplit(location), find_free_port()
        [schema] = parse_qs(parts.query)["search_path"]
        target = f"host={parts.hostname} port={parts.port} dbname={parts.path[1:]} user={parts.username}"
        (settings := tmp_path / "pgbouncer.ini").write_text(
            f"[databases]\npooled = {target} connect_query='SET search_path={schema}'\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self.dsn = f"postgresql://me@127.0.0.1:{port}/pooled"
        with subprocess.Popen([program, "-q", *["-u", "postgres"] * (os.getuid() == 0), settings]) as pooler:
            try:
                wait_until(is_listening)
                yield
            finally:
                pooler.kill()

    def open_store(self, lease):
        return PostgresStore(self.dsn, lease=lease)
