"""A turn that a shutdown interrupts is answered by the next worker, with no help from its client."""

import asyncio
import signal
import subprocess
import sys

import httpx
import pytest

from gravity import Agent, Human, MemoryStore, Team
from gravity.testing import FunctionModel, ScriptedModel
from gravity.web import App
from tests.web.conftest import authorize, get_text, make_run_body, parse_events


def make_team(store, model):
    return Team([Agent("A", model=model), Human("Staff")], store=store)


def make_client(app):
    headers = {"authorization": "Bearer staff"}
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1", headers=headers)


async def start_blocked_turn(store, trigger):
    """An app whose model never answers, and the request, if any, that waits for it."""
    model_called = asyncio.Event()

    async def block_forever(request):
        model_called.set()
        await asyncio.Event().wait()

    async def post(path, data):
        async with make_client(app) as client:
            return await client.post(path, json=data)

    team = make_team(store, FunctionModel(block_forever))
    app = App(team, authorize=authorize, sweep_every=60 if trigger == "sweep" else None)
    if trigger != "message":
        await team.submit("Hi", "a")
    if trigger == "transfer":
        await team.transfer("a", "Staff", by="staff")
    path, data = {
        "message": ("agui", make_run_body("a", "Hi")),
        "transfer": ("api/transfer", {"session": "a", "target": "A"}),
        "sweep": ("api/team", {}),
    }[trigger]
    request = asyncio.create_task(post(path, data))
    await model_called.wait()
    return app, request


async def follow_on_next_worker(store):
    app = App(make_team(store, ScriptedModel(["Here."])), authorize=authorize)
    async with asyncio.timeout(30), app.lifespan(), make_client(app) as client:
        events = list(parse_events((await client.get("agui?threadId=a")).text.split("\n")))
    return get_text(events), events[-1]["type"]


@pytest.mark.parametrize("trigger", ["message", "transfer", "sweep"])
@pytest.mark.parametrize("has_lifespan", [True, False])
def test_an_interrupted_turn_is_left_to_the_next_worker(trigger, has_lifespan):
    store = MemoryStore()

    async def run_first_worker():
        app, request = await start_blocked_turn(store, trigger)
        if has_lifespan:
            await app.aclose(grace=0)
            response = await request
            assert response.status_code == (503 if trigger == "transfer" else 200)
            assert ('"code": "interrupted"' in response.text) == (trigger == "message")

    asyncio.run(run_first_worker())
    assert [info.status for info in asyncio.run(store.sessions())] == ["ready"]
    assert asyncio.run(follow_on_next_worker(store)) == ("HiHere.", "RUN_FINISHED")


SERVER = """
import asyncio, sys
from gravity import Agent
from gravity.testing import FunctionModel
from gravity.web import serve

async def reply(request):
    await asyncio.to_thread(sys.stdin.readline)
    return "Here."

serve(Agent("A", model=FunctionModel(reply)), port=0, token="t")
"""


def test_sigterm_lets_a_turn_finish():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as process:
        try:
            url = process.stdout.readline().decode().split()[1].partition("#")[0]
            with (
                httpx.Client(base_url=url, headers={"authorization": "Bearer t"}, trust_env=False, timeout=60) as http,
                http.stream("POST", "agui", json=make_run_body("a", "Hi")) as turn,
                http.stream("GET", "agui?threadId=b&wait=1") as follower,
            ):
                process.send_signal(signal.SIGTERM)
                follower.read()  # it ends as the shutdown begins
                process.stdin.write(b"\n")
                process.stdin.flush()
                assert list(parse_events(turn.iter_lines()))[-1]["result"] == "Here."
            assert process.communicate()[1] == b""
        finally:
            process.kill()
