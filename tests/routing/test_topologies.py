"""Patterns, stickiness, `on_loop` and diagrams."""

import re

import pytest

from gravity import (
    Agent,
    ConfigError,
    Handoff,
    HandoffCycleError,
    HandoffDepthError,
    HandoffLoopError,
    Human,
    Limits,
    Router,
    Team,
    UnknownAgentError,
    handoff,
    history,
)
from gravity.patterns import pipeline, supervisor, swarm
from gravity.testing import FunctionModel, record
from tests.helpers import CheckedModel, call_transfer, get_offered_tools, get_request_text, get_tool_results, make_agent


def make_looping_agent(name, target):
    return Agent(name, model=FunctionModel(lambda request: call_transfer(target)), handoffs=[target])


async def test_swarm_allows_return_visit_and_does_not_mutate_agents():
    a = make_agent("A", call_transfer("B"), "done")
    b = make_agent("B", call_transfer("A"))
    c = make_agent("C")
    with record(a) as received_events:
        result = await swarm([a, b, c]).run("hi")
    assert result.path == ["A", "B", "A"]
    assert (list(get_offered_tools(a)), list(get_offered_tools(b))) == (
        ["transfer_to_b", "transfer_to_c"],
        ["transfer_to_a", "transfer_to_c"],
    )
    assert not a.handoffs and received_events.of("run_completed")


async def test_swarm_handoff_loop_raises():
    with pytest.raises(HandoffLoopError):
        await swarm([make_looping_agent("A", "B"), make_looping_agent("B", "A")]).run("hi")


async def test_swarm_allows_return_visit_with_custom_limits():
    team = swarm(
        [make_agent("A", call_transfer("B"), "done"), make_agent("B", call_transfer("A"))], limits=Limits(max_turns=10)
    )
    assert (await team.run("hi")).path == ["A", "B", "A"]


async def test_swarm_preserves_declared_filter():
    b = make_agent("B", "ok")
    await swarm([make_agent("A", call_transfer("B"), handoffs=[handoff(b, history=history.none)]), b]).run("card-4242")
    assert "card-4242" not in get_request_text(b)


async def test_supervisor_stays_active_agent(store):
    lead = make_agent("Lead", [call_transfer("B"), call_transfer("C")], "final", "next")
    team = supervisor(lead, [make_agent("B", "b"), make_agent("C", "c")], store=store)
    assert (await team.run("hi", "s")).output == "final"
    assert get_tool_results(lead) == ["b", "c"]
    assert (await team.run("more", "s")).path == ["Lead"]


async def test_pipeline_restarts_with_each_message(store):
    agents = [make_agent(name, f"{name}-1", f"{name}-2") for name in "ABCD"]
    team = pipeline(agents, store=store)
    for turn in "12":
        result = await team.run("hi", "s")
        assert (result.output, result.path, result.usage.requests) == (f"D-{turn}", list("ABCD"), 4)
    assert "C-2" in get_request_text(agents[-1]) and agents[0].then is None


async def test_pipeline_may_exceed_default_max_depth():
    assert (await pipeline([make_agent(f"S{n}", str(n)) for n in range(20)]).run("hi")).output == "19"


async def test_patterns_accept_team_options():
    team = pipeline([Agent("A"), Agent("B")], model=CheckedModel("a", "b"))
    assert (await team.run("hi")).output == "b"


@pytest.mark.parametrize("build", [lambda: swarm([]), lambda: pipeline([]), lambda: swarm(["A"]), lambda: Team([])])
def test_pattern_requires_members(build):
    with pytest.raises(ConfigError):
        build()


@pytest.mark.parametrize(("sticky", "path"), [(True, ["B"]), (False, ["A", "B"])])
async def test_sticky_selects_agent_for_next_message(make_team_conversation, sticky, path):
    conversation = make_team_conversation(
        make_agent("A", call_transfer("B"), call_transfer("B"), handoffs=[make_agent("B", "one", "two")]), sticky=sticky
    )
    await conversation.run("hi")
    assert (await conversation.run("more")).path == path


