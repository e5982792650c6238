"""Connections to a server: opened on demand, and replaced when they are lost."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable

import anyio
import anyio.lowlevel
from mcp import Client

from gravity.concurrency import start_detached_task
from gravity.mcp._changes import subscribe_to_changes
from gravity.mcp._endpoint import Endpoint, OpenClient
from gravity.mcp._errors import MCPConnectionError, collect_responses

_CLOSE_TIMEOUT = 10.0


class Connection:
    """One connection. It lives in a task of its own, so the SDK's task groups never enclose the caller's code."""

    def __init__(
        self, endpoint: Endpoint, connect_timeout: float, on_tools_changed: Callable[[], None], is_replacement: bool
    ) -> None:
        self.closed = anyio.Event()
        self._on_tools_changed = on_tools_changed
        self._is_replacement = is_replacement
        self._endpoint = endpoint
        self._connect_timeout = connect_timeout
        self._loop_token = anyio.lowlevel.current_token()
        self._open_client: OpenClient | None = None
        self._failure = f"did not answer within {connect_timeout:g} s. Check the server, or raise connect_timeout=."
        self._active_call_count = 0
        self._is_draining = False
        self._connect_finished = anyio.Event()
        self._close_requested = anyio.Event()
        self._cancel_scope = anyio.CancelScope(deadline=anyio.current_time() + connect_timeout)
        self._task = start_detached_task(self._run)

    @property
    def is_on_current_loop(self) -> bool:
        """False for the parent's connection in a forked child, which must neither use nor close it."""
        return self._loop_token == anyio.lowlevel.current_token()

    @property
    def is_usable(self) -> bool:
        if self._is_draining or self.closed.is_set():
            return False
        return self._open_client is None or not self._open_client.has_process_exited

    @contextlib.asynccontextmanager
    async def use_client(self) -> AsyncIterator[Client]:
        """Wait until the connection is open, and keep `drain` from closing it during the block."""
        self._active_call_count += 1
        try:
            if not self._connect_finished.is_set():
                await self._connect_finished.wait()
            if self._open_client is None:
                raise MCPConnectionError(f"{self._endpoint} {self._failure}")
            yield self._open_client.client
        finally:
            self._active_call_count -= 1
            if not self.is_usable:
                self.drain()

    def drain(self) -> None:
        """Take no new calls, and close when the active ones have ended."""
        self._is_draining = True
        if not self._active_call_count:
            self.request_close()

    def request_close(self) -> None:
        if self._close_requested.is_set() or self.closed.is_set():
            return
        self._close_requested.set()
        if self._connect_finished.is_set():
            self._cancel_scope.deadline = anyio.current_time() + _CLOSE_TIMEOUT
        else:
            self._failure = "was closed while it started."
            self._cancel_scope.cancel()

    async def _run(self) -> None:
        responses = collect_responses()
        try:
            with self._cancel_scope:
                async with contextlib.AsyncExitStack() as stack:
                    open_client = await self._endpoint.connect(stack, self._connect_timeout, self._on_tools_changed)
                    self._cancel_scope.deadline = math.inf
                    await self._serve(open_client)
        except Exception as error:
            cause = self._endpoint.describe_error(error, responses)
            self._failure = (
                f"could not be started or reached ({cause}). Check its command or address, credentials and log."
            )
        finally:
            self._connect_finished.set()
            self.closed.set()

    async def _serve(self, open_client: OpenClient) -> None:
        async with anyio.create_task_group() as group:
            await subscribe_to_changes(group, open_client.client, self._on_tools_changed)
            self._open_client = open_client
            self._connect_finished.set()
            if self._is_replacement:  # the server may have restarted with other tools
                self._on_tools_changed()
            await self._close_requested.wait()
            group.cancel_scope.cancel()


class ConnectionPool:
    """One usable connection, and the lost ones whose calls have not ended yet."""

    def __init__(self, endpoint: Endpoint, connect_timeout: float, on_tools_changed: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self._connect_timeout = connect_timeout
        self._on_tools_changed = on_tools_changed
        self._connections: list[Connection] = []

    def find_usable_connection(self) -> Connection | None:
        return next((connection for connection in self._list_own_connections() if connection.is_usable), None)

    def get_connection(self) -> Connection:
        """The usable connection, or a new one if the last was lost."""
        if connection := self.find_usable_connection():
            return connection
        for lost_connection in self._list_own_connections():
            lost_connection.drain()
        is_replacement = bool(self._connections)
        self._connections = [connection for connection in self._connections if not connection.closed.is_set()]
        self._connections.append(
            Connection(self._endpoint, self._connect_timeout, self._on_tools_changed, is_replacement)
        )
        return self._connections[-1]

    async def aclose(self) -> None:
        connections = self._list_own_connections()
        for connection in connections:
            connection.request_close()
        for connection in connections:
            await connection.closed.wait()

    def _list_own_connections(self) -> list[Connection]:
        return [connection for connection in self._connections if connection.is_on_current_loop]
