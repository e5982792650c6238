"""Wrote the corpus and the SQL dumps. It runs against release 0.1 only, and its output is never replaced.

To reproduce the files, check out the commit that last changed `journals.jsonl.xz`. With the interpreter of a checkout
of commit 4cb9379, `pg_dump` on the path and `GRAVITY_TEST_POSTGRES` set, run in the repository root:

    PYTHONPATH=tests/data RELEASE/.venv/bin/python -P -m corpus.generate
"""

import asyncio
import json
import logging
import lzma
import os
import random
import re
import sqlite3
import subprocess
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import asyncpg

from gravity import PostgresStore, SQLiteStore

from .adapter import internals
from .files import JOURNALS_PATH, POSTGRES_DUMP_PATH, SQLITE_SCHEMA_PATH, get_session_id
from .simulation import RecordingStore, load_batches, simulate_session
from .snapshots import Resumer, read_session

JOURNAL_COUNT = 300
CUT_COUNT = 4
DUMPED_JOURNAL_COUNT = 24


async def describe_writes(batches):
    """For each write: the journal's length, the active agent, the status, and the next step with its agent."""
    store = RecordingStore()
    writes = []
    for batch in batches:
        await load_batches(store, "session", [batch])
        step = await internals.get_next_step(store.session("session"))
        writes.append([batch.start + len(batch.facts), batch.agent, batch.status, *step])
    return writes


def choose_cuts(batches, writes, kind_counts):
    """The indexes of the last write, and of those whose kind of stopping point is the rarest in the corpus so far."""

    def get_kind(index):
        event = json.loads(batches[index].facts[-1])
        flags = tuple(name for name, value in event.items() if value is True)
        return event["type"], event.get("status"), event.get("kind"), flags, *writes[index][2:4]

    chosen = [len(batches) - 1]
    while len(chosen) < min(CUT_COUNT, len(batches)):
        candidates = [index for index in range(len(batches)) if index not in chosen]
        chosen.append(min(candidates, key=lambda index: (kind_counts[get_kind(index)], -index)))
        kind_counts[get_kind(chosen[-1])] += 1
    return sorted(chosen)


async def describe_journal(seed, batches, options, kind_counts):
    writes = await describe_writes(batches)
    cuts = []
    for index in choose_cuts(batches, writes, kind_counts):
        store = RecordingStore()
        await load_batches(store, "session", batches[: index + 1])
        resumer = Resumer(store, options)
        expected = await read_session(resumer.team, store.session("session"))
        expected |= await resumer.resume_session(store.session("session"))
        cuts.append({"length": writes[index][0], "expected": expected})
    events = [fact for batch in batches for fact in batch.facts]
    return {"seed": seed, "options": options, "events": events, "writes": writes, "cuts": cuts}


async def dump_sqlite_schema():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "empty.db")
        async with SQLiteStore(path) as store:
            await store.sessions()
        with closing(sqlite3.connect(path)) as database:
            SQLITE_SCHEMA_PATH.write_text("\n".join(database.iterdump()) + "\n")


async def dump_postgres(sessions):
    """Store `sessions` in a new schema, and dump it as SQL that names no schema."""
    server = os.environ["GRAVITY_TEST_POSTGRES"]
    schema = f"dump_{os.getpid()}"
    connection = await asyncpg.connect(server)
    await connection.execute(f"CREATE SCHEMA {schema}")
    try:
        async with PostgresStore(f"{server}?search_path={schema}") as store:
            for session_id, batches in sessions.items():
                await load_batches(store, session_id, batches)
        # A worker that died left a lease, which has lapsed.
        await connection.execute(f"UPDATE {schema}.gravity_sessions SET lease_until = 1.7e9 WHERE status = 'running'")
        command = ["pg_dump", f"--schema={schema}", "--no-owner", "--no-privileges", "--rows-per-insert=1000", server]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    finally:
        await connection.execute(f"DROP SCHEMA {schema} CASCADE")
        await connection.close()
    dump = re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog|CREATE SCHEMA|$).*\n", "", dump).replace(f"{schema}.", "")
    POSTGRES_DUMP_PATH.write_bytes(lzma.compress(dump.encode()))


async def write_corpus():
    logging.disable()
    kind_counts = Counter()
    lines = []
    dumped_sessions = {}
    for seed in range(JOURNAL_COUNT):
        batches, options = await simulate_session(seed)
        journal = await describe_journal(seed, batches, options, kind_counts)
        lines.append(json.dumps(journal, separators=(",", ":")))
        if seed < DUMPED_JOURNAL_COUNT:
            length = random.Random(seed).choice(journal["cuts"])["length"]
            dumped_sessions[get_session_id(seed, length)] = [batch for batch in batches if batch.start < length]
    JOURNALS_PATH.write_bytes(lzma.compress("\n".join(lines).encode()))
    await dump_sqlite_schema()
    await dump_postgres(dumped_sessions)


if __name__ == "__main__":
    asyncio.run(write_corpus())
