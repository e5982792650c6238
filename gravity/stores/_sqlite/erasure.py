"""Deleting sessions so that their text is gone from the database file and its write-ahead log.

`PRAGMA secure_delete` zeroes a deleted row. But a deletion also rebalances the adjacent pages, which leaves copies of
their rows in unused space, where no later deletion finds them. So the rows around a deletion are blanked in place
first, and restored afterwards in the same transaction. Appending moves no row. The cost depends on what is deleted,
and not on the size of the file.

A command needs none of this. A page of padding precedes its text, which therefore lies in overflow pages only. Those
are never rebalanced, and are zeroed when they are freed.

The row in `gravity_erasures` lets any process finish an interrupted purge: `deleted` counts deletions, `purged` is the
last whose text is gone, and `unsafe` is the last that other code made, which only a `VACUUM` cleans up.
"""

import itertools
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

from gravity.stores._sqlite.connection import ERASED_EPOCH, render_sql

_ROWS_PER_STEP = 200
_MARGIN_PAGES = 5
"""Rebalancing involves a page and two siblings. The rest is a safety margin."""
_MIN_ROW_BYTES = 100
"""No event is smaller, with its key and its row header."""
_MIN_LOCAL_FRACTION = 10
"""A row that overflows keeps more than a tenth of a page in the table's own page."""

_LIST_ROWIDS = "SELECT rowid FROM gravity_facts WHERE session_id = ?"
_ADJACENT_ROWIDS = (
    "SELECT rowid FROM gravity_facts WHERE rowid < ?1 AND rowid > ?2 ORDER BY rowid DESC",
    "SELECT rowid FROM gravity_facts WHERE rowid > ?1 AND rowid < ?2 ORDER BY rowid",
)
_HAS_USER_INDEX = "SELECT 1 FROM pragma_index_list('gravity_facts') WHERE origin = 'c'"


class ErasureCounters(NamedTuple):
    deleted: int
    purged: int
    unsafe: int


def delete_sessions(db: sqlite3.Connection, selection: str, args: Sequence[object]) -> int:
    """Delete the sessions that `selection` gives, in the caller's transaction, and return their number."""
    keys = [(row[0],) for row in db.execute(render_sql(selection), args)]
    if not db.execute(_HAS_USER_INDEX).fetchall():  # an indexed column cannot be blanked; the deletion is then unsafe
        rowids = sorted(rowid for key in keys for (rowid,) in db.execute(_LIST_ROWIDS, key))
        for step in itertools.batched(rowids, _ROWS_PER_STEP, strict=False):
            _delete_events(db, step)
    db.executemany(f"UPDATE gravity_sessions SET epoch = {ERASED_EPOCH} WHERE id = ?", keys)
    db.executemany("DELETE FROM gravity_sessions WHERE id = ?", keys)
    return len(keys)


def _delete_events(db: sqlite3.Connection, rowids: Sequence[int]) -> None:
    """`rowids` is sorted."""
    [(page_size,)] = db.execute("PRAGMA page_size")
    blanker = _Blanker(db, page_size)
    bounds = [0, *rowids, 2**63 - 1]
    for previous, rowid, following in zip(bounds, rowids, bounds[2:], strict=False):
        blanker.blank_row(rowid)
        for statement, bound in zip(_ADJACENT_ROWIDS, (previous, following), strict=True):
            if abs(bound - rowid) > 1:
                blanker.blank_margin(db.execute(statement, (rowid, bound)))
    db.executemany("DELETE FROM gravity_facts WHERE rowid = ?", [(rowid,) for rowid in rowids])
    blanker.restore_rows(except_for=set(rowids))


class _Blanker:
    """Overwrites the part of an event that can lie in a table page. Overflow pages are never rebalanced."""

    def __init__(self, db: sqlite3.Connection, page_size: int) -> None:
        self._db = db
        self._page_size = page_size
        self._originals: dict[int, bytes] = {}

    def blank_row(self, rowid: int) -> int:
        """Returns a lower bound on the bytes that the row takes in its page."""
        if rowid not in self._originals:
            with self._db.blobopen("gravity_facts", "fact", rowid) as blob:
                self._originals[rowid] = blob.read(self._page_size)
                blob.seek(0)
                blob.write(bytes(len(self._originals[rowid])))
        return min(max(len(self._originals[rowid]), _MIN_ROW_BYTES), self._page_size // _MIN_LOCAL_FRACTION)

    def blank_margin(self, rowids: sqlite3.Cursor) -> None:
        remaining_bytes = _MARGIN_PAGES * self._page_size
        while remaining_bytes > 0 and (row := rowids.fetchone()):
            remaining_bytes -= self.blank_row(row[0])
        rowids.close()

    def restore_rows(self, except_for: set[int]) -> None:
        for rowid in self._originals.keys() - except_for:
            with self._db.blobopen("gravity_facts", "fact", rowid) as blob:
                blob.write(self._originals[rowid])


def read_counters(db: sqlite3.Connection) -> ErasureCounters:
    [row] = db.execute("SELECT deleted, purged, unsafe FROM gravity_erasures")
    return ErasureCounters(*row)


def truncate_log(db: sqlite3.Connection, timeout: float) -> bool:
    """False if a reader still needed the log after `timeout` seconds. Writers are blocked meanwhile."""
    db.execute(f"PRAGMA busy_timeout = {int(timeout * 1000)}")
    [(is_busy, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return not is_busy


def record_purge(db: sqlite3.Connection, deleted: int) -> None:
    db.execute("UPDATE gravity_erasures SET purged = max(purged, ?)", (deleted,))
