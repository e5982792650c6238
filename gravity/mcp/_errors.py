"""Classifying a failed request: was the tool certainly not executed?"""

import contextvars

import httpx2
from mcp import MCPError, types

from gravity import GravityError

_NO_RESPONSE_CODES = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR)
_REJECTION_CODES = (
    types.INVALID_REQUEST,
    types.METHOD_NOT_FOUND,
    types.INVALID_PARAMS,
    types.HEADER_MISMATCH,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.URL_ELICITATION_REQUIRED,
)
"""The codes with which a server refuses a request before executing it."""
_CONNECT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_MESSAGE_CONTENT_TYPES = ("application/json", "text/event-stream")

_responses: contextvars.ContextVar[list[httpx2.Response]] = contextvars.ContextVar("gravity_mcp_responses")
"""The responses to this task's requests. The SDK reports a 401 and a 502 alike, and only a 502 can hide an effect."""


class MCPConnectionError(GravityError):
    """An MCP server could not be started, reached or listed."""


def collect_responses() -> list[httpx2.Response]:
    """Return a list that receives the HTTP responses to this task's later requests."""
    _responses.set([])
    return _responses.get()


async def record_response(response: httpx2.Response) -> None:
    """The HTTP client's response hook."""
    if response.request.method == "POST":
        _responses.get([]).append(response)


def may_have_executed(error: Exception, responses: list[httpx2.Response]) -> bool:
    """False only if the call was never sent, or was refused before execution."""
    if not responses and isinstance(error.__cause__, _CONNECT_ERRORS):
        return False
    if not isinstance(error, MCPError) or error.code in _NO_RESPONSE_CODES:
        return True
    if responses:
        response = responses[-1]
        if response.is_redirect or response.is_client_error:
            return False
        if not _has_mcp_message(response):
            return True
    return error.code not in _REJECTION_CODES


def _has_mcp_message(response: httpx2.Response) -> bool:
    """False for a gateway's error and for a success without a message, which the SDK reports as refusals."""
    if not response.is_success or response.status_code == httpx2.codes.ACCEPTED:
        return False
    content_type: str = response.headers.get("content-type", "")
    return content_type.lower().startswith(_MESSAGE_CONTENT_TYPES)
