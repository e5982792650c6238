"""The statements that both SQL stores run.

A back end fills in the words in braces. `{now}` is the database's clock, and `{in_json_array}` tests membership in the
JSON array `$1`. `{lease_grace}` is 0, or `LEASE_GRACE` just after the database was locked. `{unindexed}` keeps SQLite,
which has no statistics, from choosing an index for the column that follows.
"""

from dataclasses import dataclass

from gravity.stores._records import SessionQuery
from gravity.stores._sql.keys import MAX_KEY_LENGTH, Namespace, escape_text, find_upper_bound

NO_LIMIT = 2**62
LEASE_GRACE = 60
"""A lock keeps a living holder from renewing, so a claim that waited for it must leave a just-expired lease alone."""

_IS_UNLEASED = "(s.lease_until IS NULL OR s.lease_until <= {now})"
_IS_OWN = "id = $1 AND owner = $2"

# Arguments: key, owner, lease seconds, long id, namespace.
# An epoch starts from the clock, in microseconds, so that a session which is deleted and created again repeats none.
TAKE_LEASE = """INSERT INTO gravity_sessions AS s (id, owner, lease_until, long_id, namespace, epoch)
    VALUES ($1, $2, {now} + $3, $4, $5, CAST({now} * 1000000 AS BIGINT))
    ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, lease_until = excluded.lease_until,
        epoch = CASE WHEN excluded.epoch > s.epoch THEN excluded.epoch ELSE s.epoch + 1 END
    WHERE (s.owner = excluded.owner OR s.lease_until IS NULL OR s.lease_until <= {now} - {lease_grace})"""
# Arguments: `AdvanceArguments`.
ADVANCE_SESSION = f"""UPDATE gravity_sessions SET length = $6,
        agent = CASE WHEN length < $6 THEN $7 ELSE agent END,
        status = CASE WHEN length < $6 THEN $8 ELSE status END,
        due_at = $9, parked_through = $11,
        updated = CASE WHEN length < $6 THEN {{now}} ELSE updated END,
        lease_until = CASE WHEN NOT $10 AND lease_until IS NOT NULL THEN {{now}} + $3 END
    WHERE {_IS_OWN} AND epoch = $4 AND length BETWEEN $5 AND $6"""
RELEASE_LEASE = f"UPDATE gravity_sessions SET lease_until = NULL WHERE {_IS_OWN} AND lease_until IS NOT NULL"
READ_EVENTS = "SELECT fact FROM gravity_facts WHERE session_id = $1 AND seq > $2 ORDER BY seq LIMIT $3"
LOCATE_REQUEST = """SELECT coalesce(s.long_id, s.id)
    FROM gravity_requests r JOIN gravity_sessions s ON s.id = r.session_id WHERE r.id = $1"""
READ_VERSIONS = f"""SELECT id, length, updated, last_position, command_count, {_IS_UNLEASED}
    FROM gravity_sessions s WHERE id {{in_json_array}}"""
READ_COMMANDS = (
    "SELECT position, command FROM gravity_commands WHERE session_id = $1 AND position > $2 ORDER BY position"
)
READ_LAST_POSITIONS = "SELECT id, last_position FROM gravity_sessions WHERE id {in_json_array} AND last_position > 0"

_HAS_DUE_COMMAND = (
    "EXISTS (SELECT 1 FROM gravity_commands c WHERE c.session_id = s.id AND c.position > s.parked_through)"
)
_LISTED_STATUS = f"""CASE WHEN s.command_count = 0 OR s.status = 'running' THEN s.status
    WHEN s.status = 'waiting' AND NOT {_HAS_DUE_COMMAND} THEN s.status ELSE 'ready' END"""
_INFO_COLUMNS = f"coalesce(s.long_id, s.id), s.agent, {_LISTED_STATUS}, s.length, s.updated"
_SELECT_SESSIONS = f"SELECT {_INFO_COLUMNS} FROM gravity_sessions s"
_SELECT_UNLEASED = f"SELECT {_INFO_COLUMNS}, s.last_position, s.due_at FROM gravity_sessions s WHERE {_IS_UNLEASED}"
# Arguments: now, namespace. Each part repeats the condition of a partial index.
LIST_DUE = f"""{_SELECT_UNLEASED} AND s.namespace = $2 AND s.status = 'running'
    UNION {_SELECT_UNLEASED} AND s.namespace = $2 AND (s.status = 'ready' OR s.due_at > 0) AND s.due_at <= $1
    UNION {_SELECT_UNLEASED} AND s.namespace = $2 AND s.command_count > 0 AND {_HAS_DUE_COMMAND}
    UNION {_SELECT_UNLEASED}
        AND s.id IN (SELECT session_id FROM gravity_requests WHERE waiting AND namespace = $2 AND expires_at <= $1)"""
