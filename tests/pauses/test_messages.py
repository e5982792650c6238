"""Messages that arrive while requests wait, arrive twice, or are submitted for another worker."""

import pytest

from gravity import (
    Agent,
    AlreadyResolvedError,
    Answer,
    Approve,
    Context,
    Deny,
    GuardError,
    Human,
    InvalidAnswerError,
    MemoryStore,
    ModelError,
    SessionWaitingError,
    Team,
    handoff,
    history,
    tool,
)
from gravity.testing import call
from tests.helpers import (
    CheckedModel,
    call_transfer,
    gated_pay,
    get_pending_id,
    get_request_text,
    get_tool_results,
    make_agent,
)
from tests.pauses.harness import PAY, TRANSFER_TO_B


async def open_and_keep_request(team, session="s"):
    """Open a request, send a second message with `on_pending="keep"`, and return the request id."""
    request = get_pending_id(await team.run("Go", session))
    result = await team.run("Meanwhile?", session, on_pending="keep")
    assert get_pending_id(result) == request
    return request


@pytest.mark.parametrize("send", ["run", "submit"])
async def test_message_is_rejected_by_default_and_text_never_approves(harness, send):
    team = harness.make_team(PAY)
    await team.run("Go", "s")
    events_before = await harness.session.events()
    with pytest.raises(SessionWaitingError, match="on_pending"):
        await getattr(team, send)("Yes, I approve", "s", state={"a": 1}, message_id="m")
    assert (harness.effects, await harness.session.events()) == ([], events_before)


async def test_cancel_closes_requests_and_parallel_handoff(harness):
    team = harness.make_team([PAY, call("ask"), call("email"), TRANSFER_TO_B], "Dropped.")
    requests = (await team.run("Go", "s")).pending
    result = await team.run("Forget it", "s", on_pending="cancel")
    assert (result.output, result.path, result.pending) == ("Dropped.", ["A"], [])
    assert [text.split(":")[0] for text in get_tool_results(team)[:3]] == ["Cancelled", "Cancelled", "email sent"]
    for request in requests:
        with pytest.raises(AlreadyResolvedError, match="cancelled"):
            await team.resolve(request.id, Deny())
    assert sorted(harness.effects) == ["ask", "email"]
    await harness.assert_idle()


@pytest.mark.parametrize(
    ("tool_call", "answer", "expected_text"),
    [
        (PAY, Approve(), "paid 5"),
        (PAY, Approve({"amount": 2}), "paid 2"),
        (PAY, Deny("no budget"), "no budget"),
        (call("ask"), Answer(4242), "4242"),
    ],
)
async def test_keep_continues_and_outcome_is_appended_later(harness, open_store, tool_call, answer, expected_text):
    team = harness.make_team(tool_call, "Still waiting.")
    request = await open_and_keep_request(team)
    result = await team.resume("s")
    assert (result.status, result.output, get_pending_id(result)) == ("completed", "Still waiting.", request)
    assert "awaiting" in get_tool_results(team)[0]

    later = harness.make_team("Here is the outcome.", store=open_store())
    assert (await later.resolve(request, answer)).output == "Here is the outcome."
    earlier = team.model.requests[-1].messages
    now = later.model.requests[-1].messages
    assert now[: len(earlier)] == earlier and expected_text in now[-1]["content"]
    await harness.assert_idle()


async def test_kept_request_still_blocks_by_default_and_can_be_cancelled(harness):
    team = harness.make_team(PAY, "Still waiting.", "Dropped.")
    await open_and_keep_request(team)
    with pytest.raises(SessionWaitingError):
        await team.run("Hello?", "s")
    assert (await team.run("Forget it", "s", on_pending="cancel")).output == "Dropped."
    assert "Cancelled" in get_request_text(team) and harness.effects == []
    await harness.assert_idle()


async def test_kept_request_expiry_is_reported_to_agent(harness, advance_clock):
    team = harness.make_team(PAY, "Still waiting.", "It lapsed.", tools=[tool(harness.pay, expires_in=60)])
    await open_and_keep_request(team)
    advance_clock(61)
    assert [result.output for result in await team.sweep()] == ["It lapsed."]
    assert "Expired" in get_request_text(team) and harness.effects == []


