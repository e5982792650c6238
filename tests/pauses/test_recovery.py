"""Crashes, timeouts and cancellations during a call, and recovery by `sweep`."""

import anyio
import pytest

from gravity import (
    Agent,
    AlreadyResolvedError,
    Approve,
    Context,
    Limits,
    ModelError,
    SessionBusyError,
    StoreError,
    Tool,
    handoff,
    tool,
)
from gravity.testing import CrashingStore, FunctionModel, call, record
from tests.cancellation import Canceller, CancellingStore
from tests.helpers import CheckedModel, dump_messages, get_pending_id, get_request_text, get_tool_results
from tests.pauses.harness import PAY, TRANSFER_TO_B
from tests.rules import check_request, check_runs

EMAIL = call("email")


async def expect_crash(coroutine):
    with pytest.raises(StoreError):
        await coroutine


def parametrize_cancellation(test):
    methods = [
        ("asyncio", Canceller(native=False)),
        ("asyncio", Canceller(native=True)),
        ("trio", Canceller(native=False)),
    ]
    return pytest.mark.parametrize(("anyio_backend", "canceller"), methods, ids=["scope", "task", "trio"])(test)


async def test_call_with_lost_result_is_unknown_and_not_rerun(harness):
    await expect_crash(harness.make_team(EMAIL, store=harness.make_crashing_store("tool_finished")).run("Go", "s"))
    team = harness.make_team("I am not sure it went out.")
    assert (await team.resume("s")).status == "completed"
    assert (harness.effects, await harness.get_tool_statuses()) == (["email"], [("email", "unknown")])
    assert "may or may not have taken effect" in get_tool_results(team)[0]
    await harness.assert_idle()


async def test_tool_does_not_start_unless_tool_started_is_stored(harness):
    await expect_crash(
        harness.make_team([EMAIL, EMAIL], store=harness.make_crashing_store("tool_started")).run("Go", "s")
    )
    assert harness.effects == []


async def test_listeners_receive_only_stored_events_and_one_closing_event(harness):
    team = harness.make_team(EMAIL, store=harness.make_crashing_store("tool_finished"))
    with record(team) as events:
        await expect_crash(team.run("Go", "s"))
    assert [event for event in events if event.seq] == await harness.session.events()
    check_runs(events)


async def test_result_is_stored_as_soon_as_its_call_ends(harness):
    worker_store = CrashingStore(harness.store)
    stored = anyio.Event()

    async def slow():
        await stored.wait()
        worker_store.dead = True

    team = harness.make_team([call("slow"), EMAIL], tools=[slow, harness.email], store=worker_store)
    team.events.on("tool_finished", lambda event: stored.set())
    await expect_crash(team.run("Go", "s"))
    await harness.make_team("Done.", tools=[slow, harness.email]).resume("s")
    assert await harness.get_tool_statuses() == [("email", "ok"), ("slow", "unknown")]


async def test_message_after_crash_closes_call_as_unknown(harness):
    await expect_crash(harness.make_team(EMAIL, store=harness.make_crashing_store("tool_finished")).run("Go", "s"))
    team = harness.make_team("Not sure.")
    await team.run("Did it go out?", "s")
    assert harness.effects == ["email"] and "unknown" in get_tool_results(team)[0]
    await harness.assert_idle()


@pytest.mark.parametrize("gated", [False, True])
async def test_idempotent_tool_reruns_with_same_key_and_no_new_approval(harness, gated):
    tools = [tool(harness.pay, needs_approval=gated, idempotent=True)]
    crashing_team = harness.make_team(PAY, tools=tools, store=harness.make_crashing_store("tool_finished"))
    await expect_crash(
        crashing_team.resolve(get_pending_id(await crashing_team.run("Go", "s")), Approve())
        if gated
        else crashing_team.run("Go", "s")
    )
    team = harness.make_team("Done.", tools=tools)
    assert (await team.resume("s")).output == "Done."
    assert (
        harness.effects == ["pay 5"] * 2
        and harness.idempotency_keys[0] == harness.idempotency_keys[1]
        and get_tool_results(team) == ["paid 5"]
    )


async def test_only_identical_retry_of_unknown_call_reuses_key(harness):
    tools = [tool(harness.pay, needs_approval=False)]
    await expect_crash(
        harness.make_team(PAY, tools=tools, store=harness.make_crashing_store("tool_finished")).run("Go", "s")
    )
    await harness.make_team(call("pay", amount=6), PAY, PAY, "Done.", tools=tools).run("Try again", "s")
    await harness.make_team(PAY, "Done.", tools=tools).run("Go", "other")
    lost, different, retry, after_success, other_session = harness.idempotency_keys
    assert retry == lost and len({lost, different, after_success, other_session}) == 4


