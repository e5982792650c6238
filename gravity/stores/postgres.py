"""The store in a PostgreSQL database."""

from gravity.aliases import Duration
from gravity.stores._sql.backend import Backend
from gravity.stores._sql.leases import LeaseHolder
from gravity.stores._sql.store import SQLStore
lazy from gravity.stores._postgres.backend import PostgresBackend
lazy from gravity.stores._postgres.dsn import parse_dsn


class PostgresStore(SQLStore):
    """Keeps sessions in PostgreSQL, for workers on any number of machines. It needs the extra `postgres`.

    Args:
        dsn: A URL such as `postgresql://user:password@host:5432/database`, or libpq's `host=... dbname=...` form.
            The tables are created on first use.
        lease: How long a session stays leased after its worker has died.
    """

    def __init__(self, dsn: str, *, lease: Duration = 30.0) -> None:
        self._settings = parse_dsn(dsn)
        super().__init__(("postgres", self._settings.driver_dsn), lease)

    def _make_backend(self, holder: LeaseHolder) -> Backend:
        return PostgresBackend(self._settings, holder, self.change_watcher.subscriptions)

    def __repr__(self) -> str:
        return f"PostgresStore({self._settings.address!r}){self._namespace_repr}"
