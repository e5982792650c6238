"""Session persistence on every store, and the resources that idle sessions use."""

import asyncio
import gc
import threading
from contextlib import aclosing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated

import anyio
import pytest
import trio
from pydantic import BaseModel

from gravity import (
    Agent,
    Answer,
    Approve,
    Ask,
    Context,
    Deny,
    HandoffCycleError,
    InvalidAnswerError,
    LimitError,
    Limits,
    MemoryStore,
    SessionBusyError,
    Team,
    tool,
)
from gravity.testing import CrashingStore, FunctionModel, ScriptedModel, call, record
from tests.helpers import CheckedModel, dump_messages, get_pending_id, get_request_text, get_tool_results, make_agent
from tests.pauses.harness import PAY, TRANSFER_TO_B, Harness
from tests.rules import check_request

SPECIAL_TEXT = "nul \0, lone \ud800, emoji \N{ROCKET}, '; --"


async def test_next_message_reaches_last_agent_after_restart(harness, open_store):
    await harness.make_team([call("email"), TRANSFER_TO_B], "Where?").run("Hello", "s")
    team = harness.make_team("On its way.", store=open_store())
    assert (await team.run("Lyon", "s")).path == ["B"]
    assert [get_request_text(team).count(words) for words in ("Hello", "Where?", "Lyon")] == [1, 1, 1]
    assert harness.effects == ["email"]


async def test_concurrent_messages_are_serialized_per_session(harness, open_store):
    async def echo(request):
        check_request(request)
        await anyio.lowlevel.checkpoint()
        return f"re {request.messages[-1]['content']}"

    agent = Agent("A", model=FunctionModel(echo))
    teams = [Team([agent], store=store) for store in (harness.store, harness.store, open_store())]
    async with anyio.create_task_group() as group:
        for session in "xyz":
            for number, team in enumerate(teams):
                group.start_soon(team.run, f"{session}{number}", session)
    for session in "xyz":
        texts = [message["content"] for message in await harness.store.session(session).messages()]
        assert sorted(texts[::2]) == [f"{session}{number}" for number in range(3)]
        assert texts[1::2] == [f"re {text}" for text in texts[::2]]


class Notes(BaseModel):
    notes: Annotated[list[str], lambda old, new: old + new] = []


@pytest.mark.parametrize("gated", [False, True])
async def test_state_updates_apply_in_call_order_except_for_failed_tools(harness, open_store, gated):
    last_ran = anyio.Event()

    @tool(needs_approval=lambda ctx, args: gated and args["text"] == "first")
    async def note(text: str, ctx: Context):
        if text == "first":
            await last_ran.wait()
        ctx.update(notes=[text])
        if text == "fails":
            raise ValueError
        last_ran.set()

    calls = [call("note", text=text) for text in ("first", "fails", "last")]
    result = await harness.make_team(calls, "Done.", tools=[note], state_type=Notes).run("Go", "s")
    if gated:
        await harness.make_team("Done.", tools=[note], state_type=Notes, store=open_store()).resolve(
            get_pending_id(result), Approve()
        )
    assert await open_store().session("s").state() == {"notes": ["first", "last"]}


@pytest.mark.parametrize("id", [SPECIAL_TEXT, " ", "x" * 20_000], ids=["special", "blank", "long"])
async def test_any_text_is_valid_as_id_message_question_and_answer(harness, open_store, id):
    tools = [tool(lambda: Ask(SPECIAL_TEXT), name="ask"), harness.pay]
    await harness.make_team([call("ask"), PAY], tools=tools).run(
        SPECIAL_TEXT, id, message_id=SPECIAL_TEXT, state={SPECIAL_TEXT: SPECIAL_TEXT}
    )
    store = open_store()
    pay, ask = sorted(await store.pending(), key=lambda request: request.kind)
    assert (ask.session_id, ask.message) == (id, SPECIAL_TEXT)
    team = harness.make_team("Done.", tools=tools, store=store)
    await team.resolve(ask.id, Answer(SPECIAL_TEXT, by=SPECIAL_TEXT))
    await team.resolve(pay.id, Deny(SPECIAL_TEXT, by=SPECIAL_TEXT))
    assert (await team.run(SPECIAL_TEXT, id, message_id=SPECIAL_TEXT)).output == "Done."
    messages = await store.session(id).messages()
    assert messages[0]["content"] == messages[2]["content"] == SPECIAL_TEXT
    assert (await store.sessions(), await store.session(id).state()) == ([id], {SPECIAL_TEXT: SPECIAL_TEXT})


@dataclass
class Receipt:
    total: Decimal
    day: date


class FailingRepr:
    def __repr__(self):
        raise RuntimeError