@pytest.mark.parametrize(("edit", "retry"), [(None, 5), ({"amount": 3}, 3), ({"amount": 3}, 5)])
async def test_approval_request_for_retry_warns_about_first_attempt(harness, edit, retry):
    (first,) = (await harness.make_team(PAY).run("Go", "s")).pending
    await expect_crash(
        harness.make_team(store=harness.make_crashing_store("tool_finished")).resolve(first.id, Approve(edit))
    )
    team = harness.make_team(call("pay", amount=retry), "Done.")
    with pytest.raises(AlreadyResolvedError):
        await team.resolve(first.id, Approve())
    (second,) = (await team.resume("s")).pending
    assert len(harness.effects) == 1
    assert "may have taken effect" in second.message and "may have taken effect" not in first.message
    await team.resolve(second.id, Approve())
    assert harness.idempotency_keys[0] == harness.idempotency_keys[1]


async def test_retry_in_later_turn_by_next_agent_reuses_key(harness):
    agents = [harness.make_agent(handoffs=[harness.make_agent("B")])]
    await expect_crash(
        harness.make_team(EMAIL, agents=agents, store=harness.make_crashing_store("tool_finished")).run("Go", "s")
    )
    team = harness.make_team(TRANSFER_TO_B, "Not sure.", EMAIL, "Sent.", agents=agents)
    await team.resume("s")
    await team.run("Try again", "s")
    assert harness.idempotency_keys[0] == harness.idempotency_keys[1]


async def test_kept_call_that_crashes_is_reported_as_unknown(harness):
    team = harness.make_team(PAY, "Still waiting.", "Not sure.")
    request = get_pending_id(await team.run("Go", "s"))
    await team.run("Meanwhile?", "s", on_pending="keep")
    await expect_crash(
        harness.make_team(store=harness.make_crashing_store("tool_finished")).resolve(request, Approve())
    )
    assert [result.output for result in await team.sweep()] == ["Not sure."]
    assert harness.effects == ["pay 5"] and "unknown" in get_request_text(team)


async def test_handoff_callback_is_not_repeated(harness):
    agents = [Agent("A", handoffs=[handoff(Agent("B"), on_handoff=lambda: harness.effects.append("callback"))])]
    await expect_crash(
        harness.make_team(TRANSFER_TO_B, agents=agents, store=harness.make_crashing_store("handoff_started")).run(
            "Go", "s"
        )
    )
    assert (await harness.make_team("Done.", agents=agents).resume("s")).status == "completed"
    assert harness.effects == ["callback"]


async def test_retry_of_interrupted_handoff_callback_reuses_key(harness):
    agents = [
        Agent(
            "A",
            handoffs=[handoff(Agent("B"), on_handoff=lambda ctx: harness.idempotency_keys.append(ctx.idempotency_key))],
        )
    ]
    await expect_crash(
        harness.make_team(TRANSFER_TO_B, agents=agents, store=harness.make_crashing_store("handoff_started")).run(
            "Go", "s"
        )
    )
    assert (await harness.make_team(TRANSFER_TO_B, "B here.", agents=agents).run("Again", "s")).path == ["A", "B"]
    assert harness.idempotency_keys[0] == harness.idempotency_keys[1]


@pytest.mark.parametrize("gated", [False, True])
async def test_timeout_closes_call_as_unknown_and_retry_reuses_key(harness, gated):
    @tool(timeout=0.01, needs_approval=gated)
    async def hang(ctx: Context):
        harness.idempotency_keys.append(ctx.idempotency_key)
        await anyio.sleep_forever()

    team = harness.make_team(call("hang"), "Not sure.", call("hang"), "Still not sure.", tools=[hang])
    for message in ("Go", "Try again"):
        result = await team.run(message, "s")
        if gated:
            await team.resolve(get_pending_id(result), Approve())
    assert (
        await harness.get_tool_statuses() == [("hang", "unknown")] * 2
        and harness.idempotency_keys[0] == harness.idempotency_keys[1]
    )


