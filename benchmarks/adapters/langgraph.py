"""LangGraph: `create_agent` in a langgraph-swarm, `AsyncSqliteSaver`, and the human-in-the-loop middleware."""

import operator
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send
from langgraph_swarm import create_handoff_tool, create_swarm
lazy import aiosqlite
lazy from langchain_openai import ChatOpenAI
lazy from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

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


class ScriptedModel(BaseChatModel):
    scenario: Any
    spec: Any
    _llm_type = property(lambda self: "scripted")

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    async def _agenerate(self, messages, *args, **kwargs):
        step = await self.scenario.get_step(self.spec, messages[-1].content)
        message = AIMessage("", tool_calls=[step._asdict()]) if isinstance(step, Call) else AIMessage(step)
        return ChatResult(generations=[ChatGeneration(message=message)])


def build_model(scenario: Scenario, spec: AgentSpec):
    if not scenario.base_url:
        return ScriptedModel(scenario=scenario, spec=spec)

    return ChatOpenAI(model=spec.name, base_url=scenario.base_url, api_key=API_KEY)


async def build_conversation(scenario: Scenario) -> RunConversation:
    agents = [
        create_agent(
            build_model(scenario, spec),
            [*spec.tools, *([create_handoff_tool(agent_name=spec.target)] if spec.target else [])],
            system_prompt=spec.instructions,
            name=spec.name,
            middleware=[
                HumanInTheLoopMiddleware({function.__name__: True})
                for function in spec.tools
                if scenario.needs_approval(function)
            ],
        )
        for spec in scenario.specs
    ]
    checkpointer = None
    if scenario.database:
        checkpointer = AsyncSqliteSaver(await aiosqlite.connect(scenario.database))
    app = create_swarm(agents, default_active_agent=scenario.specs[0].name).compile(checkpointer=checkpointer)

    async def run_conversation() -> str:
        graph_input = {"messages": scenario.build_messages()}
        config = {"configurable": {"thread_id": generate_id()}}
        if scenario.stream:
            parts = app.astream(graph_input, config, stream_mode="messages", subgraphs=True)
            return "".join([part.content async for _, (part, _) in parts if isinstance(part, AIMessageChunk)])
        result = await app.ainvoke(graph_input, config)
        if scenario.approval:
            assert result["__interrupt__"]
            result = await app.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
        return result["messages"][-1].content

    return run_conversation


class BranchState(TypedDict):
    question: str
    answers: Annotated[list[str], operator.add]


async def build_parallel_branches(scenario: Scenario) -> RunConversation:
    """Each `Send` goes to a node that calls the model directly, which is cheaper than an agent."""
    model = build_model(scenario, BRANCH_SPEC)

    async def fan_out(state: BranchState) -> list[Send]:
        return [Send("worker", {"question": state["question"]}) for _ in range(scenario.branch_count)]

    async def call_model(state: BranchState) -> dict:
        reply = await model.ainvoke([("system", BRANCH_SPEC.instructions), ("user", state["question"])])
        return {"answers": [reply.content]}

    app = StateGraph(BranchState).add_node("worker", call_model).add_conditional_edges(START, fan_out).compile()

    async def run_conversation() -> str:
        state = await app.ainvoke({"question": QUESTION})
        assert state["answers"] == [ANSWER] * scenario.branch_count
        return ANSWER

    return run_conversation
