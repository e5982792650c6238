"""`on_busy="queue"`: messages that arrive while a turn runs."""

import pytest

from gravity import (
    Agent,
    Approve,
    Ask,
    ConfigError,
    Context,
    LimitError,
    Limits,
    ModelError,
    SessionBusyError,
    SessionWaitingError,
    Team,
)
from gravity.testing import call
from tests.helpers import call_transfer, make_agent, reject_card_numbers
from tests.mailbox.scenario import PAY, SESSION, Barrier, BlockingModel, collect_stream, join_text, make_crashing_store


async def test_submitted_messages_are_stored_at_once_and_get_one_reply(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    turn = await scenario.start_turn(barrier)
    for team, text in [(scenario.remote, "a"), (scenario.team, "b"), (scenario.remote, "c")]:
        result = await team.submit(text, SESSION)
        assert (result.status, result.output, result.duplicate) == ("waiting", None, False)
    barrier.release()
    assert (await turn.get_result()).output == "reply 1"
    assert len(scenario.model.requests) == 1
    assert await scenario.get_status() == "ready"
    assert await scenario.store.prune(idle=0) == 0
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert await scenario.get_transcript() == ["first", "reply 1", "a", "b", "c", "reply 2"]
    await scenario.assert_idle()


async def test_resume_runs_queued_messages(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION)
    barrier.release()
    await turn.get_result()
    assert (await scenario.remote.resume(SESSION)).output == "reply 2"
    await scenario.assert_idle()


async def test_queued_runs_keep_arrival_order_and_return_their_own_turns(scenario):
    barrier = Barrier("reply 0")
    scenario.configure(barrier, *(f"reply {index}" for index in range(1, 5)))
    tasks = [await scenario.start_turn(barrier, "message 0")]
    for index, team in enumerate([scenario.remote, scenario.team] * 2, 1):
        tasks.append(await scenario.start_queued(team.run(f"message {index}", SESSION)))
    barrier.release()
    assert [(await task.get_result()).output for task in tasks] == [f"reply {index}" for index in range(5)]
    expected = [f"{role} {index}" for index in range(5) for role in ("message", "reply")]
    assert await scenario.get_transcript() == expected
    await scenario.assert_idle()


async def test_order_holds_across_run_and_submit_without_a_worker(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2", "reply 3", "reply 4")
    await scenario.start_turn(barrier)
    await scenario.remote.submit("submitted 1", SESSION)
    queued_run = await scenario.start_queued(scenario.remote.run("run", SESSION))
    await scenario.team.submit("submitted 2", SESSION)
    barrier.release()
    assert (await queued_run.get_result()).output == "reply 3"
    assert await scenario.sweep_outputs() == ["reply 4"]
    assert (await scenario.get_transcript())[2::2] == ["submitted 1", "run", "submitted 2"]


@pytest.mark.parametrize("method", ["run", "submit"])
async def test_a_message_to_a_free_session_does_not_pass_queued_messages(scenario, method):
    barrier = Barrier("reply")
    scenario.configure(barrier, "reply", "reply")
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION)
    barrier.release()
    await turn.get_result()
    await getattr(scenario.team, method)("third", SESSION)
    await scenario.sweep_outputs()
    assert [event.content for event in await scenario.get_events("user_message")] == ["first", "second", "third"]
    await scenario.assert_idle()


async def test_a_queued_stream_yields_only_its_own_turn(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2", "reply 3")
    await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION)
    stream = await scenario.start_queued(collect_stream(scenario.remote.stream("third", SESSION)))
    barrier.release()
    result, events = await stream.get_result()
    assert result.output == join_text(events) == "reply 3"
    assert [event.content for event in events if event.type == "user_message"] == ["third"]


@pytest.mark.parametrize("on_busy", ["queue", "steer"])
async def test_run_withdraws_its_message_at_the_wait_limit(scenario, on_busy):
    barrier = Barrier("reply 1")
    scenario.configure(barrier)
    turn = await scenario.start_turn(barrier)
    with pytest.raises(SessionBusyError):
        await scenario.remote.run("withdrawn", SESSION, limits=Limits(wait=0.02), on_busy=on_busy)
    barrier.release()
    await turn.get_result()
    assert await scenario.get_transcript() == ["first", "reply 1"]
    await scenario.assert_idle()


async def test_a_cancelled_queued_run_withdraws_its_message(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    await scenario.start_turn(barrier)
    cancelled_run = await scenario.start_queued(scenario.remote.run("withdrawn", SESSION))
    next_run = await scenario.start_queued(scenario.remote.run("second", SESSION))
    await cancelled_run.cancel()
    barrier.release()
    await next_run.get_result()
    assert await scenario.get_transcript() == ["first", "reply 1", "second", "reply 2"]


async def test_a_dead_queued_caller_does_not_block_the_queue(scenario, advance_clock):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    turn = await scenario.start_turn(barrier)
    crashing_store = make_crashing_store(scenario.open_store())
    dead_run = await scenario.start_queued(scenario.make_team(crashing_store).run("unacknowledged", SESSION))
    crashing_store.dead = True
    await dead_run.cancel()
    await scenario.remote.submit("second", SESSION)
    barrier.release()
    await turn.get_result()
    advance_clock(60)
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert await scenario.get_transcript() == ["first", "reply 1", "second", "reply 2"]
    await scenario.assert_idle()


async def test_each_turn_runs_with_the_deps_of_its_own_call(scenario):
    async def get_deps(ctx: Context) -> str:
        return f"{ctx.input} ran as {ctx.deps}"

    barrier = Barrier(call("get_deps"))
    steps = [barrier, "ok", *[call("get_deps"), "ok"] * 3]
    scenario.configure(*steps, tools=[get_deps], deps="team")
    await scenario.start_turn(barrier, deps="ann")
    await scenario.remote.submit("second", SESSION)
    queued_run = await scenario.start_queued(scenario.remote.run("third", SESSION, deps="bob"))
    await scenario.remote.submit("fourth", SESSION)
    barrier.release()
    await queued_run.get_result()
    await scenario.sweep_outputs()
    results = [each["content"] for each in await scenario.session.messages() if each["role"] == "tool"]
    assert results == ["first ran as ann", "second ran as team", "third ran as bob", "fourth ran as team"]


async def test_a_run_does_not_lend_its_deps_to_a_message_submitted_while_idle(scenario):
    scenario.configure("reply 1", "reply 2", deps="team", instructions=lambda ctx: f"Deps: {ctx.deps}")
    await scenario.remote.submit("first", SESSION)
    assert (await scenario.team.run("second", SESSION, deps="ann")).output == "reply 2"
    assert "Deps: team" in scenario.get_request_text(0)
    assert "Deps: ann" in scenario.get_request_text(1)


async def test_a_queued_message_keeps_its_state_and_limits(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier)
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION, state={"plan": "gold"}, limits=Limits(max_turns=0))
    barrier.release()
    await turn.get_result()
    assert await scenario.session.state() == {}
    with pytest.raises(LimitError):
        await scenario.remote.resume(SESSION)
    assert await scenario.session.state() == {"plan": "gold"}


async def test_guards_see_each_queued_message_before_the_model(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2", guards=[reject_card_numbers])
    turn = await scenario.start_turn(barrier)
    for index, text in enumerate(["card 4242", "harmless", "again 4242"]):
        await scenario.remote.submit(text, SESSION, message_id=f"m{index}")
    barrier.release()
    await turn.get_result()
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert "harmless" in scenario.get_request_text()
    assert "4242" not in scenario.get_request_text()
    results = [await scenario.team.peek(SESSION, message_id=f"m{index}") for index in range(3)]
    assert [result.status for result in results] == ["failed", "completed", "failed"]
    assert results[0].error[0] == "GuardError"


async def test_a_failed_turn_loses_no_queued_message(scenario):
    barrier = Barrier(ModelError("bad request", status=400))
    scenario.configure(barrier, "reply 2")
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION)
    barrier.release()
    with pytest.raises(ModelError):
        await turn.get_result()
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert "second" in scenario.get_request_text()


async def test_a_turn_at_its_limit_is_failed_and_loses_no_queued_message(scenario):
    scenario.configure(call("search"), "reply 2")
    turn = await scenario.start_turn(scenario.tool_barrier, message_id="m1", limits=Limits(max_turns=1))
    await scenario.remote.submit("second", SESSION)
    scenario.tool_barrier.release()
    with pytest.raises(LimitError):
        await turn.get_result()
    assert await scenario.sweep_outputs() == ["reply 2"]
    result = await scenario.team.peek(SESSION, message_id="m1")
    assert (result.status, result.output, result.error[0]) == ("failed", None, "LimitError")


async def queue_behind_approval(scenario, *steps, **options):
    """Submit a message during a turn that then waits for an approval. Returns the request's id."""
    barrier = Barrier(PAY)
    scenario.configure(barrier, *steps)
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION, **options)
    barrier.release()
    (request,) = (await turn.get_result()).pending
    return request.id


