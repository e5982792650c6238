"""`Team.cancel_turn`, and an operator's transfer of a running turn."""

import pytest

from gravity import AlreadyResolvedError, Approve, Context, Human, StoreError, UnknownAgentError
from gravity.testing import call
from tests.helpers import call_transfer, make_agent
from tests.mailbox.scenario import PAY, SESSION, Barrier, collect_stream, join_text, make_crashing_store


async def test_a_model_call_is_aborted(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier, "reply 2")
    turn = await scenario.start_turn(barrier, message_id="m1")
    results = [await scenario.remote.cancel_turn(SESSION, by="ann"), await turn.get_result()]
    assert [(result.status, result.output) for result in results] == [("cancelled", None)] * 2
    assert barrier.was_cancelled
    assert [event.by for event in await scenario.get_events("run_cancelled")] == ["ann"]
    await scenario.assert_idle()
    assert (await scenario.team.resume(SESSION)).status == "cancelled"
    repeat = await scenario.team.run("first", SESSION, message_id="m1")
    assert (repeat.status, repeat.duplicate) == ("cancelled", True)
    assert (await scenario.team.run("second", SESSION)).output == "reply 2"


async def test_streamed_text_stays_in_the_history(scenario):
    barrier = Barrier("unused", text="Once upon")
    scenario.configure(barrier, "reply 2")
    stream = scenario.start(collect_stream(scenario.team.stream("first", SESSION)))
    await barrier.wait_until_entered()
    await scenario.remote.cancel_turn(SESSION)
    result, events = await stream.get_result()
    assert (result.status, join_text(events), events[-1].type) == ("cancelled", "Once upon", "run_cancelled")
    assert "text_reset" not in [event.type for event in events]
    await scenario.team.run("second", SESSION)
    assert "Once upon" in scenario.get_request_text()
    assert await scenario.get_transcript() == ["first", "Once upon", "second", "reply 2"]


async def test_open_calls_and_requests_are_closed(scenario):
    scenario.configure([PAY, call("search")], "reply 2")
    await scenario.start_turn(scenario.tool_barrier)
    await scenario.wait_for_events("request_opened")
    result = await scenario.remote.cancel_turn(SESSION)
    assert (result.status, result.pending, await scenario.store.pending()) == ("cancelled", [], [])
    assert scenario.tool_barrier.was_cancelled
    statuses = {event.tool: event.status for event in await scenario.get_events("tool_finished")}
    assert statuses == {"pay": "cancelled", "search": "unknown"}
    await scenario.assert_idle()
    assert (await scenario.team.run("second", SESSION)).output == "reply 2"


async def test_an_approved_tool_that_has_started_finishes(scenario):
    scenario.configure(call("pay_slowly", amount=5), "reply 2")
    turn = scenario.start(scenario.team.resolve(await scenario.open_approval(), Approve()))
    await scenario.tool_barrier.wait_until_entered()
    try:
        cancellation = await scenario.start_queued(scenario.remote.cancel_turn(SESSION))
    finally:
        scenario.tool_barrier.release()
    assert (await cancellation.get_result()).status == (await turn.get_result()).status == "cancelled"
    assert scenario.payments == [5]
    await scenario.assert_idle()
    await scenario.team.run("second", SESSION)
    assert "receipt-77" in scenario.get_request_text()


async def test_an_approved_tool_that_has_not_started_does_not_run(scenario):
    scenario.configure(PAY)
    await scenario.team.submit(session=SESSION, answers={await scenario.open_approval(): Approve()})
    assert (await scenario.remote.cancel_turn(SESSION)).status == "cancelled"
    await scenario.assert_idle()
    assert scenario.payments == []


@pytest.mark.parametrize("step", [PAY, call("ask_seats"), call("export")], ids=["approval", "ask", "signal"])
async def test_a_waiting_turn_is_cancelled(scenario, step):
    scenario.configure(step)
    request_id = await scenario.open_approval()
    result = await scenario.remote.cancel_turn(SESSION)
    assert (result.status, result.pending) == ("cancelled", [])
    with pytest.raises(AlreadyResolvedError, match="cancelled"):
        await scenario.team.resume(SESSION, {request_id: Approve()})
    await scenario.assert_idle()


async def test_the_requests_of_an_earlier_turn_stay_open(scenario):
    barrier = Barrier("unused")
    scenario.configure(PAY, barrier, "paid")
    request_id = await scenario.open_approval()
    await scenario.start_turn(barrier, "second", on_pending="keep")
    result = await scenario.remote.cancel_turn(SESSION)
    assert (result.status, [request.id for request in result.pending]) == ("cancelled", [request_id])
    assert (await scenario.team.resolve(request_id, Approve())).output == "paid"


