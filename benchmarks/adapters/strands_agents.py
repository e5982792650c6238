"""Strands Agents: a `Swarm`. Its agents hold their conversation, so each conversation builds its own."""

from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models import Model
from strands.multiagent import Swarm
lazy from openai import AsyncOpenAI
lazy from strands.models.openai import OpenAIModel

from benchmarks.conversation import API_KEY, QUESTION, AgentSpec, Call, RunConversation, Scenario


class ScriptedModel(Model):
    def __init__(self, scenario: Scenario, spec: AgentSpec):
        self.scenario = scenario
        self.spec = spec

    def get_config(self):
        return {}

    async def stream(self, messages, *args, **kwargs):
        last_message = str(messages[-1]["content"][0].get("toolResult"))
        step = await self.scenario.get_step(self.spec, last_message, "handoff_to_agent")
        yield {"messageStart": {"role": "assistant"}}
        if isinstance(step, Call):
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": step.id, "name": step.name}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": step.arguments}}}}
        else:
            yield {"contentBlockDelta": {"delta": {"text": step}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if isinstance(step, Call) else "end_turn"}}

    # Abstract methods that the benchmark does not reach.
    update_config = structured_output = None


async def build_conversation(scenario: Scenario) -> RunConversation:
    if scenario.base_url:
        client = AsyncOpenAI(base_url=scenario.base_url, api_key=API_KEY)
        models = {spec: OpenAIModel(client, model_id=spec.name, stream=scenario.stream) for spec in scenario.specs}
    else:
        models = {spec: ScriptedModel(scenario, spec) for spec in scenario.specs}
    tools = {spec: [tool(function) for function in spec.tools] for spec in scenario.specs}
    history = scenario.get_history()
    last_agent = scenario.specs[-1].name

    async def run_conversation() -> str:
        agents = [
            Agent(
                models[spec],
                [{"role": message["role"], "content": [{"text": message["content"]}]} for message in history],
                tools[spec],
                spec.instructions,
                name=spec.name,
                callback_handler=None,
                conversation_manager=NullConversationManager(),
            )
            for spec in scenario.specs
        ]
        swarm = Swarm(agents)
        if scenario.stream:
            events = [event async for event in swarm.stream_async(QUESTION) if event.get("node_id") == last_agent]
            return "".join(event.get("event", {}).get("data", "") for event in events)
        result = await swarm.invoke_async(QUESTION)
        return result.results[last_agent].result.message["content"][0]["text"]

    return run_conversation
