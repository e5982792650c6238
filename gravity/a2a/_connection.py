"""The HTTP side of a remote agent: its card, the origins that may be reached, and typed errors."""

import functools
import inspect
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import httpx
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.types import AgentCard
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, TransportProtocol
from a2a.utils.errors import A2AError, InternalError

from gravity import ConfigError, RemoteAgentError
from gravity.toolkit import replace_surrogates, truncate_text

type Headers = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]

MAX_RESPONSE_BYTES = 16_000_000
_MAX_DETAIL_LENGTH = 500
_MIN_SECRET_LENGTH = 6
_BINDINGS: list[str] = [TransportProtocol.JSONRPC, TransportProtocol.HTTP_JSON]
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_HTTP_TIMEOUT = httpx.Timeout(None, connect=10.0)
"""The agent's own `timeout` bounds the rest."""


class _BoundedStream(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream
        self._chunks = aiter(stream)
        self._byte_count = 0

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        chunk = await anext(self._chunks)
        self._byte_count += len(chunk)
        if self._byte_count > MAX_RESPONSE_BYTES:
            raise ValueError(f"the body is larger than {MAX_RESPONSE_BYTES:,} bytes")
        return chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _limit_response_size(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":  # its decoded size would be unbounded
        raise ValueError("the body is compressed, although the request had Accept-Encoding: identity")
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _BoundedStream(response.stream)


@functools.cache
def _get_ssl_context() -> ssl.SSLContext:
    """Loading the certificates blocks the event loop, so all clients share one context."""
    return httpx.create_ssl_context()


def _get_origin(url: str) -> str | None:
    """None unless `url` is an http or https URL."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL, TypeError:
        return None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        return None
    return f"{parsed.scheme}://{parsed.netloc.decode()}"


def _check_headers(headers: object) -> dict[str, str]:
    if isinstance(headers, Mapping):
        texts = [*headers, *headers.values()]
        if all(isinstance(text, str) and text.isascii() and text.isprintable() for text in texts):
            return {name: value.strip() for name, value in headers.items()}
    raise ConfigError("headers must map names to values in printable ASCII, or be a function that returns such a map.")


class ErrorFactory:
    """Builds errors that quote a remote agent briefly, and without the credentials that it may have echoed."""

    def __init__(self, agent: str, header_values: Iterable[str] = ()) -> None:
        self._agent = agent
        self._secrets = [word for value in header_values for word in value.split() if len(word) >= _MIN_SECRET_LENGTH]

    def build(
        self, problem: str, detail: str = "", *, status: int | None = None, retryable: bool = False
    ) -> RemoteAgentError:
        for secret in self._secrets:
            detail = detail.replace(secret, "[redacted]")
        quotation = f": {truncate_text(replace_surrogates(detail), _MAX_DETAIL_LENGTH)!r}" if detail else ""
        message = f"Remote agent {self._agent!r} {problem}{quotation}."
        return RemoteAgentError(message, status=status, retryable=retryable)

    @contextmanager
    def convert(self) -> Iterator[None]:
        """The SDK raises many types for a malformed response, so every exception is converted."""
        try:
            yield
        except RemoteAgentError:
            raise
        except Exception as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: Exception) -> RemoteAgentError:
        cause = error.__cause__
        if isinstance(cause, httpx.TransportError):
            return self.build("could not be reached", f"{type(cause).__name__} {cause}".strip(), retryable=True)
        if isinstance(cause, httpx.HTTPStatusError):
            status = cause.response.status_code
            retryable = status in _RETRYABLE_STATUSES
            return self.build(f"returned HTTP {status}", cause.response.text, status=status, retryable=retryable)
        if isinstance(error, A2AError) and cause is None:
            retryable = isinstance(error, InternalError)
            return self.build(f"returned {type(error).__name__}", str(error), retryable=retryable)
        return self.build("sent a malformed response", str(cause or error))


@dataclass(frozen=True)
class Connection:
    """An SDK client for one step of a task. Call it inside `errors.convert()`."""

    client: Client
    errors: ErrorFactory


class RemoteEndpoint:
    """The address of a remote agent. It holds no connection, so any thread or event loop may use it."""

    def __init__(self, agent: str, url: str, headers: Headers | None, allowed_origins: Iterable[str]) -> None:
        if _get_origin(url) is None or httpx.URL(url).userinfo or httpx.URL(url).query:
            raise ConfigError(
                f"The url of {agent!r} must be an http or https URL without credentials or a query. "
                "Pass credentials in headers=."
            )
        other_urls = [allowed_origins] if isinstance(allowed_origins, str) else allowed_origins
        self._origins = {_get_origin(each) for each in (url, *other_urls)}
        if None in self._origins:
            raise ConfigError('allowed_origins must hold origins such as "https://api.example.com".')
        self._agent = agent
        self._base_url = url.removesuffix(AGENT_CARD_WELL_KNOWN_PATH)
        self._headers = headers if callable(headers) else _check_headers(headers or {})
        self._card: AgentCard | None = None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        """The card is fetched at the first use, and again after an error. No redirect is followed."""
        headers = await self._resolve_headers()
        errors = ErrorFactory(self._agent, headers.values())
        async with httpx.AsyncClient(
            headers=headers,
            verify=_get_ssl_context(),
            timeout=_HTTP_TIMEOUT,
            event_hooks={"response": [_limit_response_size]},
        ) as http_client:
            http_client.headers["accept-encoding"] = "identity"
            config = ClientConfig(streaming=False, httpx_client=http_client, supported_protocol_bindings=_BINDINGS)
            factory = ClientFactory(config)
            try:
                with errors.convert():
                    card = self._card or await self._fetch_card(http_client, errors)
                    client = factory.create(card)
                self._card = card
                yield Connection(client, errors)
            except RemoteAgentError:
                self._card = None
                raise

    async def _resolve_headers(self) -> dict[str, str]:
        if not callable(self._headers):
            return self._headers
        headers = self._headers()
        return _check_headers(await headers if inspect.isawaitable(headers) else headers)

    async def _fetch_card(self, http_client: httpx.AsyncClient, errors: ErrorFactory) -> AgentCard:
        """A card with only the interfaces that may be called."""
        card = await A2ACardResolver(http_client, self._base_url).get_agent_card()
        supported = [each for each in card.supported_interfaces if each.protocol_binding in _BINDINGS]
        if not supported:
            raise errors.build("has no JSONRPC or HTTP+JSON interface in its card")
        allowed = [each for each in supported if _get_origin(each.url) in self._origins]
        if not allowed:
            problem = "has a card whose URL is neither at the origin of url= nor in allowed_origins="
            raise errors.build(problem, supported[0].url)
        return AgentCard(name=card.name, capabilities=card.capabilities, supported_interfaces=allowed)
