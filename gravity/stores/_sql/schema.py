"""The tables, as one migration for each version. A new database runs them all.

A back end fills in the words in braces, and adds statements of its own. `{key}` is text that sorts by code point.
"""

from collections.abc import Mapping, Sequence

from gravity.errors import StoreError

VERSION = 2
"""The version of the tables. Events carry their own."""

GET_VERSION = "SELECT max(version) FROM gravity_format"

# A worker checks the version only when it connects, so a trigger stops a running format 1 worker from claiming. It
# can finish the turns that it holds. Its owner names start with a digit, and later ones with a letter.
IS_FORMAT_1_CLAIM = "new.lease_until IS NOT NULL AND substr(new.owner, 1, 1) BETWEEN '0' AND '9'"
FORMAT_1_CLAIM_ERROR = "the tables were upgraded by a newer Gravity (format 2), so this worker must be upgraded too"
# It can still prune, and does not know that these sessions must be kept. A wait for a signal has no request row.
IS_PROTECTED = """(old.namespace <> '' OR old.command_count > 0 OR old.due_at > 0 OR (old.status = 'waiting'
    AND NOT EXISTS (SELECT 1 FROM gravity_requests WHERE session_id = old.id AND waiting)))"""
PROTECTED_DELETION_ERROR = "only a newer Gravity (format 2) can delete this session, with Session.delete()"

# Triggers on `gravity_commands` run these, so that no operation has to read a whole mailbox.
COUNT_ADDED_COMMAND = """UPDATE gravity_sessions SET last_position = new.position, command_count = command_count + 1,
    command_size = command_size + new.size WHERE id = new.session_id"""
COUNT_REMOVED_COMMAND = """UPDATE gravity_sessions SET command_count = command_count - 1,
    command_size = command_size - old.size,
    updated = CASE WHEN length = 0 AND command_count = 1 THEN 0 ELSE updated END WHERE id = old.session_id"""

_MIGRATIONS = {
    1: (
        "CREATE TABLE gravity_format (version INTEGER NOT NULL)",
        "INSERT INTO gravity_format VALUES (1)",
        """CREATE TABLE gravity_sessions (
            id {key} PRIMARY KEY,
            agent TEXT NOT NULL DEFAULT '',
            status TEXT NOT NULL DEFAULT 'idle',
            length BIGINT NOT NULL DEFAULT 0,
            updated DOUBLE PRECISION NOT NULL DEFAULT 0,
            owner TEXT NOT NULL,
            epoch BIGINT NOT NULL,
            lease_until DOUBLE PRECISION,
            long_id TEXT
        ){clustered}""",
        "CREATE INDEX gravity_sessions_updated ON gravity_sessions (updated, id)",
        """CREATE TABLE gravity_facts (
            session_id {key} NOT NULL REFERENCES gravity_sessions ON DELETE CASCADE,
            seq BIGINT NOT NULL,
            fact TEXT NOT NULL,
            PRIMARY KEY (session_id, seq)
        )""",
        """CREATE TABLE gravity_requests (
            id {key} PRIMARY KEY,
            session_id {key} NOT NULL REFERENCES gravity_sessions ON DELETE CASCADE,
            seq BIGINT NOT NULL,
            waiting BOOLEAN NOT NULL,
            expires_at DOUBLE PRECISION,
            long_id TEXT
        ){clustered}""",
        "CREATE INDEX gravity_requests_session ON gravity_requests (session_id)",
        "CREATE INDEX gravity_requests_waiting ON gravity_requests (id) WHERE waiting",
        "CREATE INDEX gravity_requests_due ON gravity_requests (expires_at) WHERE waiting AND expires_at IS NOT NULL",
    ),
    2: (
        "ALTER TABLE gravity_sessions ADD COLUMN due_at DOUBLE PRECISION NOT NULL DEFAULT 0",
        "ALTER TABLE gravity_sessions ADD COLUMN namespace {key} NOT NULL DEFAULT ''",
        "ALTER TABLE gravity_sessions ADD COLUMN last_position BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE gravity_sessions ADD COLUMN parked_through BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE gravity_sessions ADD COLUMN command_count BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE gravity_sessions ADD COLUMN command_size BIGINT NOT NULL DEFAULT 0",
        "DROP INDEX IF EXISTS gravity_sessions_unfinished",
        "DROP INDEX gravity_sessions_updated",
        "CREATE INDEX gravity_sessions_updated ON gravity_sessions (namespace, updated, id)",
        "CREATE INDEX gravity_sessions_namespace ON gravity_sessions (namespace, id)",
        "CREATE INDEX gravity_sessions_status ON gravity_sessions (namespace, status, id)",
        """CREATE INDEX gravity_sessions_due ON gravity_sessions (namespace, due_at)
            WHERE status = 'ready' OR due_at > 0""",
        """CREATE INDEX gravity_sessions_ready ON gravity_sessions (namespace, id)
            WHERE status = 'ready' OR command_count > 0""",
        "CREATE INDEX gravity_sessions_commands ON gravity_sessions (namespace, command_count) WHERE command_count > 0",
        "ALTER TABLE gravity_requests ADD COLUMN namespace {key} NOT NULL DEFAULT ''",
        "DROP INDEX gravity_requests_waiting",
        "DROP INDEX gravity_requests_due",
        "CREATE INDEX gravity_requests_waiting ON gravity_requests (namespace, id) WHERE waiting",
        "CREATE INDEX gravity_requests_waiting_session ON gravity_requests (namespace, session_id) WHERE waiting",
        """CREATE INDEX gravity_requests_due ON gravity_requests (namespace, expires_at)
            WHERE waiting AND expires_at IS NOT NULL""",
        """CREATE TABLE gravity_commands (
            session_id {key} NOT NULL REFERENCES gravity_sessions ON DELETE CASCADE,
            position BIGINT NOT NULL,
            size BIGINT NOT NULL,{padding_column}
            command TEXT NOT NULL,
            PRIMARY KEY (session_id, position)
        )""",
        """CREATE TABLE gravity_command_keys (
            session_id {key} NOT NULL,
            key_hash {key} NOT NULL,
            position BIGINT NOT NULL,
            PRIMARY KEY (session_id, key_hash),
            FOREIGN KEY (session_id, position) REFERENCES gravity_commands ON DELETE CASCADE
        ){clustered}""",
        "CREATE INDEX gravity_command_keys_position ON gravity_command_keys (session_id, position)",
    ),
}


def list_migration_statements(version: int, additions: Mapping[int, Sequence[str]]) -> list[str]:
    """What takes the tables from `version`, which is 0 without any, to `VERSION`. Run it as one transaction."""
    statements: list[str] = []
    for target in range(version + 1, VERSION + 1):
        statements += _MIGRATIONS[target]
        statements += additions.get(target, ())
        statements.append(f"UPDATE gravity_format SET version = {target}")
    return statements


def check_version(version: object, database: str) -> int:
    """The result of `GET_VERSION`, if this release can read or upgrade it."""
    if type(version) is not int or version < 1:
        raise StoreError(
            f"The table gravity_format in {database} is damaged. Restore the database from a backup.", retryable=False
        )
    if version > VERSION:
        raise StoreError(
            f"{database} was written by a newer Gravity (format {version}; this one reads up to {VERSION}). "
            "Nothing was changed. Upgrade Gravity to open it.",
            retryable=False,
        )
    return version