async def test_under_raise_a_queued_message_waits_until_the_requests_close(scenario):
    request_id = await queue_behind_approval(scenario, "paid", "reply 2")
    assert await scenario.sweep_outputs() == []
    assert await scenario.get_status() == "waiting"
    assert (await scenario.remote.resolve(request_id, Approve())).output == "paid"
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert await scenario.get_transcript() == ["first", "paid", "second", "reply 2"]
    await scenario.assert_idle()


async def test_under_raise_a_queued_message_runs_once_the_request_expires(scenario, advance_clock):
    async def confirm() -> Ask:
        return Ask("Are you sure?", expires_in=60)

    barrier = Barrier(call("confirm"))
    scenario.configure(barrier, "expired", "reply 2", tools=[confirm])
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("second", SESSION)
    barrier.release()
    await turn.get_result()
    advance_clock(120)
    assert await scenario.sweep_outputs() == ["expired", "reply 2"]


@pytest.mark.parametrize(("on_pending", "pending_count"), [("keep", 1), ("cancel", 0)])
async def test_a_queued_message_follows_its_on_pending(scenario, on_pending, pending_count):
    await queue_behind_approval(scenario, "reply 2", on_pending=on_pending)
    assert await scenario.sweep_outputs() == ["reply 2"]
    assert len(await scenario.store.pending()) == pending_count
    assert scenario.payments == []


