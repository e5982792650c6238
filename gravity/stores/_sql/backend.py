"""What `SQLStore` needs from a database driver."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from gravity.stores._mailbox import MailboxLimit
from gravity.stores._records import Batch, StoredCommand
from gravity.stores._sql.keys import KeyColumns, Namespace, escape_text
from gravity.stores._sql.leases import LeaseHolder

type Row = Sequence[Any]


class AdvanceArguments(NamedTuple):
    """The arguments of `ADVANCE_SESSION`."""

    key: str
    owner: str
    lease: float
    epoch: int
    start: int
    end: int
    agent: str
    status: str
    due_at: float
    release: bool
    parked_through: int


def make_advance_arguments(holder: LeaseHolder, key: str, batch: Batch) -> AdvanceArguments:
    due_at = 0.0 if batch.due_at is None else max(batch.due_at, sys.float_info.min)  # the column has 0 for None
    return AdvanceArguments(
        key,
        holder.owner,
        holder.lease,
        batch.epoch,
        batch.start,
        batch.start + len(batch.facts),
        escape_text(batch.agent),
        batch.status,
        due_at,
        batch.release,
        batch.parked_through,
    )


class MailboxCounters(NamedTuple):
    """A session's mailbox as a transaction found it."""

    last_position: int
    command_count: int


class LeaseGrant(NamedTuple):
    epoch: int
    events: list[str]
    mailbox: MailboxCounters


class AddedCommand(NamedTuple):
    command: StoredCommand
    """The new command, or the earlier one that has one of its keys."""
    is_leased: bool


class Deletion(NamedTuple):
    row_count: int
    was_repeated: bool = False
    """The statement was sent more than once, so an earlier attempt may have deleted the rows."""


class Backend(ABC):
    """One process's threads and connections for one store. It renews the leases and watches their mailboxes.

    It never refers to the store, so that an unused store is collected, and its backend then closed.
    """

    def __init__(self, holder: LeaseHolder) -> None:
        self.holder = holder

    @abstractmethod
    async def query(self, statement: str, /, *args: object) -> Sequence[Row]:
        """The rows of a statement that changes nothing."""

    @abstractmethod
    async def claim(self, columns: KeyColumns, after: int, limit: int) -> LeaseGrant | None:
        """As `Store.claim`, with at most `limit` events."""

    @abstractmethod
    async def append(self, namespace: Namespace, key: str, batch: Batch) -> MailboxCounters | None:
        """None if the lease was lost."""

    @abstractmethod
    async def add_command(
        self, columns: KeyColumns, text: str, key_hashes: list[str], limit: MailboxLimit
    ) -> AddedCommand | None:
        """None if the mailbox is full."""

    @abstractmethod
    async def remove_command(self, key: str, position: int) -> bool: ...

    @abstractmethod
    async def release(self, key: str) -> None: ...

    @abstractmethod
    async def delete_sessions(self, key: str | None, selection: str, /, *args: object) -> Deletion:
        """Delete the selected sessions in one transaction, after earlier writes to the session `key`."""

    async def purge_deleted_text(self) -> None:  # noqa: B027 (optional)
        """Remove from the files whatever deletions have left there."""

    async def request_notifications(self, topics: Collection[str]) -> None:  # noqa: B027 (optional)
        """For the next few seconds, report other processes' changes to these session keys or work topics."""

    @abstractmethod
    async def read_store_version(self) -> object:
        """As `ChangeSource.read_store_version`."""

    @abstractmethod
    async def aclose(self) -> None:
        """Close once the current operations are done. The backend opens again if it is used."""

    @abstractmethod
    def close_soon(self) -> None:
        """Start closing. The garbage collector calls this, at any point of any thread, so it takes no lock."""
