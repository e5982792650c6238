"""`MCPTools`: selecting, naming and configuring a server's tools."""

import logging
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Mapping
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import types

from gravity import Ask, ConfigError, Context, OutcomeUnknownError, Tool, ToolError, ToolList
from gravity.aliases import Duration
from gravity.concurrency import run_blocking, run_in_background, run_shielded
from gravity.mcp._changes import Refresher
from gravity.mcp._connection import ConnectionPool
from gravity.mcp._endpoint import Endpoint, Source
from gravity.mcp._errors import MCPConnectionError
from gravity.mcp._questions import Questionnaire
from gravity.mcp._requests import call_tool, list_tools
from gravity.mcp._results import convert_result
from gravity.toolkit import make_tool_name, suggest_name, to_seconds
from gravity.tools import ApprovalCondition, ToolOptions

logger = logging.getLogger("gravity")

_MAX_POLL_COUNT = 10
_POLL_DELAY = 0.1
_VALID_PREFIX = re.compile(r"[A-Za-z0-9_-]{0,32}")
_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class MCPTools:
    """`async with MCPTools(server) as tools:` connects, and gives the server's tools. A plain `with` works too.

    Tools are named here as the server names them. What a server says about its tools' safety is not used.

    Args:
        server: A URL, a command as a list, `StdioServerParameters`, or a server object of the SDK.
        headers: For a URL.
        auth: For a URL: an `httpx2.Auth`, such as the SDK's OAuth providers.
        env: For a command, which otherwise gets only `PATH`, `HOME` and the like.
        cwd: For a command.
        prefix: Put before each name, to keep the tools of several servers apart.
        include: The only tools to offer.
        exclude: Tools to leave out.
        needs_approval: The tools whose calls wait for a person; or for all, a bool or a function of `(ctx, args)`.
        timeout: For each call.
        options: By tool, the options of `gravity.tool`. They override `needs_approval` and `timeout`.
        connect_timeout: For connecting, and again for listing.
    """

    def __init__(
        self,
        server: Source,
        *,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        prefix: str = "",
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        needs_approval: ApprovalCondition | Collection[str] = False,
        timeout: Duration | None = 300.0,
        options: Mapping[str, ToolOptions] | None = None,
        connect_timeout: Duration = 30.0,
    ) -> None:
        self._endpoint = Endpoint(server, dict(headers or {}), auth, dict(env or {}), cwd)
        if not isinstance(prefix, str) or not _VALID_PREFIX.fullmatch(prefix):
            raise ConfigError(f"prefix must be up to 32 letters, digits, '_' or '-'; got {prefix!r}.")
        self._prefix = prefix
        self._connect_timeout = to_seconds(connect_timeout, "connect_timeout")
        self._include = None if include is None else _to_name_set(include, "include")
        self._exclude = _to_name_set(exclude, "exclude")
        self._default_options: ToolOptions = {"timeout": None if timeout is None else to_seconds(timeout, "timeout")}
        self._options_by_tool: dict[str, ToolOptions] = {}
        if isinstance(needs_approval, bool) or callable(needs_approval):
            self._default_options["needs_approval"] = needs_approval
        else:
            for name in _to_name_set(needs_approval, "needs_approval"):
                self._options_by_tool[name] = {"needs_approval": True}
        for name, overrides in _check_options(options).items():
            self._options_by_tool[name] = self._options_by_tool.get(name, {}) | overrides
        self._refresher = Refresher(self._refresh_tools)
        self._pool = ConnectionPool(self._endpoint, self._connect_timeout, self._refresher.request_refresh)
        self._tools = ToolList()
        self._is_open = False
        self._uses_background_loop = True

    async def __aenter__(self) -> ToolList:
        # A server object may hold resources of the caller's loop, so it stays there.
        return await self._open(use_background_loop=not self._endpoint.is_in_process)

    async def __aexit__(self, *_: object) -> None:
        self._is_open = False
        await run_shielded(lambda: self._run_on_connection_loop(self._pool.aclose))

    def __enter__(self) -> ToolList:
        return run_blocking(lambda: self._open(use_background_loop=True))

    def __exit__(self, *_: object) -> None:
        run_blocking(self.__aexit__)

    def __repr__(self) -> str:
        return f"MCPTools({self._endpoint.label!r})"

    async def _run_on_connection_loop[T](self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._uses_background_loop:
            return await run_in_background(function)
        return await function()

    async def _open(self, use_background_loop: bool) -> ToolList:
        if self._is_open:
            raise ConfigError(f"{self!r} is open already. Share its tools, or make another.")
        self._is_open = True
        self._uses_background_loop = use_background_loop
        try:
            await self._run_on_connection_loop(self._load_tools)
            return self._tools
        except BaseException:
            await self.__aexit__()
            raise

    async def _load_tools(self) -> None:
        definitions = await list_tools(self._pool.get_connection(), self._endpoint, self._connect_timeout)
        # A mistyped name must not leave a tool offered, or without its approval.
        for name in (*(self._include or ()), *self._exclude, *self._options_by_tool):
            if name not in definitions:
                raise ConfigError(f"{self._endpoint} has no tool {name!r}.{suggest_name(name, definitions)}")
        self._tools.replace([self._make_tool(*item) for item in self._select_definitions(definitions).items()])

    async def _refresh_tools(self) -> None:
        connection = self._pool.find_usable_connection()
        if connection is None or not self._is_open:
            return
        try:
            definitions = await list_tools(connection, self._endpoint, self._connect_timeout)
        except MCPConnectionError as error:
            logger.warning("The earlier tools stay on offer: %s", error)
            return
        tools = []
        for offered_name, definition in self._select_definitions(definitions).items():
            try:
                tools.append(self._make_tool(offered_name, definition))
            except ConfigError as error:
                logger.warning("A changed tool is not offered: %s", error)
        self._tools.replace(tools)

    def _select_definitions(self, definitions: dict[str, types.Tool]) -> dict[str, types.Tool]:
        """The definitions to offer, by the names that they are offered under."""
        included = definitions.keys() if self._include is None else self._include
        selected = included - self._exclude
        offered_names = _make_offered_names(self._prefix, definitions)
        return {
            offered_names[name]: definition
            for name, definition in definitions.items()
            if name in selected and _is_for_model(definition)
        }

    def _make_tool(self, offered_name: str, definition: types.Tool) -> Tool:
        # The parameter's name is one that no server's schema uses.
        async def execute(_gravity_context: Context | None = None, **args: Any) -> Any:
            answers = Questionnaire()
            if _gravity_context and _gravity_context.continuation is not None:
                answers = Questionnaire.model_validate(_gravity_context.continuation)
                answers.record_answer(_gravity_context.answer)
            result = await self._run_on_connection_loop(lambda: self._call_tool(definition.name, args, answers))
            return result if isinstance(result, Ask) else convert_result(result, self._endpoint.redact)

        # The error for two tools of one name shows this.
        execute.__qualname__ = f"{definition.name!r} of {self._endpoint} (MCPTools takes prefix=)"
        options = self._default_options | self._options_by_tool.get(definition.name, {})
        description = definition.description or definition.title or ""
        try:
            return Tool(offered_name, description, definition.input_schema, execute, **options)
        except ConfigError as error:
            raise ConfigError(f"{self._endpoint}: {error} To omit it, pass exclude=[{definition.name!r}].") from None

    async def _call_tool(self, name: str, args: dict[str, Any], answers: Questionnaire) -> types.CallToolResult | Ask:
        if not self._is_open:
            raise ToolError(
                f"The call was not made. {self._endpoint} is closed. Use its tools inside the MCPTools block."
            )
        for poll_count in range(_MAX_POLL_COUNT):
            if answers.open_questions:
                return answers.build_next_ask()
            if poll_count:  # a result with no question means that the server is not ready
                await anyio.sleep(_POLL_DELAY)
            result = await call_tool(self._pool, self._endpoint, name, args, answers)
            if isinstance(result, types.CallToolResult):
                await self._refresher.wait_for_refresh()
                return result
            answers = Questionnaire.from_result(result)
        raise OutcomeUnknownError(f"{self._endpoint} gave no result in {_MAX_POLL_COUNT} requests")


def _is_for_model(definition: types.Tool) -> bool:
    """False for a tool that only the server's own user interface may call, by the MCP Apps extension."""
    match definition.meta:
        case {"ui": {"visibility": list(visibility)}}:
            return "model" in visibility
    return True


def _to_name_set(names: Collection[str], parameter: str) -> set[str]:
    is_list = isinstance(names, Collection) and not isinstance(names, str | Mapping)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise ConfigError(f'{parameter} must be a list of tool names, such as {parameter}=["search"].')
    return set(names)


def _check_options(options: Mapping[str, ToolOptions] | None) -> Mapping[str, ToolOptions]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(value, dict) for value in options.values()):
        raise ConfigError('options maps tools to their options, such as {"search": {"idempotent": True}}.')
    return options


def _make_offered_names(prefix: str, names: Collection[str]) -> dict[str, str]:
    """Map the server's names to valid ones. A valid name is kept, and others get a checksum where two collide."""
    offered_names = {name: prefix + name for name in names}
    invalid_names = [name for name in names if not _VALID_NAME.fullmatch(prefix + name)]
    for name in invalid_names:
        offered_names[name] = make_tool_name(prefix, name)
    use_counts = Counter(offered_names.values())
    for name in invalid_names:
        if use_counts[offered_names[name]] > 1:
            checksum = zlib.crc32(ascii(name).encode())
            offered_names[name] = f"{offered_names[name][:55]}_{checksum:08x}"
    return offered_names
