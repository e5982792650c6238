"""`Wait` and `Team.send_signal`."""

import pytest

from gravity import Answer, ConfigError, Deny, InvalidAnswerError, LimitError, Wait
from gravity.testing import call
from tests.helpers import get_tool_results
from tests.mailbox.scenario import SESSION, Barrier, collect_stream

EXPORT = call("export")
SIGNAL = "export-done"


async def test_a_signal_becomes_the_result_of_the_call(scenario):
    scenario.configure(EXPORT, "exported")
    result, _ = await collect_stream(scenario.team.stream("first", SESSION))
    assert (result.status, [request.kind for request in result.pending]) == ("waiting", ["signal"])
    assert await scenario.store.pending() == []
    assert await scenario.sweep_outputs() == []
    assert await scenario.store.prune(idle=0) == 0
    await scenario.remote.send_signal(SESSION, SIGNAL, 4711)
    assert len(scenario.model.requests) == 1
    assert await scenario.sweep_outputs() == ["exported"]
    assert get_tool_results(scenario) == ["4711"]
    await scenario.assert_idle()


@pytest.mark.parametrize("answer", [Answer(1), Deny()], ids=["answer", "deny"])
async def test_no_person_can_answer_a_wait(scenario, answer):
    scenario.configure(EXPORT)
    request_id = await scenario.open_approval()
    with pytest.raises(InvalidAnswerError):
        await scenario.team.resume(SESSION, {request_id: answer})
    with pytest.raises(InvalidAnswerError):
        await scenario.team.resolve(request_id, answer)
    assert len(await scenario.session.pending()) == 1


async def test_a_signal_that_does_not_fit_is_refused_and_the_wait_stays_open(scenario):
    scenario.configure(EXPORT, "exported")
    await scenario.team.run("first", SESSION)
    with pytest.raises(InvalidAnswerError, match=SIGNAL):
        await scenario.remote.send_signal(SESSION, SIGNAL, "many", message_id="s1")
    assert not (await scenario.remote.send_signal(SESSION, SIGNAL, 4711, message_id="s1")).duplicate
    assert (await scenario.team.resume(SESSION)).output == "exported"


async def test_a_signal_before_the_first_message_is_kept(scenario):
    scenario.configure(EXPORT, "exported")
    await scenario.remote.send_signal(SESSION, SIGNAL, 4711)
    assert await scenario.sweep_outputs() == []
    assert (await scenario.team.run("first", SESSION)).output == "exported"
    assert get_tool_results(scenario) == ["4711"]


async def test_a_signal_that_arrives_while_the_tool_runs_is_kept(scenario):
    async def start_job() -> Wait:
        await scenario.tool_barrier.block()
        return Wait("job-done")

    scenario.configure(call("start_job"), "done", tools=[start_job])
    turn = await scenario.start_turn(scenario.tool_barrier)
    assert not (await scenario.remote.send_signal(SESSION, "job-done", {"rows": 3}, message_id="s1")).duplicate
    assert (await scenario.remote.send_signal(SESSION, "job-done", {"rows": 3}, message_id="s1")).duplicate
    scenario.tool_barrier.release()
    await turn.get_result()
    await scenario.sweep_outputs()
    assert await scenario.get_transcript() == ["first", "done"]
    assert "rows" in get_tool_results(scenario)[0]
    await scenario.assert_idle()


async def test_early_signals_are_matched_by_name_in_order_and_only_if_they_fit(scenario):
    scenario.configure(EXPORT, EXPORT, "exported")
    for signal, data in [("other", 9), (SIGNAL, "many"), (SIGNAL, 1), (SIGNAL, 2)]:
        await scenario.remote.send_signal(SESSION, signal, data)
    assert (await scenario.team.run("first", SESSION)).output == "exported"
    assert get_tool_results(scenario) == ["1", "2"]


