import asyncio
import contextlib
import os

import pytest
from temporalio.worker import Worker

from gravity import Agent, Team, tool
from gravity.temporal import TemporalTeam, WorkerParts
from gravity.testing import FunctionModel, ScriptedModel


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def address(service):
    return service("GRAVITY_TEST_TEMPORAL")


@pytest.fixture
def connect_team(address, store):
    """`await connect_team(script or function, **agent options)` is a team of one agent, on a task queue of its own."""

    async def connect(steps, team=None, **options):
        model = FunctionModel(steps) if callable(steps) else ScriptedModel(steps)
        team = Team([Agent("Desk", model=model, **options)], **{"store": store, **(team or {})})
        return await TemporalTeam.connect(team, address, task_queue=f"test-{os.urandom(8).hex()}")

    return connect


@contextlib.asynccontextmanager
async def run_worker(connect_team, adopt=False, **options):
    """A worker of the user's own, with Gravity's parts."""
    parts = WorkerParts(connect_team.team, task_queue=connect_team.task_queue)
    arguments = {"task_queue": parts.task_queue, "workflows": parts.workflows, "activities": parts.activities}
    worker = Worker(connect_team.client, **arguments, **parts.options, **options)
    worker_task = asyncio.create_task(worker.run())
    try:
        async with parts.adopting(connect_team.client) if adopt else contextlib.nullcontext():
            yield
    finally:
        with contextlib.suppress(TimeoutError):  # the SDK's shutdown can hang with nothing left to do
            await asyncio.wait_for(worker.shutdown(), 10)
        worker_task.cancel()
        await asyncio.wait([worker_task])
    assert parts.turns == 0


def make_gated_tool(paid, **options):
    @tool(needs_approval=True, **options)
    async def pay() -> str:
        paid.append(1)
        return "paid"

    return pay


async def echo_upper(request):
    await asyncio.sleep(0.02)
    return request.messages[-1]["content"].upper()


async def wait_for_event(session, event_type):
    async with asyncio.timeout(30):
        async for event in session.follow():
            if event.type == event_type:
                return event
