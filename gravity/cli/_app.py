"""The application that a command operates on."""

import asyncio
import contextlib
import shlex
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from gravity import Request, Session, Team
from gravity.cli._errors import CommandError
from gravity.cli._loader import AppName, import_team, select_namespace
from gravity.cli._terminal import stderr

_IN_MEMORY_HINT = (
    "This team keeps its sessions in memory, so each command starts with none. "
    'To share them between processes, give it a store: Team(..., store=SQLiteStore("sessions.db")).'
)


@dataclass(frozen=True)
class App:
    """A team, the APP argument that named it, and one event loop, which is paused while the command reads input."""

    team: Team
    name: AppName
    runner: asyncio.Runner

    @property
    def is_durable(self) -> bool:
        """Whether a later command can reach the sessions of this one."""
        return self.team.store.durable

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.runner.run(coroutine)

    def format_command(self, command: str, *args: str) -> str:
        options = [] if self.name.namespace is None else ["--namespace", self.name.namespace]
        return shlex.join(["gravity", *options, command, self.name.spec, *args])

    def find_session(self, session_id: str) -> Session | None:
        """The stored session with this id, or else with this id stripped of surrounding whitespace."""
        for candidate in dict.fromkeys((session_id, session_id.strip())):
            session = self.team.store.session(candidate)
            if self.run(session.events(limit=1)) or self._has_commands(session):
                return session
        return None

    def get_session(self, session_id: str) -> Session:
        session = self.find_session(session_id)
        if session is None:
            raise self._make_not_found_error(f"session {session_id.strip()!r}", list_command="sessions")
        return session

    def get_request_session(self, request_id: str) -> Session:
        session_id = self.run(self.team.store.locate(request_id))
        if session_id is None:
            raise self._make_not_found_error(f"request {request_id!r}", list_command="inbox")
        return self.team.store.session(session_id)

    def find_open_request(self, session: Session, request_id: str) -> Request | None:
        return next((request for request in self.run(session.pending()) if request.id == request_id), None)

    def print_empty_notice(self, text: str) -> None:
        stderr.print_line(text if self.is_durable else f"{text} {_IN_MEMORY_HINT}")

    def _has_commands(self, session: Session) -> bool:
        return session.store.has_mailbox and bool(self.run(session.store.read_commands(session.id)))

    def _make_not_found_error(self, description: str, list_command: str) -> CommandError:
        advice = f"`gravity {list_command} APP` lists the ids." if self.is_durable else _IN_MEMORY_HINT
        return CommandError(f"There is no {description}. {advice}")


@contextlib.contextmanager
def open_app(name: AppName, team: Team | None = None) -> Iterator[App]:
    """Load the team that `name` names, unless `team` is given, and close its store after the block."""
    team = team or import_team(name.spec)
    with asyncio.Runner() as runner:
        try:
            yield App(select_namespace(team, name.namespace), name, runner)
        finally:
            runner.run(team.store.aclose())