async def test_a_redelivered_signal_does_not_answer_a_later_wait(scenario):
    scenario.configure(EXPORT, "exported", EXPORT)
    await scenario.team.run("first", SESSION)
    await scenario.remote.send_signal(SESSION, SIGNAL, 1, message_id="s1")
    await scenario.sweep_outputs()
    await scenario.team.run("second", SESSION)
    assert (await scenario.remote.send_signal(SESSION, SIGNAL, 1, message_id="s1")).duplicate
    assert await scenario.sweep_outputs() == []
    assert len(await scenario.session.pending()) == 1


async def test_a_wait_expires(scenario, advance_clock):
    scenario.configure(call("export", expires_in=60), "too slow")
    await scenario.team.run("first", SESSION)
    assert await scenario.sweep_outputs() == []
    advance_clock(120)
    assert await scenario.sweep_outputs() == ["too slow"]
    assert [event.status for event in await scenario.get_events("tool_finished")] == ["expired"]
    await scenario.assert_idle()


async def test_a_signal_after_the_deadline_does_not_answer_the_wait(scenario, advance_clock):
    scenario.configure(call("export", expires_in=60), "too slow")
    await scenario.team.run("first", SESSION)
    advance_clock(120)
    await scenario.remote.send_signal(SESSION, SIGNAL, 1)
    await scenario.sweep_outputs()
    assert [event.status for event in await scenario.get_events("tool_finished")] == ["expired"]


@pytest.mark.parametrize("on_pending", ["raise", "cancel"])
async def test_the_chat_continues_during_a_wait(scenario, on_pending):
    scenario.configure(EXPORT, "still working", "exported")
    await scenario.team.run("first", SESSION)
    result = await scenario.team.run("second", SESSION, on_pending=on_pending)
    assert (result.output, len(result.pending)) == ("still working", 1)
    await scenario.remote.send_signal(SESSION, SIGNAL, 4711)
    assert await scenario.sweep_outputs() == ["exported"]
    assert "4711" in scenario.get_request_text()
    await scenario.assert_idle()


async def test_a_signal_reaches_a_session_that_runs_a_later_turn(scenario):
    barrier = Barrier("still working")
    scenario.configure(EXPORT, barrier, "exported")
    await scenario.team.run("first", SESSION)
    turn = await scenario.start_turn(barrier, "second")
    with pytest.raises(InvalidAnswerError):
        await scenario.remote.send_signal(SESSION, SIGNAL, "many")
    await scenario.remote.send_signal(SESSION, SIGNAL, 4711)
    barrier.release()
    outputs = [(await turn.get_result()).output, *await scenario.sweep_outputs()]
    assert outputs[-1] == "exported"
    assert "4711" in scenario.get_request_text()
    await scenario.assert_idle()


@pytest.mark.parametrize("backend", ["memory"])
@pytest.mark.parametrize("is_held", [False, True])
async def test_early_signals_are_bounded_and_none_that_was_acknowledged_is_dropped(scenario, is_held):
    barrier = Barrier("reply")
    scenario.configure(EXPORT, barrier, "exported")
    await scenario.team.run("first", SESSION)
    turn = await scenario.start_turn(barrier, "second")
    if not is_held:
        barrier.release()
        await turn.get_result()
    for index in range(100):
        await scenario.remote.send_signal(SESSION, f"unknown-{index}")
    with pytest.raises(LimitError, match="100 signals"):
        await scenario.remote.send_signal(SESSION, "unknown-100")
    await scenario.remote.send_signal(SESSION, SIGNAL, 1)
    barrier.release()
    await turn.get_result()
    await scenario.sweep_outputs()
    assert (await scenario.get_transcript())[-1] == "exported"


@pytest.mark.parametrize("backend", ["memory"])
@pytest.mark.parametrize(("signal", "data"), [("", 1), (None, 1), (SIGNAL, object())])
async def test_invalid_arguments_are_refused(scenario, signal, data):
    scenario.configure()
    with pytest.raises(ConfigError):
        await scenario.team.send_signal(SESSION, signal, data)
    assert await scenario.store.sessions() == []
