"""A message that a guard refuses costs only that message."""

import pytest

from gravity import Answer, Approve, Ask, GuardError, ModelError, Team, tool
from gravity.testing import call
from tests.helpers import call_transfer, get_pending_id, get_request_text, lookup, make_agent, reject_forbidden

REFUND = call("refund", order=7)


def require_order_topic(ctx):
    if "order" not in ctx.input:
        raise GuardError("Only orders are discussed here.")


@pytest.fixture
def refunds():
    return []


@pytest.fixture(params=[reject_forbidden, require_order_topic])
def billing(request, refunds):
    @tool(needs_approval=True)
    async def refund(order: int) -> str:
        refunds.append(order)
        return "Sent."

    return make_agent("Billing", REFUND, "Refunded.", tools=[refund], guards=[request.param])


@pytest.mark.parametrize("on_pending", ["keep", "cancel"])
async def test_a_request_outlives_a_refused_message(store, billing, refunds, on_pending):
    team = Team([billing], store=store)
    request_id = get_pending_id(await team.run("Refund order 7.", "s"))
    with pytest.raises(GuardError):
        await team.run("Something forbidden.", "s", on_pending=on_pending)
    assert (await team.resolve(request_id, Approve())).output == "Refunded."
    assert refunds == [7]
    assert "forbidden" not in get_request_text(billing)


async def test_an_approval_runs_after_a_submitted_message_that_is_refused(store, billing, refunds):
    team = Team([billing], store=store)
    request_id = get_pending_id(await team.run("Refund order 7.", "s"))
    await team.submit("Something forbidden.", "s", on_pending="keep")
    assert (await team.resolve(request_id, Approve())).output == "Refunded."
    assert refunds == [7]
    assert "forbidden" not in get_request_text(billing)


async def test_a_submitted_approval_runs_although_the_next_message_is_refused(store, billing, refunds):
    team = Team([billing], store=store)
    await team.submit(session="s", answers={get_pending_id(await team.run("Refund order 7.", "s")): Approve()})
    with pytest.raises(GuardError):
        await team.run("Something forbidden.", "s")
    await team.sweep()
    assert refunds == [7]
    assert (await store.session("s").messages())[-1]["content"] == "Refunded."


async def test_an_approval_runs_although_its_agent_would_refuse_a_message_to_another_agent(store, billing, refunds):
    triage = make_agent("Triage", call_transfer("Billing"), "I cannot discuss that.", "Done.", handoffs=[billing])
    team = Team([triage], store=store, sticky=False)
    request_id = get_pending_id(await team.run("Refund order 7.", "s"))
    await team.run("Something forbidden.", "s", on_pending="keep")
    await team.resolve(request_id, Approve())
    assert refunds == [7]


async def test_a_submitted_message_is_answered_although_the_next_is_refused(store):
    agent = make_agent("Support", "It ships today.", guards=[reject_forbidden])
    team = Team([agent], store=store)
    await team.submit("Where is my parcel?", "s", message_id="m1")
    await team.submit("Something forbidden.", "s", message_id="m2")
    for _ in range(2):
        await team.sweep()
    assert (await team.peek("s", message_id="m1")).output == "It ships today."
    assert (await team.peek("s", message_id="m2")).status == "failed"
    assert "forbidden" not in get_request_text(agent)


async def test_a_refused_transfer_leaves_the_customer_with_the_agent_that_faced_them(store):
    def refuse(ctx):
        raise GuardError("Closed.")

    worker = make_agent(
        "Worker", REFUND, "Internal.", tools=[tool(lambda order: None, name="refund", needs_approval=True)]
    )
    desk = make_agent("Desk", call_transfer("Worker", reason="Refund."), "Still here.", tools=[worker])
    team = Team([desk, make_agent("Vault", guards=[refuse])], store=store)
    await team.run("Refund order 7.", "s")
    with pytest.raises(GuardError):
        await team.transfer("s", "Vault", by="operator")
    assert [info.agent for info in await store.sessions()] == ["Desk"]
    assert (await team.run("Hello?", "s", on_pending="keep")).output == "Still here."


async def test_a_turn_that_awaits_a_retry_outlives_a_refused_message(store):
    rate_limit = ModelError("Too many requests.", status=429, retryable=True)
    agent = make_agent(
        "Support", call("lookup", key="a"), rate_limit, "Found.", tools=[lookup], guards=[reject_forbidden]
    )
    team = Team([agent], store=store)
    await team.submit("Find a.", "s", message_id="m1")
    await team.sweep()
    await team.submit("Something forbidden.", "s")
    await team.sweep()
    assert (await team.peek("s", message_id="m1")).output == "Found."


async def test_a_submitted_answer_outlives_a_refused_message(store):
    async def ask_size() -> Ask:
        return Ask("Which size?")

    team = Team(
        [make_agent("Support", call("ask_size"), "Ordered.", tools=[ask_size], guards=[reject_forbidden])], store=store
    )
    request_id = get_pending_id(await team.run("Order shoes.", "s", message_id="m1"))
    await team.submit("s", {request_id: Answer("42")})
    await team.submit("Something forbidden.", "s")
    await team.sweep()
    assert (await team.peek("s", message_id="m1")).output == "Ordered."


async def test_the_guard_of_a_handoffs_target_checks_each_message_of_the_turn(store):
    billing = make_agent("Billing", "Hello.", guards=[reject_forbidden])
    team = Team([make_agent("Triage", call_transfer("Billing"), handoffs=[billing])], store=store)
    await team.submit("Something forbidden.", "s")
    await team.submit("Hello.", "s")
    await team.sweep()
    assert "forbidden" not in get_request_text(billing)