async def test_a_submitted_turn_is_cancelled_before_it_runs(scenario):
    scenario.configure()
    await scenario.team.submit("first", SESSION)
    assert (await scenario.remote.cancel_turn(SESSION)).status == "cancelled"
    await scenario.assert_idle()


async def test_an_idle_session_is_unchanged(scenario):
    scenario.configure("reply 1", "reply 2")
    assert (await scenario.remote.cancel_turn(SESSION)).output is None
    assert await scenario.store.sessions() == []
    await scenario.team.run("first", SESSION)
    events = await scenario.session.events()
    result = await scenario.remote.cancel_turn(SESSION)
    assert (result.status, result.output) == ("completed", "reply 1")
    assert await scenario.session.events() == events
    assert (await scenario.team.run("second", SESSION)).output == "reply 2"


async def test_the_turn_of_a_dead_holder_is_cancelled_and_not_recovered(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier)
    crashing_store = make_crashing_store(scenario.open_store())
    turn = scenario.start(scenario.make_team(crashing_store).run("first", SESSION))
    await barrier.wait_until_entered()
    crashing_store.dead = True
    cancellation = await scenario.start_queued(scenario.remote.cancel_turn(SESSION))
    barrier.release()
    with pytest.raises(StoreError):
        await turn.get_result()
    assert (await cancellation.get_result()).status == "cancelled"
    await scenario.assert_idle()


async def test_a_tool_can_cancel_its_own_turn(scenario):
    async def stop_turn(ctx: Context) -> None:
        await scenario.team.cancel_turn(ctx.session_id)

    scenario.configure(call("stop_turn"), tools=[stop_turn])
    assert (await scenario.team.run("first", SESSION)).status == "cancelled"
    await scenario.assert_idle()


async def test_a_cancellation_passes_queued_messages_and_loses_none(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier, "reply 2", "reply 3")
    await scenario.start_turn(barrier)
    queued_run = await scenario.start_queued(scenario.remote.run("second", SESSION))
    await scenario.remote.submit("third", SESSION)
    cancellations = [scenario.start(team.cancel_turn(SESSION)) for team in (scenario.team, scenario.remote)]
    assert [(await task.get_result()).status for task in cancellations] == ["cancelled"] * 2
    assert (await queued_run.get_result()).output == "reply 2"
    assert await scenario.sweep_outputs() == ["reply 3"]


async def test_a_workers_turn_is_cancelled_and_the_worker_continues(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier, "reply 2")
    scenario.start(scenario.team.run_worker())
    await scenario.remote.submit("first", SESSION)
    await barrier.wait_until_entered()
    await scenario.remote.submit("second", SESSION)
    assert (await scenario.remote.cancel_turn(SESSION)).status == "cancelled"
    await scenario.wait_for_events("run_completed")
    assert await scenario.get_transcript() == ["first", "second", "reply 2"]


async def test_a_returned_handoff_is_cancelled(scenario):
    scenario.configure(call_transfer("Billing"), handoffs=[make_agent("Billing")])
    assert (await scenario.agent.run("first", scenario.session)).status == "handoff"
    assert (await scenario.remote.cancel_turn(SESSION)).status == "cancelled"
    await scenario.assert_idle()


async def test_a_transfer_stops_the_running_turn_and_leaves_its_requests_open(scenario):
    scenario.configure([PAY, call("search")], members=[Human("Staff")])
    turn = await scenario.start_turn(scenario.tool_barrier)
    await scenario.wait_for_events("request_opened")
    result = await scenario.remote.transfer(SESSION, "Staff", by="maria")
    assert (result.status, result.last_agent.name) == ("waiting", "Staff")
    assert sorted(request.kind for request in result.pending) == ["approval", "human"]
    assert (await turn.get_result()).status == "cancelled"
    assert scenario.tool_barrier.was_cancelled


async def test_a_transfer_passes_queued_messages(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier, members=[make_agent("Billing", "reply 1", "reply 2")])
    await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION)
    assert (await scenario.remote.transfer(SESSION, "Billing", by="maria")).output == "reply 1"
    assert await scenario.sweep_outputs() == ["reply 2"]


async def test_a_transfer_to_an_unknown_agent_does_not_stop_the_turn(scenario):
    barrier = Barrier("reply")
    scenario.configure(barrier)
    turn = await scenario.start_turn(barrier)
    with pytest.raises(UnknownAgentError):
        await scenario.remote.transfer(SESSION, "Nobody", by="maria")
    barrier.release()
    assert (await turn.get_result()).output == "reply"
