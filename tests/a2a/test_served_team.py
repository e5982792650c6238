"""The official client against a served team."""

import subprocess
import sys
import threading
import uuid
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from a2a import types
from a2a.client import A2AClientError
from a2a.helpers import get_message_text, new_data_part
from a2a.utils import errors
from fastapi import FastAPI
from google.protobuf.json_format import MessageToDict
from pydantic import BaseModel

from gravity import Agent, Answer, Approve, Ask, ConfigError, Human, ModelError, SQLiteStore, Team, handoff
from gravity.a2a import RemoteAgent
from gravity.testing import FunctionModel, call
from gravity.web import App, Customer
from tests.a2a.servers import connect, get_answer, get_state
from tests.helpers import (
    call_transfer,
    gated_pay,
    get_pending_id,
    get_request,
    get_tool_results,
    lookup,
    make_agent,
    reject_forbidden,
)
from tests.web.conftest import authorize, run_server


def ask_address() -> Ask:
    """Ask for the address."""
    return Ask("Which address?")


def ask_count() -> Ask[int]:
    """Ask for the number of parcels."""
    return Ask("How many?")


async def test_two_workers_with_a_question_a_restart_and_a_cancellation(tmp_path):
    is_model_blocked = threading.Event()

    async def reply(request):
        last = request.messages[-1]
        if last["role"] == "tool":
            return f"Booked to {last['content']}."
        if last["content"].endswith("Wait."):
            is_model_blocked.set()
            await anyio.sleep_forever()
        return call("ask_address")

    @asynccontextmanager
    async def run_worker():
        courier = Agent("Courier", model=FunctionModel(reply), tools=[ask_address])
        async with SQLiteStore(tmp_path / "sessions.db") as store:
            with run_server(App(Team([courier], store=store), authorize=authorize, a2a=True)) as url:
                async with connect(url, "ann") as client:
                    yield client

    async with run_worker() as second:
        async with run_worker() as first:
            task = await first.send("Send parcel 7.")
            assert (get_state(task), task.context_id) == ("input_required", "ann")
            assert get_message_text(task.status.message) == "Which address?"
            assert await second.get(task) == task

        async with run_worker() as restarted:
            completed = await restarted.send("12 Quay Street", task_id=task.id)
            assert (completed.id, get_state(completed)) == (task.id, "completed")
            assert get_answer(completed) == "Booked to 12 Quay Street."

            blocked = await restarted.start("Wait.", context_id="ann")
            await anyio.to_thread.run_sync(is_model_blocked.wait)
            assert get_state(await second.get(blocked)) == "working"
            assert get_state(await second.cancel(blocked)) == "canceled"
            assert get_state(await restarted.get(blocked)) == "canceled"

        waiting = await second.send("Send parcel 8.")
        for ended in (completed, blocked):
            with pytest.raises(errors.TaskNotCancelableError):
                await second.cancel(ended)
            with pytest.raises(errors.UnsupportedOperationError):
                await second.send("More.", task_id=ended.id)
        assert await second.get(task) == completed
        assert get_state(await second.cancel(waiting)) == "canceled"


async def test_a_worker_finishes_the_task_of_one_that_was_stopped(tmp_path):
    is_model_blocked = threading.Event()

    async def block(request):
        is_model_blocked.set()
        await anyio.sleep_forever()

    async with SQLiteStore(tmp_path / "sessions.db") as store:
        app = App(Agent("Courier", model=FunctionModel(block), store=store), authorize=authorize, a2a=True)
        host = FastAPI(lifespan=lambda _: app.lifespan(grace=0))
        host.mount("/help/desk", app)
        with run_server(host) as url:
            async with connect(f"{url}/help/desk", "ann") as client:
                task = await client.start("Send it.", message_id="m")
                await anyio.to_thread.run_sync(is_model_blocked.wait)
        with run_server(App(make_agent("Courier", "Booked.", store=store), authorize=authorize, a2a=True)) as url:
            async with connect(url, "ann") as client:
                repeated = await client.send("Send it.", message_id="m")
    assert (repeated.id, get_answer(repeated)) == (task.id, "Booked.")


