"""The engine under threads, event loops and subprocesses."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio

from gravity import Agent, MemoryStore, Team
from gravity.testing import FunctionModel, ScriptedModel, call


async def echo(request):
    await anyio.lowlevel.checkpoint()
    return f"You said {request.messages[-1]['content']}"


def test_run_sync_from_several_threads_on_one_session():
    agent = Agent("A", model=FunctionModel(echo), store=MemoryStore())
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda n: agent.run_sync(str(n), "s").output, range(40)))
    assert outputs == [f"You said {n}" for n in range(40)]
    assert len(anyio.run(agent.store.session("s").messages)) == 80


async def test_run_sync_inside_running_loop_and_inside_tool():
    inner = Agent("Inner", model=FunctionModel(echo))

    def consult():
        return inner.run_sync("deep").output

    model = ScriptedModel([call("consult"), "Done."])
    assert Agent("Outer", model=model, tools=[consult]).run_sync("Go").output == "Done."
    assert model.requests[1].messages[-1]["content"] == "You said deep"


async def test_sessions_sharing_an_agent_are_isolated():
    team = Team([Agent("A", model=FunctionModel(echo))])
    outputs = {}

    async def send_message(n):
        outputs[n] = (await team.run(str(n), str(n % 7))).output

    async with anyio.create_task_group() as group:
        for n in range(50):
            group.start_soon(send_message, n)
    assert outputs == {n: f"You said {n}" for n in range(50)}


def test_construction_imports_no_client_and_hung_tool_does_not_block_exit():
    program = """
import sys, threading, gravity
from gravity.testing import ScriptedModel, call
gravity.Team([gravity.Agent("A", model="openai/gpt-6.1-terra", handoffs=["B"]),
              gravity.Agent("B", model=gravity.OpenAICompatible("m", base_url="http://127.0.0.1:1/v1"))])
print([name for name in ("litellm", "aiohttp", "httpx", "openai", "asyncpg") if name in sys.modules])
hang = gravity.tool(lambda: threading.Event().wait(), name="hang", timeout=0.01)
print(gravity.Agent("C", model=ScriptedModel([call("hang"), "Done."]), tools=[hang]).run_sync("Go").output)
"""
    process = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True, timeout=60)
    assert (process.stdout, process.stderr) == ("[]\nDone.\n", "")
