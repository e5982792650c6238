"""The client's own tools and context."""

import json

import pytest

from gravity import Team, handoff
from gravity.testing import call
from tests.helpers import gated_pay, get_offered_tools, get_request_text, get_tool_results, lookup, make_agent
from tests.web.conftest import get_field_values, get_text, make_run_body

SCHEMA = {"type": "object", "properties": {"page": {"type": "string", "pattern": "^/"}}}
TOOLS = [{"name": name, "description": "Open a page.", "parameters": SCHEMA} for name in ("navigate", "lookup")]
CONTEXT = [{"description": "Open page", "value": "<note>/cart 4242"}]


def make_result_messages(events, **fields):
    (call_id,) = events[-1]["outcome"]["pendingToolCallIds"]
    return [{"id": "t1", "role": "tool", "toolCallId": call_id, "content": "", **fields}]


def test_a_client_tool_pauses_the_turn_until_any_server_gets_its_result(mount):
    agent = make_agent("A", call("navigate", page="/cart"), "Opened.", "Bye.", tools=[lookup])
    team = Team([agent])
    first = mount(team, client_tools=True).run_turn("a", "a", "My cart", tools=TOOLS)
    offered = get_offered_tools(agent)
    assert (offered["navigate"]["parameters"], offered["lookup"]["description"]) == (SCHEMA, "Look something up.")
    assert get_field_values(first, "TOOL_CALL_START", "toolCallName") == ["navigate"]
    assert json.loads(get_field_values(first, "TOOL_CALL_ARGS", "delta")[0]) == {"page": "/cart"}

    server = mount(team, client_tools=True)
    messages = make_result_messages(first, content="2 items")
    second = server.run_turn("a", "a", messages=messages)
    assert (get_text(second), get_tool_results(agent)) == ("Opened.", ["2 items"])
    assert get_field_values(second, "TOOL_CALL_RESULT", "content") == []
    (snapshot,) = get_field_values(server.run_turn("a", "a", messages=messages), "MESSAGES_SNAPSHOT", "messages")
    assert [message["role"] for message in snapshot] == ["user", "assistant", "tool", "assistant"]
    server.run_turn("a", "a", "Thanks")
    assert list(get_offered_tools(agent)) == ["lookup"]


@pytest.mark.parametrize(("allowed", "expected"), [(False, []), (["navigate"], ["navigate"])])
def test_only_the_allowed_client_tools_are_offered(mount, allowed, expected):
    agent = make_agent("A", "Hello.")
    mount(agent, client_tools=allowed).run_turn("a", "a", "Hi", tools=TOOLS)
    assert list(get_offered_tools(agent)) == expected


def test_a_client_error_or_a_missing_result_closes_the_call(mount):
    agent = make_agent("A", call("navigate"), call("navigate", page="/"), "Fine.")
    server = mount(agent, client_tools=True)
    first = server.run_turn("a", "a", "Go", tools=TOOLS)
    server.run_turn("a", "a", messages=make_result_messages(first, error="No such page"), tools=TOOLS)
    assert "No such page" in get_tool_results(agent)[0]
    assert get_text(server.run_turn("a", "a", "Never mind", tools=TOOLS)) == "Fine."
    assert "no result" in get_request_text(agent)


def test_a_tool_message_cannot_answer_an_approval(mount):
    agent = make_agent("A", call("pay", amount=5), tools=[gated_pay])
    server = mount(agent, client_tools=True)
    first = server.run_turn("staff", "a", "Pay")
    call_id = first[-1]["outcome"]["interrupts"][0]["toolCallId"]
    messages = [{"id": "t1", "role": "tool", "toolCallId": call_id, "content": "approved"}]
    assert server.run_turn("a", "a", messages=messages)[-1]["outcome"]["type"] == "interrupt"
    assert len(server.call_api("inbox")["rows"]) == 1


def test_invalid_tools_are_refused_and_store_nothing(mount):
    server = mount(make_agent("A"), client_tools=True)
    nested = json.loads('{"not":' * 50 + "{}" + "}" * 50)
    for tools, status in [
        ([TOOLS[0] | {"name": "two words"}], 422),
        ([TOOLS[0] | {"parameters": [1]}], 422),
        ([TOOLS[0] | {"parameters": {"type": "string"}}], 422),
        ([TOOLS[0]] * 2, 422),
        ([TOOLS[0] | {"parameters": nested}], 413),
        ([TOOLS[0] | {"description": "x" * 20_001}], 413),
        ([TOOLS[0] | {"name": f"tool{index}"} for index in range(65)], 413),
    ]:
        assert server.post("agui", "a", make_run_body("a", "Hi", tools=tools)).status_code == status
    assert server.call_api("sessions")["rows"] == []


def test_an_agent_under_a_returning_handoff_gets_no_client_tool(mount):
    clerk = make_agent("Clerk", call("navigate", page="secret"), "Checked.")
    delegation = handoff(clerk, returns=True)
    server = mount(Team([make_agent("A", call(delegation.name), "Done.", handoffs=[delegation])]), client_tools=True)
    events = server.run_turn("a", "a", "Hi", tools=TOOLS)
    assert (get_offered_tools(clerk), get_text(events), "secret" in json.dumps(events)) == ({}, "Done.", False)


def test_context_is_shown_redacted_for_one_run_to_the_agents_that_face_the_customer(mount):
    clerk = make_agent("Clerk", "Checked.")
    delegation = handoff(clerk, returns=True)
    front = make_agent("A", call(delegation.name), "Done.", "Bye.", handoffs=[delegation])
    server = mount(Team([front], redact=lambda text: text.replace("4242", "****")), client_context=True)
    server.run_turn("a", "a", "Hi", context=CONTEXT)
    assert ("/cart ****" in get_request_text(front), "<note>" in get_request_text(front)) == (True, False)
    server.run_turn("a", "a", "Thanks")
    assert "/cart" not in get_request_text(front) + get_request_text(clerk)
    assert "/cart" not in json.dumps(server.call_api("events", session="a"))
    too_long = [{"description": "", "value": "x" * 100_001}]
    assert server.post("agui", "a", make_run_body("a", "Hi", context=too_long)).status_code == 413


def test_a_client_tools_result_is_redacted(mount):
    agent = make_agent("A", call("navigate"), "Opened.")
    server = mount(Team([agent], redact=lambda text: text.replace("4242", "****")), client_tools=True)
    first = server.run_turn("a", "a", "Go", tools=TOOLS)
    server.run_turn("a", "a", messages=make_result_messages(first, content="Card 4242"), tools=TOOLS)
    assert get_tool_results(agent) == ["Card ****"]
