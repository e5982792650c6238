"""Agno: a team in route mode, its nearest equivalent of a handoff, with `SqliteDb` and tool confirmation."""

from dataclasses import dataclass

from agno.agent import Agent
from agno.models.base import Model
from agno.models.message import Message
from agno.models.response import ModelResponse
from agno.team import Team, TeamMode
from agno.tools import tool
lazy from agno.db.sqlite import SqliteDb
lazy from agno.models.anthropic import Claude
lazy from agno.models.deepseek import DeepSeek
lazy from agno.models.google import Gemini
lazy from agno.models.openai import OpenAIChat, OpenAIResponses

from benchmarks.conversation import API_KEY, QUESTION, AgentSpec, Call, RunConversation, Scenario, generate_id


@dataclass
class ScriptedModel(Model):
    scenario: Scenario | None = None
    spec: AgentSpec | None = None

    async def ainvoke(self, messages, **kwargs):
        step = await self.scenario.get_step(self.spec, str(messages[-1].content), "delegate_task_to_member")
        if isinstance(step, Call):
            return ModelResponse(role="assistant", tool_calls=[step.to_chat_completions()])
        return ModelResponse(role="assistant", content=step)

    # Abstract methods that the benchmark does not reach.
    invoke = invoke_stream = ainvoke_stream = _parse_provider_response = _parse_provider_response_delta = None


def build_model(scenario: Scenario, spec: AgentSpec) -> Model:
    name = scenario.get_model_name(spec)
    base_url = scenario.base_url
    if not base_url:
        return ScriptedModel(name, provider="scripted", scenario=scenario, spec=spec)
    match scenario.provider:
        case "openai":
            return OpenAIResponses(name, api_key=API_KEY, base_url=base_url)
        case "anthropic":
            return Claude(name, api_key=API_KEY, client_params={"base_url": base_url})
        case "gemini":
            return Gemini(name, api_key=API_KEY, client_params={"http_options": {"base_url": base_url}})
        case "deepseek":
            return DeepSeek(name, api_key=API_KEY, base_url=base_url)
        case _:
            return OpenAIChat(name, api_key=API_KEY, base_url=base_url)


def build_team(scenario: Scenario) -> Team:
    database = SqliteDb(db_file=scenario.database) if scenario.database else None
    history = [Message(**message) for message in scenario.get_history()] or None

    def build_options(spec: AgentSpec) -> dict:
        return {
            "id": spec.name,
            "name": spec.name,
            "model": build_model(scenario, spec),
            "instructions": spec.instructions,
            "tools": [
                tool(requires_confirmation=True)(function) if scenario.needs_approval(function) else function
                for function in spec.tools
            ],
            "additional_input": history,  # A member is otherwise given only its task.
            "telemetry": False,
        }

    member = Agent(**build_options(scenario.specs[-1]))
    for spec in reversed(scenario.specs[:-1]):
        member = Team(members=[member], mode=TeamMode.route, db=database, **build_options(spec))
    return member


async def build_conversation(scenario: Scenario) -> RunConversation:
    team = build_team(scenario)

    async def run_conversation() -> str:
        session_id = generate_id()
        if scenario.stream:
            events = team.arun(QUESTION, session_id=session_id, stream=True)
            return "".join([event.content or "" async for event in events if event.event == "TeamRunContent"])
        result = await team.arun(QUESTION, session_id=session_id)
        if scenario.approval:
            [request] = result.active_requirements
            request.confirm()
            result = await team.acontinue_run(
                run_id=result.run_id, session_id=session_id, requirements=result.requirements
            )
        return result.content

    return run_conversation
