"""The two requests that Gravity makes: listing the tools, and calling one."""

from typing import Any

import anyio
from mcp import Client, MCPError, types
from mcp.shared.exceptions import SessionNotFoundError

from gravity import OutcomeUnknownError, ToolError
from gravity.mcp._connection import Connection, ConnectionPool
from gravity.mcp._endpoint import Endpoint
from gravity.mcp._errors import MCPConnectionError, collect_responses, may_have_executed
from gravity.mcp._questions import Questionnaire

_MAX_PAGES = 1_000
_MAX_TOOLS = 10_000

type CallResult = types.CallToolResult | types.InputRequiredResult


async def list_tools(connection: Connection, endpoint: Endpoint, timeout: float) -> dict[str, types.Tool]:
    """All the server's tools, by name."""
    cause = f"no end within {timeout:g} s"
    async with connection.use_client() as client:
        responses = collect_responses()
        try:
            with anyio.move_on_after(timeout):
                tools = await _fetch_pages(client)
                if tools is not None:
                    return tools
                cause = f"more than {_MAX_PAGES:,} pages or {_MAX_TOOLS:,} tools"
        except Exception as error:
            cause = endpoint.describe_error(error, responses)
    raise MCPConnectionError(f"{endpoint} did not list its tools ({cause}). See the server's log.")


async def _fetch_pages(client: Client) -> dict[str, types.Tool] | None:
    """None if the listing exceeds `_MAX_PAGES` or `_MAX_TOOLS`."""
    tools: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        # An empty cursor is valid. But some servers send it on the last page, and then start over.
        has_restarted = cursor == "" and any(tool.name in tools for tool in page.tools)
        is_stuck = cursor == page.next_cursor == "" and not page.tools
        tools.update((tool.name, tool) for tool in page.tools)
        if len(tools) > _MAX_TOOLS:
            break
        cursor = page.next_cursor
        if cursor is None or has_restarted or is_stuck:
            return tools
    return None


async def call_tool(
    pool: ConnectionPool, endpoint: Endpoint, name: str, args: dict[str, Any], answers: Questionnaire
) -> CallResult:
    """Raises `OutcomeUnknownError` if the tool may have been executed, and `ToolError` if it certainly was not."""
    responses = collect_responses()
    try:
        try:
            return await _send_call(pool, name, args, answers)
        except SessionNotFoundError:  # the server did not execute the call, so it is safe on a new session
            responses = collect_responses()
            return await _send_call(pool, name, args, answers)
    except MCPConnectionError as error:
        failure = ToolError(f"The call was not made. {error}")
    except Exception as error:
        cause = endpoint.describe_error(error, responses)
        if may_have_executed(error, responses):
            failure = OutcomeUnknownError(f"{endpoint} gave no result: {cause}")
        else:
            failure = ToolError(f"The call to {endpoint} failed: {cause}")
    # Outside the handlers it has no `__context__`, which could quote a header or a URL.
    raise failure


async def _send_call(pool: ConnectionPool, name: str, args: dict[str, Any], answers: Questionnaire) -> CallResult:
    connection = pool.get_connection()
    async with connection.use_client() as client:
        try:
            return await _call_with_current_schema(client, name, args, answers)
        except SessionNotFoundError:
            connection.drain()
            raise
        except MCPError as error:
            # The transport survives a network error, which is then the cause. Any other, as from `auth`, ends it.
            if error.code == types.CONNECTION_CLOSED and error.__cause__ is None:
                connection.drain()
            raise


async def _call_with_current_schema(
    client: Client, name: str, args: dict[str, Any], answers: Questionnaire
) -> CallResult:
    """Some headers mirror arguments, as the listed schema says. A server refuses a call whose headers are outdated."""

    async def send_request() -> CallResult:
        return await client.session.call_tool(
            name,
            args,
            input_responses=dict(answers.responses) or None,
            request_state=answers.request_state,
            allow_input_required=True,
        )

    try:
        return await send_request()
    except MCPError as error:
        if error.code != types.HEADER_MISMATCH:
            raise
    await _fetch_pages(client)
    return await send_request()