async def test_encoding_result_never_fails(harness, open_store):
    circular_list = []
    circular_list.append(circular_list)
    receipt = Receipt(Decimal("1.10"), date(2030, 1, 2))
    values = [
        receipt,
        float("nan"),
        SPECIAL_TEXT,
        {1: {2}},
        b"\xff",
        FailingRepr(),
        circular_list,
        10**5000,
        {(1, 2): object()},
        None,
    ]
    get_value = tool(lambda index: values[index], name="get_value")
    team = harness.make_team(
        [call("get_value", index=index) for index in range(len(values))], "Done.", tools=[get_value]
    )
    await team.run("Go", "s")
    assert await harness.get_tool_statuses() == [("get_value", "ok")] * len(values)
    assert get_tool_results(team)[:2] == ['{"total": "1.10", "day": "2030-01-02"}', "NaN"]
    uncached_messages = await open_store().session("s").messages()
    assert uncached_messages == await harness.session.messages() and uncached_messages[4]["content"] == SPECIAL_TEXT


async def test_turn_limit_and_count_persist_across_restart(harness, open_store):
    request = get_pending_id(await harness.make_team(call("email"), PAY).run("Go", "s", limits=Limits(max_turns=3)))
    team = harness.make_team(call("email"), "Hello.", store=open_store())
    with pytest.raises(LimitError):
        await team.resolve(request, Approve())
    assert len(team.model.requests) == 1
    assert (await team.run("Next", "s")).output == "Hello."
    await harness.assert_idle()


async def test_handoff_path_persists_across_restart(harness, open_store):
    agents = [Agent("A", handoffs=["B"]), harness.make_agent("B", handoffs=["A"])]
    request = get_pending_id(await harness.make_team(TRANSFER_TO_B, PAY, agents=agents).run("Go", "s"))
    with pytest.raises(HandoffCycleError) as caught:
        await harness.make_team(call("transfer_to_a"), agents=agents, store=open_store()).resolve(request, Approve())
    assert caught.value.path == ["A", "B", "A"]


async def test_secret_in_deps_or_exception_is_not_stored_or_shown(harness):
    @tool(needs_approval=True)
    def charge(ctx: Context):
        harness.effects.append(repr(ctx))
        raise ValueError(ctx.deps["key"])

    team = harness.make_team(call("charge"), "Sorry.", tools=[charge], deps={"key": "hunter2"})
    with record(team) as events:
        waiting = await team.run("Go", "s")
        result = await team.resolve(get_pending_id(waiting), Approve())
    stored_events = await harness.store.read("s", 0, None)
    assert "hunter2" not in repr(
        [stored_events, events, waiting, result, team, harness.effects, get_request_text(team)]
    )
    assert "ValueError" in get_request_text(team)


async def test_tool_can_read_its_session_but_not_modify_it(harness):
    async def access_session():
        harness.effects.append(len(await harness.session.messages()))
        for modify in (lambda: team.resume("s"), lambda: team.run("Hi", "s"), harness.session.delete):
            with anyio.fail_after(5), pytest.raises(SessionBusyError):
                await modify()

    team = harness.make_team(call("access_session"), "Done.", tools=[access_session])
    await team.run("Go", "s")
    assert (harness.effects, await harness.get_tool_statuses()) == ([3], [("access_session", "ok")])


async def test_listener_of_last_event_may_resolve_request(harness):
    team = harness.make_team(PAY, "Done.")

    @team.events.on("run_suspended")
    async def approve(event):
        await team.resolve((await harness.session.pending())[0].id, Approve())

    await team.run("Go", "s")
    assert harness.effects == ["pay 5"]


async def test_follow_yields_events_of_another_worker_across_suspension(harness, open_store):
    team = harness.make_team(PAY, "Done.")
    followed_events = []
    request = get_pending_id(await team.run("Go", "s"))
    async with anyio.create_task_group() as group, aclosing(open_store().session("s").follow(after=1)) as events:
        async for event in events:
            followed_events.append(event)
            if event.type == "run_suspended":
                group.start_soon(team.resolve, request, Approve())
            if event.type == "run_completed":
                break
    assert followed_events == await harness.session.events(after=1)


async def test_pending_requests_paginate_across_sessions_oldest_first(harness):
    opened = [(await harness.make_team(PAY).run("Go", session)).pending[0] for session in "cab"]
    page = await harness.store.pending(limit=2)
    await harness.make_team("Done.").resolve(page[-1].id, Deny())
    assert page + await harness.store.pending(limit=2, after=page[-1]) == opened


async def test_prune_keeps_waiting_and_submitted_sessions(harness):
    team = harness.make_team("Done.", PAY, PAY, "Still waiting.")
    for session in ("idle", "waiting", "kept"):
        await team.run("Go", session)
    await team.run("Meanwhile?", "kept", on_pending="keep")
    await team.submit("Go", "submitted")
    assert (await harness.store.prune(idle=3600), await harness.store.prune(idle=0)) == (0, 1)
    assert sorted(await harness.store.sessions()) == ["kept", "submitted", "waiting"]
    assert await harness.store.session("idle").messages() == []


