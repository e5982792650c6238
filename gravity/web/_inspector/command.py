"""What all commands share: their context, and the checks on the session that they name."""

from abc import abstractmethod
from dataclasses import dataclass

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from gravity import Session, Team
from gravity.web._access import Operator
from gravity.web._followers import FollowerRegistry
from gravity.web._inspector.overview import OverviewCache
from gravity.web._supervisor import TurnSupervisor


@dataclass(frozen=True)
class CommandContext:
    operator: Operator
    supervisor: TurnSupervisor
    followers: FollowerRegistry
    overviews: OverviewCache

    @property
    def team(self) -> Team:
        return self.supervisor.team

    async def open_session(self, session_id: str) -> Session:
        if not await self.operator.owns(session_id):
            raise HTTPException(403, "You have no access to this session.")
        return self.team.store.session(session_id)


class Command(BaseModel, extra="forbid"):
    """The body of one call."""

    @abstractmethod
    async def execute(self, context: CommandContext) -> object:
        """Returns JSON data, or a `Response`."""


class SessionCommand(Command):
    """A call on one session.

    Attributes:
        created_at: The time of the first event that the page has. It tells a session from a later one with its id.
    """

    session: str
    created_at: float | None = None

    async def open_session(self, context: CommandContext, *, must_exist: bool = True) -> Session:
        session = await context.open_session(self.session)
        first_events = await session.events(limit=1)
        stored_at = first_events[0].time if first_events else None
        if self.created_at not in (None, stored_at):
            raise HTTPException(410, "This session is gone.")
        if must_exist and stored_at is None:
            raise HTTPException(404, "There is no such session.")
        return session
