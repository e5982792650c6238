"""The upgrade of the tables from format 1, beside the code of release 0.1."""

import io
import sqlite3
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from gravity import StoreError
from tests.backends import connect_postgres
from tests.helpers import skip_unless_ci
from tests.stores.refunds import append_events

pytestmark = [
    pytest.mark.parametrize("backend", ["sqlite", "postgres"]),
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

RELEASE_COMMIT = "4cb9379"
WORKER = """
import asyncio, sys
import gravity
from gravity.stores.base import Batch, Listed

store = (gravity.PostgresStore if sys.argv[1].startswith("postgres") else gravity.SQLiteStore)(sys.argv[1])

async def append_event(session_id, status, release=True, **options):
    claim = await store.claim(session_id, 0)
    batch = Batch(session_id, claim.epoch, len(claim.facts), ["old"], "A", status, release=release, **options)
    await store.append(batch)
    return claim.epoch

for line in sys.stdin:
    try:
        print(asyncio.run(eval(line)), flush=True)
    except gravity.StoreError as error:
        print(error, flush=True)
"""


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory, pytestconfig):
    command = ["git", "archive", RELEASE_COMMIT, "gravity"]
    archive = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True)
    if archive.returncode:
        skip_unless_ci(f"the history lacks commit {RELEASE_COMMIT}")
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory)
    return directory


@contextmanager
def start_worker(location, directory):
    """Yield a function that has a process, on the package in `directory`, await an expression and print the result."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": directory}
    with subprocess.Popen([sys.executable, "-c", WORKER, location], **options) as process:

        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield evaluate


@pytest.fixture
def old_worker(location, release_directory):
    with start_worker(location, release_directory) as evaluate:
        for status in ("ready", "stopped", "idle"):
            assert evaluate(f"append_event({status!r}, {status!r})").isdigit()
        evaluate("append_event('waiting', 'waiting', opened=[Listed('r', 'waiting', 1, 'old', None)])")
        evaluate("store.sessions()")
        yield evaluate


@pytest.fixture
def run_sql(backend, location):
    if backend == "postgres":
        with connect_postgres(location) as run:
            yield run
    else:
        db = sqlite3.connect(location, isolation_level=None)
        yield lambda statement: db.execute(statement).fetchall()
        db.close()


async def test_the_upgrade_keeps_every_session_and_revives_none(old_worker, store, run_sql):
    assert run_sql("SELECT version FROM gravity_format") == [(1,)]
    statuses = ["idle", "ready", "stopped", "waiting"]
    assert [(info.id, info.status) for info in await store.sessions()] == [(each, each) for each in statuses]
    assert await store.list_due(time.time()) == ["ready"]
    assert await store.locate("r") == "waiting"
    assert run_sql("SELECT version FROM gravity_format") == [(2,)]
    assert run_sql("SELECT fact FROM gravity_facts") == [("old",)] * 4


async def test_a_running_format_1_worker_finishes_its_turn_and_starts_no_other(old_worker, store):
    epoch = old_worker("append_event('held', 'running', release=False)")
    await append_events(store, "retry", "new", status="ready", due_at=time.time() + 3600)
    assert await store.claim("held", 0) is None
    assert old_worker(f"store.append(Batch('held', {epoch}, 1, ['end'], 'A', 'idle', release=True))") == "True"
    for session_id in ("held", "retry", "unknown"):
        assert "newer Gravity" in old_worker(f"append_event({session_id!r}, 'idle')")
    assert "newer Gravity" in old_worker("store.session('retry').delete()")
    await append_events(store, "held", "new")
    assert await store.read("held", 0, None) == ["old", "end", "new"]
    assert await store.read("retry", 0, None) == ["new"]


async def test_pruning_by_a_format_1_worker_keeps_a_scheduled_retry(old_worker, store):
    await append_events(store, "retry", "new", status="ready", due_at=time.time() + 3600)
    assert old_worker("store.prune(idle=0)") == "2"
    assert await store.sessions() == ["ready", "retry", "waiting"]


@pytest.mark.parametrize("kind", ["namespace", "command", "scheduled prompt", "signal"])
async def test_a_format_1_worker_cannot_prune_what_it_does_not_know(old_worker, store, kind):
    store = store.with_namespace("a") if kind == "namespace" else store
    due_at = time.time() + 3600 if kind == "scheduled prompt" else None
    await append_events(store, "s", "new", status="waiting" if kind == "signal" else "idle", due_at=due_at)
    if kind == "command":
        await store.add_command("s", "text", ["key"])
    assert "newer Gravity" in old_worker("store.prune(idle=0)")
    assert await store.read("s", 0, None) == ["new"]


async def test_a_failed_upgrade_changes_nothing(old_worker, store, run_sql):
    run_sql("CREATE INDEX gravity_requests_waiting_session ON gravity_requests (seq)")
    with pytest.raises(StoreError, match="already exists"):
        await store.sessions()
    assert run_sql("SELECT version FROM gravity_format") == [(1,)]
    assert old_worker("append_event('idle', 'idle')").isdigit()
    run_sql("DROP INDEX gravity_requests_waiting_session")
    assert len(await store.sessions()) == 4


async def test_eight_workers_that_start_together_upgrade_once(old_worker, location, store, run_sql, pytestconfig):
    with ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        workers = [stack.enter_context(start_worker(location, pytestconfig.rootpath)) for _ in range(8)]
        assert [evaluate("asyncio.sleep(0, 'started')") for evaluate in workers] == ["started"] * 8
        epochs = threads.map(lambda index: workers[index](f"append_event('new{index}', 'idle')"), range(8))
        assert all(epoch.isdigit() for epoch in epochs)
    assert len(await store.sessions()) == 12
    assert run_sql("SELECT version FROM gravity_format") == [(2,)]
