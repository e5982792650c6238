"""Events, listeners, streams and usage."""

import dataclasses
import json
import logging

import anyio
import pyee
import pytest

from gravity import Agent, ConfigError, Emitter, Handoff, MemoryStore, ModelError, Reply, SessionBusyError, Team
from gravity.testing import FunctionModel, ScriptedModel, call, record
from tests.helpers import make_agent
from tests.rules import check_request, check_runs


async def fetch():
    return "private result"


def make_agents(events=None, tokens=None):
    store = MemoryStore()
    first = ScriptedModel([Reply(calls=[call("fetch")], usage=tokens), call("transfer_to_b")], name="cheap")
    second = ScriptedModel([Reply("Private answer.", usage=tokens), "More."], name="costly")
    a = Agent("A", model=first, tools=[fetch], handoffs=[Handoff("B")], store=store, events=events)
    return a, Agent("B", model=second, store=store, events=events)


async def test_run_stream_and_manual_loop_store_identical_events():
    plain = await Team(make_agents()).run("Go", "s")
    async with Team(make_agents()).stream("Go", "s") as run:
        streamed = [event async for event in run]
    a, b = make_agents()
    await a.run("Go", "s")
    manual = await b.resume("s")
    journals = [
        [event.to_dict() | {"time": 0, "run_id": 0} for event in await result.session.events()]
        for result in (plain, run.result, manual)
    ]
    assert journals[0] == journals[1] == journals[2]
    assert [event["type"] for event in journals[0]].count("handoff_started") == 1
    assert [event for event in streamed if event.seq] == await run.result.session.events()
    assert "".join(event.text for event in streamed if event.type == "text_delta") == "Private answer."


async def test_events_are_frozen_json_and_delivered_once_by_shared_emitter():
    shared = Emitter()
    assert isinstance(shared, pyee.EventEmitter)
    received_events = []
    shared.on("*", received_events.append)
    result = await Team(make_agents(shared), events=shared).run("Go", events=shared)
    assert [event.seq for event in received_events if event.seq] == list(
        range(1, len(await result.session.events()) + 1)
    )
    for event in received_events:
        assert json.dumps(event.to_dict()) == json.dumps(dataclasses.asdict(event))
    with pytest.raises(dataclasses.FrozenInstanceError):
        received_events[0].agent = "Other"


async def test_listeners_run_in_order_and_are_isolated(caplog):
    team = Team(make_agents())
    order = []

    @team.events.on("*")
    async def slow(event):
        await anyio.lowlevel.checkpoint()
        if event.type == "run_started":
            order.append("slow")

    @team.events.on("run_started")
    def remove_self(event):
        order.append("remove_self")
        team.events.remove_listener("run_started", remove_self)

    team.events.on("run_started", lambda event: 1 / 0)
    team.events.once("run_started", lambda event: order.append("once"))
    team.events.on("run_started", lambda event: order.append("last"))
    assert (await team.run("Go")).status == "completed"
    assert order == ["slow", "remove_self", "once", "last", "slow", "last"]
    assert [entry.exc_info[0] for entry in caplog.records] == [ZeroDivisionError] * 2


async def test_listener_assertion_is_raised_after_run_ends():
    team = Team(make_agents())

    @team.events.on("handoff_started")
    def assert_target(event):
        assert event.target == "C"

    with pytest.raises(AssertionError):
        await team.run("Go", "s")
    assert (await team.resume("s")).output == "Private answer."


def test_unknown_event_name_is_rejected():
    with pytest.raises(ConfigError, match="handoff_started"):
        Emitter().on("handoff_start", print)


async def test_listener_can_read_session_but_resume_only_from_last_event():
    team = Team(make_agents())
    outcomes = []

    @team.events.on("*")
    async def resume_from_listener(event):
        if event.seq:
            assert (await team.store.session("s").events(event.seq - 1))[0] == event
        if event.type in ("model_finished", "run_completed"):
            await team.store.session("s").messages()
            try:
                outcomes.append((await team.resume("s")).output)
            except SessionBusyError:
                outcomes.append("busy")

    with anyio.fail_after(10):
        await team.run("Go", "s")
    assert outcomes == ["busy", "busy", "busy", "Private answer."]


