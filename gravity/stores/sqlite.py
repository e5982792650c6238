"""The store in a SQLite file."""

import os

from gravity.aliases import Duration
from gravity.errors import ConfigError
from gravity.stores._sql.backend import Backend
from gravity.stores._sql.leases import LeaseHolder
from gravity.stores._sql.store import SQLStore
lazy from gravity.stores._sqlite.backend import SQLiteBackend


class SQLiteStore(SQLStore):
    """Keeps sessions in a SQLite file, which the processes of one machine can share.

    Args:
        path: The file. It is created on first use, for its owner only, in a directory that must exist.
        lease: How long a session stays leased after its worker has died.
    """

    def __init__(self, path: str | os.PathLike[str], *, lease: Duration = 30.0) -> None:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(name, str) or not name or "\0" in name:
            raise ConfigError(f"SQLiteStore needs the path of a file, such as 'sessions.db'; got {path!r}.")
        if name == ":memory:" or name.startswith(("file:", "sqlite:")) or "://" in name:
            raise ConfigError(
                "SQLiteStore takes the path of a file, not ':memory:' or a URL. Use MemoryStore() to keep sessions "
                "in memory, or PostgresStore(dsn) for a server."
            )
        self.path = os.path.realpath(os.path.expanduser(name))
        super().__init__(("sqlite", self.path), lease)

    def _make_backend(self, holder: LeaseHolder) -> Backend:
        return SQLiteBackend(self.path, holder)

    def __repr__(self) -> str:
        return f"SQLiteStore({self.path!r}){self._namespace_repr}"
