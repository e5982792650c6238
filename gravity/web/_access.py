"""Who the caller is, and what the caller may access."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable

from starlette.exceptions import HTTPException
from starlette.requests import Request

from gravity import ConfigError

type Sessions = str | Iterable[str] | Callable[[str], bool | Awaitable[bool]]
type _SessionFilter = frozenset[str] | Callable[[str], bool | Awaitable[bool]]


class Operator:
    """Someone who operates the team, and may see and do everything in their sessions.

    Args:
        name: Stored with their decisions.
        sessions: Limits them to some sessions, as for a `Customer`. By default, they have all.
        prefix: Limits them to the sessions whose id starts with it. The store filters listings by it, so in a large
            store it is faster than `sessions`. With both, a session must pass both.
    """

    def __init__(self, name: str, sessions: Sessions | None = None, *, prefix: str = "") -> None:
        if not isinstance(prefix, str):
            raise ConfigError(f"prefix must be a string, not {type(prefix).__name__}.")
        self.name = _check_name(name)
        self.sessions = None if sessions is None else _to_session_filter(sessions)
        self.prefix = prefix

    async def owns(self, session: str) -> bool:
        if not session.startswith(self.prefix):
            return False
        return self.sessions is None or await _is_accepted(self.sessions, session)

    def may_answer(self, kind: str, tool: str | None) -> bool:
        return kind in ("approval", "ask")


class Customer:
    """Someone who chats with the team.

    Args:
        sessions: The id of their session, several ids, or a function of an id, sync or async, that returns whether
            it is theirs. The client chooses that id, and the session may not exist yet.
        name: Stored with their answers.
        approves: The names of the tools whose calls they may see, approve and deny, in their own sessions.
        may_rewind: They may edit or regenerate a message although a tool ran, a request was opened or an operator
            acted after it.
        sees_state: The names of the state fields that they are sent.
        sees_reasoning: They are sent the models' reasoning, which may quote instructions and tool results.
    """

    def __init__(
        self,
        sessions: Sessions,
        *,
        name: str = "customer",
        approves: str | Iterable[str] = (),
        may_rewind: bool = False,
        sees_state: str | Iterable[str] = (),
        sees_reasoning: bool = False,
    ) -> None:
        self.sessions = _to_session_filter(sessions)
        self.name = _check_name(name)
        self.approves = to_string_set(approves, "approves")
        self.may_rewind = check_flag(may_rewind, "may_rewind")
        self.sees_state = to_string_set(sees_state, "sees_state")
        self.sees_reasoning = check_flag(sees_reasoning, "sees_reasoning")

    async def owns(self, session: str) -> bool:
        return await _is_accepted(self.sessions, session)

    def may_answer(self, kind: str, tool: str | None) -> bool:
        if kind == "approval":
            return tool in self.approves
        return kind == "ask"


type Caller = Operator | Customer
type Authorize = Callable[[Request], Caller | Awaitable[Caller | None] | None]


async def identify_caller(request: Request, authorize: Authorize, allowed_origins: Collection[str]) -> Caller:
    if _is_cross_origin(request) and request.headers.get("origin") not in allowed_origins:
        raise HTTPException(403, "Requests from another origin are refused.")
    caller = await _await_if_needed(authorize(request))
    if caller is None:
        raise HTTPException(401, "The token or sign-in is missing or wrong.", {"WWW-Authenticate": "Bearer"})
    if not isinstance(caller, Operator | Customer):
        raise ConfigError(f"authorize must return an Operator, a Customer or None, not {type(caller).__name__}.")
    return caller


def to_string_set(value: str | Iterable[str], parameter: str) -> frozenset[str]:
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(item, str) for item in items):
        raise ConfigError(f"{parameter} must be a string, or a list of strings.")
    return frozenset(items)


def check_flag(value: bool, parameter: str) -> bool:
    """A permission must be a bool, so that a string such as "false" does not grant it."""
    if not isinstance(value, bool):
        raise ConfigError(f"{parameter} must be True or False, not {type(value).__name__}.")
    return value


def _to_session_filter(sessions: Sessions) -> _SessionFilter:
    return sessions if callable(sessions) else to_string_set(sessions, "sessions")


async def _is_accepted(session_filter: _SessionFilter, session: str) -> bool:
    if callable(session_filter):
        return bool(await _await_if_needed(session_filter(session)))
    return session in session_filter


def _check_name(name: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ConfigError("name must be a string that is not blank.")
    return name


async def _await_if_needed(value: object) -> object:
    return await value if inspect.isawaitable(value) else value


def _is_cross_origin(request: Request) -> bool:
    # Sec-Fetch-Site has priority: it stays correct behind a proxy that rewrites Host.
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