@pytest.mark.parametrize("idempotent", [False, True])
@parametrize_cancellation
async def test_cancelled_call_is_unknown_unless_idempotent(harness, canceller, idempotent):
    @tool(idempotent=idempotent)
    async def slow(ctx: Context):
        harness.idempotency_keys.append(ctx.idempotency_key)
        if len(harness.idempotency_keys) == 1:
            canceller.cancel()
            await anyio.sleep_forever()

    team = harness.make_team(call("slow"), "Done.", tools=[slow])
    assert await canceller.run(team.run("Go", "s"))
    assert (await harness.session.events())[-1].type == "run_cancelled" and await team.sweep() == []
    await team.resume("s")
    assert await harness.get_tool_statuses() == [("slow", "ok" if idempotent else "unknown")]
    assert harness.idempotency_keys == harness.idempotency_keys[:1] * (1 + idempotent)


@pytest.mark.parametrize("count", [1, 2])
@parametrize_cancellation
async def test_started_approved_tool_is_shielded_from_cancellation(harness, canceller, count):
    started = []

    @tool(needs_approval=True)
    async def charge():
        started.append(1)
        while len(started) < count:
            await anyio.lowlevel.checkpoint()
        for _ in range(5):
            canceller.cancel()
            await anyio.lowlevel.checkpoint()
        harness.effects.append("charged")

    team = harness.make_team([call("charge")] * count, "Done.", tools=[charge])
    answers = {request.id: Approve() for request in (await team.run("Go", "s")).pending}
    assert await canceller.run(team.resume("s", answers))
    assert (harness.effects, await harness.get_tool_statuses()) == (["charged"] * count, [("charge", "ok")] * count)
    assert (await team.resume("s")).output == "Done."
    await harness.assert_idle()


@parametrize_cancellation
async def test_cancellation_shield_ends_at_tool_timeout(harness, canceller):
    @tool(needs_approval=True, timeout=0.02)
    async def charge():
        canceller.cancel()
        await anyio.sleep_forever()

    team = harness.make_team(call("charge"), tools=[charge])
    assert await canceller.run(team.resolve(get_pending_id(await team.run("Go", "s")), Approve()))
    assert await harness.get_tool_statuses() == [("charge", "unknown")]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("at", ["run_resumed", "request_resolved", "tool_started"])
@parametrize_cancellation
async def test_cancellation_does_not_consume_approval(harness, canceller, at, count):
    team = harness.make_team([PAY] * count, "Done.")
    answers = {request.id: Approve() for request in (await team.run("Go", "s")).pending}
    team.events.once(at, lambda event: canceller.cancel())
    await canceller.run(team.resume("s", answers))
    await team.resume("s")
    assert harness.effects == ["pay 5"] * count


async def test_closing_stream_waits_for_approved_tool(harness):
    @tool(needs_approval=True)
    async def charge(ctx: Context):
        ctx.emit("begun")
        await anyio.sleep(0.02)
        harness.effects.append("charged")

    team = harness.make_team(call("charge"), "Done.", tools=[charge])
    async with team.stream(session="s", answers={get_pending_id(await team.run("Go", "s")): Approve()}) as run:
        async for event in run:
            if event.type == "custom":
                break
    assert (harness.effects, await harness.get_tool_statuses()) == (["charged"], [("charge", "ok")])


@parametrize_cancellation
async def test_next_message_succeeds_after_cancellation_at_any_checkpoint(harness, open_store, canceller):
    other = open_store()
    for at in range(1, 200):
        worker_store = CancellingStore(harness.store, canceller, at)
        done = []
        session = f"s{at}"

        async def work(name: str, worker_store=worker_store, done=done):
            await worker_store.checkpoint()
            done.append(name)
            return f"finished {name}"

        async def reply(request, worker_store=worker_store):
            await worker_store.checkpoint()
            check_request(request)
            return (
                "B here." if request.agent == "B" else [call("work", name="x"), call("work", name="y"), TRANSFER_TO_B]
            )

        tools = [Tool("work", "", {"type": "object"}, work)]
        team = harness.make_team(tools=tools, model=FunctionModel(reply), store=worker_store)
        team.events.on("*", worker_store.checkpoint)
        await canceller.run(team.run("Go", session))
        if worker_store.remaining_checkpoints > 0:
            break
        next_team = harness.make_team("Hello.", tools=tools, store=other, limits=Limits(wait=0))
        assert (await next_team.run("Still there?", session)).output == "Hello.", at
        assert len(done) == len(set(done)), at
        assert all(f"finished {name}" in dump_messages(next_team.model.requests[0]) for name in done), at
        check_runs(await other.session(session).events())
    assert 20 < at < 199


