import pytest

from gravity import Agent, Emitter, Human, LimitError, Limits, MemoryStore, Team
from gravity.testing import ScriptedModel, call

pytestmark = pytest.mark.anyio


async def test_model_replaces_that_of_every_member():
    production = ScriptedModel(["From production."])
    nested = Team([Agent("Billing")], model=production)
    team = Team([Agent("Triage", model=production, handoffs=[nested]), Human("Staff")])
    fake = ScriptedModel([call("transfer_to_billing"), "From the fake."])

    result = await team.clone(model=fake).clone(sticky=False).run("Hi")

    assert (result.output, result.path) == ("From the fake.", ["Triage", "Billing"])
    assert (await team.run("Hi")).output == "From production."


async def test_store_replaces_that_of_every_member():
    production = MemoryStore()
    team = Team([Agent("Desk", model=ScriptedModel(["Hello."]), store=production)])
    store = MemoryStore()

    await team.clone(store=store).clone(sticky=False).run("Hi", "s")

    assert (await production.sessions(), await store.sessions()) == ([], ["s"])


def test_unchanged_arguments_are_shared():
    team = Team([Agent("Desk", model=ScriptedModel([]))], limits=Limits(max_turns=3), deps="deps", sticky=False)
    clone = team.clone()
    assert (clone.store, clone.events, clone.limits) == (team.store, team.events, team.limits)
    assert (clone.deps, clone.sticky) == ("deps", False)
    assert team.clone(store=None).store is not team.store
    assert Team([clone], store=MemoryStore()).store is not team.store


async def test_deps_and_events_replace_those_of_the_team():
    heard = []
    team = Team([Agent("Desk", instructions=lambda ctx: ctx.deps)], model=ScriptedModel([]), deps="production")
    team.events.on("*", heard.append)
    model = ScriptedModel(["Hello."])

    await team.clone(model=model, deps="test", events=Emitter()).run("Hi")

    assert model.requests[0].messages[0]["content"] == "test"
    assert heard == []


async def test_nested_team_keeps_its_settings():
    def look_up() -> str:
        return "Nothing."

    billing = Agent("Billing", instructions=lambda ctx: ctx.deps, tools=[look_up])
    nested = Team([billing], model=ScriptedModel([]), deps="nested", limits=Limits(max_turns=1))
    team = Team([Agent("Triage", handoffs=[nested])], model=ScriptedModel([]))
    model = ScriptedModel([call("transfer_to_billing"), call("look_up"), "Done."])

    with pytest.raises(LimitError):
        await team.clone(model=model).run("Hi")
    assert model.requests[1].messages[0]["content"] == "nested"


def test_unknown_argument_is_refused():
    with pytest.raises(TypeError, match="Did you mean 'model'"):
        Team([Agent("Desk", model=ScriptedModel([]))]).clone(modle=None)


@pytest.mark.parametrize("step", [call("transfer_to_billing"), ["One moment.", call("transfer_to_billing")]])
async def test_strict_script_fails_on_a_tool_that_is_not_on_offer(step):
    team = Team([Agent("Triage", handoffs=[Agent("Billing Desk")])], model=ScriptedModel([step, "Done."], strict=True))
    with pytest.raises(AssertionError, match=r"Step 1 .* 'transfer_to_billing'.* are: transfer_to_billing_desk\."):
        await team.run("Hi")


async def test_strict_script_passes_with_tools_on_offer():
    model = ScriptedModel([call("transfer_to_billing"), "Done."], strict=True)
    assert (await Team([Agent("Triage", handoffs=[Agent("Billing")])], model=model).run("Hi")).output == "Done."
