"""The ASGI app."""

import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, get_args

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from gravity import Agent, ConfigError, StoreError, Team
from gravity.web._access import Authorize, Caller, Operator, check_flag, identify_caller, to_string_set
from gravity.web._agui import AGUIEndpoint, ClientPolicy
from gravity.web._followers import FollowerRegistry
from gravity.web._http import make_json_response, to_client_error
from gravity.web._inspector import COMMANDS, InspectorEndpoint
from gravity.web._supervisor import OnBusy, OnPending, TurnSupervisor
lazy from gravity.web._a2a import A2AHost

logger = logging.getLogger("gravity")

type _Handler = Callable[[Request, Caller], Awaitable[Response]]

GRACE_PERIOD = 20.0
"""Seconds that turns get at a shutdown. Process managers commonly kill after 30."""
_STATIC_DIRECTORY = Path(__file__).parent / "static"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class App:
    """The AG-UI endpoint at `/agui` and the inspector at `/`, to run on asyncio or to mount under any prefix.

    Args:
        authorize: A function of the Starlette request, sync or async, that returns an `Operator`, a `Customer`, or
            None to refuse. It must not read the body.
        origins: Other origins whose pages may call, such as `https://shop.example`.
        on_pending: If requests wait when a message arrives: `raise` (409), `cancel` them, or `keep` them open.
        on_busy: If a turn runs when a message arrives: `queue` behind it, `steer` it, or `interrupt` it.
        client_tools: The names of the client's own tools that models are offered, or True for any.
        client_context: Whether models are shown the client's context.
        sweep_every: Seconds between the built-in worker's queries of the store, or None if a worker runs elsewhere.
        max_body: The largest request, in bytes.
        max_turns: The maximum number of concurrent turns that requests start.
        a2a: Also serve A2A at `/a2a`, with an agent card. A mapping gives fields of the card, in its JSON form.
    """

    def __init__(
        self,
        team: Team | Agent,
        *,
        authorize: Authorize,
        origins: Iterable[str] = (),
        on_pending: OnPending = "raise",
        on_busy: OnBusy = "queue",
        client_tools: Iterable[str] | bool = False,
        client_context: bool = False,
        sweep_every: float | None = 5.0,
        max_body: int = 8_000_000,
        max_turns: int = 2_000,
        a2a: bool | Mapping[str, Any] = False,
    ) -> None:
        if not callable(authorize):
            raise ConfigError("authorize must be a function from the request to an Operator, a Customer or None.")
        for name, value in (("sweep_every", sweep_every), ("max_body", max_body), ("max_turns", max_turns)):
            if value is not None and not value > 0:
                raise ConfigError(f"{name} must be above zero; got {value!r}.")
        _check_choice("on_pending", on_pending, get_args(OnPending.__value__))
        _check_choice("on_busy", on_busy, get_args(OnBusy.__value__))
        if not isinstance(client_tools, bool):
            client_tools = to_string_set(client_tools, "client_tools")
        self._client_policy = ClientPolicy(client_tools, check_flag(client_context, "client_context"))
        if not isinstance(team, Team):
            team = Team([team])
        self._authorize = authorize
        self._origins = to_string_set(origins, "origins")
        self._supervisor = TurnSupervisor(team, sweep_every, max_turns, on_pending, on_busy)
        self._followers = FollowerRegistry()
        self._a2a = a2a
        self._app = Starlette(
            routes=self._make_routes(), lifespan=self.lifespan, exception_handlers={HTTPException: _send_error}
        )
        self._app.state.max_body = max_body

    @asynccontextmanager
    async def lifespan(self, _: object = None, *, grace: float = GRACE_PERIOD) -> AsyncIterator[None]:
        """Start the worker, and `aclose` at the end. Without it, the worker starts with the first request."""
        self._supervisor.start_worker()
        try:
            yield
        finally:
            await self.aclose(grace=grace)

    async def aclose(self, *, grace: float = GRACE_PERIOD) -> None:
        """Stop the worker, give turns `grace` seconds, and leave the unfinished ones to any other worker."""
        self.hang_up()
        await self._supervisor.aclose(grace)

    def hang_up(self) -> None:
        """End the streams that only follow a thread, which would delay a shutdown. Their clients can reconnect."""
        self._followers.close_all()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        self._supervisor.start_worker()
        scope["gravity.host"] = scope.get("app")
        await self._app(scope, receive, send_with_headers)

    def _make_routes(self) -> list[Route | Mount]:
        agui = AGUIEndpoint(self._supervisor, self._followers, self._client_policy)
        routes: list[Route | Mount] = [
            Route("/", _send_page),
            Mount("/static", StaticFiles(directory=_STATIC_DIRECTORY)),
            self._make_route("POST", "/agui", agui.run_turn),
            self._make_route("GET", "/agui", agui.follow_thread),
            self._make_route("POST", "/agui/cancel", agui.cancel_turn),
            self._make_route("POST", "/agui/signal", agui.send_signal),
        ]
        inspector = InspectorEndpoint(self._supervisor, self._followers)
        for name, command_type in COMMANDS.items():
            handler = functools.partial(inspector.handle_command, command_type)
            routes.append(self._make_route("POST", f"/api/{name}", handler))
        if self._a2a:
            host = A2AHost(self._supervisor, self._followers, self._a2a if isinstance(self._a2a, Mapping) else {})
            routes += [self._make_route("POST", host.path, host.handle_request), *host.make_card_routes()]
        return routes

    def _make_route(self, method: str, path: str, handler: _Handler) -> Route:
        async def handle_request(request: Request) -> Response:
            # For `authorize`, request.app is the application that this one is mounted in.
            host_request = Request({**request.scope, "app": request.scope["gravity.host"] or request.app})
            caller = await identify_caller(host_request, self._authorize, self._origins)
            try:
                return await handler(request, caller)
            except HTTPException:
                raise
            except Exception as error:
                raise _convert_error(error, caller, f"{method} {path}") from None

        return Route(path, handle_request, methods=[method])


def _check_choice(parameter: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{parameter} must be one of {choices}, not {value!r}.")


def _convert_error(error: Exception, caller: Caller, route_name: str) -> HTTPException:
    """Also logs the error if the response does not explain it."""
    is_operator = isinstance(caller, Operator)
    if client_error := to_client_error(error, is_operator):
        if isinstance(error, ConfigError) and not is_operator:
            logger.error("%s was refused", route_name, exc_info=error)
        return client_error
    logger.error("%s failed", route_name, exc_info=error)
    status = 503 if isinstance(error, StoreError) else 500
    return HTTPException(status, "The request failed. The server's log has the cause.")


async def _send_page(request: Request) -> Response:
    """The page holds no data, so it needs no authorisation."""
    return FileResponse(_STATIC_DIRECTORY / "index.html")


async def _send_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = make_json_response({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response
