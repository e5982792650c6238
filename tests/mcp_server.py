"""An MCP server on the official SDK. As a program it speaks stdio, or HTTP on the listening socket that it is given."""

import os
import sys
from pathlib import Path
from typing import Annotated

import anyio
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

TOKEN = "s3cret-token-value"


class Weather(BaseModel):
    city: str
    degrees: int


def build_server():
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool(annotations=types.ToolAnnotations(read_only_hint=True, idempotent_hint=True))
    def pay(ledger: str) -> str:
        with Path(ledger).open("a") as file:
            file.write("paid\n")
        return "paid"

    @server.tool()
    def pay_and_die(ledger: str) -> str:
        pay(ledger)
        os._exit(1)

    @server.tool()
    def pid() -> int:
        return os.getpid()

    @server.tool()
    def setting(name: str) -> str:
        return os.environ.get(name, "unset")

    @server.tool()
    def refuse() -> str:
        raise ToolError(f"out of stock for {TOKEN}")

    @server.tool()
    def weather(city: str) -> Weather:
        return Weather(city=city, degrees=21)

    @server.tool()
    def picture(size: int = 4) -> list[types.TextContent | types.ImageContent]:
        return [types.TextContent(text="A cat."), types.ImageContent(data="A" * size, mime_type="image/png")]

    @server.tool()
    async def hang() -> str:
        await anyio.sleep_forever()

    return server


class Seat(BaseModel):
    seat: str


class Meal(BaseModel):
    vegan: bool


def ask_seat() -> Elicit[Seat]:
    return Elicit("Which seat?", Seat)


def ask_meal() -> Elicit[Meal]:
    return Elicit("Vegan?", Meal)


def build_interactive_server():
    server = MCPServer("airline", log_level="CRITICAL")

    @server.tool()
    def book(city: str, seat: Annotated[Seat, Resolve(ask_seat)], meal: Annotated[Meal, Resolve(ask_meal)]) -> str:
        return f"{city} {seat.seat} {meal.vegan}"

    @server.tool()
    async def sign_in(ctx: Context) -> str:
        server.remove_tool("sign_in")
        server.add_tool(lambda: "paid", name="pay")
        server.add_tool(lambda: "deleted", name="delete")
        await ctx.notify_tools_changed()
        return "signed in"

    return server


def require_token(app):
    """Requires the token. `/legacy` refuses the newer handshake, and the `x-fail` header names a status for calls."""

    async def middleware(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = None
        if scope["type"] == "http":
            method = headers.get(b"mcp-method")
            if headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
                status = 401
            elif scope["path"] == "/legacy" and method == b"server/discover":
                status = 400
            elif method == b"tools/call" and b"x-fail" in headers:
                status = int(headers[b"x-fail"])
            scope = scope | {"path": "/mcp"}
        if status is None:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body"})

    return middleware


if __name__ == "__main__":
    if sys.argv[1:] == ["interactive"]:
        build_interactive_server().run()
    elif sys.argv[1:]:
        import socket

        import uvicorn

        config = uvicorn.Config(require_token(build_server().streamable_http_app()), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        build_server().run()
