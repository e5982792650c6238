"""How to connect to a server, and how to describe it and its errors without its secrets."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer, Server

from gravity import ConfigError
from gravity.mcp._errors import record_response

logger = logging.getLogger("gravity")

type Source = str | Sequence[str | os.PathLike[str]] | StdioServerParameters | MCPServer | Server[Any]

_MAX_EVENT_BYTES = 32_000_000
_MAX_HTTP_CONNECTIONS = 1_000
_MAX_ERROR_LENGTH = 1_000
_MIN_SECRET_LENGTH = 8
_URL = re.compile(
    r"(?P<scheme>https?://)(?P<user>([^/?#]*@)?)(?P<host>([\w.-]+|\[[\w:.]+\])(:\d+)?)(?P<rest>([/?#].*)?)"
)


@dataclass(frozen=True)
class OpenClient:
    """A connected client. `stdout` carries the server's messages if the server is a subprocess."""

    client: Client
    stdout: MemoryObjectReceiveStream[Any] | None

    @property
    def has_process_exited(self) -> bool:
        return self.stdout is not None and not self.stdout.statistics().open_send_streams


class Endpoint:
    """A server's address and credentials.

    Attributes:
        label: The server's host, program or name. It contains no secret.
    """

    def __init__(
        self,
        source: Source,
        headers: dict[str, str],
        auth: httpx2.Auth | None,
        env: dict[str, str],
        cwd: str | Path | None,
    ) -> None:
        _check_headers_and_env(headers, env)
        self._source = _parse_source(source, env, cwd)
        if (headers or auth) and not isinstance(self._source, str):
            raise ConfigError("headers= and auth= are for a URL.")
        if not isinstance(auth, httpx2.Auth | None):
            raise ConfigError('auth= takes an httpx2.Auth. Send a token as headers={"Authorization": "Bearer ..."}.')
        self._headers = headers
        self._auth = auth
        self.is_in_process = isinstance(self._source, MCPServer | Server)

        private_values = list(headers.values())
        if isinstance(self._source, StdioServerParameters):
            # A whole command line may have been passed as the program.
            self.label = Path(self._source.command.partition(" -")[0]).name.partition(" ")[0]
            private_values += (self._source.env or {}).values()
        elif isinstance(self._source, str):
            url = _match_url(self._source)
            self.label = url["scheme"] + url["host"]
            private_part = url["user"] + url["rest"]
            private_values += re.split(r"[/?#&=:@]", f"{private_part}/{unquote(private_part)}")
        else:
            self.label = self._source.name
        self._secrets = _list_secrets(private_values)

    def __str__(self) -> str:
        return f"MCP server {self.label!r}"

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text

    def describe_error(self, error: BaseException, responses: list[httpx2.Response]) -> str:
        """A short cause. Of an exception other than `MCPError`, only the type is safe to show."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, MCPError):
            return type(error).__name__
        message = self.redact(error.message)[:_MAX_ERROR_LENGTH]
        if responses and responses[-1].is_redirect:
            return f"HTTP {responses[-1].status_code}, a redirect to another origin"
        if responses and responses[-1].is_error:
            return f"{message}, HTTP {responses[-1].status_code}"
        return message

    async def connect(
        self, stack: contextlib.AsyncExitStack, connect_timeout: float, on_tools_changed: Callable[[], None]
    ) -> OpenClient:
        """Open a client that `stack` closes."""
        transport: Any = self._source
        stdout = None
        if isinstance(self._source, str):
            http_client = await stack.enter_async_context(self._make_http_client(connect_timeout))
            transport = streamable_http_client(
                self._source,
                http_client=http_client,
                max_sse_event_size=_MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            )
        elif isinstance(self._source, StdioServerParameters):
            streams: Any = await stack.enter_async_context(stdio_client(self._source))
            transport = contextlib.nullcontext(streams)
            stdout = streams[0]

        async def handle_message(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                on_tools_changed()

        # A result is not validated against its schema: the effect has happened, and the model should see it.
        client = Client(
            transport,
            cache=None,
            validate_tool_results=False,
            message_handler=handle_message,
            elicitation_callback=_dismiss_question,
            elicitation_capabilities=types.ElicitationCapability(form=types.FormElicitationCapability()),
        )
        await stack.enter_async_context(client)
        return OpenClient(client, stdout)

    def _make_http_client(self, connect_timeout: float) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._headers,
            auth=self._auth,
            timeout=httpx2.Timeout(None, connect=connect_timeout),  # the tool's timeout bounds the rest
            limits=httpx2.Limits(max_connections=_MAX_HTTP_CONNECTIONS),
            event_hooks={"response": [record_response]},
        )


async def _dismiss_question(context: object, params: object) -> types.ElicitResult:
    """Before protocol 2026-07-28 a server asks in the middle of a call, which cannot outlive this process."""
    logger.warning("An MCP server's question was dismissed: only protocol 2026-07-28 and later can pause a call")
    return types.ElicitResult(action="cancel")


def _check_headers_and_env(headers: dict[str, str], env: dict[str, str]) -> None:
    header_texts = [*headers, *headers.values()]
    if not all(isinstance(text, str) for text in (*header_texts, *env, *env.values())):
        raise ConfigError("Each name and value in headers= and env= must be text. Is a variable unset?")
    if not all(text.isascii() and text.isprintable() for text in header_texts):
        raise ConfigError("Each header must be one line of ASCII text. Does a token end in a newline?")


def _parse_source(
    source: object, env: dict[str, str], cwd: str | Path | None
) -> str | StdioServerParameters | MCPServer | Server[Any]:
    if argv := _to_argv(source):
        return StdioServerParameters(command=argv[0], args=argv[1:], env=env, cwd=cwd)
    if env or cwd:
        raise ConfigError("env= and cwd= are for a command that is given as a list.")
    if isinstance(source, StdioServerParameters | MCPServer | Server):
        return source
    return _match_url(source)[0]


def _to_argv(source: object) -> list[str]:
    """The command line that `source` lists, or an empty list if it is no command."""
    if isinstance(source, list | tuple) and all(isinstance(item, str | os.PathLike) for item in source):
        return [os.fspath(item) for item in source]
    return []


def _match_url(source: object) -> re.Match[str]:
    if isinstance(source, str) and (match := _URL.fullmatch(source.strip())):
        return match
    raise ConfigError('An MCP server is an http(s) URL, a command such as ["uvx", "name"], or an MCPServer.')


def _list_secrets(values: Iterable[str]) -> list[str]:
    """The values and their words, longest first, so that replacing one leaves no part of another."""
    candidates = {word for value in values for word in (value, *value.split())}
    return sorted((word for word in candidates if len(word) >= _MIN_SECRET_LENGTH), key=len, reverse=True)
