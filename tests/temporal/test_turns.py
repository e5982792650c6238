"""Turns on a real server, with the worker in this process."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pydantic import BaseModel
from temporalio.client import Client, WorkflowFailureError, WorkflowHistory
from temporalio.common import RetryPolicy
from temporalio.worker import Replayer

from gravity import (
    Agent,
    AlreadyResolvedError,
    Answer,
    Approve,
    Ask,
    ConfigError,
    GuardError,
    HandoffCycleError,
    InvalidAnswerError,
    LimitError,
    Limits,
    ModelError,
    SessionBusyError,
    SessionWaitingError,
    SQLiteStore,
    StoreError,
    Team,
    UnknownAgentError,
)
from gravity.temporal import SessionWorkflow, TemporalError, TemporalTeam, WorkerParts
from gravity.testing import ScriptedModel, call
from tests.helpers import make_agent, raise_error
from tests.temporal.conftest import echo_upper, make_gated_tool, run_worker, wait_for_event

pytestmark = pytest.mark.timeout(90)
both_stores = pytest.mark.parametrize("backend", ["sqlite", "postgres"])
RECORDED_HISTORIES = Path(__file__).parent.parent / "data/temporal_histories.json"


async def fetch_histories(team, session, run_id=None):
    """Those of the latest chain of runs, oldest first."""
    history = await team.client.get_workflow_handle(team.workflow_id(session), run_id=run_id).fetch_history()
    previous_run_id = history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return [*(await fetch_histories(team, session, previous_run_id) if previous_run_id else []), history]


async def dump_histories(team, session):
    return b"".join(
        event.SerializeToString() for history in await fetch_histories(team, session) for event in history.events
    )


@both_stores
async def test_a_handoff_an_approval_and_a_typed_answer(connect_team):
    class Receipt(BaseModel):
        total: int

    paid = []
    billing = Agent(
        "Billing", model=ScriptedModel([call("pay"), '{"total": 5}']), tools=[make_gated_tool(paid)], output=Receipt
    )
    team = await connect_team([call("transfer_to_billing")], handoffs=[billing])
    async with run_worker(team):
        paused = await team.run("Pay")
        assert (paused.status, paused.last_agent, paid) == ("waiting", billing, [])
        assert await team.store.pending() == paused.pending
        with pytest.raises(SessionWaitingError):
            await team.run("Hello?", paused.session)
        with pytest.raises(InvalidAnswerError):
            await team.resolve(paused.pending[0].id, Answer("yes"))
        with pytest.raises(InvalidAnswerError):
            await team.resolve("nothing", Approve())
        done = await team.resolve(paused.pending[0].id, Approve())
        assert (done.output, done.path, paid) == (Receipt(total=5), ["Desk", "Billing"], [1])
        assert (await team.resume(done.session)).output == done.output
        assert (await team.resume("never used")).status == (await team.team.resume("never used")).status
    assert await team.store.sessions() == [done.session.id]


@both_stores
async def test_each_of_many_messages_to_one_session_gets_its_own_answer(connect_team, open_store):
    team = await connect_team(echo_upper)
    second_team = TemporalTeam(Team(team.team.agents, store=open_store()), team.client, task_queue=team.task_queue)
    async with run_worker(team):
        results = await asyncio.gather(*((team, second_team)[n % 2].run(f"m{n}", "s") for n in range(6)))
    assert [result.output for result in results] == [f"M{n}" for n in range(6)]


async def test_an_answer_gets_its_own_turns_result_though_a_message_follows(connect_team):
    team = await connect_team([call("pay"), "Paid", "Next"], tools=[make_gated_tool([])])
    async with run_worker(team):
        paused = await team.run("Pay", "s")
        resolve_task = asyncio.create_task(team.resolve(paused.pending[0].id, Approve()))
        await wait_for_event(paused.session, "request_resolved")
        assert (await team.run("More", "s")).output == "Next"
        assert (await resolve_task).output == "Paid"


async def test_submit_needs_no_worker_and_a_repeat_makes_no_second_turn(connect_team):
    team = await connect_team(["Hello"])
    submitted = await team.submit("Hi", "s", message_id="m")
    assert submitted.status == (await team.submit("Hi", "s", message_id="m")).status == "waiting"
    with pytest.raises(SessionBusyError, match="Nothing was stored"):
        await team.run("Another", "s", limits=Limits(wait=0.1))
    async with run_worker(team):
        assert (await wait_for_event(submitted.session, "run_completed")).output == "Hello"
    assert (await team.run("Hi", "s", message_id="m")).output == "Hello"
    assert len(await submitted.session.messages()) == 2


@both_stores
@pytest.mark.parametrize("session", ["ada@example.com\0\ud800", "ada" * 1_000_000], ids=["odd", "huge"])
async def test_any_text_is_a_session_id_and_no_text_reaches_temporal(connect_team, session):
    team = await connect_team(echo_upper)
    async with run_worker(team):
        assert (await team.run("private", session, message_id="private")).output == "PRIVATE"
    history = (await dump_histories(team, session)).lower()
    assert b"gravity.resume" in history
    assert not any(word in history for word in (b"private", b"ada@", b"adaada"))


async def test_history_does_not_grow_with_the_session(connect_team):
    team = await connect_team(lambda request: call("pay"), tools=[make_gated_tool([], expires_in=3600)])
    async with run_worker(team):
        result = await team.run("Pay", "s")
        for _ in range(21):
            result = await team.resolve(result.pending[0].id, Approve())
    runs = await fetch_histories(team, "s")
    assert len(runs) == 3
    assert max(len(run.events) for run in runs) < 200
    for run in runs:
        await Replayer(workflows=[SessionWorkflow]).replay_workflow(run)


async def test_a_loop_error_is_the_one_that_team_raises(connect_team):
    back = Agent("Back", model=ScriptedModel([call("transfer_to_desk")] * 2), handoffs=["Desk"])
    team = await connect_team(lambda request: call("transfer_to_back"), handoffs=[back])
    with pytest.raises(HandoffCycleError) as local:
        await team.team.run("Hi")
    async with run_worker(team):
        with pytest.raises(HandoffCycleError) as error:
            await team.run("Hi", "s", message_id="m")
        assert (str(error.value), error.value.path) == (str(local.value), local.value.path)
        assert (await team.run("Hi", "s", message_id="m")).error == ("HandoffCycleError", str(local.value))
        with pytest.raises(LimitError):
            await team.run("Hi", limits=Limits(max_turns=0))


class RefusalError(GuardError):
    pass


@pytest.mark.parametrize(
    ("raised", "expected"),
    [(GuardError, GuardError), (RefusalError, GuardError), (ConfigError, ConfigError), (KeyError, TemporalError)],
)
@pytest.mark.parametrize("hook", ["guard", "deps"])
async def test_an_error_reaches_the_caller_once_and_its_text_stays_out_of_history(connect_team, raised, expected, hook):
    calls = []

    def raise_secret(_):
        calls.append(1)
        raise raised("hunter2")

    team = await connect_team(
        echo_upper, **({"guards": [raise_secret]} if hook == "guard" else {"team": {"deps": raise_secret}})
    )
    async with run_worker(team):
        with pytest.raises(expected):
            await team.run("Hi", "s")
    assert calls == [1]
    assert b"hunter2" not in await dump_histories(team, "s")


async def test_a_caller_gets_a_retryable_model_error_after_three_attempts(connect_team):
    model_error = ModelError("hunter2", status=503, retryable=True, retry_after=0.01)
    team = await connect_team([model_error, "One", model_error, model_error, model_error, "Two"])
    async with run_worker(team):
        assert (await team.run("Hi", "s")).output == "One"
        assert b"hunter2" not in await dump_histories(team, "s")
        with pytest.raises(ModelError, match="hunter2") as error:
            await team.run("Again", "s")
        assert (error.value.status, error.value.retryable) == (503, True)
        assert (await team.resume("s")).output == "Two"


async def test_submitted_work_is_retried_until_the_model_recovers(connect_team):
    model_error = ModelError("Overloaded.", status=429, retryable=True)
    team = await connect_team([model_error] * 3 + ["Here."])
    async with run_worker(team):
        submitted = await team.submit("Hi", "s")
        assert (await wait_for_event(submitted.session, "run_completed")).output == "Here."


async def test_submitted_work_that_cannot_succeed_is_listed_as_failed_and_can_be_resumed(connect_team):
    team = await connect_team([ModelError("No such model."), "Here."])
    async with run_worker(team):
        submitted = await team.submit("Hi", "s")
        await wait_for_event(submitted.session, "run_failed")
        assert await team.store.sessions(status="failed") == ["s"]
        assert (await team.resume("s")).output == "Here."


async def test_a_message_joins_a_turn_that_awaits_a_retry(connect_team):
    team = await connect_team([ModelError("Overloaded.", retryable=True, retry_after=600), "Both."])
    async with run_worker(team):
        submitted = await team.submit("One", "s")
        await wait_for_event(submitted.session, "run_failed")
        assert (await team.run("Two", "s")).output == "Both."


async def test_limits_apply_with_an_answer(connect_team):
    team = await connect_team([call("pay"), "Paid"], tools=[make_gated_tool([])])
    async with run_worker(team):
        paused = await team.run("Pay", "s")
        with pytest.raises(LimitError):
            await team.resolve(paused.pending[0].id, Approve(), limits=Limits(max_turns=1))


async def test_work_whose_workflow_failed_is_adopted_again(connect_team, open_store, monkeypatch):
    team = await connect_team(echo_upper, team={"store": open_store(lease=1)})
    await team.submit("Hi", "s")
    with monkeypatch.context() as patch:
        patch.setattr("gravity.temporal._workflow._RETRY_POLICY", RetryPolicy(maximum_attempts=1))
        patch.setattr(team.store, "locate", raise_error)
        async with run_worker(team):
            with pytest.raises(WorkflowFailureError):
                await team.client.get_workflow_handle(team.workflow_id("s")).result()
    async with run_worker(team, adopt=True):
        assert (await wait_for_event(team.store.session("s"), "run_completed")).output == "HI"


async def test_a_transient_store_error_is_retried(connect_team, monkeypatch):
    team = await connect_team(echo_upper)
    errors = [StoreError("hunter2")]
    locate = team.store.locate

    async def fail_once(name):
        if errors:
            raise errors.pop()
        return await locate(name)

    monkeypatch.setattr(team.store, "locate", fail_once)
    async with run_worker(team):
        assert (await team.run("Hi", "s")).output == "HI"
    assert not errors
    assert b"hunter2" not in await dump_histories(team, "s")


async def test_a_deadline_that_passes_without_a_worker_takes_effect_when_one_returns(connect_team):
    paid = []
    team = await connect_team([call("pay"), "Too late"], tools=[make_gated_tool(paid, expires_in=2)])
    async with run_worker(team):
        paused = await team.run("Pay", "s")
    await asyncio.sleep(paused.pending[0].expires_at - time.time() + 0.1)
    assert await paused.session.pending()
    async with run_worker(team):
        assert (await wait_for_event(paused.session, "run_completed")).output == "Too late"
    assert (await wait_for_event(paused.session, "request_resolved")).outcome == "expired"
    assert not paid


async def test_a_waiting_session_holds_no_worker(connect_team):
    team = await connect_team(lambda request: call("pay"), tools=[make_gated_tool([], expires_in=3600)])
    async with run_worker(team, max_concurrent_activities=1):
        results = await asyncio.gather(*(team.run("Pay") for _ in range(3)))
    assert [len(result.pending) for result in results] == [1, 1, 1]


async def test_a_caller_that_died_before_the_signal_loses_nothing_once_it_retries(connect_team):
    paid = []
    team = await connect_team([call("pay"), "Paid"], tools=[make_gated_tool(paid)])
    async with run_worker(team):
        paused = await team.run("Pay", "s")
        await team.team.submit(session="s", answers={paused.pending[0].id: Approve()})
        with pytest.raises(AlreadyResolvedError):
            await team.resolve(paused.pending[0].id, Approve())
        assert (await wait_for_event(paused.session, "run_completed")).output == "Paid"
    assert paid == [1]


async def test_an_answer_through_plain_team_is_not_undone_by_the_timer(connect_team):
    paid = []
    team = await connect_team([call("pay"), "Paid"], tools=[make_gated_tool(paid, expires_in=2)])
    async with run_worker(team):
        paused = await team.run("Pay", "s")
        await team.team.resolve(paused.pending[0].id, Approve())
        events = await paused.session.events()
        await team.client.get_workflow_handle(team.workflow_id("s")).result()
    assert (await paused.session.events(), paid) == (events, [1])


async def test_work_without_a_signal_is_adopted(connect_team, open_store):
    def ask() -> Ask:
        return Ask("Where to?", expires_in=0.5)

    steps = {"Pay": call("pay"), "paid": call("ask")}
    team = await connect_team(
        lambda request: steps.get(request.messages[-1]["content"], "Done"),
        tools=[make_gated_tool([]), ask],
        team={"store": open_store(lease=1)},
    )
    async with run_worker(team, adopt=True):
        unsignaled = await team.team.submit("Hi")
        paused = await team.run("Pay", "s")
        assert (await team.team.resolve(paused.pending[0].id, Approve())).pending[0].kind == "ask"
        for session in (paused.session, unsignaled.session):
            assert (await wait_for_event(session, "run_completed")).output == "Done"


async def test_a_terminated_workflow_ends_the_wait_and_resume_continues(connect_team):
    team = await connect_team(echo_upper)
    await team.submit("Hi", "s")
    handle = team.client.get_workflow_handle(team.workflow_id("s"))
    waiting = asyncio.create_task(team.resume("s"))
    signal_count = 0
    async for event in handle.fetch_history_events(wait_new_event=True):
        signal_count += event.HasField("workflow_execution_signaled_event_attributes")
        if signal_count == 2:
            break
    await handle.terminate()
    with pytest.raises(TemporalError, match="terminated"):
        await waiting
    async with run_worker(team):
        assert (await team.resume("s")).output == "HI"


async def test_teams_do_not_take_each_others_work(address, tmp_path):
    client = await Client.connect(address)
    async with SQLiteStore(tmp_path / "a.db") as a, SQLiteStore(tmp_path / "b.db") as b:
        configurations = [("Desk", a, "s"), ("Desk", b, "s"), ("Other", a, "t")]
        teams = [
            await TemporalTeam.connect(Team([Agent(name, model=ScriptedModel([f"{n}"]))], store=store), client)
            for n, (name, store, _) in enumerate(configurations)
        ]
        assert len({team.task_queue for team in teams}) == 3
        async with run_worker(teams[0]), run_worker(teams[1]), run_worker(teams[2]):
            results = await asyncio.gather(
                *(team.run("Hi", configuration[2]) for team, configuration in zip(teams, configurations, strict=True))
            )
    assert [result.output for result in results] == ["0", "1", "2"]


async def test_a_worker_on_another_database_is_an_error(connect_team, tmp_path):
    team = await connect_team(echo_upper)
    async with SQLiteStore(tmp_path / "other.db") as second_team:
        other_team = TemporalTeam(Team(team.team.agents, store=second_team), team.client, task_queue=team.task_queue)
        async with run_worker(other_team):
            with pytest.raises(ConfigError, match="another database"):
                await team.run("Hi")


async def test_a_worker_without_the_sessions_agent_is_an_error(connect_team):
    team = await connect_team(echo_upper)
    other_team = TemporalTeam(Team([make_agent("Other")], store=team.store), team.client, task_queue=team.task_queue)
    async with run_worker(other_team):
        with pytest.raises(UnknownAgentError):
            await team.run("Hi", "s")
    async with run_worker(team):
        assert (await team.resume("s")).output == "HI"


async def test_bad_input_is_refused(connect_team, address):
    team = await connect_team(echo_upper)
    in_memory = Team(team.team.agents)
    with pytest.raises(ConfigError, match="in-memory"):
        await TemporalTeam.connect(in_memory, address)
    with pytest.raises(ConfigError, match="in-memory"):
        WorkerParts(in_memory)
    with pytest.raises(ConfigError, match="no namespace"):
        await TemporalTeam.connect(team.team, address, namespace="absent")
    with pytest.raises(ConfigError, match="host:port"):
        await TemporalTeam.connect(team.team, f"http://{address}")
    with pytest.raises(ConfigError, match="deps="):
        await team.run("Hi", deps=object())
    with pytest.raises(ConfigError, match="session"):
        await team.run("Hi", "")
    with pytest.raises(ConfigError, match="another store"):
        await team.run("Hi", in_memory.store.session())
    assert await team.store.sessions() == []


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "silent"])
async def test_an_unreachable_server_is_a_clear_error_and_a_retry_makes_no_second_turn(connect_team, listens):
    team = await connect_team(["Hello"])
    with socket.socket() as unresponsive:
        unresponsive.bind(("127.0.0.1", 0))
        if listens:
            unresponsive.listen()
        address = f"127.0.0.1:{unresponsive.getsockname()[1]}"
        unreachable_team = TemporalTeam(team.team, await Client.connect(address, lazy=True), task_queue=team.task_queue)
        calls = TemporalTeam.connect(team.team, address), unreachable_team.run("Hi", "s", message_id="m")
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, TemporalError)
            assert address in str(error)
    async with run_worker(team):
        assert (await team.run("Hi", "s", message_id="m")).output == "Hello"
    assert len(await team.store.session("s").messages()) == 2


def test_without_the_extra_the_import_says_what_to_install():
    code = "import sys; sys.modules['temporalio'] = None; import gravity.temporal"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install "gravity-handoff[temporal]"' in error


async def test_current_histories_replay(connect_team, address):
    """With GRAVITY_RECORD=1 it also adds them to the recorded ones: a signal, a cancelled timer and one that fires."""

    def refuse(ctx, answer):
        raise GuardError

    def ask() -> Ask:
        return Ask("Where to?", expires_in=1)

    team = await connect_team(
        [call("pay"), call("ask"), "No"], tools=[make_gated_tool([], expires_in=60), ask], answer_guards=[refuse]
    )
    team = TemporalTeam(team.team, await Client.connect(address, identity="test"), task_queue=team.task_queue)
    async with run_worker(team, build_id="test"):
        paused = await team.run("Pay", "s")
        await team.resolve(paused.pending[0].id, Approve())
        await wait_for_event(paused.session, "run_failed")
        with contextlib.suppress(WorkflowFailureError):
            await team.client.get_workflow_handle(team.workflow_id("s")).result()
        runs = await fetch_histories(team, "s")
        await team.submit(session="s")
        await team.client.get_workflow_handle(team.workflow_id("s")).result()
        runs += await fetch_histories(team, "s")
    for run in runs:
        await Replayer(workflows=[SessionWorkflow]).replay_workflow(run)
    if os.environ.get("GRAVITY_RECORD"):
        added = [
            re.sub(r'"stackTrace": "(\\.|[^"\\])*"', '"stackTrace": ""', json.dumps(r.to_json_dict())) for r in runs
        ]
        earlier = json.loads(RECORDED_HISTORIES.read_text()) if RECORDED_HISTORIES.exists() else []
        RECORDED_HISTORIES.write_text(
            "[\n" + ",\n".join(map(json.dumps, earlier + list(map(json.loads, added)))) + "\n]\n"
        )


async def test_the_recorded_histories_replay():
    recorded = RECORDED_HISTORIES.read_text()
    for event_type in ("TIMER_FIRED", "TIMER_CANCELED", "EXECUTION_FAILED", "EXECUTION_COMPLETED"):
        assert event_type in recorded
    for history in json.loads(recorded):
        await Replayer(workflows=[SessionWorkflow]).replay_workflow(WorkflowHistory.from_json("recorded", history))
