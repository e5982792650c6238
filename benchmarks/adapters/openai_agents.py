"""openai-agents: declared handoffs, `SQLiteSession`, and `RunState` for approvals."""

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    RunState,
    SQLiteSession,
    Usage,
    function_tool,
)
from openai import AsyncOpenAI
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from benchmarks.adapters.bare import KeyValueStore
from benchmarks.conversation import API_KEY, QUESTION, AgentSpec, Call, RunConversation, Scenario, generate_id


class ScriptedModel(Model):
    def __init__(self, scenario: Scenario, spec: AgentSpec):
        self.scenario = scenario
        self.spec = spec

    async def get_response(self, system_instructions, input, *args, **kwargs):
        step = await self.scenario.get_step(self.spec, input[-1].get("output", ""))
        if isinstance(step, Call):
            item = ResponseFunctionToolCall(
                type="function_call", call_id=step.id, name=step.name, arguments=step.arguments
            )
        else:
            text = ResponseOutputText(type="output_text", text=step, annotations=[])
            item = ResponseOutputMessage(
                type="message", id=generate_id(), role="assistant", status="completed", content=[text]
            )
        return ModelResponse([item], Usage(), None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


def build_model(scenario: Scenario, spec: AgentSpec, client: AsyncOpenAI | None) -> Model:
    if client is None:
        return ScriptedModel(scenario, spec)
    if scenario.provider == "openai":
        return OpenAIResponsesModel(scenario.get_model_name(spec), client)
    return OpenAIChatCompletionsModel(scenario.get_model_name(spec), client)


async def build_conversation(scenario: Scenario) -> RunConversation:
    client = AsyncOpenAI(base_url=scenario.base_url, api_key=API_KEY) if scenario.base_url else None
    entry = None
    for spec in reversed(scenario.specs):
        entry = Agent(
            name=spec.name,
            instructions=spec.instructions,
            model=build_model(scenario, spec, client),
            tools=[
                function_tool(function, needs_approval=scenario.needs_approval(function)) for function in spec.tools
            ],
            handoffs=[entry] if entry else [],
        )
    state_store = KeyValueStore(scenario.database) if scenario.approval else None

    def clone_agent(agent: Agent) -> Agent:
        return agent.clone(handoffs=[clone_agent(target) for target in agent.handoffs])

    async def run_conversation() -> str:
        # Concurrent runs of one shared agent take quadratic time.
        agent = clone_agent(entry) if scenario.on_step else entry
        if scenario.stream:
            events = Runner.run_streamed(agent, QUESTION).stream_events()
            raw_events = [event.data async for event in events if event.type == "raw_response_event"]
            return "".join(data.delta for data in raw_events if data.type == "response.output_text.delta")
        session = SQLiteSession(generate_id(), scenario.database) if scenario.database else None
        result = await Runner.run(agent, scenario.build_messages() if scenario.history else QUESTION, session=session)
        if scenario.approval:
            state_store.put_value(session.session_id, result.to_state().to_string())
            state = await RunState.from_string(agent, state_store.get_value(session.session_id))
            [request] = state.get_interruptions()
            state.approve(request)
            result = await Runner.run(agent, state, session=session)
        if session:
            session.close()
        return result.final_output

    return run_conversation