async def test_non_sticky_entry_agent_sees_earlier_answers(make_team_conversation):
    a = make_agent("A", call_transfer("B"), "ok", handoffs=[make_agent("B", "b-words")])
    conversation = make_team_conversation(a, sticky=False)
    await conversation.run("hi")
    await conversation.run("more")
    assert "b-words" in get_request_text(a)


async def test_on_loop_agent_receives_handoff_cycle(make_team_conversation):
    manager = make_agent("Manager", "I will help")
    result = await make_team_conversation(
        make_looping_agent("A", "B"), make_looping_agent("B", "A"), manager, on_loop="Manager"
    ).run("question")
    assert (result.output, result.path) == ("I will help", ["A", "B", "Manager"])
    assert "question" in get_request_text(manager)


async def test_on_loop_agent_receives_session_at_max_depth(make_team_conversation):
    conversation = make_team_conversation(
        make_looping_agent("A", "B"),
        make_looping_agent("B", "C"),
        make_agent("C"),
        on_loop=make_agent("M", "ok"),
        limits=Limits(max_depth=1),
    )
    assert (await conversation.run("hi")).path == ["A", "B", "M"]


async def test_on_loop_applies_once_per_turn(make_team_conversation):
    with pytest.raises((HandoffCycleError, HandoffDepthError)):
        await make_team_conversation(
            make_looping_agent("A", "B"), make_looping_agent("B", "A"), make_looping_agent("M", "A"), on_loop="M"
        ).run("hi")


async def test_on_loop_may_be_human(make_team_conversation):
    result = await make_team_conversation(
        make_looping_agent("A", "B"), make_looping_agent("B", "A"), Human("Staff"), on_loop="Staff"
    ).run("hi")
    assert (result.status, result.pending[0].kind) == ("waiting", "human")


async def test_on_loop_may_be_suspended_caller(make_team_conversation):
    lead = make_agent("Lead", call_transfer("A"), "myself then", tools=[make_looping_agent("A", "B")])
    assert (
        await make_team_conversation(lead, make_looping_agent("B", "A"), on_loop="Lead").run("hi")
    ).output == "myself then"


def test_on_loop_must_be_member():
    with pytest.raises(UnknownAgentError, match="Manager"):
        Team([make_agent("Manager")], on_loop="Manger")


def test_diagram_shows_members_and_declared_handoffs():
    a = make_agent("A", handoffs=[Human("Staff"), "R"], tools=[make_agent("Worker")], then=make_agent("Next"))
    head, *lines = Team([a, Router("R", lambda ctx: Handoff("A"))]).diagram().splitlines()
    labels = dict(match.groups() for line in lines if (match := re.match(r'\s*(\w+)\W+"(.*)"', line)))
    edges = {(labels[words[0]], labels[words[2]]) for line in lines if len(words := line.split()) == 3}
    assert head.startswith("flowchart")
    assert edges == {("A", "Staff"), ("A", "R"), ("A", "Worker"), ("A", "Next")}


@pytest.mark.parametrize("name", ['a"] --> x["b', "<img src=x>", "end", "`**b**`", "%%{init}%%", "a#quot;", "客服"])
def test_diagram_escapes_agent_names(name):
    _, node = Team([make_agent(name)]).diagram().splitlines()
    label = re.fullmatch(r'\s*n0\["([^"<>`%]*)"\]', node)[1]
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) == name


async def test_on_loop_agent_sees_history_allowed_by_rejected_handoff_filter():
    a = make_agent("A", call_transfer("B"), handoffs=["B"])
    b = make_agent("B", call_transfer("A"), handoffs=[handoff("A", history=history.last(10))])
    fallback = make_agent("Fallback", "ok")
    await Team([a, b, fallback], on_loop="Fallback").run("my question")
    assert "my question" in get_request_text(fallback)


def test_stage_shared_by_two_nested_pipelines_is_rejected():
    shared = make_agent("Shared")
    one = pipeline([make_agent("A"), shared, make_agent("B")])
    two = pipeline([make_agent("C"), shared, make_agent("D")])
    with pytest.raises(ConfigError, match="Shared"):
        Team([make_agent("Hub", handoffs=[one, two])])
