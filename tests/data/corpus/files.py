"""Loads the corpus, and builds format 1 databases from it without any code of today's stores."""

import functools
import json
import lzma
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

DIRECTORY = Path(__file__).parent
JOURNALS_PATH = DIRECTORY / "journals.jsonl.xz"
AMENDMENTS_PATH = DIRECTORY / "amendments.jsonl.xz"
SQLITE_SCHEMA_PATH = DIRECTORY / "sqlite-schema.sql"
POSTGRES_DUMP_PATH = DIRECTORY / "postgres-dump.sql.xz"


@dataclass(frozen=True)
class Case:
    """A journal, cut after one of its writes.

    Attributes:
        options: The options of its team.
        events: The stored text of each event.
        agent: The stored column, like `status`.
        expected: By aspect, what release 0.1 gave.
    """

    session_id: str
    options: dict
    events: list[str]
    agent: str
    status: str
    expected: dict


def get_session_id(seed, length):
    return f"seed-{seed}-length-{length}"


@functools.cache
def read_lines(path):
    return lzma.decompress(path.read_bytes()).splitlines()


def load_journals(start=0, stop=None):
    """The journals whose seeds are in this range."""
    return [json.loads(line) for line in read_lines(JOURNALS_PATH)[start:stop]]


def list_cases(journal):
    """The cuts that have every aspect."""
    expectations = {cut["length"]: cut["expected"] for cut in journal["cuts"]}
    return [
        Case(
            get_session_id(journal["seed"], length), journal["options"], journal["events"][:length], *row[:2], expected
        )
        for length, *row in journal["writes"]
        if (expected := expectations.get(length))
    ]


def write_database(path, cases):
    """Write a SQLite file. The cuts of one journal share request ids, so `cases` may hold only one of them."""
    with closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA synchronous = OFF;" + SQLITE_SCHEMA_PATH.read_text())
        for case in cases:
            insert_case(database, case)
        database.commit()


def insert_case(database, case):
    events = [json.loads(text) for text in case.events]
    updated = events[-1]["time"]
    lease_until = updated + 30 if case.status == "running" else None
    database.execute(
        "INSERT INTO gravity_sessions VALUES (?, ?, ?, ?, ?, 'worker', 1, ?, NULL)",
        (case.session_id, case.agent, case.status, len(events), updated, lease_until),
    )
    resolved_ids = {event["request_id"] for event in events if event["type"] == "request_resolved"}
    for seq, (text, event) in enumerate(zip(case.events, events, strict=True), 1):
        database.execute("INSERT INTO gravity_facts VALUES (?, ?, ?)", (case.session_id, seq, text))
        if event["type"] == "request_opened":
            is_waiting = event["request_id"] not in resolved_ids
            database.execute(
                "INSERT INTO gravity_requests VALUES (?, ?, ?, ?, ?, NULL)",
                (event["request_id"], case.session_id, seq, is_waiting, event.get("expires_at")),
            )