async def test_the_card_is_public_and_names_only_the_entry(serve):
    desk = make_agent("Desk", description="Answers questions.", tools=[lookup], handoffs=[make_agent("Private")])
    url = serve(desk, a2a={"version": "2.1"})
    async with httpx.AsyncClient(trust_env=False) as http:
        response = await http.get(f"{url}/.well-known/agent-card.json")
        assert (await http.get(f"{url}/a2a/.well-known/agent-card.json")).json() == response.json()
        assert (await http.post(f"{url}/a2a", json={})).status_code == 401
        assert (await http.get(f"{serve(desk, a2a=False)}/.well-known/agent-card.json")).status_code == 404
    card = response.json()
    assert (card["name"], card["description"], card["version"]) == ("Desk", "Answers questions.", "2.1")
    assert card["supportedInterfaces"] == [
        {"url": f"{url}/a2a", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    ]
    assert "Private" not in response.text and "lookup" not in response.text
    with pytest.raises(ConfigError, match="colour"):
        App(desk, authorize=authorize, a2a={"colour": "red"})


async def test_a_stream_has_the_answer_and_no_internal_work(serve):
    expert = make_agent("Expert", "private-answer")
    steps = [call("lookup", key="private-key"), call("consult"), "Booked."]
    url = serve(make_agent("Desk", *steps, tools=[lookup, expert.as_tool(name="consult")]))
    async with connect(url, "ann", streaming=True) as client:
        responses = await client.stream("Send it.")
        task = await client.get(responses[0].task)
    artifacts = [*responses[0].task.artifacts, *(each.artifact_update.artifact for each in responses[1:])]
    assert [part.text for artifact in artifacts for part in artifact.parts] == ["Booked."]
    assert "completed" in (get_state(responses[-1].status_update), get_state(responses[-1].task))
    assert [get_message_text(message) for message in task.history] == ["Send it.", "Booked."]
    assert "private" not in f"{responses}{task}"


@pytest.mark.parametrize("token", ["ann", "staff"])
async def test_a_caller_neither_sees_nor_decides_an_approval(serve, token):
    team = Team([make_agent("Desk", call("pay", amount=4321), "Paid.", tools=[gated_pay])])
    url = serve(team)
    async with connect(url, token) as client, connect(url, token, streaming=True) as subscriber:
        task = await client.send("Pay.", context_id="ann")
        assert get_state(task) == "working"
        assert "4321" not in str(task)
        with pytest.raises(errors.UnsupportedOperationError):
            await client.send([new_data_part({"approved": True})], task_id=task.id)
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel(task)
        with pytest.raises(errors.InvalidParamsError, match="waits for an answer"):
            await client.send("Yes.", context_id="ann")

        updates = subscriber.client.subscribe(types.SubscribeToTaskRequest(id=task.id))
        assert (await anext(updates)).task == task
        [request] = await team.store.pending()
        await team.resolve(request.id, Approve(by="manager"))
        artifact, status = [update async for update in updates]
    assert artifact.artifact_update.artifact.parts[0].text == "Paid."
    assert get_state(status.status_update) == "completed"


async def test_an_answer_returns_while_an_approval_of_the_same_reply_waits(serve):
    desk = make_agent("Desk", [call("pay", amount=5), call("ask_address")], tools=[gated_pay, ask_address])
    async with connect(serve(desk), "ann") as client:
        task = await client.send("Pay and send it.")
        assert get_message_text(task.status.message) == "Which address?"
        assert get_state(await client.send("12 Quay Street", task_id=task.id)) == "working"


async def test_a_question_in_a_parallel_branch(serve):
    courier = make_agent("Courier", call("ask_address"), "private-booking", tools=[ask_address])
    clerk = make_agent("Clerk", "private-invoice")
    handoffs = [handoff(courier, name="book", parallel=True), handoff(clerk, name="bill", parallel=True)]
    async with connect(
        serve(make_agent("Desk", [call("book"), call("bill")], "Done.", handoffs=handoffs)), "ann"
    ) as client:
        task = await client.send("Send it.")
        assert get_message_text(task.status.message) == "Which address?"
        task = await client.send("12 Quay Street", task_id=task.id)
    assert get_answer(task) == "Done."
    assert "private" not in str(task)


async def test_a_customer_decides_the_approvals_that_are_theirs(serve):
    desk = make_agent("Desk", call("pay", amount=5), "Paid.", tools=[gated_pay])
    url = serve(desk, authorize=lambda request: Customer("ann", approves="pay"))
    async with connect(url, "ann") as client:
        task = await client.send("Pay.")
        assert MessageToDict(task.status.message.parts[1].data) == {"tool": "pay", "args": {"amount": 5}}
        for invalid in ("yes", [new_data_part({"approved": True, "editedArgs": {"amount": 9}})]):
            with pytest.raises(errors.InvalidParamsError):
                await client.send(invalid, task_id=task.id)
        assert get_answer(await client.send([new_data_part({"approved": True})], task_id=task.id)) == "Paid."


async def test_a_task_is_private_to_the_owner_of_its_context(serve):
    team = Team([make_agent("Desk", call("ask_address"), call("ask_address"), tools=[ask_address])])
    url = serve(team)
    async with connect(url, "ann") as ann, connect(url, "bob") as bob:
        task = await ann.send("Send it.")
        for attempt in (bob.get(task), bob.cancel(task), bob.send("Mine.", task_id=task.id)):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
        with pytest.raises(A2AClientError, match="403"):
            await bob.send("Hello.", context_id="ann")
        with pytest.raises(A2AClientError, match="403"):
            await bob.client.list_tasks(types.ListTasksRequest(context_id="ann"))
        assert await ann.get(task) == task

        await team.store.session("ann").delete()
        await ann.send("Send it.")
        for task_id in (task.id, "unknown", "1.1._w"):
            with pytest.raises(errors.TaskNotFoundError):
                await ann.get(types.Task(id=task_id))


async def test_a_repeated_message_or_answer_takes_effect_once(serve):
    desk = make_agent("Desk", call("ask_address"), call("ask_count"), "Booked.", tools=[ask_address, ask_count])
    url = serve(
        desk, authorize=lambda request: Customer(lambda id: id.startswith("ann:"), name="ann"), sweep_every=None
    )
    message_id = str(uuid.uuid4())
    async with connect(url, "ann") as client:
        task = await client.send("Send it.", message_id=message_id)
        assert await client.send("Send it.", message_id=message_id) == task
        with pytest.raises(errors.InvalidParamsError, match="different message"):
            await client.send("Other text.", message_id=message_id)
        for _ in range(2):
            task = await client.send("12", task_id=task.id, message_id="answer")
            assert task.status.message.parts[0].text == "How many?"
        with pytest.raises(errors.InvalidParamsError, match="does not fit"):
            await client.send("many", task_id=task.id)
        assert get_answer(await client.send([new_data_part(3)], task_id=task.id)) == "Booked."
    assert get_tool_results(desk) == ["12", "3"]


async def test_failed_and_rejected_tasks_do_not_show_the_cause(serve):
    url = serve(make_agent("Desk", ModelError("private-cause"), "Booked.", guards=[reject_forbidden]))
    async with connect(url, "ann") as client:
        failed = await client.send("Send it.")
        rejected = await client.send("forbidden")
        completed = await client.send("Try again.")
        assert [get_state(task) for task in (failed, rejected, completed)] == ["failed", "rejected", "completed"]
        assert "private" not in str(failed)
        assert await client.get(failed) == failed

        first_page = await client.client.list_tasks(types.ListTasksRequest(page_size=2))
        last_page = await client.client.list_tasks(types.ListTasksRequest(page_token=first_page.next_page_token))
    assert [task.id for task in (*first_page.tasks, *last_page.tasks)] == [completed.id, rejected.id, failed.id]
    assert (first_page.total_size, last_page.next_page_token) == (3, "")


async def test_a_person_converses_within_the_task(serve):
    team = Team([make_agent("Desk", call_transfer("Staff"), "Goodbye.", handoffs=[Human("Staff")])])
    async with connect(serve(team), "ann") as client:
        task = await client.send("A person, please.")
        assert get_state(task) == "working"
        await team.say("ann", "Which order?", by="Dana")
        task = await client.get(task)
        assert (get_state(task), get_message_text(task.status.message)) == ("input_required", "Which order?")
        assert get_state(await client.send("Order 7.", task_id=task.id)) == "working"
        await team.transfer("ann", "Desk", by="Dana")
        assert get_answer(await client.get(task)) == "Goodbye."


@pytest.mark.parametrize(("on_pending", "expected"), [("cancel", "canceled"), ("keep", "input_required")])
async def test_a_later_task_and_an_open_question(serve, on_pending, expected):
    desk = make_agent("Desk", call("ask_address"), "At nine.", "Booked.", tools=[ask_address])
    async with connect(serve(desk, on_pending=on_pending), "ann") as client:
        task = await client.send("Send it.")
        assert get_answer(await client.send("When do you open?")) == "At nine."
        assert get_state(await client.get(task)) == expected
        if on_pending == "keep":
            assert get_answer(await client.send("12 Quay Street", task_id=task.id)) == "Booked."


async def test_a_rewind_cancels_an_open_task_and_frees_its_message_id(serve):
    team = Team([make_agent("Desk", call("ask_address"), "At nine.", tools=[ask_address])])
    async with connect(serve(team), "ann") as client:
        task = await client.send("Send it.", message_id="m")
        session = team.store.session("ann")
        await session.rewind(next(event.seq for event in await session.events() if event.type == "user_message"))
        assert get_state(await client.get(task)) == "canceled"
        assert get_answer(await client.send("When do you open?", message_id="m")) == "At nine."


class Label(BaseModel):
    number: int


async def test_files_reach_the_model_and_typed_output_is_data(serve):
    desk = make_agent("Desk", '{"number": 7}', f'{{"number": {2**60 + 1}}}', output=Label)
    async with connect(serve(desk), "ann") as client:
        task = await client.send([types.Part(text="Read it."), types.Part(raw=b"\0\1\2", media_type="image/png")])
        assert get_request(desk).messages[-1]["content"][1]["image_url"] == {"url": "data:image/png;base64,AAEC"}
        assert MessageToDict(task.artifacts[0].parts[0].data) == {"number": 7}
        assert get_answer(await client.send("And the next?")) == f'{{"number": {2**60 + 1}}}'


async def test_bad_messages_store_nothing_and_no_url_is_fetched(serve, start_remote):
    other = start_remote()
    team = Team([make_agent("Desk")])
    url = serve(team, max_body=10_000)
    push_config = types.TaskPushNotificationConfig(url=other.url)
    with_push = types.SendMessageConfiguration(task_push_notification_config=push_config)
    async with connect(url, "ann") as client:
        cases = [
            ([types.Part(url=other.url, media_type="image/png")], {}, errors.ContentTypeNotSupportedError),
            ([types.Part(raw=b"PK", media_type="application/zip")], {}, errors.ContentTypeNotSupportedError),
            ("Hello.", {"configuration": with_push}, errors.PushNotificationNotSupportedError),
            ([], {}, errors.InvalidParamsError),
            (" ", {}, errors.InvalidParamsError),
            ("Hello.", {"message_id": ""}, errors.InvalidParamsError),
            ("Hello.", {"message_id": "gravity-1"}, errors.InvalidParamsError),
            ("x" * 10_000, {}, errors.InvalidRequestError),
        ]
        for content, fields, expected in cases:
            with pytest.raises(expected):
                await client.send(content, **fields)
    async with httpx.AsyncClient(headers={"authorization": "Bearer ann"}, trust_env=False) as http:
        for body in (b"{", b"\xff", b""):
            assert (await http.post(f"{url}/a2a", content=body)).json()["error"]["code"] == -32700
    assert await team.store.sessions() == []
    assert other.headers == []


async def test_a_remote_agent_asks_again_if_a_served_team_refuses_the_answer(serve):
    courier = make_agent("Courier", call("ask_count"), "Booked.", tools=[ask_count])
    team = Team([RemoteAgent("Courier", serve(courier), headers={"Authorization": "Bearer staff"})])
    result = await team.run("Send them.")
    result = await team.resolve(get_pending_id(result), Answer("many"))
    assert result.pending[0].message.startswith("The answer does not fit the question, which is still open.\nHow many?")
    assert (await team.resolve(get_pending_id(result), Answer(3))).output == "Booked."
    assert get_tool_results(courier) == ["3"]


async def test_the_command_line_serves_a2a(tmp_path):
    (tmp_path / "app.py").write_text(
        "from gravity import Agent\n"
        "from gravity.testing import ScriptedModel\n"
        "desk = Agent('Desk', model=ScriptedModel(['Hello.']))\n"
    )
    command = [sys.executable, "-m", "gravity", "serve", "app.py:desk", "--a2a", "--port", "0", "--token", "t"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line.split()[1] for line in process.stdout if line.startswith("A2A:"))
            async with connect(url, "t") as client:
                assert get_answer(await client.send("Hi.")) == "Hello."
        finally:
            process.kill()


def test_the_web_server_needs_the_extra_only_for_a2a():
    code = (
        "import sys; sys.modules['a2a'] = None; from gravity import Agent; from gravity.web import App; "
        "desk = Agent('Desk', model='openai/x'); App(desk, authorize=print); print('served'); "
        "App(desk, authorize=print, a2a=True)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "served\n"
    assert 'pip install "gravity-handoff[a2a]"' in process.stderr