async def test_closing_stream_early_cancels_run_before_tools_start():
    executed = []

    async def pay():
        executed.append(1)

    model = ScriptedModel([["One moment please", call("pay")], "Fine."])
    agent = Agent("A", model=model, tools=[pay], store=MemoryStore())
    with record(agent) as events:
        async with agent.stream("Go", "s") as run:
            async for event in run:
                if event.type == "text_delta":
                    break
    assert events.types[-1] == "run_cancelled" and executed == []
    with pytest.raises(ConfigError):
        _ = run.result
    assert (await agent.run("Again", "s")).output == "Fine."
    check_request(model.requests[1])
    check_runs(await agent.store.session("s").events())


async def test_stream_inside_generator_can_be_closed_by_another_task():
    async def stream_and_hang(request):
        await request.on_text("Hello")
        await anyio.sleep_forever()

    agent = Agent("A", model=FunctionModel(stream_and_hang))

    async def stream_words():
        async with agent.stream("Go") as run:
            async for event in run:
                if event.type == "text_delta":
                    yield event.text

    with record(agent) as events:
        generator = stream_words()
        assert await anext(generator) == "Hello"
        async with anyio.create_task_group() as group:
            group.start_soon(generator.aclose)
    assert events.types[-1] == "run_cancelled"


async def test_stream_errors_propagate_unwrapped():
    types = []
    with pytest.raises(ModelError):
        async with Agent("A", model=ScriptedModel([])).stream("Go") as run:
            async for event in run:
                types.append(event.type)
    assert types[-1] == "run_failed"
    with pytest.raises(KeyError):
        async with Team(make_agents()).stream("Go"):
            raise KeyError


async def test_streamed_text_of_rejected_reply_is_retracted():
    agent = Agent("A", model=ScriptedModel([Reply("Half", finish="length"), "Whole"]))
    async with agent.stream("Go") as run:
        texts = [getattr(event, "text", None) async for event in run if event.type.startswith("text")]
    assert texts == ["Half", None, "Whole"]


async def test_usage_is_grouped_by_agent_and_model_and_unreported_is_not_zero():
    usage = (
        await Team(make_agents(tokens={"input_tokens": 10, "output_tokens": 2, "cached_tokens": 4})).run("Go")
    ).usage
    assert (usage.requests, usage.unreported, usage.total_tokens, usage.cached_tokens) == (3, 1, 24, 8)
    assert (usage.by_agent["A"].requests, usage.by_model["costly"].input_tokens) == (2, 10)
    assert (await Team(make_agents()).run("Go")).usage.total_tokens is None


async def test_debug_log_shows_routing_without_message_text(caplog):
    with caplog.at_level(logging.DEBUG, "gravity"):
        await Team(make_agents()).run("Private question")
    assert caplog.text.index("tool='fetch'") < caplog.text.index("target='B'") < caplog.text.index("agent='B'")
    assert "private" not in caplog.text.lower()


async def test_failed_recording_assertions_show_expected_and_actual():
    team = Team(make_agents())
    with record(team) as events:
        await team.run("Go")
    with pytest.raises(AssertionError, match=r"expected +\| actual\n! A -> C +\| A -> B"):
        events.assert_handoffs(("A", "C"))
    with pytest.raises(AssertionError, match=r"target='C' \| handoff_started target='B'"):
        events.assert_emitted("handoff_started", target="C")
    for failing in (
        lambda: events.assert_types("run_started"),
        lambda: events.assert_order("run_completed", "handoff_started"),
        lambda: events.assert_not_emitted("tool_started"),
    ):
        with pytest.raises(AssertionError):
            failing()
    with pytest.raises(ConfigError):
        events.assert_not_emitted("tool_startd")


async def test_listener_assertion_is_raised_from_stream_closed_early():
    async def hang(request):
        await anyio.sleep_forever()

    def fail_assertion(event):
        raise AssertionError("listener failed")

    agent = make_agent("A").clone(model=FunctionModel(hang))
    agent.events.on("run_started", fail_assertion)
    with pytest.raises(AssertionError, match="listener failed"):
        async with agent.stream("Go") as run:
            await anext(run)
