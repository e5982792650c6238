"""Deleted text is gone from a SQLite file and its log."""

import random
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import anyio
import pytest

from gravity import StoreError
from tests.data.corpus.files import SQLITE_SCHEMA_PATH
from tests.stores.refunds import append_events

pytestmark = [pytest.mark.parametrize("backend", ["sqlite"]), pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def connection(location):
    with closing(sqlite3.connect(location, isolation_level=None, check_same_thread=False)) as db:
        yield db


def make_event(session_id, repeat_count=20):
    return f"<secret {session_id}>" * repeat_count


def find_secrets(location):
    """The sessions whose text is in any file. Closing a file here would drop this process's locks on it."""
    content = subprocess.run(["sh", "-c", 'cat "$0"*', location], capture_output=True, check=True).stdout
    return {match.decode() for match in re.findall(rb"<secret (\w+)>", content)}


def insert_interleaved_sessions(connection, session_ids, rng):
    """Return the events by session."""
    journals = {session_id: [] for session_id in session_ids}
    connection.execute("BEGIN")
    for session_id in session_ids:
        connection.execute(
            "INSERT INTO gravity_sessions (id, length, updated, owner, epoch) VALUES (?, 10, 5, '', 1)", (session_id,)
        )
    for seq in range(1, 11):
        for session_id in rng.sample(session_ids, len(session_ids)):
            journals[session_id].append(make_event(session_id, rng.choice([8, 10, 15, 20, 40, 60, 700])))
            connection.execute(
                "INSERT INTO gravity_facts VALUES (?, ?, ?)", (session_id, seq, journals[session_id][-1])
            )
    connection.execute("COMMIT")
    return journals


@pytest.mark.parametrize("method", ["delete", "prune"])
async def test_text_is_gone_when_the_call_returns(store, open_store, location, method):
    await append_events(store, "s", make_event("s"), make_event("s", 5_000))
    await append_events(store, "kept", make_event("kept"), status="ready")
    assert await open_store().sessions() == ["kept", "s"]
    assert find_secrets(location) == {"s", "kept"}
    await (store.session("s").delete() if method == "delete" else store.prune(idle=0))
    assert find_secrets(location) == {"kept"}


async def test_no_copy_is_left_by_rebalancing_and_the_other_events_are_intact(store, location, connection):
    await store.sessions()
    connection.execute("PRAGMA secure_delete = ON")
    rng = random.Random(1)
    journals = insert_interleaved_sessions(connection, [f"s{index}" for index in range(120)], rng)
    while journals:
        for session_id in rng.sample(sorted(journals), 10):
            await store.session(session_id).delete()
            del journals[session_id]
        assert find_secrets(location) == set(journals)
        for session_id, events in journals.items():
            assert await store.read(session_id, 0, None) == events
    assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_the_text_of_commands_is_gone(store, location):
    rng = random.Random(1)
    session_ids = [f"s{index}" for index in range(30)]
    commands = []
    for index, session_id in enumerate(session_ids * 5):
        text = make_event(session_id, rng.choice([1, 10, 60, 700]))
        commands.append((session_id, (await store.add_command(session_id, text, [text, str(index)])).position))
    for session_id, position in rng.sample(commands, 70):
        await store.remove_command(session_id, position)
    for session_id in session_ids[1:]:
        await store.session(session_id).delete()
    assert find_secrets(location) == {"s0"}


async def test_text_that_format_1_left_in_free_space_is_gone(store, location, connection):
    connection.executescript("PRAGMA secure_delete = OFF;" + SQLITE_SCHEMA_PATH.read_text())
    insert_interleaved_sessions(connection, ["old", "s", "kept"], random.Random(1))
    connection.executescript("PRAGMA foreign_keys = ON; DELETE FROM gravity_sessions WHERE id = 'old'")
    assert find_secrets(location) == {"old", "s", "kept"}
    await store.session("s").delete()
    assert find_secrets(location) == {"kept"}


async def test_text_that_another_program_deleted_is_gone_after_prune(store, location, connection):
    await append_events(store, "s", make_event("s", 5_000))
    connection.executescript("PRAGMA secure_delete = OFF; PRAGMA foreign_keys = ON; DELETE FROM gravity_sessions")
    assert await store.prune(idle=3600) == 0
    assert find_secrets(location) == set()


async def test_text_is_gone_from_an_index_that_the_user_added(store, location, connection):
    await append_events(store, "s", make_event("s"))
    connection.execute("CREATE INDEX mine ON gravity_facts (substr(fact, 1, 40))")
    await store.session("s").delete()
    assert find_secrets(location) == set()


async def test_delete_waits_for_a_reader_in_another_process_while_writes_go_on(store, location):
    await append_events(store, "s", make_event("s"))
    script = (
        "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('BEGIN');"
        "print(db.execute('SELECT count(*) FROM gravity_facts').fetchall(), flush=True); sys.stdin.read()"
    )
    is_deleted = threading.Event()

    async def delete_session():
        await store.session("s").delete()
        is_deleted.set()

    with subprocess.Popen(
        [sys.executable, "-c", script, location], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as reader:
        assert reader.stdout.readline() == b"[(1,)]\n"
        async with anyio.create_task_group() as group:
            group.start_soon(delete_session)
            while await store.sessions():
                await anyio.lowlevel.checkpoint()
            for _ in range(20):
                await append_events(store, "kept", make_event("kept"))
            assert not is_deleted.is_set()
            reader.stdin.close()
    assert find_secrets(location) == {"kept"}


async def test_a_reader_that_never_ends_is_reported_and_a_later_call_finishes(
    store, open_store, location, connection, monkeypatch
):
    monkeypatch.setattr("gravity.stores._sqlite.backend._PURGE_TIMEOUT", 0.1)
    await append_events(store, "s", make_event("s"))
    connection.executescript("BEGIN; SELECT * FROM gravity_facts")
    with pytest.raises(StoreError, match="text is still in") as caught:
        await store.session("s").delete()
    assert caught.value.retryable
    connection.execute("ROLLBACK")
    await open_store().session("s").delete()
    assert find_secrets(location) == set()
