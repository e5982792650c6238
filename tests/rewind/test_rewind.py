from decimal import Decimal

import pytest

from gravity import (
    AlreadyResolvedError,
    Approve,
    Ask,
    ConfigError,
    Context,
    Handoff,
    LimitError,
    Limits,
    OutcomeUnknownError,
    Price,
    Reply,
    SessionBusyError,
    StoreError,
    Team,
    handoff,
    history,
)
from gravity.testing import call
from tests.helpers import (
    CrashOnEventStore,
    call_transfer,
    dump_messages,
    gated_pay,
    get_pending_id,
    get_request_text,
    lookup,
    make_agent,
)
from tests.rewind.helpers import list_message_seqs

pytestmark = pytest.mark.anyio


async def rewind_to(session, message_index):
    await session.rewind((await list_message_seqs(session))[message_index])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_rewind_restores_the_agent_and_the_state_and_keeps_the_events(store):
    billing = make_agent("Billing", "Billed.")
    triage = make_agent("Triage", "Hello.", call_transfer("Billing"), "Edited.", handoffs=[billing])
    team = Team([triage, billing], store=store)
    session = (await team.run("first", state={"plan": "free"})).session
    await team.run("second", session, state={"plan": "paid"})
    before = await session.events()

    await rewind_to(session, 1)
    result = await team.run("third", session)

    assert (result.output, await session.state()) == ("Edited.", {"plan": "free"})
    assert [message["content"] for message in triage.model.requests[-1].messages] == ["first", "Hello.", "third"]
    assert (await session.events())[: len(before)] == before


async def test_rewind_cancels_open_requests(store):
    team = Team([make_agent("A", call("pay", amount=5), tools=[gated_pay])], store=store)
    result = await team.run("Pay.")

    await rewind_to(result.session, 0)

    assert await store.pending() == []
    assert [info.status for info in await store.sessions()] == ["idle"]
    with pytest.raises(AlreadyResolvedError, match="cancelled"):
        await team.resolve(get_pending_id(result), Approve())


async def test_withdrawn_turns_count_in_usage_and_budgets(store):
    reply = Reply("Hello.", usage={"input_tokens": 1_000_000, "output_tokens": 0, "cached_tokens": 0})
    prices = {"scripted": Price(input=1, output=1)}
    team = Team([make_agent("A", reply, reply)], store=store, prices=prices, limits=Limits(max_session_cost=1))
    session = (await team.run("first")).session

    await rewind_to(session, 0)

    assert (await session.get_usage()).cost == Decimal(1)
    with pytest.raises(LimitError):
        await team.run("second", session)


async def test_agent_is_told_only_of_its_own_calls(store):
    second = make_agent("B", call("lookup", key="b"), "Done.", "Done again.", tools=[lookup])
    steps = [call("lookup", key="a"), call_transfer("B"), call_transfer("B")]
    first = make_agent("A", *steps, tools=[lookup], handoffs=[second])
    team = Team([first, second], store=store)
    session = (await team.run("first")).session

    await rewind_to(session, 0)
    await team.run("second", session)

    assert "found-a" in get_request_text(first)
    assert "found-b" not in get_request_text(first)
    assert "transfer_to_b" not in get_request_text(first)
    assert "found-b" in get_request_text(second)
    assert "found-a" not in get_request_text(second)


async def test_agent_is_told_of_its_calls_in_a_branch_and_outside_its_window():
    worker = make_agent("Worker", call("lookup", key="w"), "Done.", "Done.", tools=[lookup], history=history.last(1))
    transfer = handoff(worker, parallel=True, name="delegate")
    lead = make_agent("Lead", call("delegate"), "Done.", call("delegate"), "Done.", handoffs=[transfer])
    team = Team([lead, worker])
    session = (await team.run("first")).session

    await rewind_to(session, 0)
    await team.run("second", session)

    assert "found-w" in get_request_text(worker)
    assert "found-w" not in get_request_text(lead)


async def test_note_covers_a_tool_that_may_hand_off_and_an_open_question():
    def refund() -> str | Handoff:
        return "refund-9"

    def ask() -> Ask:
        return Ask("Which one?")

    agent = make_agent("A", call("refund"), call("ask"), "Done.", tools=[refund, ask])
    session = (await agent.run("first")).session

    await rewind_to(session, 0)
    await agent.run("second", session)

    assert "refund-9" in get_request_text(agent)
    assert "interrupted" not in get_request_text(agent)


