"""What travels in the arguments of a handoff, and what does not."""

import copy

import pytest
from pydantic import BaseModel

from gravity import PARENT, Agent, ConfigError, Context, Handoff, Team, handoff, history, tool
from gravity.testing import call
from tests.helpers import call_transfer, get_offered_tools, get_request_text, get_tool_results, make_agent


class Topic(BaseModel):
    topic: str = ""


@pytest.mark.parametrize(
    "declare",
    [lambda b: handoff(b, history=history.none), lambda b: Handoff(b, history=history.none)],
    ids=["option", "value"],
)
async def test_filtered_handoff_carries_no_free_text(declare):
    b = make_agent("B", "ok")
    a = make_agent("A", call_transfer("B", reason="card 4242", note="card 4242"), handoffs=[declare(b)])
    await Team([a]).run("My card is 4242")
    assert get_offered_tools(a)["transfer_to_b"]["parameters"]["properties"] == {}
    assert "4242" not in get_request_text(b)


async def test_filtered_handoff_carries_only_its_declared_payload():
    b = make_agent("B", "ok")
    filtered = handoff(b, history=history.none, payload=Topic)
    await Team([make_agent("A", call_transfer("B", topic="refund", reason="4242"), handoffs=[filtered])]).run("Hi")
    assert "refund" in get_request_text(b) and "4242" not in get_request_text(b)


@pytest.mark.parametrize(
    "arguments",
    [{"task": "count the pens"}, {"reason": "delegating", "input": "count the pens"}, {"job": ["count the pens"]}],
)
async def test_task_arrives_under_any_name(arguments):
    b = make_agent("B", "Nine.")
    a = make_agent("A", call_transfer("B", **arguments), "Done.", handoffs=[b.as_tool(history=history.none)])
    await Team([a]).run("Hi")
    assert "count the pens" in get_request_text(b)


async def test_invented_argument_adds_no_payload_key():
    result = await make_agent("A", call_transfer("B", is_admin=True), handoffs=["B"]).run("Hi")
    assert result.handoff.payload == {"reason": '{"is_admin": true}'}


async def test_result_arrives_under_any_name():
    b = make_agent("B", call("return_to_caller", answer="nine pens"), handoffs=[PARENT])
    a = make_agent("A", call_transfer("B"), "Done.", tools=[b])
    await Team([a]).run("Hi")
    assert "nine pens" in get_tool_results(a)[0]


@pytest.mark.parametrize(
    "declare",
    [lambda b: b.as_tool(payload=Topic), lambda b: Handoff(b, {"topic": "pens"}, returns=True)],
    ids=["model", "fixed"],
)
async def test_task_that_cannot_arrive_goes_back_to_the_model(declare):
    b = make_agent("B")
    a = make_agent("A", call_transfer("B", task="count the pens"), "Sorry.", handoffs=[declare(b)])
    await Team([a]).run("Hi")
    assert get_tool_results(a)[0].startswith("Error: Invalid arguments")


def to_billing(context, topic: str):
    return Handoff("Billing", {"input": context.input, "topic": topic})


@pytest.mark.parametrize("wrap", [lambda fn: fn, handoff, tool], ids=["function", "handoff", "tool"])
async def test_bare_context_is_injected_into_a_handoff_function(wrap):
    agent = make_agent("A", call("to_billing", topic="fees"), handoffs=[wrap(to_billing)])
    assert (await agent.run("Hi")).handoff.payload == {"input": "Hi", "topic": "fees"}
    assert list(get_offered_tools(agent)["to_billing"]["parameters"]["properties"]) == ["topic"]


def test_context_with_another_type_stays_an_argument():
    def escalate(ctx: Context, context: str): ...

    assert list(handoff(escalate).schema["properties"]) == ["context"]
    assert list(tool(to_billing).schema["properties"]) == ["context", "topic"]


def test_replace_keeps_the_other_fields_of_a_handoff():
    b = Agent("B")
    changed = copy.replace(Handoff(b, {"a": 1}, update={"b": 2}), returns=True)
    assert (changed, changed.member) == (Handoff("B", {"a": 1}, update={"b": 2}, returns=True), b)


@pytest.mark.parametrize(
    ("keyword", "expected"),
    [
        ("tool_name_override", "Did you mean 'name'"),
        ("input_filter", "Did you mean 'history'"),
        ("input_type", "Did you mean 'payload'"),
        ("is_enabled", "Did you mean 'when'"),
        ("retruns", "Did you mean 'returns'"),
        ("colour", "Its options are"),
    ],
)
def test_unknown_keyword_names_the_right_one(keyword, expected):
    with pytest.raises(ConfigError, match=expected):
        handoff("B", **{keyword: None})


@pytest.mark.parametrize(("keyword", "expected"), [("session_id", "session"), ("context", "deps")])
async def test_unknown_run_keyword_names_the_right_one(keyword, expected):
    with pytest.raises(TypeError, match=f"Did you mean '{expected}'"):
        await make_agent("A").run("Hi", **{keyword: "s"})
