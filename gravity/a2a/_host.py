"""What the A2A endpoint needs from the web application that mounts it."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from typing import Protocol

from gravity import Session, Team
from gravity.transcript import Message


class Caller(Protocol):
    """A customer of the team."""

    @property
    def name(self) -> str: ...

    @property
    def sessions(self) -> Collection[str] | Callable[[str], bool | Awaitable[bool]]: ...

    async def owns(self, session: str) -> bool: ...

    def may_answer(self, kind: str, tool: str | None) -> bool: ...


class Host(Protocol):
    """Runs turns in tasks that outlive a request."""

    team: Team

    async def start_turn(self, session: Session, message: Message) -> None:
        """Return once the turn has begun, and raise if the message was refused."""

    def continue_turn(self, session: Session) -> None:
        """Start on the session's submitted work, unless a worker has."""

    def watch_session(self, session: Session) -> AsyncGenerator[None]:
        """Yield at once, and then whenever the session may have changed, until a timeout or a shutdown."""
