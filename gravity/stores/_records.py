"""The values that pass between the engine and a store. `gravity.stores.base` exports them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from gravity._journal.scheduler import Status

__all__ = ["UNFINISHED_STATUSES", "Batch", "Claim", "Listed", "SessionInfo", "SessionQuery", "Status", "StoredCommand"]

UNFINISHED_STATUSES = ("ready", "running")
"""A worker must continue a session with one of these."""


class SessionInfo(str):
    """A session's id, as a listing gives it, with its active `agent`, `status`, `length` and time `updated`."""

    agent: str
    status: Status
    length: int
    updated: float

    @classmethod
    def of(cls, session_id: str, agent: str, status: Status, length: int, updated: float) -> Self:
        info = cls(session_id)
        info.agent = agent
        info.status = status
        info.length = length
        info.updated = updated
        return info

    @property
    def id(self) -> str:
        return str(self)


class Claim(NamedTuple):
    """A granted lease: its fencing `epoch`, and in `facts` the encoded events after the requested position.

    `has_commands` is true if the session's mailbox held a command, parked or not, when the lease was taken.
    """

    epoch: int
    facts: list[str]
    has_commands: bool = False


class StoredCommand(NamedTuple):
    """A command in a session's mailbox. Positions start above 0, grow in arrival order, and are not reused."""

    position: int
    text: str


class Listed(NamedTuple):
    """A row of the request index. `fact` is the encoded `request_opened` event, and `seq` its position."""

    id: str
    session_id: str
    seq: int
    fact: str
    expires_at: float | None


@dataclass(slots=True)
class Batch:
    """One transaction on one session. Encoded events are ASCII text without NUL; ids and names are any text.

    `agent` and `status` are stored only if the batch adds an event. The other attributes always apply.

    Attributes:
        epoch: That of the writer's `Claim`.
        start: The number of events before these.
        facts: The encoded events. May be empty, to verify the lease or to release it.
        agent: The active agent after these events.
        opened: Requests to add to the index, before `closed` is applied. An id that is there already stays as it is.
        closed: Ids of this session's requests to mark as closed. They can still be located.
        release: Release the lease in the same transaction.
        due_at: A Unix time. A `ready` session is not due before it, and a session of any other status is due from it
            on. A store without a mailbox may ignore it.
        consumed: Positions of the commands to remove. Missing ones are ignored.
        parked_through: The commands up to this position cannot be handled now, and do not make the session due.
    """

    session_id: str
    epoch: int
    start: int
    facts: Sequence[str]
    agent: str
    status: Status
    opened: Sequence[Listed] = ()
    closed: Sequence[str] = ()
    release: bool = False
    due_at: float | None = None
    consumed: Sequence[int] = ()
    parked_through: int = 0


@dataclass(frozen=True, slots=True)
class SessionQuery:
    """The arguments of `Store.sessions`, validated."""

    limit: int | None = None
    after: str | None = None
    recent: bool = False
    status: Status | None = None
    prefix: str = ""
    after_updated: float | None = None
    """With `recent`, where `after` stood in the previous page. It may have been changed or deleted since."""

    def matches(self, info: SessionInfo) -> bool:
        return self.status in (None, info.status) and info.startswith(self.prefix)
