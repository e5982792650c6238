"""Microsoft Agent Framework: a handoff workflow. A workflow holds one conversation, so each builds its own."""

import logging

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    Content,
    FunctionInvocationLayer,
    Message,
    tool,
)
from agent_framework.orchestrations import HandoffBuilder
lazy from agent_framework.openai import OpenAIChatCompletionClient

from benchmarks.conversation import API_KEY, AgentSpec, Call, RunConversation, Scenario


class ScriptedClient(FunctionInvocationLayer, ChatMiddlewareLayer, BaseChatClient):
    def __init__(self, scenario: Scenario, spec: AgentSpec):
        super().__init__()
        self.scenario = scenario
        self.spec = spec

    async def _inner_get_response(self, *, messages, **kwargs):
        step = await self.scenario.get_step(self.spec, str(messages[-1].contents[-1].result), "handoff_to_")
        if isinstance(step, Call):
            step = Content.from_function_call(call_id=step.id, name=step.name, arguments=step.arguments)
        return ChatResponse(messages=[Message("assistant", [step])])


def build_client(scenario: Scenario, spec: AgentSpec):
    if not scenario.base_url:
        return ScriptedClient(scenario, spec)

    return OpenAIChatCompletionClient(spec.name, base_url=scenario.base_url, api_key=API_KEY)


async def build_conversation(scenario: Scenario) -> RunConversation:
    logging.disable(logging.WARNING)  # Each build would warn that the last agent has no handoff.
    agents = {
        spec.name: Agent(
            build_client(scenario, spec),
            spec.instructions,
            name=spec.name,
            tools=[tool(function) for function in spec.tools],
            require_per_service_call_history_persistence=True,
        )
        for spec in scenario.specs
    }

    async def run_conversation() -> str:
        builder = HandoffBuilder(participants=list(agents.values())).with_start_agent(agents[scenario.specs[0].name])
        for spec in scenario.specs[:-1]:
            builder.add_handoff(agents[spec.name], [agents[spec.target]])
        workflow = builder.build()
        messages = [Message(message["role"], [message["content"]]) for message in scenario.build_messages()]
        if scenario.stream:
            events = workflow.run(messages, stream=True)
            return "".join([event.data.text async for event in events if event.type == "output"])
        return (await workflow.run(messages)).get_outputs()[-1].text

    return run_conversation
