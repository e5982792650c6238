"""A call, a transfer or an answer that arrives in an unexpected form is neither dropped nor misread."""

import json

import pytest

from gravity import (
    END,
    PARENT,
    Agent,
    Ask,
    Context,
    GuardError,
    Handoff,
    ModelError,
    Router,
    Team,
    UnknownAgentError,
)
from gravity.testing import FunctionModel, call
from tests.helpers import call_transfer, get_request_text, get_tool_results, lookup, make_agent

CALL_TEXT = '{"name": "transfer_to_billing", "arguments": {}}'


@pytest.mark.parametrize(
    "text",
    [
        CALL_TEXT,
        f"\n{CALL_TEXT}\n",
        f"```json\n{CALL_TEXT}\n```",
        f"<tool_call>\n{CALL_TEXT}\n</tool_call>",
        f"[{CALL_TEXT}]",
        '{"name": "transfer_to_billing", "parameters": {}}',
        '{"name": "lookup", "arguments": "{\\"key\\": \\"a\\"}"}',
        json.dumps({"type": "function", "function": json.loads(CALL_TEXT)}),
    ],
)
async def test_text_that_is_only_a_call_goes_back_to_the_model(text):
    triage = make_agent(
        "Triage", text, call_transfer("Billing"), tools=[lookup], handoffs=[make_agent("Billing", "Paid.")]
    )
    result = await Team([triage]).run("Pay.")
    assert result.output == "Paid."
    assert text not in [message["content"] for message in await result.session.messages()]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "arguments": {}}',
        '{"name": "get_weather", "arguments": {}}',
        '{"name": ["transfer_to_billing"], "arguments": {}}',
        f"A call looks like this: {CALL_TEXT}",
    ],
)
async def test_other_text_is_an_answer(text):
    assert (await make_agent("Triage", text, handoffs=["Billing"]).run("Explain.")).output == text


async def test_a_stream_takes_back_text_that_was_only_a_call():
    text = ""
    async with make_agent("Triage", CALL_TEXT, "Hello.", handoffs=["Billing"]).stream("Pay.") as stream:
        async for event in stream:
            if event.type == "text_reset":
                text = ""
            elif event.type == "text_delta":
                text += event.text
    assert text == "Hello."


async def test_a_model_that_keeps_writing_calls_as_text_is_a_model_error():
    with pytest.raises(ModelError):
        await Agent("Triage", model=FunctionModel(lambda request: CALL_TEXT), handoffs=["Billing"]).run("Pay.")


@pytest.mark.parametrize(
    "value",
    [
        ["Ticket opened.", Handoff("Support")],
        ("Ticket opened.", Handoff("Support")),
        {"ticket": 7, "next": [Handoff("Support")]},
        Agent("Support"),
        ["Ticket opened.", Ask("Anything else?")],
        END,
    ],
    ids=["list", "tuple", "dict", "agent", "ask_in_list", "exit"],
)
async def test_a_value_that_is_meant_to_transfer_does_so_or_is_an_error(value):
    async def open_ticket():
        return value

    team = Team(
        [make_agent("Triage", call("open_ticket"), "No transfer.", tools=[open_ticket]), make_agent("Support", "Hi.")]
    )
    result = await team.run("Help.")
    if result.output == "No transfer.":
        [event] = [event for event in await result.session.events() if event.type == "tool_finished"]
        assert event.status == "error"
        assert "Handoff" in event.result or "Ask" in event.result


@pytest.mark.parametrize("arguments", [{}, {"reason": "done"}], ids=["no_arguments", "reason"])
async def test_a_workers_words_beside_return_to_caller_reach_the_caller(arguments):
    steps = [["The total is 42.", call("return_to_caller", arguments)], "The total is 42."]
    worker = make_agent("Worker", *steps, handoffs=[PARENT])
    lead = make_agent("Lead", call_transfer("Worker", reason="Add it up."), "Done.", tools=[worker])
    await Team([lead]).run("The total?")
    assert "The total is 42." in get_tool_results(lead)[0]


async def test_words_beside_finish_are_the_output():
    agent = make_agent("Support", ["The total is 42.", call("finish")], "The total is 42.", handoffs=[END])
    result = await agent.run("The total?")
    assert result.output == "The total is 42."
    assert str(await result.session.messages()).count("The total is 42.") <= len(agent.model.requests)


