"""`on_busy="steer"` and `on_busy="interrupt"`."""

import pytest

from gravity import Approve, GuardError, SessionWaitingError
from gravity.testing import call
from tests.helpers import call_transfer, get_request_text, make_agent, reject_card_numbers
from tests.mailbox.scenario import PAY, SESSION, Barrier, collect_stream, join_text


async def test_a_steering_message_joins_before_the_next_model_call(scenario):
    scenario.configure(call("search"), "reply")
    turn = await scenario.start_turn(scenario.tool_barrier)
    await scenario.remote.submit("queued", SESSION, on_pending="keep")
    await scenario.remote.submit("in blue", SESSION, on_busy="steer", message_id="m2")
    scenario.tool_barrier.release()
    assert (await turn.get_result()).output == "reply"
    request_text = scenario.get_request_text()
    assert request_text.index("search-result") < request_text.index("in blue")
    assert "queued" not in request_text
    assert (await scenario.team.peek(SESSION, message_id="m2")).output == "reply"


async def test_the_model_is_asked_again_if_it_was_about_to_answer(scenario):
    barrier = Barrier("in red")
    scenario.configure(barrier, "reply")
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("in blue", SESSION, on_busy="steer")
    await scenario.remote.submit("and large", SESSION, on_busy="steer")
    barrier.release()
    assert (await turn.get_result()).output == "reply"
    request_text = scenario.get_request_text()
    assert request_text.index("in blue") < request_text.index("and large")
    assert [event.output for event in await scenario.get_events("run_completed")] == ["reply"]
    await scenario.assert_idle()


async def test_a_steering_run_returns_the_result_of_the_turn_that_it_joined(scenario):
    barrier = Barrier("in red")
    scenario.configure(barrier, "reply")
    turn = await scenario.start_turn(barrier)
    steering_run = await scenario.start_queued(scenario.remote.run("in blue", SESSION, on_busy="steer"))
    barrier.release()
    results = [await turn.get_result(), await steering_run.get_result()]
    assert [(result.status, result.output) for result in results] == [("completed", "reply")] * 2
    await scenario.assert_idle()


async def test_a_steering_stream_yields_the_stored_events_of_the_turn(scenario):
    barrier = Barrier("in red")
    scenario.configure(barrier, "reply")
    await scenario.start_turn(barrier)
    stream = await scenario.start_queued(collect_stream(scenario.remote.stream("in blue", SESSION, on_busy="steer")))
    barrier.release()
    result, events = await stream.get_result()
    assert result.output == "reply"
    assert [event.content for event in events if event.type == "user_message"] == ["in blue"]
    assert events[-1].type == "run_completed"


async def test_a_steering_message_reaches_the_target_of_a_handoff(scenario):
    barrier = Barrier(call_transfer("Billing"))
    billing = make_agent("Billing", "reply")
    scenario.configure(barrier, handoffs=[billing])
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("in blue", SESSION, on_busy="steer")
    barrier.release()
    assert (await turn.get_result()).path == ["Support", "Billing"]
    assert "in blue" in get_request_text(billing)
    await scenario.assert_idle()


async def test_a_guard_refuses_a_steering_message_and_the_turn_continues(scenario):
    barrier = Barrier("reply")
    scenario.configure(barrier, "next reply", guards=[reject_card_numbers])
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("card 4242", SESSION, on_busy="steer", message_id="m2")
    steering_run = await scenario.start_queued(scenario.remote.run("again 4242", SESSION, on_busy="steer"))
    barrier.release()
    assert (await turn.get_result()).output == "reply"
    with pytest.raises(GuardError):
        await steering_run.get_result()
    assert (await scenario.team.peek(SESSION, message_id="m2")).status == "failed"
    await scenario.team.run("next", SESSION)
    assert "4242" not in scenario.get_request_text()


@pytest.mark.parametrize("on_busy", ["steer", "interrupt"])
async def test_on_an_idle_session_the_message_begins_a_turn(scenario, on_busy):
    scenario.configure("reply 1", "reply 2")
    assert (await scenario.team.run("first", SESSION, on_busy=on_busy)).output == "reply 1"
    await scenario.remote.submit("second", SESSION, on_busy=on_busy)
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert await scenario.get_events("run_cancelled") == []


