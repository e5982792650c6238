"""PostgreSQL's dialect, its triggers, and the migration of its tables."""

import functools

lazy import asyncpg

from gravity.stores._sql import schema
from gravity.stores._sql.keys import WORK_MARKER
from gravity.stores._sql.statements import LEASE_GRACE

type Connection = asyncpg.Connection[asyncpg.Record]

# NOTIFY serialises the commits of a whole server, so a write sends one only if somebody listens. A listener says so
# with a shared advisory lock on the session's bucket, and a writer tries for the exclusive lock. If the writer gets
# it, a new listener waits for the commit and then reads it; so no change is missed.
BUCKET_COUNT = 64
WORK_BUCKET = BUCKET_COUNT
_DIGEST = "sha256(convert_to(old.id, 'UTF8'))"  # any role can listen, so the payload is not the id
_TRY_LOCK = "pg_try_advisory_xact_lock(old.tableoid::int, {})"
_IS_WATCHED = "NOT " + _TRY_LOCK.format(f"get_byte({_DIGEST}, 0) % {BUCKET_COUNT}")
_IS_RELEASE = "(old.lease_until IS NOT NULL AND new.lease_until IS NULL)"
_IS_DUE = """(new.status = 'running' OR (new.status = 'ready' AND new.due_at <= new.updated)
    OR (new.command_count > 0 AND new.last_position > new.parked_through))"""
_HAS_NEW_COMMAND = "old.last_position <> new.last_position"
_WORK_DIGEST = f"sha256(convert_to('{WORK_MARKER}' || new.namespace, 'UTF8'))"
ALLOW_DELETION = "set_config('gravity.is_deleting', 'on', true) = 'on'"

# A function, because its statements must see what was committed while it waited for the session's row lock. That lock
# also makes commands visible in the order of their positions. There is no row for a full mailbox, and the text is NULL
# for a new command.
_DEFINE_ADD_COMMAND = """CREATE OR REPLACE FUNCTION gravity_add_command(
        session_key text, session_long_id text, session_namespace text, command_text text, key_hashes text[],
        max_count bigint, max_size bigint)
    RETURNS TABLE (stored_position bigint, stored_text text, is_leased boolean) LANGUAGE plpgsql AS $$
    DECLARE locked record;
    BEGIN
        INSERT INTO gravity_sessions AS s (id, long_id, namespace, owner, epoch, updated)
            VALUES (session_key, session_long_id, session_namespace, '', 0, {now})
            ON CONFLICT (id) DO UPDATE SET updated = excluded.updated WHERE s.length = 0;
        SELECT * INTO locked FROM gravity_sessions WHERE id = session_key;
        is_leased := coalesce(locked.lease_until > {now}, FALSE);
        SELECT min(k.position + 0) INTO stored_position FROM gravity_command_keys k
            WHERE k.session_id = session_key AND k.key_hash = ANY(key_hashes);
        IF stored_position IS NOT NULL THEN
            SELECT c.command INTO stored_text FROM gravity_commands c
                WHERE c.session_id = session_key AND c.position = stored_position;
            RETURN NEXT;
        ELSIF locked.command_count < max_count AND locked.command_size < max_size THEN
            stored_position := locked.last_position + 1;
            INSERT INTO gravity_commands
                VALUES (session_key, stored_position, octet_length(command_text), command_text);
            INSERT INTO gravity_command_keys SELECT session_key, unnest(key_hashes), stored_position;
            RETURN NEXT;
        END IF;
    END $$"""


def _define_function(name: str, body: str) -> str:
    return (
        f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NULL; END $$"
    )


def _define_trigger(name: str, timing: str, condition: str, function: str) -> str:
    return f"""CREATE TRIGGER {name} {timing} ON gravity_sessions
        FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION {function}"""


def _define_notifier(name: str, payload: str) -> str:
    return _define_function(name, f"PERFORM pg_notify('gravity_' || TG_RELID, {payload})")


