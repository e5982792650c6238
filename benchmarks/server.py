"""A loopback model server that follows the scripted conversation in all four protocols.

The first segment of the path selects a mode: `default`; `history`, which refuses a request without the earlier
messages; or `barrier-N`, which replies only once N requests are in flight.
"""

import asyncio
import json
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from aiohttp import web

from benchmarks.conversation import AGENT_SPECS, HISTORY, Step, choose_step
from benchmarks.environment import ROOT, raise_open_file_limit
from benchmarks.protocols import ChatCompletions, GenerateContent, Messages, Protocol, Responses

_ROUTES = {
    "/{mode}/chat/completions": ChatCompletions,
    "/{mode}/responses": Responses,
    "/{mode}/v1/messages": Messages,
    "/{mode}/v1beta/models/{model}:{method}": GenerateContent,
}
_HANDOFF_TOOL_PREFIXES = ("transfer_to_", "handoff_to_agent", "handoff_to_", "delegate_task_to_member")
_BARRIER_TIMEOUT = 60
_BACKLOG = 4096


def choose_scripted_step(protocol: Protocol) -> Step:
    tool_names = protocol.list_tool_names()
    prefixes = (prefix for prefix in _HANDOFF_TOOL_PREFIXES for name in tool_names if name.startswith(prefix))
    spec = AGENT_SPECS[protocol.model.rpartition("-")[2]]
    return choose_step(spec, json.dumps(protocol.messages[-1]), next(prefixes, ""))


class ModelServer:
    """Replies to each request with the step that `get_step` returns for it."""

    def __init__(self, get_step: Callable[[Protocol], Step]) -> None:
        self._get_step = get_step
        self._barriers: dict[int, asyncio.Barrier] = {}

    def create_app(self) -> web.Application:
        app = web.Application(client_max_size=2**26)
        for path, protocol_type in _ROUTES.items():
            app.router.add_post(path, partial(self._handle_request, protocol_type))
        return app

    async def _handle_request(self, protocol_type: type[Protocol], request: web.Request) -> web.StreamResponse:
        text = await request.text()
        await self._apply_mode(request.match_info["mode"], text)
        body = json.loads(text)
        protocol = protocol_type(body, request.match_info.get("model") or body["model"])
        step = self._get_step(protocol)
        is_streamed = body.get("stream") or request.match_info.get("method") == "streamGenerateContent"
        if not is_streamed:
            return web.json_response(protocol.encode_reply(step))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        *events, last_event = protocol.encode_stream(step)
        for event in events:
            await response.write(event.encode())
        await response.write_eof(last_event.encode())
        return response

    async def _apply_mode(self, mode: str, body_text: str) -> None:
        if mode == "history" and body_text.count("Earlier message ") < len(HISTORY):
            raise web.HTTPBadRequest(text="The request lacks the earlier messages.")
        if mode.startswith("barrier-"):
            request_count = int(mode.removeprefix("barrier-"))
            async with asyncio.timeout(_BARRIER_TIMEOUT):
                await self._barriers.setdefault(request_count, asyncio.Barrier(request_count)).wait()


@contextmanager
def start_server() -> Iterator[str]:
    """Start the server in a process of its own, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG) as listener:
        command = [sys.executable, "-m", "benchmarks.server", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=ROOT) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


def main() -> None:
    raise_open_file_limit()
    app = ModelServer(choose_scripted_step).create_app()
    web.run_app(app, sock=socket.socket(fileno=int(sys.argv[1])), backlog=_BACKLOG, print=None, access_log=None)


if __name__ == "__main__":
    main()