async def test_a_later_message_that_cancels_the_requests_takes_the_parked_one_along(scenario):
    await queue_behind_approval(scenario, "reply")
    assert (await scenario.remote.run("third", SESSION, on_pending="cancel")).output == "reply"
    assert await scenario.get_transcript() == ["first", "second", "third", "reply"]
    await scenario.assert_idle()


async def test_a_queued_run_raises_if_requests_wait_when_its_turn_would_begin(scenario):
    barrier = Barrier(PAY)
    scenario.configure(barrier)
    await scenario.start_turn(barrier)
    queued_run = await scenario.start_queued(scenario.remote.run("second", SESSION))
    barrier.release()
    with pytest.raises(SessionWaitingError):
        await queued_run.get_result()
    assert await scenario.store.read_commands(SESSION) == []
    assert await scenario.get_transcript() == ["first"]


async def test_a_queued_message_waits_for_the_whole_turn_of_a_handoff_loop(scenario):
    barrier = Barrier(call_transfer("Billing"))
    billing = make_agent("Billing", "reply 1", "reply 2", store=scenario.store)
    triage = Agent("Triage", model=BlockingModel(barrier), handoffs=[billing], store=scenario.store)
    remote = Team([triage])
    turn = scenario.start(triage.run("first", SESSION))
    await barrier.wait_until_entered()
    await remote.submit("second", SESSION)
    barrier.release()
    assert (await turn.get_result()).handoff.target == "Billing"
    assert await remote.sweep() == []
    assert (await billing.resume(SESSION)).output == "reply 1"
    assert [result.output for result in await remote.sweep()] == ["reply 2"]
    assert await scenario.get_transcript() == ["first", "reply 1", "second", "reply 2"]


async def test_a_single_agent_queues_its_runs(scenario):
    barrier = Barrier("reply 1")
    agent = Agent("Support", model=BlockingModel(barrier, "reply 2"), store=scenario.store)
    scenario.start(agent.run("first", SESSION))
    await barrier.wait_until_entered()
    queued_run = await scenario.start_queued(agent.run("second", SESSION))
    barrier.release()
    assert (await queued_run.get_result()).output == "reply 2"


async def test_a_tool_can_submit_to_its_own_session(scenario):
    async def add_message(ctx: Context) -> None:
        await scenario.team.submit("second", ctx.session_id)

    scenario.configure(call("add_message"), "reply 1", "reply 2", tools=[add_message])
    assert (await scenario.team.run("first", SESSION)).output == "reply 1"
    assert await scenario.sweep_outputs() == ["reply 2"]


@pytest.mark.parametrize("backend", ["memory"])
async def test_a_full_mailbox_refuses_messages_but_not_a_cancellation(scenario):
    barrier = Barrier("unused")
    scenario.configure(barrier, "reply")
    await scenario.start_turn(barrier)
    texts = [f"message {index}" for index in range(1000)]
    for text in texts:
        await scenario.remote.submit(text, SESSION, message_id=text)
    for method in (scenario.remote.submit, scenario.remote.run):
        with pytest.raises(LimitError, match="mailbox"):
            await method("refused", SESSION)
    assert (await scenario.remote.submit(texts[0], SESSION, message_id=texts[0])).duplicate
    assert (await scenario.remote.cancel_turn(SESSION)).status == "cancelled"
    assert await scenario.sweep_outputs() == ["reply"]
    assert await scenario.get_transcript() == ["first", *texts, "reply"]


@pytest.mark.parametrize("backend", ["memory"])
async def test_an_unknown_on_busy_is_refused(scenario):
    scenario.configure()
    with pytest.raises(ConfigError, match="on_busy"):
        await scenario.team.submit("first", SESSION, on_busy="drop")
    assert await scenario.store.sessions() == []
