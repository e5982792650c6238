"""A message id stands for one message, and for the result of that message's own turn."""

import pytest

from gravity import (
    Approve,
    GuardError,
    HandoffLoopError,
    LimitError,
    Limits,
    MessageConflictError,
    Team,
)
from gravity.testing import call
from tests.helpers import call_transfer, gated_pay, get_pending_id, make_agent, reject_forbidden

PAY = call(gated_pay.name, amount=5)


def make_image_message(url):
    return ["Look.", {"type": "image_url", "image_url": {"url": url}}]


@pytest.mark.parametrize("method", ["run", "submit"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Pay 5.", "Pay 500."),
        (make_image_message("data:image/png;base64,AAAA"), make_image_message("data:image/png;base64,BBBB")),
        ([{"role": "user", "content": "Pay 5."}], [{"role": "user", "content": "Pay 500."}]),
    ],
    ids=["text", "parts", "import"],
)
async def test_other_content_under_a_used_id_is_refused_and_nothing_is_stored(open_store, method, first, second):
    await Team([make_agent("Support", "Paid.")], store=open_store()).run(first, "s", message_id="m1")
    team = Team([make_agent("Support")], store=open_store())
    events = await team.store.session("s").events()
    with pytest.raises(MessageConflictError, match="m1"):
        await getattr(team, method)(second, "s", message_id="m1", state={"plan": "gold"})
    assert (await team.run(first, "s", message_id="m1")).output == "Paid."
    assert await team.store.session("s").events() == events


async def test_the_id_of_an_earlier_or_unanswered_message_conflicts_too(store):
    team = Team([make_agent("Support", "Hello.")], store=store)
    await team.run("Hi.", "s", message_id="m1")
    await team.submit("Anyone there?", "s", message_id="m2")
    for message_id in ("m1", "m2"):
        with pytest.raises(MessageConflictError):
            await team.submit("Something else.", "s", message_id=message_id)


async def test_the_id_of_a_note_conflicts_too(store):
    billing = make_agent("Billing", "Paid.", store=store)
    await make_agent("Triage", call_transfer("Billing"), handoffs=[billing], store=store).run("Pay.", "s")
    await billing.run("A gold customer.", "s", message_id="n1")
    assert (await billing.run("A gold customer.", "s", message_id="n1")).output == "Paid."
    with pytest.raises(MessageConflictError):
        await billing.run("A new customer.", "s", message_id="n1")


def refuse_answer(ctx, output):
    raise GuardError("Refused.")


@pytest.mark.parametrize(
    ("step", "agent_options", "limits", "error_type"),
    [
        ("Hello.", {"guards": [reject_forbidden]}, None, GuardError),
        ("Hello.", {"answer_guards": [refuse_answer]}, None, GuardError),
        ("Hello.", {}, Limits(max_turns=0), LimitError),
        (call_transfer("Support"), {"handoffs": ["Support"]}, None, HandoffLoopError),
    ],
    ids=["guard", "answer_guard", "limit", "loop"],
)
async def test_a_turn_that_an_error_ended_is_failed(open_store, step, agent_options, limits, error_type):
    with pytest.raises(error_type) as raised:
        team = Team([make_agent("Support", step, **agent_options)], store=open_store())
        await team.run("Something forbidden.", "s", message_id="m1", limits=limits)
    team = Team([make_agent("Support", "Hello.")], store=open_store())
    results = [await team.resume("s"), await team.peek("s")]
    results.append(await team.run("Something forbidden.", "s", message_id="m1"))
    assert (await team.run("Hi.", "s")).status == "completed"
    results.append(await team.peek("s", message_id="m1"))
    results.append(await team.run("Something forbidden.", "s", message_id="m1"))
    expected = ("failed", None, raised.type.__name__)
    assert [(result.status, result.output, result.error[0]) for result in results] == [expected] * 5


async def test_a_message_whose_request_was_kept_gets_its_own_result(store):
    team = Team([make_agent("Support", PAY, "We open at nine.", "Paid.", tools=[gated_pay])], store=store)
    first = await team.run("Pay.", "s", message_id="m1")
    await team.run("When do you open?", "s", message_id="m2", on_pending="keep")
    for repeat in (await team.run("Pay.", "s", message_id="m1"), await team.peek("s", message_id="m1")):
        assert (repeat.status, repeat.output, repeat.pending) == ("waiting", None, first.pending)
    await team.resolve(get_pending_id(first), Approve())
    repeat = await team.run("Pay.", "s", message_id="m1")
    assert (repeat.status, repeat.output) == ("completed", "Paid.")
    assert (await team.run("When do you open?", "s", message_id="m2")).output == "We open at nine."


async def test_a_message_whose_request_was_cancelled_does_not_get_the_next_answer(store):
    team = Team([make_agent("Support", PAY, "We open at nine.", tools=[gated_pay])], store=store)
    await team.run("Pay.", "s", message_id="m1")
    await team.run("When do you open?", "s", message_id="m2", on_pending="cancel")
    repeat = await team.run("Pay.", "s", message_id="m1")
    assert (repeat.status, repeat.output) == ("cancelled", None)


async def test_submitted_messages_that_waited_together_share_one_answer(store):
    team = Team([make_agent("Support", "It ships today.")], store=store)
    await team.submit("Hi.", "s", message_id="m1")
    await team.submit("Where is my parcel?", "s", message_id="m2")
    await team.sweep()
    assert [(await team.peek("s", message_id=each)).output for each in ("m1", "m2")] == ["It ships today."] * 2


async def keep_request_past_a_second_message(store):
    """Return a team, and the id of the request of m1, which stayed open while m2 was answered."""
    team = Team([make_agent("Billing", call("pay", amount=5), "At nine.", "Paid.", tools=[gated_pay])], store=store)
    request_id = get_pending_id(await team.run("Pay.", "s", message_id="m1"))
    await team.run("When do you open?", "s", message_id="m2", on_pending="keep")
    return team, request_id


async def test_an_answer_that_comes_with_an_earlier_message_id_is_stored(store):
    team, request_id = await keep_request_past_a_second_message(store)
    assert (await team.resolve(request_id, Approve(), message_id="m1")).output == "Paid."
    assert await store.pending() == []


async def test_a_repeated_message_does_not_get_the_reply_to_another_turns_approval(store):
    team, request_id = await keep_request_past_a_second_message(store)
    await team.submit("s", {request_id: Approve()})
    assert (await team.run("When do you open?", "s", message_id="m2")).output == "At nine."
