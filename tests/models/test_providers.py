"""Whole conversations, on fakes of the providers."""

import json

import pytest

from gravity import Agent, Approve, ContentFilterError, Fallback, MemoryStore, SQLiteStore, Team, handoff, history, tool
from tests.models.conftest import IMAGE, PDF, PNG_DATA, run_turn
from tests.models.fakes import error_response, json_response
from tests.models.providers import (
    DIRECT,
    LITELLM,
    LOOKUP_TOOL,
    LOOKUPS,
    PROVIDERS,
    STAND_IN_SIGNATURE,
    Anthropic,
    Bedrock,
    DeepSeek,
    Gemini,
    GeminiCompatible,
    Mistral,
    OpenAI,
    Responses,
    compute_signature,
    find_order,
)

QUESTION = [{"type": "text", "text": "I was charged twice. Here is the receipt."}, IMAGE]
REASONING_ROUTES = [(each, LITELLM) for each in (Anthropic, Bedrock, Gemini, DeepSeek)]
REASONING_ROUTES += [
    (DeepSeek, DIRECT),
    (GeminiCompatible, DIRECT),
    (Anthropic, DIRECT),
    (Gemini, DIRECT),
    (Responses, DIRECT),
]


def dump_request(server, position=-1):
    return json.dumps(server.requests[position].body)


def get_reasoning_marker(provider):
    """What shows that a request holds the reasoning of the provider's first reply."""
    return compute_signature("lookup") if provider in (Gemini, GeminiCompatible) else f"{provider.__name__} thought 1"


@pytest.mark.parametrize("start", range(6), ids=lambda start: PROVIDERS[start].__name__)
async def test_the_provider_changes_at_each_hop(start, collector):
    first, second, third = (PROVIDERS[(start + hop) % 6] for hop in range(3))
    with (
        first(LOOKUPS, [("transfer_to_billing", {})]) as one,
        second(LOOKUPS, [("lookup", {"id": "3"}), ("transfer_to_refunds", {"reason": "Charged twice"})]) as two,
        third(LOOKUPS, "Refunded.", "You are welcome.") as three,
    ):
        refunds = Agent("Refunds", model=three.make_litellm_model(), instructions="Refund.", tools=[LOOKUP_TOOL])
        onward = handoff(refunds, history=history.without_tools)
        billing = Agent(
            "Billing", model=two.make_litellm_model(), instructions="Check.", tools=[LOOKUP_TOOL], handoffs=[onward]
        )
        team = Team(
            [
                Agent(
                    "Triage",
                    model=one.make_litellm_model(),
                    instructions="Route.",
                    tools=[LOOKUP_TOOL],
                    handoffs=[billing],
                )
            ]
        )
        result = await run_turn(team, QUESTION, "s", collector)
        thanks = await run_turn(team, "Thanks", "s", collector)

    assert (result.path, result.output) == (["Triage", "Billing", "Refunds"], "Refunded.")
    assert thanks.output == "You are welcome."
    assert (result.usage.requests, result.usage.input_tokens, result.usage.cached_tokens) == (6, 66, 18)
    assert "Order 2 was paid" in dump_request(two, 0) and "was paid" not in dump_request(three, 0)
    for server in (one, two, three):
        assert server.refusals == []
        assert ("An image was here" if type(server) is DeepSeek else PNG_DATA) in dump_request(server)
        for other in {first, second, third} - {type(server)}:
            assert get_reasoning_marker(other) not in dump_request(server)
    assert third in (OpenAI, Mistral) or get_reasoning_marker(third) in dump_request(three)


@pytest.mark.parametrize(("provider", "route"), REASONING_ROUTES)
async def test_reasoning_survives_a_pause_and_a_restart(provider, route, collector, tmp_path):
    def make_team(store):
        agent = Agent(
            "Billing", model=getattr(server, route)(), tools=[tool(find_order, name="lookup", needs_approval=True)]
        )
        return Team([agent], store=store)

    with provider(LOOKUPS, "Done.") as server:
        async with SQLiteStore(tmp_path / "sessions.db") as store:
            suspended = await run_turn(make_team(store), "Hello", "s", collector)
        async with SQLiteStore(tmp_path / "sessions.db") as store:
            result = await make_team(store).resume("s", {request.id: Approve() for request in suspended.pending})
    assert (result.output, server.refusals) == ("Done.", [])
    assert get_reasoning_marker(provider) in dump_request(server) and STAND_IN_SIGNATURE not in dump_request(server)


