"""Approvals, reasoning, state, usage, subagents and attachments, as each caller gets them."""

import json

import pytest

from gravity import ConfigError, Context, Reply, Team, handoff
from gravity.demo import desk
from gravity.testing import call
from gravity.web import Customer
from tests.helpers import gated_pay, get_request, make_agent
from tests.web.conftest import get_field_values, get_text, make_resume, make_run_body
from tests.web.teams import REFUND


@pytest.mark.parametrize("is_customer", [False, True])
def test_an_approval_refers_to_a_tool_call_of_its_run(mount, is_customer):
    options = {"authorize": lambda request: Customer("a", approves="refund")} if is_customer else {}
    server = mount(desk(), **options)
    first = server.run_turn("staff", "a", REFUND, "m1")
    assert first[0]["protocolVersion"] == "1.0"
    (interrupt,) = first[-1]["outcome"]["interrupts"]
    assert interrupt["reason"] == "tool_call"
    reconnected = server.follow_thread("staff", "a", first[-1]["seq"])
    for events in (first, reconnected, server.run_turn("staff", "a", REFUND, "m1")):
        assert get_field_values(events, "TOOL_CALL_START", "toolCallId").count(interrupt["toolCallId"]) == 1
        assert json.loads(get_field_values(events, "TOOL_CALL_ARGS", "delta")[-1])["order_id"] == 1042
    assert ("look_up_order" in json.dumps(first)) != is_customer
    second = server.run_turn("staff", "a", resume=make_resume(first, {"approved": True}))
    assert get_field_values(second, "TOOL_CALL_RESULT", "toolCallId") == [interrupt["toolCallId"]]
    assert (get_field_values(second, "TOOL_CALL_RESULT", "content") == ['{"status": "ok"}']) == is_customer


def test_reasoning_reaches_operators_and_the_customers_who_may_see_it(mount):
    agent = make_agent("A", *["<think>floor 60</think>It costs 90."] * 2)
    customer_server = mount(agent, authorize=lambda request: Customer("b", sees_reasoning=True))
    for events in (mount(agent).run_turn("staff", "a", "Price?"), customer_server.run_turn("b", "b", "Price?")):
        assert "".join(get_field_values(events, "REASONING_MESSAGE_CONTENT", "delta")) == "floor 60"
        types = [event["type"] for event in events]
        assert types.index("REASONING_END") < types.index("TEXT_MESSAGE_START")
        assert get_text(events) == "It costs 90."
    with pytest.raises(ConfigError, match="sees_reasoning"):
        Customer("a", sees_reasoning="false")


def test_a_customer_gets_only_the_listed_state_fields(mount):
    async def add_item(ctx: Context) -> str:
        """Add an item."""
        ctx.update(cart=["lamp"], margin=40)
        return "Added."

    team = Team([make_agent("A", call("add_item"), "Done.", tools=[add_item])])
    server = mount(team)
    events = mount(team, authorize=lambda request: Customer("a", sees_state="cart")).run_turn("a", "a", "A lamp")
    assert get_field_values(events, "STATE_SNAPSHOT", "snapshot") == [{"cart": ["lamp"]}]
    assert get_field_values(server.follow_thread("a", "a"), "STATE_SNAPSHOT", "snapshot") == []
    snapshots = get_field_values(server.follow_thread("staff", "a"), "STATE_SNAPSHOT", "snapshot")
    assert snapshots == [{"cart": ["lamp"], "margin": 40}]


def test_an_operator_gets_the_usage_of_each_run(mount):
    tokens = {"input_tokens": 10, "output_tokens": 2, "cached_tokens": 4}
    server = mount(make_agent("A", *[Reply("Hello.", usage=tokens, model="small")] * 3))
    assert "usage" not in server.run_turn("a", "a", "Hi")[-1]
    assert server.run_turn("staff", "a", "Hi")[-1]["usage"] == [
        {"model": "small", "inputTokens": 10, "outputTokens": 2, "totalTokens": 12, "cachedInputTokens": 4}
    ]


def test_a_returning_handoff_is_a_subagent_that_continues_after_an_approval(mount):
    delegation = handoff(make_agent("Clerk", call("pay", amount=5), "Paid.", tools=[gated_pay]), returns=True)
    server = mount(Team([make_agent("Front", call(delegation.name), "Done.", handoffs=[delegation])]))
    first = server.run_turn("staff", "a", "Pay")
    (subagent_id,) = get_field_values(first, "SUBAGENT_STARTED", "subagentRunId")
    calls = [event for event in first if event["type"] == "TOOL_CALL_START"]
    assert [event.get("subagentRunId") for event in calls] == [None, subagent_id]
    assert get_field_values(first, "SUBAGENT_STARTED", "parentToolCallId") == [calls[0]["toolCallId"]]
    assert get_field_values(first, "SUBAGENT_FINISHED", "outcome") == [{"type": "suspended"}]
    second = server.run_turn("staff", "a", resume=make_resume(first, {"approved": True}))
    assert get_field_values(second, "SUBAGENT_STARTED", "subagentRunId") == [subagent_id]
    assert (get_field_values(second, "SUBAGENT_FINISHED", "result"), get_text(second)) == (["Paid."], "Done.")
    assert "SUBAGENT" not in json.dumps(server.follow_thread("a", "a"))


def test_pdfs_and_audio_are_accepted_only_as_data(mount):
    agent = make_agent("A", "Read.")
    server = mount(agent)
    source = {"type": "data", "value": "AAAA", "mimeType": "application/pdf"}
    for changes in ({"type": "url"}, {"type": "file"}, {"mimeType": "text/html"}, {"mimeType": []}, {"value": "?"}):
        parts = [{"type": "document", "source": source | changes}]
        assert server.post("agui", "a", make_run_body("a", parts)).status_code == 422
    parts = [
        {"type": "document", "source": source, "metadata": {"filename": "bill.pdf"}},
        {"type": "audio", "source": source | {"mimeType": "audio/mpeg"}},
    ]
    server.run_turn("a", "a", parts, "m1")
    assert get_request(agent).messages[0]["content"] == [
        {"type": "file", "file": {"filename": "bill.pdf", "file_data": "data:application/pdf;base64,AAAA"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}},
    ]
    (messages,) = get_field_values(server.run_turn("a", "a", parts, "m1"), "MESSAGES_SNAPSHOT", "messages")
    assert messages[0]["content"] == parts