async def test_keep_permanently_rejects_handoff_parallel_to_request(harness):
    team = harness.make_team([PAY, TRANSFER_TO_B], "Still waiting.", "Paid.")
    assert (await team.resolve(await open_and_keep_request(team), Approve())).last_agent.name == "A"
    assert (len(await harness.get_events("handoff_rejected")), await harness.get_events("handoff_started")) == (1, [])


async def test_identical_calls_join_open_request(harness):
    team = harness.make_team(PAY, call("pay", '{ "amount" : 5 }'), PAY, "Paid.")
    request = await open_and_keep_request(team)
    assert get_pending_id(await team.run("And now?", "s", on_pending="keep")) == request
    assert (await team.resolve(request, Approve())).output == "Paid."
    assert harness.effects == ["pay 5"] and "paid 5" in get_request_text(team)
    assert len(await harness.get_events("request_opened")) == 1
    await harness.assert_idle()


async def test_identical_question_joins_without_running_tool(harness):
    team = harness.make_team(call("ask"), call("ask"), "Thanks.")
    await team.resolve(await open_and_keep_request(team), Answer(4242))
    assert harness.effects == ["ask"] and "4242" in get_request_text(team)


async def test_identical_call_by_next_agent_joins_open_request(harness):
    team = harness.make_team(
        PAY, TRANSFER_TO_B, PAY, "Paid.", agents=[harness.make_agent(handoffs=[harness.make_agent("B")])]
    )
    result = await team.resolve(await open_and_keep_request(team), Approve())
    assert (result.output, result.last_agent.name, harness.effects) == ("Paid.", "B", ["pay 5"])


async def test_different_call_opens_separate_request(harness):
    team = harness.make_team(PAY, call("pay", amount=6), "Both are paid.")
    await team.run("Go", "s")
    old, new = (await team.run("Six as well", "s", on_pending="keep")).pending
    assert (await team.resolve(old.id, Approve())).status == "waiting"
    assert (await team.resolve(new.id, Approve())).output == "Both are paid."
    assert (
        harness.effects == ["pay 5", "pay 6"]
        and "paid 5" in get_request_text(team)
        and "paid 6" in get_request_text(team)
    )


async def test_after_handoff_senders_tool_runs_and_active_agent_replies(harness):
    team = harness.make_team(PAY, TRANSFER_TO_B, "B here.", "It is paid.", "Welcome.")
    result = await team.resolve(await open_and_keep_request(team), Approve())
    assert (result.output, result.last_agent.name, harness.effects) == ("It is paid.", "B", ["pay 5"])
    assert team.model.requests[-1].agent == "B" and "paid 5" in get_request_text(team)
    assert (await team.run("Thanks", "s")).last_agent.name == "B"
    await harness.assert_idle()


@pytest.mark.parametrize("answered_at", ["A", "B"])
@pytest.mark.parametrize(("answer", "expected_effects"), [(Approve(), ["pay 5"]), (Deny(), [])])
async def test_keep_in_manual_loop(harness, answered_at, answer, expected_effects):
    model = CheckedModel(PAY, TRANSFER_TO_B, "B here.", "That is the outcome.")
    agents = {
        "A": harness.make_agent(handoffs=["B"], model=model, store=harness.store),
        "B": Agent("B", model=model, store=harness.store),
    }

    async def follow_handoffs(result):
        for _ in range(4):
            if not result.handoff:
                return result
            result = await agents[result.handoff.target].resume("s")
        pytest.fail("The handoff loop did not terminate.")

    request = get_pending_id(await agents["A"].run("Go", "s"))
    assert get_pending_id(await follow_handoffs(await agents["A"].run("Meanwhile?", "s", on_pending="keep"))) == request
    result = await follow_handoffs(await agents[answered_at].resume("s", {request: answer}))
    assert (result.output, result.last_agent.name, harness.effects) == ("That is the outcome.", "B", expected_effects)
    await harness.assert_idle()


