"""`Team.schedule_prompt`."""

import math
from datetime import timedelta

import pytest

from gravity import Approve, ConfigError
from tests.helpers import call_transfer, get_request_text, make_agent
from tests.mailbox.scenario import PAY, SESSION, Barrier

NOTE = "Ask whether the parcel came."


async def test_a_prompt_survives_a_restart_and_fires_once(scenario, advance_clock):
    scenario.configure("reply", "Did it come?")
    await scenario.team.run("first", SESSION)
    await scenario.team.schedule_prompt(SESSION, NOTE, delay=timedelta(days=1))
    assert await scenario.sweep_outputs() == []
    assert await scenario.store.prune(idle=0) == 0
    advance_clock(86_401)
    sweeps = [scenario.start(scenario.make_team(scenario.open_store()).sweep()) for _ in range(2)]
    assert [result.output for sweep in sweeps for result in await sweep.get_result()] == ["Did it come?"]
    assert NOTE in scenario.get_request_text()
    assert await scenario.get_transcript() == ["first", "reply", "Did it come?"]
    await scenario.assert_idle()


async def test_a_prompt_goes_to_the_agent_that_is_active_when_it_fires(scenario, advance_clock):
    billing = make_agent("Billing", "reply", "Did it come?")
    scenario.configure(call_transfer("Billing"), handoffs=[billing])
    await scenario.remote.schedule_prompt(SESSION, NOTE, delay=60)
    await scenario.team.run("first", SESSION)
    assert NOTE not in get_request_text(billing)
    advance_clock(61)
    assert await scenario.sweep_outputs() == ["Did it come?"]


async def test_a_prompt_can_begin_a_session(scenario):
    scenario.configure("Did it come?")
    await scenario.remote.schedule_prompt(SESSION, NOTE)
    assert (await scenario.team.resume(SESSION)).output == "Did it come?"
    await scenario.assert_idle()


async def test_a_prompt_that_is_due_waits_for_the_running_turn(scenario):
    barrier = Barrier("reply")
    scenario.configure(barrier, "Did it come?")
    turn = await scenario.start_turn(barrier)
    await scenario.remote.schedule_prompt(SESSION, NOTE)
    barrier.release()
    assert (await turn.get_result()).output == "reply"
    assert await scenario.sweep_outputs() == ["Did it come?"]
    await scenario.assert_idle()


async def test_prompts_fire_in_the_order_of_their_due_times(scenario, advance_clock):
    scenario.configure("reply 1", "reply 2")
    await scenario.remote.schedule_prompt(SESSION, "later", delay=120)
    await scenario.remote.schedule_prompt(SESSION, "sooner", delay=60)
    advance_clock(180)
    await scenario.sweep_outputs()
    assert [event.text for event in await scenario.get_events("prompt_fired")] == ["sooner", "later"]
    await scenario.assert_idle()


@pytest.mark.parametrize(("cancel_on_message", "expected_outputs"), [(True, []), (False, ["Did it come?"])])
async def test_cancel_on_message(scenario, advance_clock, cancel_on_message, expected_outputs):
    scenario.configure("reply", "Did it come?")
    await scenario.remote.schedule_prompt(SESSION, NOTE, delay=60, cancel_on_message=cancel_on_message)
    await scenario.team.run("first", SESSION)
    advance_clock(61)
    assert await scenario.sweep_outputs() == expected_outputs
    await scenario.assert_idle()


async def test_a_queued_message_cancels_a_prompt_that_is_due(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    turn = await scenario.start_turn(barrier)
    await scenario.remote.schedule_prompt(SESSION, NOTE, cancel_on_message=True)
    await scenario.remote.submit("second", SESSION)
    barrier.release()
    await turn.get_result()
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert await scenario.get_events("prompt_fired") == []
    await scenario.assert_idle()


async def test_a_prompt_leaves_requests_open(scenario):
    scenario.configure(PAY, "still waiting", "paid")
    request_id = await scenario.open_approval()
    await scenario.remote.schedule_prompt(SESSION, NOTE)
    assert await scenario.sweep_outputs() == ["still waiting"]
    assert (await scenario.team.resolve(request_id, Approve())).output == "paid"


@pytest.mark.parametrize("backend", ["memory"])
@pytest.mark.parametrize(("text", "delay"), [(" ", 0), (None, 0), (NOTE, -1), (NOTE, math.inf), (NOTE, "1 day")])
async def test_invalid_arguments_are_refused(scenario, text, delay):
    scenario.configure()
    with pytest.raises(ConfigError):
        await scenario.team.schedule_prompt(SESSION, text, delay=delay)
    assert await scenario.store.sessions() == []
