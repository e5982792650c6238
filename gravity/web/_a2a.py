"""The app as the host of the A2A endpoint."""

import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gravity import Session
from gravity.a2a.server import CARD_PATH, RPC_PATH, A2AEndpoint
from gravity.transcript import Message
from gravity.web._access import Caller, Customer, Operator
from gravity.web._followers import FollowerRegistry
from gravity.web._http import read_text
from gravity.web._supervisor import Turn, TurnInput, TurnSupervisor

_WATCH_TIMEOUT = 600.0


class _BoundedRequest(Request):
    """The SDK parses the body itself, and has no limit of its own."""

    async def body(self) -> bytes:
        return (await read_text(self)).encode(errors="surrogatepass")


class A2AHost:
    path = RPC_PATH

    def __init__(self, supervisor: TurnSupervisor, followers: FollowerRegistry, card_fields: Mapping[str, Any]) -> None:
        self.team = supervisor.team
        self._supervisor = supervisor
        self._followers = followers
        self._endpoint = A2AEndpoint(self, card_fields)

    def make_card_routes(self) -> list[Route]:
        """A client may be given either the app's URL or the endpoint's."""
        return [Route(prefix + CARD_PATH, self._endpoint.send_card) for prefix in ("", RPC_PATH)]

    async def handle_request(self, request: Request, caller: Caller) -> Response:
        if isinstance(caller, Operator):  # a program with an operator's token must not decide approvals
            caller = Customer(caller.owns, name=caller.name)
        return await self._endpoint.handle_request(_BoundedRequest(request.scope, request.receive), caller)

    async def start_turn(self, session: Session, message: Message) -> None:
        # The task reports an error to the caller, so a worker must not retry the turn.
        await self._supervisor.start_turn(Turn(session, TurnInput([message]), has_reader=True))

    def continue_turn(self, session: Session) -> None:
        self._supervisor.start_sweep(session)

    async def watch_session(self, session: Session) -> AsyncGenerator[None]:
        deadline = time.monotonic() + _WATCH_TIMEOUT
        with self._followers.register() as follower, session.watch() as watch:
            yield
            while await follower.wait_for_change(watch, max(0.0, deadline - time.monotonic())):
                yield
