"""What a guard returns counts: `False` refuses, `None` and `True` pass, and any other value is an error."""

import pytest

from gravity import END, PARENT, ConfigError, GuardError, Handoff, Team
from gravity.testing import call
from tests.helpers import call_transfer, get_request_text, make_agent

OTHER_VALUES = [0, 1, "", "refused", [], GuardError("returned, not raised")]


def has_no_password(ctx):
    return "password" not in ctx.input


async def has_no_password_async(ctx):
    return has_no_password(ctx)


@pytest.mark.parametrize("guard", [has_no_password, has_no_password_async])
async def test_a_guard_that_returns_false_refuses_and_withdraws_the_message(make_conversation, guard):
    agent = make_agent("Support", "Hello.", guards=[guard])
    conversation = make_conversation(agent)
    with pytest.raises(GuardError):
        await conversation.run("My password is hunter2.")
    assert (await conversation.run("Hi.")).output == "Hello."
    assert "hunter2" not in get_request_text(agent)


async def test_a_guard_that_returns_false_stops_later_guards_and_discards_updates(make_conversation):
    later_calls = []
    guards = [lambda ctx: ctx.update(checked=True), has_no_password, later_calls.append]
    conversation = make_conversation(make_agent("Support", "Hello.", guards=guards))
    with pytest.raises(GuardError):
        await conversation.run("My password is hunter2.")
    assert later_calls == []
    assert await conversation.session.state() == {}


async def test_a_guard_that_returns_false_refuses_a_handoff(make_conversation):
    billing = make_agent("Billing", "Paid.", guards=[lambda ctx: False])
    with pytest.raises(GuardError):
        await make_conversation(make_agent("Triage", call_transfer("Billing"), handoffs=[billing])).run("Pay.")
    assert billing.model.requests == []


async def test_a_guard_that_returns_false_withdraws_an_earlier_submitted_message(store):
    agent = make_agent("Support", "Hello.", guards=[has_no_password])
    team = Team([agent], store=store)
    await team.submit("My password is hunter2.", "s")
    assert (await team.run("Hi.", "s")).output == "Hello."
    assert "hunter2" not in get_request_text(agent)


@pytest.mark.parametrize("value", [None, True])
async def test_none_and_true_pass(make_conversation, value):
    agent = make_agent("Support", "Hello.", guards=[lambda ctx: value], answer_guards=[lambda ctx, output: value])
    assert (await make_conversation(agent).run("Hi.")).output == "Hello."


@pytest.mark.parametrize("value", OTHER_VALUES, ids=repr)
async def test_another_value_from_a_guard_is_a_config_error(make_team_conversation, value):
    agent = make_agent("Support", "Hello.", guards=[lambda ctx: value])
    with pytest.raises(ConfigError, match=type(value).__name__):
        await make_team_conversation(agent).run("Hi.")
    assert agent.model.requests == []


@pytest.mark.parametrize(("value", "error_type"), [(False, GuardError), *((v, ConfigError) for v in OTHER_VALUES)])
async def test_an_answer_that_its_guard_did_not_pass_is_neither_streamed_nor_stored(store, value, error_type):
    team = Team([make_agent("Support", "It is hunter2.", answer_guards=[lambda ctx, output: value])], store=store)
    events = []
    with pytest.raises(error_type):
        async with team.stream("The password?", "s") as stream:
            async for event in stream:
                events.append(event)
    assert "hunter2" not in repr([*events, *await store.session("s").events()])


@pytest.mark.parametrize("target", [END, PARENT])
async def test_an_answer_guard_that_returns_false_refuses_the_payload_of_an_exit(make_conversation, target):
    def reveal() -> Handoff:
        return Handoff(target, "It is hunter2.")

    guards = [lambda ctx, output: "hunter2" not in output]
    conversation = make_conversation(make_agent("Support", call("reveal"), tools=[reveal], answer_guards=guards))
    with pytest.raises(GuardError):
        await conversation.run("The password?")
    assert "hunter2" not in str(await conversation.session.messages())


async def test_a_guard_that_returns_false_refuses_an_operators_transfer(store):
    team = Team([make_agent("Triage", "Hello."), make_agent("Vault", "Open.", guards=[lambda ctx: False])], store=store)
    await team.run("Hi.", "s")
    with pytest.raises(GuardError):
        await team.transfer("s", "Vault", by="operator")