_MIGRATION_ADDITIONS = {
    2: (
        _define_function("gravity_refuse_format_1", f"RAISE '{schema.FORMAT_1_CLAIM_ERROR}'"),
        _define_trigger(
            "gravity_refuse_format_1", "BEFORE INSERT", schema.IS_FORMAT_1_CLAIM, "gravity_refuse_format_1()"
        ),
        _define_function(
            "gravity_protect_session",
            f"IF {schema.IS_PROTECTED} THEN RAISE '{schema.PROTECTED_DELETION_ERROR}'; END IF; RETURN old",
        ),
        _define_trigger(
            "gravity_protect_session",
            "BEFORE DELETE",
            "current_setting('gravity.is_deleting', true) IS DISTINCT FROM 'on'",
            "gravity_protect_session()",
        ),
        _DEFINE_ADD_COMMAND,
        _define_function("gravity_command_added", schema.COUNT_ADDED_COMMAND),
        _define_function("gravity_command_removed", schema.COUNT_REMOVED_COMMAND),
        """CREATE TRIGGER gravity_command_added AFTER INSERT ON gravity_commands
            FOR EACH ROW EXECUTE FUNCTION gravity_command_added()""",
        """CREATE TRIGGER gravity_command_removed AFTER DELETE ON gravity_commands
            FOR EACH ROW EXECUTE FUNCTION gravity_command_removed()""",
        # A lost commit could repeat a tool's effect. A setting of the connection would not survive a pooler.
        _define_function("gravity_commit_synchronously", "PERFORM set_config('synchronous_commit', 'on', true)"),
        _define_trigger(
            "gravity_commit_synchronously",
            "AFTER INSERT OR UPDATE OR DELETE",
            "current_setting('synchronous_commit') = 'off'",
            "gravity_commit_synchronously()",
        ),
        _define_notifier("gravity_notify", f"encode({_DIGEST}, 'hex')"),
        _define_trigger(
            "gravity_notify_update",
            "AFTER UPDATE",
            f"CASE WHEN old.length <> new.length OR old.command_count <> new.command_count OR {_IS_RELEASE} "
            f"THEN {_IS_WATCHED} END",
            "gravity_notify()",
        ),
        _define_trigger("gravity_notify_delete", "AFTER DELETE", _IS_WATCHED, "gravity_notify()"),
        _define_notifier("gravity_notify_work", f"encode({_WORK_DIGEST}, 'hex')"),
        _define_trigger(
            "gravity_notify_work",
            "AFTER UPDATE",
            f"CASE WHEN (old.length <> new.length AND {_IS_RELEASE} AND {_IS_DUE}) "
            f"OR ({_HAS_NEW_COMMAND} AND new.lease_until IS NULL) THEN NOT {_TRY_LOCK.format(WORK_BUCKET)} END",
            "gravity_notify_work()",
        ),
        # A holder always listens, so this one needs no advisory lock.
        _define_notifier("gravity_notify_holder", "new.owner"),
        _define_trigger(
            "gravity_notify_holder",
            "AFTER UPDATE",
            f"{_HAS_NEW_COMMAND} AND new.lease_until IS NOT NULL",
            "gravity_notify_holder()",
        ),
    )
}
# Format 1 takes the same lock to create its tables.
_BEGIN_MIGRATION = """BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0;
    SELECT pg_advisory_xact_lock(hashtext('gravity_format'), hashtext(current_schema()));
    SET LOCAL lock_timeout = '5s'"""
_HAS_TABLES = """SELECT EXISTS (SELECT FROM pg_tables
    WHERE tablename = 'gravity_format' AND schemaname = ANY(current_schemas(false)))"""


@functools.cache
def render_sql(statement: str) -> str:
    return statement.format(
        key='TEXT COLLATE "C"',
        clustered="",
        unindexed="",
        padding_column="",
        now="date_part('epoch', clock_timestamp())",
        in_json_array="= ANY(ARRAY(SELECT json_array_elements_text($1::text::json)))",
        lease_grace=f"CASE WHEN clock_timestamp() > now() + interval '0.25 s' THEN {LEASE_GRACE} ELSE 0 END",
    )


async def read_version(connection: Connection, database: str) -> int:
    """0 without tables."""
    if not await connection.fetchval(_HAS_TABLES):
        return 0
    return schema.check_version(await connection.fetchval(schema.GET_VERSION), database)


async def migrate(connection: Connection, database: str) -> None:
    await connection.execute(_BEGIN_MIGRATION)
    version = await read_version(connection, database)  # another worker may have been first
    statements = schema.list_migration_statements(version, _MIGRATION_ADDITIONS)
    # One message, so that a client which stalls holds no lock on a table.
    await connection.execute(";".join([*map(render_sql, statements), "COMMIT"]))
