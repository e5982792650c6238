"""A desk hands a customer to a courier that another system runs, over A2A. The courier asks a question.

Run `python examples/remote_agent.py`. It needs the extra `a2a`, and runs both sides on loopback, with fake models.
"""

import asyncio
import secrets
import socket

import uvicorn
from starlette.requests import Request

from gravity import Agent, Answer, Ask, ModelRequest, Team
from gravity.a2a import RemoteAgent
from gravity.testing import FunctionModel, ScriptedModel, Step, call
from gravity.web import App, Customer

AUTHORIZATION = f"Bearer {secrets.token_urlsafe()}"


def ask_address() -> Ask[str]:
    """Ask where the parcel should go."""
    return Ask("Which address?")


def get_courier_reply(request: ModelRequest) -> Step:
    last_message = request.messages[-1]
    if last_message["role"] == "tool":
        return f"Parcel 1042 goes to {last_message['content']}."
    return call("ask_address")


def authorize(request: Request) -> Customer | None:
    """The shop may use the contexts that start with its name, as do those that the server creates for it."""
    if secrets.compare_digest(request.headers.get("authorization", "").encode(), AUTHORIZATION.encode()):
        return Customer(lambda context_id: context_id.startswith("shop:"), name="shop")
    return None


def make_courier_app() -> App:
    courier = Agent("Courier", model=FunctionModel(get_courier_reply), tools=[ask_address])
    return App(Team([courier]), authorize=authorize, a2a=True)


async def run_shop(courier_url: str) -> None:
    courier = RemoteAgent("Courier", courier_url, headers={"Authorization": AUTHORIZATION})
    desk = Agent("Desk", model=ScriptedModel([call("transfer_to_courier")]), handoffs=[courier])
    team = Team([desk])

    result = await team.run("Please redirect parcel 1042.", "customer-42")
    [question] = result.pending
    print(f"{question.agent} asks: {question.message}")
    result = await team.resolve(question.id, Answer("12 Quay Street"))
    print(f"{' -> '.join(result.path)}: {result.output}")


async def main() -> None:
    server = uvicorn.Server(uvicorn.Config(make_courier_app(), log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            await run_shop(f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            await server_task


if __name__ == "__main__":
    asyncio.run(main())