async def test_a_steering_message_that_misses_the_turn_is_not_lost(scenario):
    barrier = Barrier(PAY)
    scenario.configure(barrier, "reply 1", "reply 2")
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("in blue", SESSION, on_busy="steer")
    barrier.release()
    (request,) = (await turn.get_result()).pending
    await scenario.remote.resolve(request.id, Approve())
    await scenario.sweep_outputs()
    assert "in blue" in scenario.get_request_text()
    await scenario.assert_idle()


async def test_an_interrupting_run_stops_the_turn_and_begins_its_own(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier, "reply 2")
    turn = await scenario.start_turn(barrier)
    assert (await scenario.remote.run("second", SESSION, on_busy="interrupt")).output == "reply 2"
    assert (await turn.get_result()).status == "cancelled"
    assert barrier.was_cancelled
    assert await scenario.get_transcript() == ["first", "second", "reply 2"]
    await scenario.assert_idle()


async def test_an_interrupting_stream_follows_the_streamed_text_of_the_stopped_turn(scenario):
    barrier = Barrier("unused", text="Once upon")
    scenario.configure(barrier, "reply 2")
    first_stream = scenario.start(collect_stream(scenario.team.stream("first", SESSION)))
    await barrier.wait_until_entered()
    result, events = await collect_stream(scenario.remote.stream("second", SESSION, on_busy="interrupt"))
    assert result.output == join_text(events) == "reply 2"
    assert (await first_stream.get_result())[0].status == "cancelled"
    assert await scenario.get_transcript() == ["first", "Once upon", "second", "reply 2"]


async def test_an_interrupting_submit_keeps_the_messages_queued_before_it(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier, "reply")
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION)
    await scenario.remote.submit("third", SESSION, on_busy="interrupt")
    assert (await turn.get_result()).status == "cancelled"
    assert await scenario.sweep_outputs() == ["reply"]
    assert await scenario.get_transcript() == ["first", "second", "third", "reply"]


async def test_an_interruption_neither_passes_nor_stops_a_queued_run(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier, "reply 2", "reply 3")
    await scenario.start_turn(barrier)
    queued_run = await scenario.start_queued(scenario.remote.run("second", SESSION))
    assert (await scenario.remote.run("third", SESSION, on_busy="interrupt")).output == "reply 3"
    assert (await queued_run.get_result()).output == "reply 2"
    assert [event.content for event in await scenario.get_events("user_message")] == ["first", "second", "third"]
    await scenario.assert_idle()


@pytest.mark.parametrize(("on_pending", "pending_count"), [("keep", 1), ("cancel", 0)])
async def test_an_interruption_leaves_requests_to_on_pending(scenario, on_pending, pending_count):
    scenario.configure([PAY, call("search")], "reply 2")
    turn = await scenario.start_turn(scenario.tool_barrier)
    await scenario.wait_for_events("request_opened")
    result = await scenario.remote.run("second", SESSION, on_busy="interrupt", on_pending=on_pending)
    assert (result.output, len(result.pending)) == ("reply 2", pending_count)
    assert (await turn.get_result()).status == "cancelled"


async def test_a_parked_interruption_does_not_keep_an_approved_call_from_running(scenario):
    scenario.configure([PAY, call("search")], "reply 1", "reply 2")
    turn = await scenario.start_turn(scenario.tool_barrier)
    await scenario.wait_for_events("request_opened")
    await scenario.remote.submit("second", SESSION, on_busy="interrupt")
    (request,) = (await turn.get_result()).pending
    assert await scenario.sweep_outputs() == []
    assert (await scenario.remote.resolve(request.id, Approve())).output == "reply 1"
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert scenario.payments == [5]


async def test_an_interruption_raises_by_default_if_requests_wait(scenario):
    scenario.configure(PAY, "paid")
    request_id = await scenario.open_approval()
    with pytest.raises(SessionWaitingError):
        await scenario.remote.run("second", SESSION, on_busy="interrupt")
    assert (await scenario.remote.resolve(request_id, Approve())).output == "paid"