async def test_outcome_is_stored_without_model_call_while_human_is_active(harness):
    team = harness.make_team(PAY, call("transfer_to_staff"), agents=[harness.make_agent(handoffs=[Human("Staff")])])
    request = get_pending_id(await team.run("Go", "s"))
    await team.run("A person, please", "s", on_pending="keep")
    result = await team.resolve(request, Approve())
    assert (result.status, [each.kind for each in result.pending], harness.effects) == ("waiting", ["human"], ["pay 5"])
    assert "paid 5" in str(await harness.session.messages())
    with pytest.raises(InvalidAnswerError):
        await team.resolve(get_pending_id(result), Approve())


@pytest.mark.parametrize("mode", ["keep", "cancel"])
async def test_message_while_worker_waits_goes_to_lead(harness, mode):
    lead = Agent("Lead", handoffs=[handoff(harness.make_agent("Worker"), returns=True)])
    team = harness.make_team(call("transfer_to_worker"), PAY, "Noted.", "It is paid.", agents=[lead])
    request = get_pending_id(await team.run("Go", "s"))
    result = await team.run("Meanwhile?", "s", on_pending=mode)
    if mode == "keep":
        result = await team.resolve(request, Approve())
        assert "paid 5" in get_request_text(team)
    assert result.last_agent.name == "Lead"
    await harness.assert_idle()


async def test_kept_call_state_update_applies_when_it_runs(harness):
    @tool(needs_approval=True)
    def mark(ctx: Context):
        ctx.update(marked=True)

    team = harness.make_team(call("mark"), "Still waiting.", "Marked.", tools=[mark])
    await team.resolve(await open_and_keep_request(team), Approve())
    assert await harness.session.state() == {"marked": True}


async def test_duplicate_message_id_returns_result_of_its_turn(harness, open_store):
    team = harness.make_team(TRANSFER_TO_B, "One.", "Two.")
    first = await team.run("Hi", "s", message_id="m1")
    await team.run("Hi", "s", message_id="m2")
    events_before = await harness.session.events()
    team = harness.make_team(store=open_store())
    again = await team.run("Hi", "s", message_id="m1")
    assert (again.status, again.output, again.path, again.run_id) == ("completed", "One.", ["A", "B"], first.run_id)
    assert (await team.run("Hi", "s", message_id="m2")).output == "Two."
    assert await harness.session.events() == events_before
    assert (await harness.make_team("Fresh.").run("Hi", "other", message_id="m1")).output == "Fresh."


@pytest.mark.parametrize("mode", ["raise", "cancel", "keep"])
async def test_duplicate_message_id_leaves_its_request_open(harness, mode):
    team = harness.make_team(PAY)
    first = await team.run("Go", "s", message_id="m")
    again = await team.run("Go", "s", message_id="m", on_pending=mode)
    assert (again.status, again.pending) == ("waiting", first.pending)


async def test_duplicate_message_id_retries_after_model_error(harness):
    team = harness.make_team(call("email"), ModelError("down"), "Done.")
    with pytest.raises(ModelError):
        await team.run("Go", "s", message_id="m")
    assert (await team.run("Go", "s", message_id="m")).output == "Done."
    assert (len(await harness.get_events("user_message")), harness.effects) == (1, ["email"])


async def test_duplicate_message_id_in_manual_loop_starts_no_turn(harness):
    model = CheckedModel(TRANSFER_TO_B, "B here.")
    a = Agent("A", handoffs=["B"], model=model, store=harness.store)
    b = Agent("B", model=model, store=harness.store)
    for _ in range(2):
        assert (await a.run("Go", "s", message_id="m")).handoff.target == "B"
    await b.resume("s")
    result = await a.run("Go", "s", message_id="m")
    assert (result.status, result.output) == ("completed", "B here.")


