"""Gravity, with default settings and one listener for every event."""

import os

from benchmarks.conversation import (
    ANSWER,
    API_KEY,
    BRANCH_SPEC,
    QUESTION,
    AgentSpec,
    Call,
    RunConversation,
    Scenario,
    generate_id,
)
from gravity import Agent, Approve, Model, Store, Team, tool
lazy from gravity import Handoff, Limits, LiteLLM, OpenAICompatible, Parallel, Router, SQLiteStore
lazy from gravity.testing import FunctionModel, call


def build_provider_variables(base_url: str) -> dict[str, str]:
    """Return the environment variables that direct every plain model name to `base_url`."""
    return {
        "ANTHROPIC_API_BASE": base_url,
        "ANTHROPIC_API_KEY": API_KEY,
        "DEEPSEEK_API_BASE": base_url,
        "DEEPSEEK_API_KEY": API_KEY,
        "GEMINI_API_BASE": f"{base_url}/v1beta",
        "GOOGLE_API_KEY": API_KEY,
        "OPENAI_API_KEY": API_KEY,
        "OPENAI_BASE_URL": base_url,
    }


def format_plain_name(provider: str, model_name: str) -> str:
    if provider == "openai":
        return f"openai/responses/{model_name}"  # `openai/x` selects Responses only on OpenAI's own host.
    return f"{provider}/{model_name}"


def build_model(scenario: Scenario, spec: AgentSpec) -> Model | str:
    if scenario.provider:
        return format_plain_name(scenario.provider, scenario.get_model_name(spec))
    if scenario.litellm:
        return LiteLLM(f"openai/{spec.name}", api_base=scenario.base_url, api_key=API_KEY)
    if scenario.base_url:
        return OpenAICompatible(spec.name, base_url=scenario.base_url)

    async def get_reply(request):
        step = await scenario.get_step(spec, request.messages[-1]["content"])
        return call(step.name, **step.args) if isinstance(step, Call) else step

    return FunctionModel(get_reply)


def build_team(scenario: Scenario, store: Store | None = None) -> Team:
    agents = [
        Agent(
            spec.name,
            model=build_model(scenario, spec),
            instructions=spec.instructions,
            tools=[tool(function, needs_approval=scenario.needs_approval(function)) for function in spec.tools],
            handoffs=[spec.target] if spec.target else [],
        )
        for spec in scenario.specs
    ]
    team = Team(agents, store=store)
    team.events.on("*", lambda event: None)
    return team


async def build_conversation(scenario: Scenario) -> RunConversation:
    if scenario.provider:
        os.environ.update(build_provider_variables(scenario.base_url))
    team = build_team(scenario, SQLiteStore(scenario.database) if scenario.database else None)

    async def run_conversation() -> str:
        if scenario.stream:
            async with team.stream(QUESTION) as stream:
                return "".join([event.text async for event in stream if event.type == "text_delta"])
        session_id = generate_id() if scenario.database else None
        result = await team.run(scenario.build_messages() if scenario.history else QUESTION, session_id)
        if scenario.approval:
            [request] = result.pending
            result = await team.resume(session_id, {request.id: Approve()})
        return result.output

    return run_conversation


async def build_parallel_branches(scenario: Scenario) -> RunConversation:
    branch_count = scenario.branch_count

    async def fan_out(ctx):
        if ctx.payload is None:
            return Parallel([Handoff(BRANCH_SPEC.name) for _ in range(branch_count)], max_concurrency=branch_count)
        assert ctx.payload == [ANSWER] * branch_count
        return ANSWER

    worker = Agent(BRANCH_SPEC.name, model=build_model(scenario, BRANCH_SPEC), instructions=BRANCH_SPEC.instructions)
    team = Team([Router("router", fan_out), worker], limits=Limits(max_turns=2 * branch_count))
    team.events.on("*", lambda event: None)

    async def run_conversation() -> str:
        return (await team.run(QUESTION)).output

    return run_conversation