_SELECT_REQUESTS = """SELECT coalesce(r.long_id, r.id),
        (SELECT coalesce(long_id, id) FROM gravity_sessions WHERE id = r.session_id), r.seq,
        (SELECT fact FROM gravity_facts WHERE session_id = r.session_id AND seq = r.seq), r.expires_at
    FROM gravity_requests r"""

# The selections for `Backend.delete_sessions` give id, epoch and length.
SELECT_CLAIMED = f"SELECT id, epoch, length FROM gravity_sessions WHERE {_IS_OWN} AND epoch = $3"
_FROM_IDLE = f"""FROM gravity_sessions s WHERE s.namespace = $3 AND s.updated BETWEEN $1 AND $2
    AND s.status NOT IN ('ready', 'running', 'waiting') AND s.command_count = 0 AND s.due_at = 0
    AND {_IS_UNLEASED} AND NOT EXISTS (SELECT 1 FROM gravity_requests r WHERE r.session_id = s.id AND r.waiting)
    ORDER BY s.updated"""
FIND_FIRST_IDLE = f"SELECT s.updated {_FROM_IDLE} LIMIT 1"
# One transaction deletes up to 200 sessions, and no further one once it has 2,000 events.
SELECT_IDLE = f"""SELECT id, epoch, length FROM (
    SELECT id, epoch, length, sum(length) OVER (ORDER BY updated, id) - length AS earlier
    FROM (SELECT s.id, s.epoch, s.length, s.updated {_FROM_IDLE} LIMIT 200) AS oldest) AS counted
    WHERE earlier < 2000"""


@dataclass(frozen=True, slots=True)
class Statement:
    text: str
    arguments: list[object]


class _Listing:
    """Builds a `SELECT` from conditions. Values are always bound, so the number of distinct texts is small."""

    def __init__(self, select: str, condition: str, namespace: Namespace) -> None:
        self._select = select
        self._namespace = namespace
        self._conditions = ["namespace = $1", condition]
        self._arguments: list[object] = [namespace.name]

    def bind(self, value: object) -> str:
        self._arguments.append(value)
        return f"${len(self._arguments)}"

    def require(self, condition: str) -> None:
        self._conditions.append(condition)

    def require_prefix(self, key_column: str, prefix: str) -> None:
        """Keep the rows of the sessions whose id starts with `prefix`."""
        if not prefix:
            return
        escaped = escape_text(prefix)
        key_prefix = self._namespace.key_prefix + escaped[:MAX_KEY_LENGTH]
        self.require(f"{key_column} >= {self.bind(key_prefix)}")
        if upper_bound := find_upper_bound(key_prefix):
            self.require(f"{key_column} < {self.bind(upper_bound)}")
        if len(escaped) > MAX_KEY_LENGTH:
            start_of_id = f"substr(long_id, 1, {self.bind(len(escaped))})"
            self.require(f"(SELECT {start_of_id} FROM gravity_sessions WHERE id = {key_column}) = {self.bind(escaped)}")

    def build(self, order: str, limit: int | None) -> Statement:
        row_count = self.bind(NO_LIMIT if limit is None else limit)
        text = f"{self._select} WHERE {' AND '.join(self._conditions)} ORDER BY {order} LIMIT {row_count}"
        return Statement(text, self._arguments)


def build_session_listing(namespace: Namespace, query: SessionQuery) -> Statement:
    listing = _Listing(_SELECT_SESSIONS, "s.length + s.command_count > 0", namespace)
    listing.require_prefix("s.id", query.prefix)
    if query.status is not None:
        status = listing.bind(query.status)
        listing.require(f"{_LISTED_STATUS} = {status}")
        # These select an index. Most sessions are idle, so for the recent ones the index on `updated` is better.
        if query.status == "ready":
            listing.require("(s.status = 'ready' OR s.command_count > 0)")
        elif not (query.status == "idle" and query.recent):
            listing.require(f"s.status = {status}")
    is_selective = query.prefix or query.status not in (None, "idle")
    sort_column = "{unindexed}s.updated" if is_selective else "s.updated"
    if query.after is not None:
        after = listing.bind(namespace.make_key(query.after))
        updated = f"(SELECT updated FROM gravity_sessions WHERE id = {after})"
        if query.after_updated is not None:
            updated = listing.bind(query.after_updated)
        listing.require(f"({sort_column}, s.id) < ({updated}, {after})" if query.recent else f"s.id > {after}")
    return listing.build(f"{sort_column} DESC, s.id DESC" if query.recent else "s.id", query.limit)


def build_request_listing(namespace: Namespace, limit: int | None, after: str | None, prefix: str) -> Statement:
    listing = _Listing(_SELECT_REQUESTS, "waiting", namespace)
    listing.require_prefix("r.session_id", prefix)
    sort_column = "{unindexed}r.id" if prefix else "r.id"
    if after is not None:
        listing.require(f"{sort_column} > {listing.bind(namespace.make_key(after))}")
    return listing.build(sort_column, limit)
