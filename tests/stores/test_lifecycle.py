"""Forks, exits and garbage collection."""

import gc
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from gravity._runtime import portal
from tests.backends import connect_postgres, make_store, run_on_portal
from tests.helpers import wait_until
from tests.stores.refunds import append_events

pytestmark = pytest.mark.parametrize("backend", ["sqlite", "postgres"])

PRELUDE = """
import os, sys, threading, time
from asyncio import run
from tests.backends import make_store
from tests.stores.refunds import append_events

store = make_store(sys.argv[1], lease=1)
"""


def run_script(script, location):
    command = [sys.executable, "-W", "error", "-W", "ignore::DeprecationWarning", "-c", PRELUDE + script, location]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr) == (0, "")


def read_events(store, session):
    return run_on_portal(store.read(session, 0, None))


def test_exit_without_closing_is_quiet_and_loses_nothing(location, store, backend):
    run_script("run(append_events(store, 'held', 'event', release=False)); run(store.sessions())", location)
    if backend == "sqlite":
        assert [path.name for path in Path(location).parent.iterdir()] == ["sessions.db"]
    assert read_events(store, "held") == ["event"]


def test_a_forked_child_is_another_worker_and_leaves_its_parent_unharmed(location, store):
    script = """
from gravity.stores.base import Batch
claim, stop = run(store.claim("parent", 0)), threading.Event()

def keep_busy():
    while not stop.is_set():
        run(append_events(store, "busy", "event"))
        run(store.sessions())

(busy := threading.Thread(target=keep_busy)).start()
for n in range(5):
    if not (child := os.fork()):
        assert run(store.claim("parent", 0)) is None
        assert not run(store.append(Batch("parent", claim.epoch, 0, ["stolen"], "A", "idle")))
        run(store.release("parent"))
        run(append_events(store, "children", str(n)))
        if n % 2:
            run(store.aclose())
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
stop.set()
busy.join()
assert run(store.append(Batch("parent", claim.epoch, 0, ["own"], "A", "idle")))
"""
    run_script(script, location)
    assert read_events(store, "parent") == ["own"]
    assert read_events(store, "children") == list("01234")


def test_a_child_loses_nothing_when_its_parent_closes(location, store):
    script = """
run(append_events(store, "s", "parent"))
(wrote, has_written), (closed, has_closed) = os.pipe(), os.pipe()
if not (child := os.fork()):
    run(append_events(store, "s", "before"))
    os.write(has_written, b".")
    os.read(closed, 1)
    run(append_events(store, "s", "after"))
    os._exit(0)
os.close(has_written)
os.read(wrote, 1)
run(store.aclose())
os.write(has_closed, b".")
assert os.waitpid(child, 0)[1] == 0
"""
    run_script(script, location)
    assert read_events(store, "s") == ["parent", "before", "after"]


@pytest.mark.parametrize("closed", [True, False])
def test_a_closed_or_forgotten_store_keeps_no_thread_connection_or_lease(location, backend, open_store, closed):
    portal.get_background_loop()
    before = set(threading.enumerate())
    store = make_store(location, lease=0.2)
    run_on_portal(append_events(store, "s", "event", release=False))
    assert read_events(store, "s") == ["event"]
    if closed:
        run_on_portal(store.aclose())
    else:
        del store
        gc.collect()
    if backend == "sqlite":
        wait_until(lambda: set(threading.enumerate()) <= before)
    else:
        with connect_postgres(location) as run:
            own_connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = current_schema()"
            wait_until(lambda: run(own_connections) == [(1,)])
    other = open_store()
    wait_until(lambda: run_on_portal(other.claim("s", 0)))


def test_pruning_goes_on_past_one_transaction(store):
    async def fill():
        for n in range(230):
            await append_events(store, f"s{n}", *["event"] * (6_000 if n in (1, 2, 3) else 1), release=n % 10 > 0)

    run_on_portal(fill())
    assert run_on_portal(store.prune(idle=0)) == 207
    assert len(run_on_portal(store.sessions())) == 23