async def test_delete_removes_requests_and_invalidates_cached_state(harness, open_store):
    team = harness.make_team(PAY, "Hello.")
    request = get_pending_id(await team.run("old words", "s", state={"a": 1}))
    other = harness.make_team(call("email"), call("email"), "Hi.", store=open_store())
    await other.store.session("s").delete()
    assert (await harness.store.pending(), await harness.store.sessions()) == ([], [])
    await other.run("new words", "s")
    for answer in (lambda: team.resolve(request, Approve()), lambda: team.resume("s", {request: Approve()})):
        with pytest.raises(InvalidAnswerError):
            await answer()
    await team.run("Again", "s")
    assert "old words" not in get_request_text(team) and await harness.session.state() == {}


async def test_anonymous_memory_session_lives_as_long_as_its_handle_or_requests():
    harness = Harness(MemoryStore())
    team = harness.make_team("Hello.", PAY, "Paid.")

    async def list_sessions():
        gc.collect()
        return await harness.store.sessions()

    handle = (await team.run("Hi")).session
    assert await list_sessions() == [handle.id]
    del handle
    assert await list_sessions() == []
    request = get_pending_id(await team.run("Pay"))
    assert len(await list_sessions()) == 1
    assert (await team.resolve(request, Approve())).output == "Paid."
    assert await list_sessions() == []


async def test_agent_without_store_resumes_through_result_session():
    harness = Harness(MemoryStore())
    agent = harness.make_agent(model=CheckedModel(PAY, "Paid."))
    result = await agent.run("Pay")
    gc.collect()
    assert (await agent.resume(result.session, {get_pending_id(result): Approve()})).output == "Paid."


async def test_idle_and_waiting_sessions_use_no_task_or_thread(harness, anyio_backend):
    def count_tasks_and_threads():
        if anyio_backend == "trio":
            return trio.lowlevel.current_statistics().tasks_living, threading.active_count()
        return len(asyncio.all_tasks()), threading.active_count()

    model = FunctionModel(lambda request: PAY if "Pay" in dump_messages(request) else "Hello.")
    team = harness.make_team(model=model, tools=[tool(harness.pay, expires_in=60)])
    await team.run("Pay", "first")
    await team.run("Hi", "second")  # an answer reads the mailbox, which starts SQLite's reader thread
    tasks, threads = count_tasks_and_threads()
    for number in range(20):
        await team.run(["Pay", "Hi"][number % 2], str(number))
    assert count_tasks_and_threads()[0] <= tasks and count_tasks_and_threads()[1] <= threads


class ReadCountingStore(CrashingStore):
    last_read_count = 0

    async def read(self, *args):
        stored_events = await super().read(*args)
        self.last_read_count = len(stored_events)
        return stored_events


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("count", "size"), [(1_001, 1), (10, 30_000_000)])
async def test_cache_evicts_least_recently_used_session(count, size, anyio_backend):
    store = ReadCountingStore(MemoryStore())
    team = Team([Agent("A", model=FunctionModel(lambda request: "Hello."))], store=store)
    for number in range(count):
        await team.run("x" * size, str(number))
    assert len(await store.session(str(count - 1)).messages()) == 2 and store.last_read_count <= 1
    assert len(await store.session("0").messages()) == 2 and store.last_read_count > 1


async def test_reading_leased_session_does_not_reread_whole_journal(store, monkeypatch):
    read_counts = []
    read = store.read

    async def read_and_count(*args):
        read_counts.append(len(events := await read(*args)))
        return events

    async def read_state(event):
        await store.session("s").state()

    monkeypatch.setattr(store, "read", read_and_count)
    team = Team([make_agent("A", *["ok"] * 10)], store=store)
    team.events.on("run_started", read_state)
    for _ in range(10):
        await team.run("Hello", "s")
    assert read_counts[-1] == read_counts[2]


async def test_conversation_is_imported_and_exported():
    imported_messages = [
        {"role": "system", "content": "Old instructions."},
        {"role": "user", "content": "Order 7?", "name": "Ana B"},
        {"role": "assistant", "tool_calls": [{"id": "", "function": {"name": "lookup", "arguments": '{"id": 7}'}}]},
        {"role": "tool", "tool_call_id": "", "content": "shipped"},
        {"role": "assistant", "content": "It has shipped."},
        {"role": "user", "content": "When?"},
    ]
    first = ScriptedModel([call("transfer_to_b")])
    second = ScriptedModel(["Monday.", "Yes."])
    team = Team([Agent("A", model=first, handoffs=[Agent("B", model=second)])])
    result = await team.run(imported_messages)
    assert [message["role"] for message in first.requests[0].messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert {"role": "assistant", "content": "It has shipped."} in second.requests[0].messages
    await team.agents["B"].run([*await result.session.messages(), {"role": "user", "content": "Sure?"}])
    assert second.requests[1].messages[-2] == {"role": "assistant", "content": "Monday."}
    for request in first.requests + second.requests:
        check_request(request)