async def test_words_beside_return_to_caller_pass_the_answer_guards():
    def refuse_secret(ctx, output):
        if "hunter2" in str(output):
            raise GuardError("Refused.")

    steps = [["It is hunter2.", call("return_to_caller")], "It is hunter2."]
    worker = make_agent("Worker", *steps, handoffs=[PARENT], answer_guards=[refuse_secret])
    team = Team([make_agent("Lead", call_transfer("Worker", reason="Find it."), "Done.", tools=[worker])])
    with pytest.raises(GuardError):
        await team.run("The password?", "s")
    assert "hunter2" not in repr(await team.store.session("s").events())


@pytest.mark.parametrize("name", ["task", "input", "message"])
async def test_a_task_under_another_name_arrives_or_goes_back_to_the_model(name):
    worker = make_agent("Worker", "42.", "42.")
    steps = [call("transfer_to_worker", {name: "Add it up."}), call_transfer("Worker", reason="Add it up."), "Done."]
    await Team([make_agent("Lead", *steps, tools=[worker])]).run("The total?")
    assert "Add it up." in get_request_text(worker, 0)


async def test_a_router_after_then_gets_the_text_answer_as_its_payload():
    writer = make_agent("Writer", "A draft.", "A second draft.", then=Router("Gate", lambda ctx: f"Got: {ctx.payload}"))
    team = Team([writer], sticky=False)
    assert (await team.run("Write.", "s")).output == "Got: A draft."
    assert (await team.run("Again.", "s")).output == "Got: A second draft."


async def test_a_router_that_then_names_gets_the_answer_in_a_manual_loop_too():
    result = await make_agent("Writer", "A draft.", then="Gate").run("Write.")
    assert (await Router("Gate", lambda ctx: f"Got: {ctx.payload}").resume(result.session)).output == "Got: A draft."


async def test_a_fixed_payload_of_then_outranks_the_answer():
    gate = Router("Gate", lambda ctx: f"Got: {ctx.payload}")
    assert (
        await Team([make_agent("Writer", "A draft.", then=Handoff(gate, "fixed"))]).run("Write.")
    ).output == "Got: fixed"


async def test_an_agent_after_then_is_shown_a_text_answer_once():
    editor = make_agent("Editor", "Edited.")
    await Team([make_agent("Writer", "A draft.", then=editor)]).run("Write.")
    assert get_request_text(editor).count("A draft.") == 1


async def route(ctx: Context, department: str) -> Handoff:
    return Handoff(department, update={"department": department})


def make_switchboard(*steps):
    return Team([make_agent("Triage", *steps, tools=[route]), make_agent("Billing", "Paid."), make_agent("Shipping")])


async def test_an_unknown_target_goes_back_to_the_model_with_the_names():
    team = make_switchboard(call("route", department="billing"), call("route", department="Billing"))
    result = await team.run("Pay.")
    assert (result.output, result.path) == ("Paid.", ["Triage", "Billing"])
    assert all(name in get_tool_results(team.agents["Triage"])[0] for name in ("Billing", "Shipping"))


async def test_the_update_of_a_handoff_to_an_unknown_target_is_not_applied():
    result = await make_switchboard(call("route", department="billing"), "I will help you myself.").run("Pay.")
    assert await result.session.state() == {}


async def test_an_unknown_target_does_not_outrank_a_valid_handoff():
    calls = [call("route", department="billing"), call("route", department="Billing")]
    assert (await make_switchboard(calls).run("Pay.")).output == "Paid."


@pytest.mark.parametrize("names", [["billing"] * 10, [f"department {index}" for index in range(10)]])
async def test_a_model_that_keeps_naming_unknown_targets_gets_the_error(names):
    team = make_switchboard(*(call("route", department=name) for name in names))
    with pytest.raises(UnknownAgentError):
        await team.run("Pay.")
    assert len(team.agents["Triage"].model.requests) > 1


async def test_a_routers_unknown_target_is_an_error_at_once():
    with pytest.raises(UnknownAgentError):
        await Team([Router("Router", lambda ctx: Handoff("billing")), make_agent("Billing")]).run("Pay.")
