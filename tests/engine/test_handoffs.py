"""Handoffs in a manual loop and under a `Team`."""

import gc
import re
from itertools import pairwise

import anyio
import pytest

from gravity import (
    Agent,
    ConfigError,
    Handoff,
    HandoffCycleError,
    HandoffDepthError,
    Human,
    Limits,
    MemoryStore,
    SelfHandoffError,
    Team,
    UnknownAgentError,
    handoff,
)
from gravity.testing import FunctionModel, ScriptedModel, call, record
from tests.helpers import dump_messages
from tests.rules import check_request


async def transfer(name: str) -> Handoff:
    """Hand off to the named agent."""
    return Handoff(name, {"why": "needed"})


def make_forwarding_agent(name, target, store):
    return Agent(
        name, model=FunctionModel(lambda request: call("transfer", name=target)), tools=[transfer], store=store
    )


async def run_manual_loop(agents, text, session, **options):
    agents_by_name = {agent.name: agent for agent in agents}
    result = await agents[0].run(text, session, **options)
    while result.handoff:
        result = await agents_by_name[result.handoff.target].resume(session)
    return result


async def run_manual_loop_with_notes(agents, text, session, **options):
    agents_by_name = {agent.name: agent for agent in agents}
    result = await agents[0].run(text, session, **options)
    while result.handoff:
        result = await agents_by_name[result.handoff.target].run("Over to you.", session)
    return result


async def run_team(agents, text, session, **options):
    return await Team(agents).run(text, session, **options)


parametrize_drivers = pytest.mark.parametrize("drive", [run_manual_loop, run_manual_loop_with_notes, run_team])


async def test_handoff_suspends_run_and_is_returned_to_caller():
    model = ScriptedModel([call("transfer", name="B")])
    agent = Agent("A", model=model, tools=[transfer])
    with record(agent) as events:
        result = await agent.run("Help")
    assert (result.status, result.output, result.path, result.last_agent) == ("handoff", None, ["A"], agent)
    assert result.handoff == Handoff("B", {"why": "needed"})
    assert events.types[-2:] == ["handoff_started", "run_suspended"]
    events.assert_emitted("handoff_started", agent="A", target="B", depth=1, run_id=result.run_id)
    assert (await agent.resume(result.session)).handoff == result.handoff
    assert len(model.requests) == 1


@parametrize_drivers
async def test_target_sees_history_without_transfer_call(drive):
    store = MemoryStore()
    model = ScriptedModel(["Refunded."])

    async def lookup(order: int):
        return {"paid": "twice"}

    script = ScriptedModel([call("lookup", order=7), call("transfer", name="B")])
    a = Agent("A", model=script, instructions="Sort.", tools=[lookup, transfer], store=store)
    result = await drive([a, Agent("B", model=model, instructions="Bill.", store=store)], "Charged twice", "s")
    assert (result.output, result.path, result.usage.requests) == ("Refunded.", ["A", "B"], 3)
    (request,) = model.requests
    check_request(request)
    assert request.messages[0] == {"role": "system", "content": "Bill."}
    prompt = request.messages[1]["content"]
    assert all(part in prompt for part in ("Charged twice", '"paid": "twice"', "needed"))
    assert "Sort." not in prompt and 'tool="transfer"' not in prompt
    assert ("<caller_note>Over to you." in prompt) == (drive is run_manual_loop_with_notes)


async def test_next_message_goes_to_target():
    team = Team([make_forwarding_agent("A", "B", None), Agent("B", model=ScriptedModel(["Where?", "Booked."]))])
    await team.run("A ticket", "s")
    result = await team.run("Lyon", "s")
    assert (result.output, result.path) == ("Booked.", ["B"])


@parametrize_drivers
@pytest.mark.parametrize(
    ("hops", "limits", "error", "path"),
    [
        ("AA", None, SelfHandoffError, "AA"),
        ("ABA", None, HandoffCycleError, "ABA"),
        ("ABA", Limits(max_visits=2), HandoffCycleError, "ABABA"),
        ("ABCDA", Limits(max_depth=2), HandoffDepthError, "ABCD"),
    ],
)
async def test_tracker_raises_before_active_agent_changes(drive, hops, limits, error, path):
    store = MemoryStore()
    agents = [make_forwarding_agent(name, target, store) for name, target in pairwise(hops)]
    with record(*agents) as events, pytest.raises(error, match=" -> ".join(path)) as raised:
        await drive(agents, "Go", "s", limits=limits)
    assert raised.value.path == list(path)
    assert len(events.of("handoff_started")) == len(path) - 2
    assert events.types[-2:] == ["handoff_rejected", "run_failed"]
    others = [Agent(agent.name, model=ScriptedModel(["Here."])) for agent in agents]
    assert (await Team(others, store=store).run("Anyone?", "s")).path == [path[-2]]


