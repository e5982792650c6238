"""Following the changes of a server's tool list."""

import logging
from collections.abc import Awaitable, Callable

import anyio
import anyio.abc
from mcp import Client
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from gravity.concurrency import start_detached_task
from gravity.mcp._errors import collect_responses

logger = logging.getLogger("gravity")

_SUBSCRIBE_TIMEOUT = 2.0
_RESUBSCRIBE_DELAY = 5.0
_REFRESH_TIMEOUT = 1.0


async def subscribe_to_changes(group: anyio.abc.TaskGroup, client: Client, on_change: Callable[[], None]) -> None:
    """From protocol 2026-07-28 on, a server reports changes only to a subscriber. The subscription runs in `group`."""
    capability = client.server_capabilities.tools
    if client.protocol_version not in MODERN_PROTOCOL_VERSIONS or not (capability and capability.list_changed):
        return
    first_attempt_made = anyio.Event()
    group.start_soon(_listen_forever, client, on_change, first_attempt_made)
    with anyio.move_on_after(_SUBSCRIBE_TIMEOUT):
        await first_attempt_made.wait()
    first_attempt_made.set()


async def _listen_forever(client: Client, on_change: Callable[[], None], first_attempt_made: anyio.Event) -> None:
    while True:
        collect_responses()
        try:
            async with client.listen(tools_list_changed=True) as subscription:
                if first_attempt_made.is_set():  # the server does not replay what was missed
                    on_change()
                first_attempt_made.set()
                async for _ in subscription:
                    on_change()
        except Exception as error:
            logger.debug("A subscription to an MCP server's tool list ended: %s", type(error).__name__)
        first_attempt_made.set()
        await anyio.sleep(_RESUBSCRIBE_DELAY)


class Refresher:
    """Runs `refresh` in a task of its own, once for all the requests that came since it last began."""

    def __init__(self, refresh: Callable[[], Awaitable[None]]) -> None:
        self._refresh = refresh
        self._is_requested = False
        self._finished: anyio.Event | None = None
        self._task: object = None

    def request_refresh(self) -> None:
        self._is_requested = True
        if self._finished is None:
            self._finished = anyio.Event()
            self._task = start_detached_task(self._run)

    async def wait_for_refresh(self) -> None:
        """Wait briefly, so that the model call after a tool call is offered the tools which that call added."""
        if self._finished is not None:
            with anyio.move_on_after(_REFRESH_TIMEOUT):
                await self._finished.wait()

    async def _run(self) -> None:
        finished = self._finished
        assert finished is not None
        try:
            while self._is_requested:
                self._is_requested = False
                await self._refresh()
        finally:
            self._finished = None
            finished.set()
