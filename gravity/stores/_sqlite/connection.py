"""Opening a SQLite file, migrating its tables, and translating its errors."""

import contextlib
import functools
import os
import sqlite3
import threading
import time

from gravity._runtime.forks import ProcessLocal
from gravity.errors import StoreError
from gravity.stores._sql import schema

BUSY_TIMEOUT = 5.0
"""Seconds that an operation waits for a locked database."""
# SQLite's own waits grow longer and longer, which starves a process; so they are short, and the worker repeats them.
_ATTEMPT_BUSY_TIMEOUT = 0.02
ERASED_EPOCH = -1
"""Marks a session that this version is about to delete."""

_HAS_TABLES = "SELECT 1 FROM sqlite_master WHERE name = 'gravity_format'"
_PRAGMAS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON"
_MIGRATION_ADDITIONS = {
    2: (
        f"""CREATE TRIGGER gravity_refuse_format_1 BEFORE INSERT ON gravity_sessions WHEN {schema.IS_FORMAT_1_CLAIM}
            BEGIN SELECT raise(ABORT, '{schema.FORMAT_1_CLAIM_ERROR}'); END""",
        f"""CREATE TRIGGER gravity_protect_session BEFORE DELETE ON gravity_sessions
            WHEN old.epoch <> {ERASED_EPOCH} AND {schema.IS_PROTECTED}
            BEGIN SELECT raise(ABORT, '{schema.PROTECTED_DELETION_ERROR}'); END""",
        f"""CREATE TRIGGER gravity_command_added AFTER INSERT ON gravity_commands
            BEGIN {schema.COUNT_ADDED_COMMAND}; END""",
        f"""CREATE TRIGGER gravity_command_removed AFTER DELETE ON gravity_commands
            BEGIN {schema.COUNT_REMOVED_COMMAND}; END""",
        # `erasure` explains the counters. A session that still has events here is not being deleted by that module.
        "CREATE TABLE gravity_erasures (deleted INTEGER NOT NULL, purged INTEGER NOT NULL, unsafe INTEGER NOT NULL)",
        "INSERT INTO gravity_erasures VALUES (0, 0, 0)",
        """CREATE TRIGGER gravity_count_erasure BEFORE DELETE ON gravity_sessions
            WHEN old.length > 0 OR old.last_position > 0 BEGIN
            UPDATE gravity_erasures SET deleted = deleted + 1, unsafe = CASE
                WHEN EXISTS (SELECT 1 FROM gravity_facts WHERE session_id = old.id) THEN deleted + 1 ELSE unsafe END;
            END""",
    )
}
# Format 1 left deleted text in the file.
_REQUIRE_VACUUM = "UPDATE gravity_erasures SET deleted = 1, unsafe = 1"

_ADVICE = {
    sqlite3.SQLITE_BUSY: f"Another connection kept it locked for {BUSY_TIMEOUT:g} s. Try again.",
    sqlite3.SQLITE_CANTOPEN: "Check that the path names a file, and that it and its directory are writable.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup.",
    sqlite3.SQLITE_FULL: "Free some space and try again.",
    sqlite3.SQLITE_IOERR: "The disk may be full or failing. Check it and try again.",
    sqlite3.SQLITE_NOTADB: "It was left as it is. Give another path.",
    sqlite3.SQLITE_READONLY: "Check that the file and its directory are writable.",
}
_RETRYABLE_CODES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PROTOCOL,
)

_creation_lock = ProcessLocal(threading.Lock)


@functools.cache
def render_sql(statement: str) -> str:
    text = statement.format(
        key="TEXT",
        clustered=" WITHOUT ROWID",
        now="clock()",
        in_json_array="IN (SELECT value FROM json_each($1))",
        lease_grace="$6",
        unindexed="+",
        padding_column=" padding BLOB NOT NULL,",  # `erasure` explains it
    )
    return text.replace("$", "?")


def open_connection(path: str) -> sqlite3.Connection:
    """A connection in autocommit mode, to tables of the current version."""
    # Closing any descriptor of a file drops all of this process's locks on it, so an existing one is never opened
    # here. SQLite gives the -wal and -shm files the mode of this one.
    with _creation_lock.get(), contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if os.path.getsize(path) == 1:  # SQLite would take it for an empty file
        raise StoreError(
            f"Could not use {path!r}: file is not a database. {_ADVICE[sqlite3.SQLITE_NOTADB]}", retryable=False
        )
    db = sqlite3.connect(path, timeout=_ATTEMPT_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False)
    try:
        version = _read_version(db, path)  # first, as it refuses a file that must stay untouched
        db.executescript(_PRAGMAS)
        db.create_function("clock", 0, time.time, deterministic=True)  # read once in a statement, not for each row
        if version < schema.VERSION:
            _migrate(db, path)
    except BaseException:
        db.close()
        raise
    return db


def _read_version(db: sqlite3.Connection, path: str) -> int:
    if not db.execute(_HAS_TABLES).fetchall():
        return 0
    [(version,)] = db.execute(schema.GET_VERSION)
    return schema.check_version(version, repr(path))


def _migrate(db: sqlite3.Connection, path: str) -> None:
    db.execute("BEGIN IMMEDIATE")
    version = _read_version(db, path)  # another worker may have been first
    for statement in schema.list_migration_statements(version, _MIGRATION_ADDITIONS):
        db.execute(render_sql(statement))
    if version == 1:
        db.execute(_REQUIRE_VACUUM)
    db.execute("COMMIT")


def is_busy_error(error: Exception) -> bool:
    return _get_error_code(error) == sqlite3.SQLITE_BUSY


def _get_error_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def translate_error(error: Exception, path: str) -> StoreError:
    if isinstance(error, StoreError):
        return error
    if isinstance(error, FileNotFoundError):
        return StoreError(
            f"Could not use {path!r}: the directory {os.path.dirname(path)!r} does not exist. Create it.",
            retryable=False,
        )
    code = _get_error_code(error)
    cause = error.strerror if isinstance(error, OSError) else str(error) or type(error).__name__
    message = f"Could not use {path!r}: {cause}. {_ADVICE.get(code, '')}".rstrip()
    return StoreError(message, retryable=code in _RETRYABLE_CODES)
