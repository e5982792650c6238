"""A turn that began with its own deps is never carried on with the team's fixed value."""

import pytest

from gravity import PARENT, Approve, ConfigError, Context, Handoff, Human, ModelError, Team, handoff, tool
from gravity.testing import call
from tests.helpers import call_transfer, get_pending_id, make_agent

REFUND = call("refund")


@pytest.fixture
def tenants():
    """The deps of each refund."""
    return []


@pytest.fixture
def make_team(open_store, tenants):
    async def refund(ctx: Context) -> str:
        tenants.append(ctx.deps)
        return "Sent."

    def make_team(*steps, deps="tenant A", needs_approval=True):
        agent = make_agent("Billing", *steps, tools=[tool(refund, needs_approval=needs_approval)])
        return Team([agent], store=open_store(), deps=deps)

    return make_team


async def test_submit_refuses_deps(make_team, store):
    with pytest.raises(ConfigError, match="deps"):
        await make_team().submit("Refund.", "s", deps="tenant B")
    assert await store.sessions() == []


async def test_an_answer_without_the_turns_deps_is_refused_and_the_request_stays_open(make_team, store, tenants):
    result = await make_team(REFUND).run("Refund.", "s", deps="tenant B")
    team = make_team("Refunded.")
    with pytest.raises(ConfigError, match="deps"):
        await team.resolve(get_pending_id(result), Approve())
    assert await store.pending() == result.pending
    await team.resolve(get_pending_id(result), Approve(), deps="tenant B")
    assert tenants == ["tenant B"]


async def test_a_sweep_does_not_run_a_submitted_answer_with_the_teams_deps(make_team, store, tenants):
    result = await make_team(REFUND).run("Refund.", "s", deps="tenant B")
    team = make_team("Refunded.")
    try:
        await team.submit(session="s", answers={get_pending_id(result): Approve()})
    except ConfigError:
        assert await store.pending() == result.pending
    await team.sweep()
    assert tenants == []


async def test_a_failed_turn_is_not_resumed_with_the_teams_deps(make_team, tenants):
    with pytest.raises(ModelError):
        await make_team(ModelError("Unavailable.")).run("Refund.", "s", deps="tenant B")
    team = make_team(REFUND, "Refunded.", needs_approval=False)
    with pytest.raises(ConfigError, match="deps"):
        await team.resume("s")
    await team.resume("s", deps="tenant B")
    assert tenants == ["tenant B"]


async def test_a_request_that_outlived_its_turn_still_needs_that_turns_deps(make_team, store, tenants):
    result = await make_team(REFUND).run("Refund.", "s", deps="tenant B")
    team = make_team("We open at nine.", "Refunded.")
    await team.run("When do you open?", "s", on_pending="keep")
    with pytest.raises(ConfigError, match="deps"):
        await team.resolve(get_pending_id(result), Approve())
    assert (await store.pending(), tenants) == (result.pending, [])


async def test_a_deps_function_may_carry_the_turn_on(make_team, tenants):
    result = await make_team(REFUND).run("Refund.", "s", deps="tenant B")
    team = make_team("Refunded.", deps=lambda session_id: f"tenant of {session_id}")
    await team.resolve(get_pending_id(result), Approve())
    assert tenants == ["tenant of s"]


async def test_the_next_turn_may_use_the_teams_deps(make_team, tenants):
    team = make_team("Hello.", REFUND, "Refunded.")
    await team.run("Hi.", "s", deps="tenant B")
    assert (await team.resume("s")).output == "Hello."
    await team.resolve(get_pending_id(await team.run("Refund.", "s")), Approve())
    assert tenants == ["tenant A"]


async def test_a_request_that_a_later_turn_joined_does_not_run_with_the_teams_deps(make_team, tenants):
    request_id = get_pending_id(await make_team(REFUND).run("Refund.", "s", deps="tenant B"))
    await make_team(REFUND).run("Any news?", "s", on_pending="keep")
    with pytest.raises(ConfigError, match="deps"):
        await make_team("Refunded.").resolve(request_id, Approve())
    assert tenants == []


async def test_a_return_from_a_person_does_not_continue_with_the_teams_deps(store, tenants):
    async def refund(ctx: Context) -> str:
        tenants.append(ctx.deps)
        return "Sent."

    escalation = handoff(Human("Manager"), returns=True)
    agent = make_agent("Billing", call_transfer("Manager"), REFUND, "Refunded.", tools=[refund], handoffs=[escalation])
    team = Team([agent], store=store, deps="tenant A")
    result = await team.run("Refund.", "s", deps="tenant B")
    with pytest.raises(ConfigError, match="deps"):
        await team.transfer("s", Handoff(PARENT, payload="Go ahead."), by="manager")
    assert await store.pending() == result.pending
    assert tenants == []
