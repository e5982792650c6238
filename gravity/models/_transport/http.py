"""HTTP requests, over one connection pool for each event loop. Importing this module loads aiohttp."""

import asyncio
import atexit
import contextlib
import io
import os
import ssl
import urllib.request
from collections.abc import AsyncGenerator
from functools import lru_cache
from typing import NamedTuple

import aiohttp
from yarl import URL

from gravity._runtime import forks
from gravity.models._codecs.decoder import Decoder
from gravity.models._failures import Cause, Failure, classify_error
from gravity.models._transport.process import leak_reference, run_at_exit
from gravity.models._transport.sse import BodyParser
from gravity.models._transport.streaming import OnDeltas

_CONNECT_TIMEOUT = 30.0
_ERROR_BODY_TIMEOUT = 5.0
_DRAIN_TIMEOUT = 0.1
_MAX_ERROR_SIZE = 64_000
_MAX_INLINE_BODY_SIZE = 2**20
_HTTP_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY")
_HTTPS_VARIABLES = ("https_proxy", "HTTPS_PROXY", *_HTTP_VARIABLES[2:])


class _Pool(NamedTuple):
    session: aiohttp.ClientSession
    finalizer: AsyncGenerator[None]


class _Route(NamedTuple):
    url: URL
    proxy: str | None


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def post(url: str, headers: dict[str, str], data: bytes, decoder: Decoder, on_deltas: OnDeltas | None) -> None:
    """Send one request and feed its response to `decoder`, or raise `Failure`."""
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop) or await _open_pool(loop)
    ssl_context: ssl.SSLContext | bool = True
    variables: tuple[str, ...] = _HTTP_VARIABLES
    try:
        if url.startswith("https"):
            variables = _HTTPS_VARIABLES
            ssl_context = _get_ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        route = _find_route(url, tuple(map(os.environ.get, variables)))
        # aiohttp warns of large bodies unless they come as a file.
        payload = data if len(data) < _MAX_INLINE_BODY_SIZE else io.BytesIO(data)
        async with pool.session.post(
            route.url, data=payload, headers=headers, proxy=route.proxy, ssl=ssl_context, allow_redirects=False
        ) as response:
            if response.status >= 300:
                raise classify_error(response.status, await _read_error_body(response.content), response.headers)
            await _read_body(response.content, decoder, on_deltas)
    except (aiohttp.ClientError, TimeoutError) as error:
        if decoder.finish is None:  # after the finish reason, only the usage can be lost
            raise classify_connection_error(error) from None


def classify_connection_error(error: BaseException) -> Failure:
    if isinstance(error, aiohttp.ClientSSLError | ssl.SSLCertVerificationError):
        return Failure(Cause.TLS)
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return Failure(Cause.PROXY)
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError | aiohttp.InvalidURL):
        return Failure(Cause.UNREACHABLE)
    if isinstance(error, aiohttp.ClientPayloadError):
        return Failure(Cause.TRUNCATED_STREAM)
    return Failure(Cause.DISCONNECTED)


async def _read_body(content: aiohttp.StreamReader, decoder: Decoder, on_deltas: OnDeltas | None) -> None:
    parser = BodyParser(decoder)
    while not parser.is_done:
        data = await content.readany()
        try:
            if data:
                parser.feed(data)
            else:
                parser.close()
                return
        finally:
            if on_deltas is not None and decoder.deltas:
                await on_deltas(decoder.take_deltas())
    if not content.is_eof():
        # Only a body that was read to its end leaves the connection fit for reuse.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                await content.read(_MAX_ERROR_SIZE)
                await content.wait_eof()


async def _read_error_body(content: aiohttp.StreamReader) -> str:
    data = b""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(_ERROR_BODY_TIMEOUT):
            while len(data) < _MAX_ERROR_SIZE and (chunk := await content.read(_MAX_ERROR_SIZE)):
                data += chunk
    return data.decode(errors="replace")


@lru_cache(256)
def _find_route(url: str, _proxy_settings: tuple[str | None, ...]) -> _Route:
    """aiohttp's `trust_env` would look the proxy up on a thread for each request, and read .netrc."""
    target = URL(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(target.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{target.host}:{target.port}"):
        return _Route(target, None)
    return _Route(target, proxy if "://" in proxy else f"http://{proxy}")


@lru_cache(8)
def _get_ssl_context(certificate_file: str | None, certificate_directory: str | None) -> ssl.SSLContext | bool:
    """aiohttp's own context has only the settings of the moment when it was imported."""
    return ssl.create_default_context() if certificate_file or certificate_directory else True


async def _open_pool(loop: asyncio.AbstractEventLoop) -> _Pool:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT),
    )
    pool = _pools[loop] = _Pool(session, _close_with_loop(loop, session))
    await anext(pool.finalizer)
    for other_loop in list(_pools):
        if other_loop.is_closed() and (stale_pool := _pools.pop(other_loop, None)):
            await stale_pool.finalizer.aclose()
    return pool


async def _close_with_loop(loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession) -> AsyncGenerator[None]:
    """A loop closes its async generators as it ends, which is the only notice that it gives."""
    fork_count = forks.get_fork_count()
    try:
        yield
    finally:
        if fork_count == forks.get_fork_count():
            _pools.pop(loop, None)
            await session.close()


def _close_pools() -> None:
    for loop, pool in list(_pools.items()):
        run_at_exit(loop, pool.session.close)


def _discard_inherited_pools() -> None:
    if _pools:
        leak_reference(dict(_pools))
        _pools.clear()


atexit.register(_close_pools)
forks.register_fork_hooks(after_in_child=_discard_inherited_pools)
