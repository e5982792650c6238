"""pydantic-ai: programmatic hand-off by an output type, deferred tools, and its message JSON kept in SQLite."""

from functools import partial

from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool, ToolOutput
from pydantic_ai import messages as parts
from pydantic_ai.usage import RequestUsage
lazy from pydantic_ai.models.anthropic import AnthropicModel
lazy from pydantic_ai.models.function import FunctionModel
lazy from pydantic_ai.models.google import GoogleModel
lazy from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
lazy from pydantic_ai.providers.anthropic import AnthropicProvider
lazy from pydantic_ai.providers.deepseek import DeepSeekProvider
lazy from pydantic_ai.providers.google import GoogleProvider
lazy from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.adapters.bare import KeyValueStore
from benchmarks.conversation import API_KEY, QUESTION, AgentSpec, Call, RunConversation, Scenario, generate_id


class Transfer(BaseModel):
    """Hand the customer to the next desk."""


def build_scripted_model(scenario: Scenario, spec: AgentSpec):
    async def get_reply(messages, info):
        step = await scenario.get_step(spec, messages[-1].parts[-1].content)
        part = (
            parts.ToolCallPart(step.name, step.arguments, step.id) if isinstance(step, Call) else parts.TextPart(step)
        )
        # Given no usage, FunctionModel would spend time on an estimate.
        return parts.ModelResponse([part], usage=RequestUsage(input_tokens=1))

    return FunctionModel(get_reply)


def build_models(scenario: Scenario) -> list:
    """Return one model for each agent. They share one provider, and so one connection pool."""
    if not scenario.base_url:
        return [build_scripted_model(scenario, spec) for spec in scenario.specs]
    options = {"base_url": scenario.base_url, "api_key": API_KEY}
    match scenario.provider:
        case "openai":
            build_model = partial(OpenAIResponsesModel, provider=OpenAIProvider(**options))
        case "anthropic":
            build_model = partial(AnthropicModel, provider=AnthropicProvider(**options))
        case "gemini":
            build_model = partial(GoogleModel, provider=GoogleProvider(**options))
        case "deepseek":
            build_model = partial(OpenAIChatModel, provider=DeepSeekProvider(**options))
        case _:
            build_model = partial(OpenAIChatModel, provider=OpenAIProvider(**options))
    return [build_model(scenario.get_model_name(spec)) for spec in scenario.specs]


def convert_message(message: dict):
    if message["role"] == "user":
        return parts.ModelRequest([parts.UserPromptPart(message["content"])])
    return parts.ModelResponse([parts.TextPart(message["content"])])


async def build_conversation(scenario: Scenario) -> RunConversation:
    agents = [
        Agent(
            model,
            name=spec.name,
            instructions=spec.instructions,
            tools=[Tool(function, requires_approval=scenario.needs_approval(function)) for function in spec.tools],
            output_type=[
                str,
                *([ToolOutput(Transfer, name=f"transfer_to_{spec.target}")] if spec.target else []),
                *([DeferredToolRequests] if scenario.approval else []),
            ],
        )
        for spec, model in zip(scenario.specs, build_models(scenario), strict=True)
    ]
    store = KeyValueStore(scenario.database) if scenario.database else None

    async def run_conversation() -> str:
        session_id = generate_id()
        prompt = QUESTION
        history = [convert_message(message) for message in scenario.get_history()]
        for agent in agents:
            if scenario.stream and agent is agents[-1]:
                async with agent.run_stream(prompt, message_history=history) as run:
                    return "".join([text async for text in run.stream_text(delta=True, debounce_by=None)])
            result = await agent.run(prompt, message_history=history)
            if scenario.approval and agent is agents[-1]:
                store.put_value(session_id, result.all_messages_json())
                [request] = result.output.approvals
                result = await agent.run(
                    message_history=parts.ModelMessagesTypeAdapter.validate_json(store.get_value(session_id)),
                    deferred_tool_results=DeferredToolResults(approvals={request.tool_call_id: True}),
                )
            if not isinstance(result.output, Transfer):
                break
            prompt = None
            history = result.all_messages()
        if store:
            store.put_value(session_id, result.all_messages_json())
        return result.output

    return run_conversation
