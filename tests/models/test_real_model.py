"""A handoff on a real model, behind a server that we did not write, through each protocol that it speaks."""

import pytest

from gravity import Agent, Anthropic, Handoff, LiteLLM, OpenAICompatible, OpenAIResponses, Team
from gravity.testing import record

MODEL_FACTORIES = {
    "chat": lambda url: OpenAICompatible("local", base_url=url, temperature=0, max_tokens=400),
    "responses": lambda url: OpenAIResponses("local", base_url=url, temperature=0, max_output_tokens=400),
    "messages": lambda url: Anthropic("local", base_url=url, temperature=0, max_tokens=400),
    "litellm": lambda url: LiteLLM("openai/local", api_base=url, api_key="unused", temperature=0, max_tokens=400),
}


def transfer_to_billing() -> Handoff:
    """Send a question about a charge to billing."""
    return Handoff("Billing")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("protocol", MODEL_FACTORIES)
async def test_the_model_hands_off_and_the_second_agent_answers(service, protocol, is_streamed, anyio_backend):
    model = MODEL_FACTORIES[protocol](service("GRAVITY_TEST_MODEL_URL"))
    triage = Agent("Triage", instructions="Transfer the customer to the right team.", tools=[transfer_to_billing])
    team = Team([triage, Agent("Billing", instructions="Answer in one short sentence.")], model=model)
    text = "I was charged twice for my order."

    with record(team) as events:
        if is_streamed:
            async with team.stream(text) as run:
                deltas = [event.text async for event in run if event.type == "text_delta" and event.agent == "Billing"]
            result = run.result
            assert len(deltas) > 1 and "".join(deltas).endswith(result.output)
        else:
            result = await team.run(text)

    assert (result.status, result.path) == ("completed", ["Triage", "Billing"])
    assert [event.target for event in events.of("handoff_started")] == ["Billing"]
    assert result.output.strip()
    assert all(result.usage.by_agent[name].output_tokens > 0 for name in result.path)