async def test_unknown_target_error_suggests_closest_name():
    team = Team([make_forwarding_agent("Triage", "Biling", None), Agent("Billing", model=ScriptedModel([]))])
    with pytest.raises(UnknownAgentError, match="Did you mean 'Billing'"):
        await team.run("Go")


async def test_first_handoff_in_call_order_wins_regardless_of_completion_order():
    second_done = anyio.Event()

    async def slow():
        await second_done.wait()
        return Handoff("B")

    async def quick():
        second_done.set()
        return Handoff("C", update={"lost": True})

    model = ScriptedModel(["B here."])
    a = Agent("A", model=ScriptedModel([[call("slow"), call("quick")]]), tools=[slow, quick])
    team = Team([a, Agent("B", model=model), Agent("C", model=ScriptedModel([]))])
    with record(team) as events:
        result = await team.run("Go")
    events.assert_handoffs(("A", "B"))
    events.assert_emitted("handoff_rejected", target="C")
    assert len(events.of("tool_finished")) == 2
    assert '"C"' in model.requests[0].messages[-1]["content"]
    assert await result.session.state() == {}


@pytest.mark.parametrize("order", [("save", "hand_off"), ("hand_off", "save")])
@pytest.mark.parametrize("first", ["save", "hand_off"])
async def test_call_parallel_to_handoff_runs_once_and_is_visible_to_target(order, first):
    executed = []
    done = anyio.Event()

    async def finish_in_order(name):
        if name != first:
            await done.wait()
        done.set()
        executed.append(name)

    async def save():
        await finish_in_order("save")
        return "saved as 41"

    async def hand_off():
        await finish_in_order("hand_off")
        return Handoff("B")

    model = ScriptedModel(["Done."])
    a = Agent("A", model=ScriptedModel([[call(name) for name in order]]), tools=[save, hand_off])
    assert (await Team([a, Agent("B", model=model)]).run("Go")).path == ["A", "B"]
    assert executed[0] == first and sorted(executed) == ["hand_off", "save"]
    assert "saved as 41" in dump_messages(model.requests[0])


async def test_running_another_agent_discards_pending_handoff():
    store = MemoryStore()
    await make_forwarding_agent("A", "B", store).run("Go", "s")
    model = ScriptedModel(["C here."])
    result = await Agent("C", model=model, store=store).run("Never mind", "s")
    assert (result.output, result.path) == ("C here.", ["C"])
    assert "needed" not in dump_messages(model.requests[0])
    assert (await Agent("B", model=model, store=store).resume("s")).output == "C here."


async def test_agents_with_separate_stores_raise_config_error():
    a = make_forwarding_agent("A", "B", MemoryStore())
    b = Agent("B", model=FunctionModel(lambda r: "Hi."), store=MemoryStore())
    with pytest.raises(ConfigError, match="store"):
        Team([a, b])
    result = await a.run("Go", "s")
    for attempt in (lambda: b.resume("s"), lambda: b.run("A note", "s")):
        with pytest.raises(ConfigError, match=re.escape("result.session")):
            await attempt()
    assert await b.store.sessions() == []
    assert (await b.resume(result.session)).path == ["A", "B"]
    await a.run("Go", "t")
    gc.collect()
    assert (await b.run("Unrelated", "t")).output == "Hi."


async def test_session_id_requires_store():
    with pytest.raises(ConfigError, match="store"):
        await Agent("A", model=ScriptedModel([])).run("Hi", "s")


async def test_mutating_event_or_result_payload_does_not_change_session():
    model = ScriptedModel(["Done."])
    a = make_forwarding_agent("A", "B", None)
    a.events.on("handoff_started", lambda event: event.payload.update(why="listener"))
    result = await a.run("Go")
    result.handoff.payload["why"] = "caller"
    await Agent("B", model=model).resume(result.session)
    assert "needed" in dump_messages(model.requests[0])


async def test_callback_parameters_with_defaults_keep_them():
    received = []
    for callback in (
        lambda n=1: received.append(n),
        lambda ctx, n=2: received.append(n),
        lambda ctx, payload=3: received.append(payload),
    ):
        model = ScriptedModel([call("transfer_to_b", reason="why")])
        await Agent("A", model=model, handoffs=[handoff("B", on_handoff=callback)]).run("Go")
    assert received == [1, 2, {"reason": "why"}]


async def test_pending_handoff_to_human_receives_next_message():
    triage = make_forwarding_agent("A", "Staff", MemoryStore())
    await triage.run("A person, please", "s")
    result = await Team([triage, Human("Staff")], sticky=False).run("Hello?", "s")
    assert (result.status, [request.kind for request in result.pending]) == ("waiting", ["human"])