@pytest.mark.parametrize("worker_method", ["resume", "sweep"])
async def test_submit_stores_work_for_another_worker(harness, open_store, worker_method):
    frontend = harness.make_team()
    worker = harness.make_team(PAY, "Done.", store=open_store())

    async def run_worker():
        return await worker.resume("s") if worker_method == "resume" else (await worker.sweep())[0]

    for _ in range(2):
        assert (await frontend.submit("Go", "s", message_id="m")).status == "waiting"
    assert await harness.session.messages() == [{"role": "user", "content": "Go"}]
    request = get_pending_id(await run_worker())
    with pytest.raises(InvalidAnswerError):
        await frontend.submit(session="s", answers={request: Answer(1)})
    await frontend.submit(session="s", answers={request: Approve()})
    with pytest.raises(AlreadyResolvedError):
        await frontend.submit(session="s", answers={request: Deny()})
    assert (harness.effects, await harness.store.pending()) == ([], [])
    assert ((await run_worker()).output, harness.effects, frontend.model.requests) == ("Done.", ["pay 5"], [])
    await harness.assert_idle()


async def test_submitted_messages_are_all_answered(harness):
    team = harness.make_team("Both.")
    await team.submit("first words", "s", message_id="m1")
    await team.submit("second words", "s")
    await team.sweep()
    assert "first words" in get_request_text(team) and "second words" in get_request_text(team)
    assert (await team.run("first words", "s", message_id="m1")).output == "Both."


async def test_submitted_approval_runs_even_if_message_arrives_first(harness):
    team = harness.make_team(PAY, "Done.")
    await team.submit(session="s", answers={get_pending_id(await team.run("Go", "s")): Approve()})
    assert (await team.run("Well?", "s")).output == "Done."
    assert harness.effects == ["pay 5"] and "paid 5" in get_request_text(team)


@pytest.mark.parametrize("window", [history.last(1), history.without_tools])
async def test_narrow_window_still_shows_outcome(harness, window):
    team = harness.make_team(PAY, "Still waiting.", "Paid.", agents=[harness.make_agent(history=window)])
    await team.resolve(await open_and_keep_request(team), Approve())
    assert "paid 5" in get_request_text(team)


@pytest.mark.parametrize("keep", [False, True])
async def test_guard_runs_before_approved_tool_starts(harness, keep):
    def reject_frozen_account(ctx):
        if ctx.deps == "frozen":
            raise GuardError("The account is frozen.")

    team = harness.make_team(PAY, "Still waiting.", agents=[harness.make_agent(guards=[reject_frozen_account])])
    request = await open_and_keep_request(team) if keep else get_pending_id(await team.run("Go", "s"))
    with pytest.raises(GuardError):
        await team.resolve(request, Approve(), deps="frozen")
    assert harness.effects == []


async def test_message_can_cancel_request_of_removed_agent(harness):
    await harness.make_team(PAY).run("Go", "s")
    result = await harness.make_team("Hello.", agents=[Agent("Renamed")]).run("Hi", "s", on_pending="cancel")
    assert (result.output, harness.effects) == ("Hello.", [])
    await harness.assert_idle()


async def test_identical_call_joins_open_request_in_manual_loop():
    store = MemoryStore()
    a = make_agent("A", call("pay", amount=5), call_transfer("B"), tools=[gated_pay], handoffs=["B"], store=store)
    b = make_agent("B", call("pay", amount=5), "Paid", tools=[gated_pay], store=store)
    await a.run("Pay", "s")
    await a.run("Well?", "s", on_pending="keep")
    (request,) = (await b.resume("s")).pending
    assert (await b.resume("s", {request.id: Approve()})).output == "Paid"


async def test_identical_call_of_method_tool_joins_open_request():
    class Bank:
        @tool(needs_approval=True)
        def pay(self, amount: int) -> str:
            """Pay."""
            return "paid"

    bank = Bank()
    b = make_agent("B", call("pay", amount=5), tools=[bank.pay])
    team = Team([make_agent("A", call("pay", amount=5), call_transfer("B"), tools=[bank.pay], handoffs=[b])])
    await team.run("Pay", "s")
    assert len((await team.run("Well?", "s", on_pending="keep")).pending) == 1
