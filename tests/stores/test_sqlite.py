import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from datetime import timedelta

import anyio
import pytest

from gravity import ConfigError, SQLiteStore, StoreError
from gravity.stores.base import Batch
from tests.stores.refunds import MESSAGE, append_events, audit_effects, finish_turn, make_refund_team


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def connection(location):
    with closing(sqlite3.connect(location, isolation_level=None)) as db:
        yield db


@pytest.mark.parametrize("path", ["", ":memory:", "file::memory:", "sqlite:///a.db", "a\0", None, 7, b"a.db"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(ConfigError, match="path of a file"):
        SQLiteStore(path)


@pytest.mark.parametrize("lease", [0, -1, float("inf"), float("nan"), "30", None, True])
def test_a_lease_that_cannot_work_is_refused(lease):
    with pytest.raises(ConfigError, match="lease"):
        SQLiteStore("a.db", lease=lease)


async def test_the_path_is_settled_at_construction_and_made_on_first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    stores = [SQLiteStore("a?#%.db", lease=timedelta(minutes=1)), SQLiteStore("~/b.db"), SQLiteStore(tmp_path / "c.db")]
    assert stores[0].lease == 60
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    for store in stores:
        async with store:
            await append_events(store, "s", "event")
            assert await store.sessions() == ["s"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a?#%.db", "b.db", "c.db", "elsewhere"]


async def test_new_files_are_for_their_owner_only(store, tmp_path):
    await append_events(store, "s", "event")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {"sessions.db": 0o600, "sessions.db-wal": 0o600, "sessions.db-shm": 0o600}


async def test_it_shares_a_database_with_other_tables(store, connection):
    connection.execute("CREATE TABLE sessions AS SELECT 'mine' AS name")
    await append_events(store, "josé\\7", "event")
    assert connection.execute("SELECT * FROM sessions").fetchall() == [("mine",)]
    assert connection.execute("SELECT * FROM gravity_facts").fetchall() == [("josé\\7", 1, "event")]
    assert connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


@pytest.mark.parametrize("content", [b"\n", b"notes", b"a shopping list\n" * 1000], ids=len)
async def test_a_file_that_is_no_database_is_left_unchanged(tmp_path, content):
    (path := tmp_path / "notes.txt").write_bytes(content)
    async with SQLiteStore(path) as store:
        for use in (store.sessions, lambda: store.claim("s", 0)):
            with pytest.raises(StoreError, match=r"notes\.txt.*not a database"):
                await use()
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"notes.txt": content}


async def test_a_newer_database_is_left_unchanged(store, tmp_path, connection):
    connection.execute("CREATE TABLE gravity_format AS SELECT 99 AS version")
    before = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    for use in (store.sessions, lambda: store.claim("s", 0), lambda: store.prune(idle=0)):
        with pytest.raises(StoreError, match=r"newer Gravity \(format 99"):
            await use()
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == before


async def test_a_missing_directory_is_named_and_can_be_made_afterwards(tmp_path, ledger):
    async with SQLiteStore(tmp_path / "absent" / "a.db") as store:
        team = make_refund_team(store, ledger)
        with pytest.raises(StoreError, match=r"directory .*absent.* does not exist"):
            await team.run(MESSAGE, "s")
        (tmp_path / "absent").mkdir()
        await finish_turn(team, "s")


async def test_a_directory_is_no_database(tmp_path):
    async with SQLiteStore(tmp_path) as store:
        with pytest.raises(StoreError, match="names a file"):
            await store.sessions()


async def test_a_locked_database_fails_writes_serves_reads_and_recovers(open_store, connection, ledger, monkeypatch):
    store = open_store(lease=1)  # a result's write is repeated for this long
    monkeypatch.setattr("gravity.stores._sqlite.connection.BUSY_TIMEOUT", 0.5)
    await append_events(store, "other", "event")
    locking = make_refund_team(store, ledger, lambda effect: connection.execute("BEGIN EXCLUSIVE"))
    with pytest.raises(StoreError, match="database is locked"):
        await locking.run(MESSAGE, "s", message_id="m1")
    assert await store.sessions() == await open_store().sessions() == ["other", "s"]
    connection.execute("ROLLBACK")
    team = make_refund_team(store, ledger)
    assert (await team.resume("s")).status == "waiting"
    await finish_turn(team, "s")
    await audit_effects(store, ledger, "s")
    assert ledger.count_lines("s") == {"case": 1, "refund": 1}


async def test_one_failing_write_keeps_those_committed_with_it(store, connection):
    names, outcomes = [f"s{n}" for n in range(10)], {}
    claims = {name: await store.claim(name, 0) for name in names}
    connection.execute(
        "CREATE TRIGGER refuse BEFORE INSERT ON gravity_facts WHEN new.session_id = 's4' AND new.seq = 2 "
        "BEGIN SELECT raise(ABORT, 'refused'); END"
    )

    async def write(name):
        try:
            outcomes[name] = await store.append(Batch(name, claims[name].epoch, 0, ["one", "two"], "A", "idle"))
        except StoreError as error:
            outcomes[name] = str(error)

    connection.execute("BEGIN IMMEDIATE")
    async with anyio.create_task_group() as group:
        for name in names:
            group.start_soon(write, name)
        await anyio.wait_all_tasks_blocked()
        assert await store.read("s0", 0, None) == [], "a read must not wait behind the writes"
        connection.execute("ROLLBACK")
    assert "refused" in outcomes.pop("s4")
    assert await store.read("s4", 0, None) == []
    assert list(outcomes.values()) == [True] * 9
    assert await store.sessions() == sorted(outcomes)


async def test_no_operation_takes_more_steps_with_more_sessions_stored(store, connection, ledger, monkeypatch):
    steps, connect = [], sqlite3.connect

    def connect_with_counter(*args, **options):
        db = connect(*args, **options)
        db.set_progress_handler(lambda: steps.append(1), 1)
        return db

    async def count_steps(first, end):
        numbers = f"WITH n (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM n WHERE n + 1 < {end})"
        for rows in (
            "gravity_sessions (id, length, updated, owner, epoch) SELECT 'n' || n, 1, 4e9 + n, '', 1",
            "gravity_facts SELECT 'n' || n, 1, 'event'",
            "gravity_requests (id, session_id, seq, waiting, expires_at) SELECT 'r' || n, 'n' || n, 1, n % 2, 4e9",
        ):
            connection.execute(f"{numbers} INSERT INTO {rows} FROM n")
        steps.clear()
        await finish_turn(make_refund_team(store, ledger), "s")
        await store.add_command("s", "text", ["key"])
        await store.session("s").delete()
        for after in (None, "n50"):
            assert len(await store.sessions(limit=5, after=after)) == 5
            assert len(await store.sessions(limit=5, after=after, recent=True)) == 5
            assert len(await store.list_requests(5, after and "r50")) == 5
        for recent in (False, True):
            assert await store.sessions(status="failed", recent=recent) == []
            assert await store.sessions(status="ready", recent=recent) == []
            assert await store.with_namespace("empty").sessions(recent=recent) == []
            assert await store.sessions(prefix="m", recent=recent) == []
            assert len(await store.sessions(status="idle", limit=5, recent=recent)) == 5
        assert await store.pending(prefix="m") == await store.pending(prefix="m", after="r0", limit=5) == []
        assert (await store.list_due(3e9), await store.prune(idle=0)) == ([], 0)
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", connect_with_counter)
    await append_events(store, "first", "event", release=False)
    assert await count_steps(0, 100) * 1.5 > await count_steps(100, 10_000)


FULL_DISK = """
import asyncio, os, resource, sys
from gravity import SQLiteStore, StoreError
from tests.stores.refunds import MESSAGE, Ledger, audit_effects, finish_turn, make_refund_team

store = SQLiteStore(sys.argv[1], lease=1)
ledger = Ledger(os.path.dirname(sys.argv[1]))
size_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

async def main():
    fill = lambda effect: effect == "refund" and resource.setrlimit(resource.RLIMIT_FSIZE, (1, size_limit[1]))
    try:
        await finish_turn(make_refund_team(store, ledger, fill), "s")
    except StoreError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, size_limit)
    assert (await make_refund_team(store, ledger).resume("s")).status == "completed"
    await audit_effects(store, ledger, "s")

asyncio.run(main())
"""


def test_a_full_disk_is_named_and_the_turn_resumes(location, ledger, connection, pytestconfig):
    # A limit on the size of files stands in for the disk, as mounting a small one takes privileges.
    command = [sys.executable, "-c", FULL_DISK, location]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=pytestconfig.rootpath)
    assert (done.returncode, done.stderr) == (0, "")
    assert "disk may be full" in done.stdout
    assert ledger.count_lines("s") == {"case": 1, "refund": 1}
    assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