@pytest.mark.parametrize(("provider", "route"), REASONING_ROUTES)
async def test_reasoning_does_not_reach_another_agent_on_the_same_model(provider, route):
    with provider(LOOKUPS, [("transfer_to_billing", {})], "Done.") as server:
        billing = Agent("Billing", tools=[LOOKUP_TOOL])
        team = Team([Agent("Triage", tools=[LOOKUP_TOOL], handoffs=[billing])], model=getattr(server, route)())
        assert (await team.run("Hello")).output == "Done."
    assert server.refusals == []
    assert get_reasoning_marker(provider) in dump_request(server, 1) and get_reasoning_marker(
        provider
    ) not in dump_request(server, 2)


@pytest.mark.parametrize(("provider", "route"), [(Anthropic, DIRECT), (Anthropic, LITELLM), (Bedrock, LITELLM)])
@pytest.mark.parametrize(
    "change",
    [{}, {"instructions": "Be brief."}, {"tools": [tool(find_order, name="find")]}, {"history": history.last(3)}],
)
async def test_claude_gets_its_thinking_back_only_while_the_prefix_is_unchanged(provider, route, change):
    with provider(LOOKUPS, "Paid.", "Bye.") as server:
        settings = {
            "model": getattr(server, route)(),
            "instructions": "Help.",
            "tools": [LOOKUP_TOOL],
            "store": MemoryStore(),
        }
        await Agent("Billing", **settings).run("Hello", "s")
        await Agent("Billing", **settings | change).run("Thanks", "s")
    assert server.refusals == []
    assert (f"{provider.__name__} thought" in dump_request(server)) == (not change)


@pytest.mark.parametrize(("provider", "route"), [(Anthropic, DIRECT), (Anthropic, LITELLM), (Bedrock, LITELLM)])
async def test_claude_goes_on_when_its_instructions_change_between_calls(provider, route):
    steps = iter(range(100))
    with provider(LOOKUPS, LOOKUPS, "Done.") as server:
        agent = Agent(
            "Billing",
            model=getattr(server, route)(),
            instructions=lambda _: f"Step {next(steps)}.",
            tools=[LOOKUP_TOOL],
        )
        assert (await agent.run("Hello")).output == "Done."
    assert server.refusals == []


@pytest.mark.parametrize("start", range(6), ids=lambda start: PROVIDERS[start].__name__)
async def test_a_fallback_in_the_middle_of_a_chain_of_calls(start, collector):
    first, second = PROVIDERS[start - 1], PROVIDERS[start]
    with first(LOOKUPS, LOOKUPS, error_response(503)) as one, second(LOOKUPS, "Done.") as two:
        team = Team(
            [
                Agent(
                    "Billing",
                    model=Fallback(one.make_litellm_model(retries=0), two.make_litellm_model()),
                    tools=[LOOKUP_TOOL],
                )
            ]
        )
        result = await run_turn(team, "Hello", "s", collector)
    assert (result.output, one.refusals, two.refusals) == ("Done.", [], [])
    assert get_reasoning_marker(first) not in dump_request(two)
    assert {name: usage.requests for name, usage in result.usage.by_model.items()} == {first.name: 2, second.name: 2}


@pytest.mark.parametrize(("provider", "route"), REASONING_ROUTES[:4] + REASONING_ROUTES[-3:])
async def test_reasoning_is_a_live_event_and_no_part_of_the_answer(provider, route):
    with provider("<think>floor price 60</think>It costs 90.") as server:
        async with Team([Agent("Sales", model=getattr(server, route)())]).stream("How much?") as stream:
            reasoning = [event.text async for event in stream if event.type == "reasoning_delta"]
    assert "".join(reasoning) == f"{provider.__name__} thought 1floor price 60"
    assert stream.result.output == "It costs 90."


async def test_a_message_that_the_content_filter_refuses_does_not_end_the_session():
    def respond(request):
        if "forbidden" in json.dumps(request.body):
            return json_response({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}})
        return "Hi"

    with Gemini(respond) as server:
        team = Team([Agent("Desk", model=server.make_direct_model())])
        with pytest.raises(ContentFilterError):
            await team.run("Something forbidden", "s")
        assert (await team.run("Hello", "s")).output == "Hi"


async def test_a_refused_attachment_is_reported_and_a_later_one_is_read():
    def respond(request):
        return (
            error_response(400, "The PDF specified was not valid.")
            if "application/pdf" in json.dumps(request.body)
            else "Hi"
        )

    with Anthropic(respond) as server:
        team = Team([Agent("Desk", model=server.make_direct_model())])
        await team.run([PDF], "s")
        result = await team.run([IMAGE], "s")
    assert result.omitted_attachments == ["file (application/pdf) at messages[0].content[0]"]
    assert len(server.requests) == 3 and PNG_DATA in dump_request(server)