async def test_note_covers_handoffs_that_ran_code():
    def refund_and_hand_off() -> Handoff:
        return Handoff("B")

    steps = [call("refund_and_hand_off"), call_transfer("B"), "Done."]
    first = make_agent("A", *steps, tools=[refund_and_hand_off], handoffs=[handoff("B", on_handoff=lambda ctx: None)])
    team = Team([first, make_agent("B", "One.", "Two.")], sticky=False)
    session = (await team.run("first")).session
    await team.run("second", session)

    await rewind_to(session, 0)
    await team.run("third", session)

    assert "refund_and_hand_off" in get_request_text(first)
    assert "transfer_to_b" in get_request_text(first)


async def test_earlier_call_that_was_approved_in_a_withdrawn_turn_is_reported_as_run():
    agent = make_agent("A", call("pay", amount=5), "Waiting.", "Paid.", "Done.", tools=[gated_pay])
    result = await agent.run("first")
    await agent.run("second", result.session, on_pending="keep")
    await agent.resume(result.session, {get_pending_id(result): Approve()})

    await rewind_to(result.session, 1)
    await agent.run("third", result.session)

    assert "receipt-77" in get_request_text(agent)
    assert "second" not in get_request_text(agent)


def make_charge_tool(keys):
    def charge(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise OutcomeUnknownError("No response.")
        return "charged"

    return charge


async def test_repeat_of_a_withdrawn_call_that_crashed_has_its_idempotency_key(store):
    keys = []
    agent = make_agent("A", call("charge"), call("charge"), "Done.", tools=[make_charge_tool(keys)])
    crashing = CrashOnEventStore(store, "tool_finished")
    with pytest.raises(StoreError):
        await Team([agent], store=crashing).run("first", "s")

    await rewind_to(store.session("s"), 0)
    await Team([agent], store=store).run("second", "s")

    assert keys == [keys[0]] * 2


async def test_message_id_of_a_withdrawn_message_can_be_used_again(store):
    team = Team([make_agent("A", "One.", "Two.")], store=store)
    session = (await team.run("first", message_id="m")).session

    await rewind_to(session, 0)
    result = await team.run("edited", session, message_id="m")

    assert (result.output, result.duplicate) == ("Two.", False)


async def test_invalid_seq_changes_nothing(store):
    async def steer(ctx: Context) -> str:
        await team.submit("steering", ctx.session_id, on_busy="steer")
        return "ok"

    team = Team([make_agent("A", call("steer"), "One.", "Two.", tools=[steer])], store=store)
    session = (await team.run("first")).session
    await team.run("second", session)
    first_seq, steering_seq, withdrawn_seq = await list_message_seqs(session)
    await session.rewind(withdrawn_seq)
    before = await session.events()
    errors = {
        first_seq + 1: "has the type model_finished",
        steering_seq: "joined a turn",
        withdrawn_seq: "withdrawn already",
        **dict.fromkeys([0, -1, 10**30, "2", True], "does not exist"),
    }

    for seq, message in errors.items():
        with pytest.raises(ConfigError, match=message):
            await session.rewind(seq)
        with pytest.raises(ConfigError, match=message):
            await session.fork(at=seq)
    with pytest.raises(ConfigError, match="does not exist"):
        await store.session("missing").rewind(1)

    assert await session.events() == before
    assert [info.id for info in await store.sessions()] == [session.id]


async def test_running_session_is_not_rewound(store, open_store):
    errors = []

    async def try_rewind() -> str:
        with pytest.raises(SessionBusyError, match="is running") as raised:
            await rewind_to(open_store().session("s"), 0)
        errors.append(raised.value)
        return "ok"

    result = await Team([make_agent("A", call("try_rewind"), "Done.", tools=[try_rewind])], store=store).run("Hi", "s")

    assert (result.output, len(errors)) == ("Done.", 1)
    assert "rewound" not in [event.type for event in await result.session.events()]


async def test_queued_message_is_answered_after_a_rewind(store):
    team = Team([make_agent("A", call("pay", amount=5), "Hello.", tools=[gated_pay])], store=store)

    async def submit_message(event):
        await team.submit("queued", "s")

    team.events.on("request_opened", submit_message)
    session = (await team.run("Pay.", "s")).session
    await team.sweep()

    await rewind_to(session, 0)

    assert [result.output for result in await team.sweep()] == ["Hello."]


async def test_earlier_submitted_message_still_gets_its_reply(store):
    agent = make_agent("A", "One.")
    team = Team([agent], store=store)
    await team.submit("first", "s")
    await team.submit("second", "s")

    await rewind_to(store.session("s"), 1)

    assert [result.output for result in await team.sweep()] == ["One."]
    assert "second" not in get_request_text(agent)


async def test_view_at_shows_a_withdrawn_turn():
    team = Team([make_agent("A", "One.")])
    session = (await team.run("first")).session
    (seq,) = await list_message_seqs(session)
    await session.rewind(seq)

    assert (await team.view(session, at=seq)).messages == [{"role": "user", "content": "first"}]
    assert "first" not in dump_messages(await team.view(session))
    with pytest.raises(ConfigError, match="no open branch"):
        await team.view(session, branch="missing")


async def test_fork_is_independent(store):
    agent = make_agent("A", "One.", "Two.", "Three.", "Four.")
    team = Team([agent], store=store)
    session = (await team.run("first")).session
    await team.run("second", session)
    before = await session.events()

    whole = await session.fork(id="whole")
    partial = await session.fork(at=(await list_message_seqs(session))[1])
    await team.run("third", partial)
    assert await session.events() == before
    await session.delete()
    await team.run("fourth", "whole")

    assert whole.id == "whole"
    assert "second" not in get_request_text(agent, -2)
    assert "second" in get_request_text(agent)
    assert "third" not in get_request_text(agent)


async def test_filter_holds_in_a_fork(store):
    second = make_agent("B", "One.", "Two.")
    first = make_agent("A", call_transfer("B"), handoffs=[handoff(second, history=history.none)])
    team = Team([first, second], store=store)
    session = (await team.run("hidden")).session

    await team.run("visible", await session.fork())

    assert "visible" in get_request_text(second)
    assert "hidden" not in get_request_text(second)


async def test_fork_cancels_requests_only_in_the_copy(store):
    agent = make_agent("A", call("pay", amount=5), "Paid.", "Not paid.", tools=[gated_pay])
    team = Team([agent], store=store)
    result = await team.run("Pay.")

    copy = await result.session.fork()

    assert await copy.pending() == []
    assert await store.pending() == result.pending
    assert {info.id: info.status for info in await store.sessions()}[copy.id] == "stopped"
    assert await team.sweep() == []
    assert (await team.resolve(get_pending_id(result), Approve())).session == result.session
    assert (await team.run("Well?", copy)).output == "Not paid."
    assert "receipt-77" not in get_request_text(agent)


@pytest.mark.parametrize("is_rewound", [False, True])
async def test_fork_shares_no_idempotency_key_and_no_scheduled_prompt(store, is_rewound):
    keys = []
    steps = [call("charge"), "Unknown.", "Hello.", *[call("charge"), "Done."] * 2]
    team = Team([make_agent("A", *steps, tools=[make_charge_tool(keys)])], store=store)
    session = (await team.run("first")).session
    await team.schedule_prompt(session, "Follow up.", delay=1000)
    await team.run("second", session)

    copy = await session.fork()
    if is_rewound:
        await rewind_to(copy, 1)
    await team.run("Again.", copy)
    await team.run("Again.", session)

    assert keys[0] == keys[2] != keys[1]
    assert await copy.get_due_time() is None


async def test_fork_refuses_an_existing_target_and_an_empty_source(store):
    team = Team([make_agent("A", "One.", "Two.")], store=store)
    source = (await team.run("first")).session
    target = (await team.run("second")).session
    before = await target.events()

    for session_id in (target.id, source.id):
        with pytest.raises(ConfigError, match="exists already"):
            await source.fork(id=session_id)
    with pytest.raises(ConfigError, match="nothing to fork"):
        await store.session("missing").fork()

    assert await target.events() == before
