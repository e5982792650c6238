"""The app as a standalone server, protected by one token."""

import asyncio
import contextlib
import ipaddress
import re
import secrets
import socket
import threading
import webbrowser
from urllib.parse import quote

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request

from gravity import Agent, ConfigError, Team
from gravity.web._access import Authorize, Operator
from gravity.web._app import GRACE_PERIOD, App


def serve(
    team: Team | Agent,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    open_browser: bool = False,
    a2a: bool = False,
) -> None:
    """Serve until interrupted. Whoever has the token, by default a new one, is an operator. Port 0 is any port."""
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ConfigError("The token must be printable ASCII without spaces. Omit it to get a generated one.")
    if not host.strip():  # to a socket, that means every address
        raise ConfigError("The host is blank. Omit it for loopback, or give 0.0.0.0 to accept other machines.")
    if not isinstance(team, Team):
        team = Team([team])
    token = token or secrets.token_urlsafe(24)
    with _create_listener(host, port) as listener:
        bound_host, bound_port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound_host)
        url_host = "localhost" if address.is_unspecified else _format_host(host)
        allowed_hosts = {url_host.lower(), "localhost", "127.0.0.1", "[::1]"} if address.is_loopback else None
        app = App(team, authorize=_make_token_authorizer(token, allowed_hosts), a2a=a2a)
        base_url = f"http://{url_host}:{bound_port}/"
        page_url = f"{base_url}#token={quote(token, safe='')}"  # a browser never sends the fragment, so no log has it
        print(f"Inspector: {page_url}\nAG-UI:     {base_url}agui (send the token as Authorization: Bearer)", flush=True)
        if a2a:
            print(f"A2A:       {base_url}a2a (the same token, with a customer's rights)", flush=True)
        if not address.is_loopback:
            print("Other machines can reach this server, and it does not encrypt. Put TLS in front.", flush=True)
        if open_browser:
            threading.Thread(target=webbrowser.open, args=(page_url,), daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(_run_server(team, app, listener))


class _Server(uvicorn.Server):
    def __init__(self, app: App) -> None:
        shutdown_timeout = int(GRACE_PERIOD) + 5
        super().__init__(
            uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=shutdown_timeout)
        )
        self._app = app

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for the streams before it ends the lifespan, and the streams wait for their turns.
        self._close_task = asyncio.create_task(self._app.aclose())
        await super().shutdown(sockets)


async def _run_server(team: Team, app: App, listener: socket.socket) -> None:
    async with team.store:
        await _Server(app).serve([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Choose another host or port.") from None
    # asyncio sets this only on sockets that it creates, and without it small writes wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _format_host(host: str) -> str:
    """An IPv6 address needs brackets in a URL."""
    return f"[{host}]" if ":" in host else host


def _make_token_authorizer(token: str, allowed_hosts: set[str] | None) -> Authorize:
    def authorize(request: Request) -> Operator | None:
        host = re.sub(r":\d+$", "", request.headers.get("host", "")).lower()
        if allowed_hosts and host not in allowed_hosts:
            raise HTTPException(403, "This server answers to localhost only.")
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(credentials.strip().encode(), token.encode()):
            return Operator("operator")
        return None

    return authorize