async def test_resume_retries_after_model_error_and_is_then_a_no_op(harness):
    team = harness.make_team(PAY, ModelError("down"), "Done.")
    with pytest.raises(ModelError):
        await team.resolve(get_pending_id(await team.run("Go", "s")), Approve())
    assert await team.sweep() == []
    first = await team.resume("s")
    events_before = await harness.session.events()
    again = await team.resume("s")
    assert (again.output, again.run_id, harness.effects) == ("Done.", first.run_id, ["pay 5"])
    assert await harness.session.events() == events_before


async def test_resume_of_missing_session_stores_nothing(harness):
    assert (await harness.make_team().resume("s")).output is None
    assert await harness.store.sessions() == []


async def test_leased_session_is_busy_and_skipped_by_sweep(harness, open_store):
    started = anyio.Event()
    end = anyio.Event()
    other = harness.make_team(store=open_store())

    async def slow():
        started.set()
        await end.wait()

    async with anyio.create_task_group() as group:
        group.start_soon(harness.make_team(call("slow"), "Done.", tools=[slow]).run, "Go", "s")
        await started.wait()
        with pytest.raises(SessionBusyError):
            await other.run("Me too", "s", limits=Limits(wait=0.01))
        assert (await other.sweep(), await other.store.prune(idle=0)) == ([], 0)
        end.set()
    assert (len(await harness.get_events("user_message")), await harness.get_tool_statuses()) == (1, [("slow", "ok")])


async def test_sweep_resumes_crashed_session_on_active_agent(harness):
    await expect_crash(
        harness.make_team(
            [EMAIL, TRANSFER_TO_B], store=harness.make_crashing_store("handoff_started", stored=True)
        ).run("Go", "s")
    )
    assert await harness.make_team(agents=[Agent("Unrelated")]).sweep() == []
    team = harness.make_team("B here.")
    (result,) = await team.sweep()
    assert (result.session.id, result.path, harness.effects, await team.sweep()) == ("s", ["A", "B"], ["email"], [])
    await harness.assert_idle()


@pytest.mark.parametrize("no_op_call", ["repeat", "state", "other agent"])
async def test_no_op_call_does_not_hide_crashed_session_from_sweep(harness, no_op_call):
    await expect_crash(
        harness.make_team(EMAIL, store=harness.make_crashing_store("tool_finished")).run("Go", "s", message_id="m")
    )
    team = harness.make_team("Not sure.")
    if no_op_call == "repeat":
        await team.submit("Go", "s", message_id="m")
    elif no_op_call == "state":
        await team.submit(session=harness.session, state={"vip": True})
    else:
        await Agent("B", model=CheckedModel()).resume(harness.session)
    assert [result.output for result in await team.sweep()] == ["Not sure."]


async def test_sweep_skips_handoff_returned_to_caller(harness):
    assert (await Agent("A", model=CheckedModel(TRANSFER_TO_B), handoffs=["B"]).run("Go", harness.session)).handoff
    events_before = await harness.session.events()
    assert await harness.make_team().sweep() == [] and await harness.session.events() == events_before


async def test_sweep_stops_retrying_session_that_crashes_every_worker(harness):
    tools = [tool(harness.email, idempotent=True)]
    await expect_crash(
        harness.make_team(EMAIL, tools=tools, store=harness.make_crashing_store("tool_finished")).run("Go", "s")
    )
    for _ in range(8):
        assert await harness.make_team(tools=tools, store=harness.make_crashing_store("tool_finished")).sweep() == []
    team = harness.make_team("Done.", tools=tools)
    assert (len(harness.effects), await team.sweep()) == (1 + 3, [])
    assert (await team.resume("s")).output == "Done."
    await harness.assert_idle()


async def test_one_failure_does_not_stop_other_sessions_of_sweep(harness, caplog):
    def deps(session_id):
        if session_id == "no deps":
            raise KeyError(session_id)

    def reply(request):
        return ModelError("down") if "no model" in dump_messages(request) else "Done."

    team = harness.make_team(model=FunctionModel(reply), deps=deps)
    for session in ("a", "no deps", "no model", "z"):
        await team.submit(session, session)
    assert sorted(result.session.id for result in await team.sweep(concurrency=1)) == ["a", "z"]
    assert "no deps" in caplog.text and "no model" in caplog.text


async def test_concurrent_sweeps_process_each_session_once(harness, open_store):
    for number in range(6):
        team = harness.make_team(call("pay", amount=number))
        await team.submit(session=f"s{number}", answers={get_pending_id(await team.run("Go", f"s{number}")): Approve()})
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(harness.make_team(model=FunctionModel(lambda request: "Done."), store=open_store()).sweep)
    assert sorted(harness.effects) == [f"pay {number}" for number in range(6)]
