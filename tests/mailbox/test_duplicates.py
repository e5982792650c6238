"""`Result.duplicate`, and answers that need no lease."""

import pytest

from gravity import (
    AlreadyResolvedError,
    Answer,
    Approve,
    Deny,
    InvalidAnswerError,
    MessageConflictError,
    ModelError,
)
from gravity.testing import call
from tests.mailbox.scenario import PAY, SESSION, Barrier, make_crashing_store


async def test_a_repeat_of_a_finished_turn_is_a_duplicate(scenario):
    scenario.configure("reply")
    assert not (await scenario.team.run("first", SESSION, message_id="m1")).duplicate
    for method in (scenario.remote.run, scenario.remote.submit):
        result = await method("first", SESSION, message_id="m1")
        assert (result.duplicate, result.output) == (True, "reply")


async def test_a_repeat_that_finishes_the_turn_is_not_a_duplicate(scenario):
    scenario.configure(ModelError("bad request", status=400), "reply")
    with pytest.raises(ModelError):
        await scenario.team.run("first", SESSION, message_id="m1")
    result = await scenario.remote.run("first", SESSION, message_id="m1")
    assert (result.duplicate, result.output) == (False, "reply")


@pytest.mark.parametrize("on_busy", ["queue", "steer", "interrupt"])
async def test_a_repeat_of_the_running_turn_does_not_disturb_it(scenario, on_busy):
    barrier = Barrier("reply")
    scenario.configure(barrier)
    turn = await scenario.start_turn(barrier, message_id="m1")
    repeat = scenario.start(scenario.remote.run("first", SESSION, message_id="m1", on_busy=on_busy))
    assert (await scenario.remote.submit("first", SESSION, message_id="m1", on_busy=on_busy)).duplicate
    with pytest.raises(MessageConflictError):
        await scenario.remote.submit("other text", SESSION, message_id="m1", on_busy=on_busy)
    barrier.release()
    results = [await turn.get_result(), await repeat.get_result()]
    assert [(result.output, result.duplicate) for result in results] == [("reply", False), ("reply", True)]
    await scenario.assert_idle()


async def test_a_repeat_of_a_queued_message_is_stored_once(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    turn = await scenario.start_turn(barrier)
    assert not (await scenario.remote.submit("second", SESSION, message_id="m2")).duplicate
    assert (await scenario.team.submit("second", SESSION, message_id="m2")).duplicate
    with pytest.raises(MessageConflictError):
        await scenario.team.submit("other text", SESSION, message_id="m2")
    barrier.release()
    await turn.get_result()
    assert (await scenario.team.submit("second", SESSION, message_id="m2")).duplicate
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert await scenario.get_transcript() == ["first", "reply 1", "second", "reply 2"]


@pytest.mark.parametrize("on_busy", ["queue", "steer"])
async def test_of_two_queued_runs_with_one_id_one_is_a_duplicate(scenario, on_busy):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    await scenario.start_turn(barrier)
    tasks = [
        await scenario.start_queued(team.run("second", SESSION, message_id="m2", on_busy=on_busy))
        for team in (scenario.team, scenario.remote)
    ]
    barrier.release()
    results = [await task.get_result() for task in tasks]
    assert sorted((result.duplicate, result.output) for result in results) == [(False, "reply 2"), (True, "reply 2")]
    assert len(await scenario.get_events("user_message")) == 2


async def test_a_queued_run_that_repeats_a_queued_submit_replies_once(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION, message_id="m2")
    repeat = await scenario.start_queued(scenario.remote.run("second", SESSION, message_id="m2"))
    barrier.release()
    result = await repeat.get_result()
    assert (result.output, result.duplicate) == ("reply 2", False)
    await scenario.assert_idle()


async def test_a_repeat_is_still_a_duplicate_after_it_ran_other_queued_work(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2", "reply 3")
    await scenario.start_turn(barrier)
    original = await scenario.start_queued(scenario.remote.run("second", SESSION, message_id="m2"))
    await scenario.remote.submit("third", SESSION)
    repeat = await scenario.start_queued(scenario.remote.run("second", SESSION, message_id="m2"))
    barrier.release()
    results = [await original.get_result(), await repeat.get_result()]
    assert [(result.output, result.duplicate) for result in results] == [("reply 2", False), ("reply 2", True)]


async def test_the_first_answer_to_a_held_session_wins_and_the_second_learns_at_once(scenario):
    scenario.configure([PAY, call("search")], "paid")
    turn = await scenario.start_turn(scenario.tool_barrier)
    await scenario.wait_for_events("request_opened")
    (request,) = await scenario.store.pending()
    await scenario.remote.submit(session=SESSION, answers={request.id: Approve(by="ann")})
    with pytest.raises(AlreadyResolvedError) as error:
        await scenario.team.resolve(request.id, Deny(by="bob"))
    assert (error.value.outcome, error.value.by) == ("approved", "ann")
    scenario.tool_barrier.release()
    assert (await turn.get_result()).output == "paid"
    assert scenario.payments == [5]
    await scenario.assert_idle()


async def test_resolve_on_a_held_session_returns_the_result_of_the_turn(scenario):
    scenario.configure([PAY, call("search")], "paid")
    await scenario.start_turn(scenario.tool_barrier)
    await scenario.wait_for_events("request_opened")
    (request,) = await scenario.store.pending()
    answer = await scenario.start_queued(scenario.remote.resolve(request.id, Approve()))
    scenario.tool_barrier.release()
    assert (await answer.get_result()).output == "paid"
    assert scenario.payments == [5]


async def test_a_second_answer_does_not_wait_for_the_approved_tool(scenario):
    scenario.configure(call("pay_slowly", amount=5), "paid")
    request_id = await scenario.open_approval()
    scenario.start(scenario.team.resolve(request_id, Approve(by="ann")))
    await scenario.tool_barrier.wait_until_entered()
    try:
        with pytest.raises(AlreadyResolvedError, match="approved by 'ann'"):
            await scenario.remote.resolve(request_id, Deny(by="bob"))
    finally:
        scenario.tool_barrier.release()


async def test_of_racing_answers_exactly_one_wins(scenario):
    scenario.configure(PAY, "paid")
    request_id = await scenario.open_approval()
    teams = {name: scenario.make_team(make_crashing_store(scenario.open_store())) for name in "abcde"}
    tasks = {name: scenario.start(team.resolve(request_id, Approve(by=name))) for name, team in teams.items()}
    reported_winners = []
    winner_count = 0
    for name, task in tasks.items():
        try:
            assert (await task.get_result()).output == "paid"
            reported_winners.append(name)
            winner_count += 1
        except AlreadyResolvedError as error:
            reported_winners.append(error.by)
    (resolution,) = await scenario.get_events("request_resolved")
    assert (winner_count, reported_winners) == (1, [resolution.by] * 5)
    assert scenario.payments == [5]
    await scenario.assert_idle()


async def test_an_invalid_answer_to_a_held_session_is_refused_at_once(scenario):
    barrier = Barrier("reply 2")
    scenario.configure(call("ask_seats"), barrier, "booked")
    request_id = await scenario.open_approval()
    turn = await scenario.start_turn(barrier, "second", on_pending="keep")
    with pytest.raises(InvalidAnswerError):
        await scenario.remote.submit(session=SESSION, answers={request_id: Answer("many")})
    await scenario.remote.submit(session=SESSION, answers={request_id: Answer(2)})
    barrier.release()
    await turn.get_result()
    await scenario.sweep_outputs()
    assert (await scenario.get_transcript())[-1] == "booked"
    await scenario.assert_idle()
