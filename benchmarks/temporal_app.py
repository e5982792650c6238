"""The team of the deployment measurements, and the processes that run it. Its model is a function of the request."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

lazy import asyncpg

from benchmarks.environment import ROOT
from benchmarks.locations import open_store
from gravity import Agent, Context, Team, tool
from gravity.testing import FunctionModel, call


def build_team(store, directory):
    """The user's message names the tool that Billing calls. Each effect is a line of `directory/effects`."""

    def record_effect(ctx):
        with open(Path(directory, "effects"), "a") as file:
            file.write(f"{ctx.session_id}\n")

    @tool(needs_approval=True)
    async def refund(ctx: Context) -> str:
        record_effect(ctx)
        await asyncio.sleep(0.05)
        return "refunded"

    async def hold(ctx: Context) -> str:
        record_effect(ctx)
        while not Path(directory, "go").exists():
            await asyncio.sleep(0.02)
        return "released"

    async def look() -> str:
        return "found"

    def reply_as_billing(request):
        last_message = request.messages[-1]
        if last_message["role"] == "tool":
            tool_name = request.messages[-2]["tool_calls"][0]["function"]["name"]
            if not tool_name.startswith("transfer_to_"):
                return last_message["content"]
        return call(next(message["content"] for message in request.messages if message["role"] == "user").split()[0])

    billing = Agent("Billing", model=FunctionModel(reply_as_billing), tools=[refund, hold, look])
    triage = Agent(
        "Triage", model=FunctionModel(lambda request: call(request.tools[0]["function"]["name"])), handoffs=[billing]
    )
    return Team([triage], store=store)


def build_team_from_environment():
    return build_team(
        open_store(os.environ["APP_STORE"], lease=float(os.environ["APP_LEASE"])), os.environ["APP_DIRECTORY"]
    )


def read_effects(directory):
    path = Path(directory, "effects")
    return path.read_text().splitlines() if path.exists() else []


async def wait_until(condition, timeout_seconds=60):
    async with asyncio.timeout(timeout_seconds):
        while not condition():
            await asyncio.sleep(0.01)


class ProcessGroup(contextlib.ExitStack):
    """Starts processes that run the team, and kills them on exit."""

    def __init__(self, location, lease, directory):
        super().__init__()
        self.variables = {"APP_STORE": location, "APP_LEASE": str(lease), "APP_DIRECTORY": str(directory)}

    def start_module(self, *arguments):
        process = subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=os.environ | self.variables)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_worker(self, address, *options):
        return self.start_module("gravity", "worker", "benchmarks.temporal_app:team", "--temporal", address, *options)


@contextlib.contextmanager
def start_temporal(directory):
    """Yield a new Temporal server's address, and a function that runs a command of `.ci/temporal` on it."""

    def control_server(*command):
        process = subprocess.run(
            [ROOT / ".ci/temporal", *command, directory], check=True, stdout=subprocess.PIPE, text=True
        )
        return process.stdout.strip()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    try:
        yield control_server("start", str(port)), control_server
    finally:
        control_server("stop")


@contextlib.asynccontextmanager
async def create_schema(dsn):
    connection = await asyncpg.connect(dsn)
    schema = f"bench_{time.time_ns()}"
    await connection.execute(f"CREATE SCHEMA {schema}")
    try:
        yield f"{dsn}{'&' if '?' in dsn else '?'}search_path={schema}"
    finally:
        await connection.execute(f"DROP SCHEMA {schema} CASCADE")
        await connection.close()


if "APP_STORE" in os.environ:
    team = build_team_from_environment()

if __name__ == "__main__":
    team.run_sync("hold", sys.argv[1])
