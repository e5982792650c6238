"""Session state: reducers, validation, and options that depend on state."""

import datetime
import operator
from typing import Annotated

import anyio
import pytest
from pydantic import BaseModel, Field

from gravity import (
    Agent,
    ConfigError,
    Context,
    Handoff,
    Router,
    tool,
)
from gravity.state import add, append
from gravity.testing import ScriptedModel, call
from tests.helpers import (
    CheckedModel,
    call_transfer,
    get_offered_tools,
    get_request_text,
    get_tool_results,
    lookup,
    make_agent,
)


class Note(BaseModel):
    text: str


class State(BaseModel):
    log: Annotated[list[str], append] = []
    total: Annotated[int, add, Field(le=10)] = 0
    best: Annotated[int, max] = 0
    notes: Annotated[list[Note], operator.add] = []
    tags: Annotated[set[str], operator.or_] = set()
    step: str = "start"
    day: datetime.date | None = None


def make_update_tool(name="put", /, **changes):
    def put(ctx: Context) -> str:
        ctx.update(**changes)
        return "ok"

    return tool(put, name=name, description="Update.")


async def test_invalid_router_update_is_config_error(make_conversation):
    router = Router("R", lambda ctx: Handoff("B", update={"totl": 1}), state_type=State)
    with pytest.raises(ConfigError, match="total"):
        await make_conversation(router, make_agent("B")).run("hi")


async def test_reducers_apply_in_call_order(make_conversation):
    fast_done = anyio.Event()

    async def slow(ctx: Context) -> str:
        """Slow."""
        await fast_done.wait()
        ctx.update(log="slow", total=1, best=5, notes=[Note(text="n1")], tags={"a"}, step="slow")
        return "ok"

    async def fast(ctx: Context) -> str:
        """Fast."""
        ctx.update(log=["fast"], total=2, best=3, notes=[{"text": "n2"}], tags={"a"}, step="fast")
        fast_done.set()
        return "ok"

    transfer = Handoff(make_agent("B", "ok"), update={"log": "handoff", "day": datetime.date(2030, 1, 2)})
    a = make_agent(
        "A", [call("slow"), call("fast"), call_transfer("B")], tools=[slow, fast], handoffs=[transfer], state_type=State
    )
    conversation = make_conversation(a)
    await conversation.run("hi")
    assert await conversation.session.state() == {
        "log": ["slow", "fast", "handoff"],
        "total": 3,
        "best": 5,
        "notes": [{"text": "n1"}, {"text": "n2"}],
        "tags": ["a"],
        "step": "fast",
        "day": "2030-01-02",
    }


async def test_handoff_update_and_tool_update_both_apply(make_conversation):
    transfer = Handoff(make_agent("B", "ok"), update={"log": "handoff"})
    a = make_agent(
        "A",
        [call_transfer("B"), call("put")],
        tools=[make_update_tool(log="tool")],
        handoffs=[transfer],
        state_type=State,
    )
    conversation = make_conversation(a)
    await conversation.run("hi")
    assert sorted((await conversation.session.state())["log"]) == ["handoff", "tool"]


async def test_team_member_without_state_type_uses_senders_type(make_team_conversation):
    b = make_agent("B", call("put"), "ok", tools=[make_update_tool(log="b")])
    conversation = make_team_conversation(
        make_agent("A", call_transfer("B"), handoffs=[Handoff(b, update={"log": "a"})], state_type=State)
    )
    await conversation.run("hi")
    assert (await conversation.session.state())["log"] == ["a", "b"]


@pytest.mark.parametrize("invalid_update", [{"total": 11}, {"total": "many"}, {"stepp": "x"}, {"log": 5}])
async def test_invalid_update_is_rejected_atomically(make_conversation, invalid_update):
    update = {"step": "changed", **invalid_update}
    handoffs = [Handoff(make_agent("B"), update=update)]
    a = make_agent(
        "A",
        call("put"),
        call_transfer("B"),
        "still me",
        tools=[make_update_tool(**update)],
        handoffs=handoffs,
        state_type=State,
    )
    conversation = make_conversation(a)
    assert (await conversation.run("hi")).path == ["A"]
    assert (await conversation.session.state())["step"] == "start"
    assert all("refused" in result for result in get_tool_results(a))


async def test_updates_valid_separately_are_validated_together(make_conversation):
    tools = [make_update_tool("one", total=6), make_update_tool("two", total=6, step="two")]
    a = make_agent("A", [call("one"), call("two")], "ok", tools=tools, state_type=State)
    conversation = make_conversation(a)
    await conversation.run("hi")
    state = await conversation.session.state()
    assert (state["total"], state["step"]) == (6, "start")
    assert "refused" in get_tool_results(a)[1]


async def test_required_field_must_be_set_with_first_message(make_team_conversation):
    class Account(BaseModel):
        user: str
        visits: Annotated[int, add] = 0

    conversation = make_team_conversation(
        make_agent("A", "ok", instructions=lambda ctx: str(dict(ctx.state))), state_type=Account
    )
    with pytest.raises(ConfigError, match="user"):
        await conversation.run("hi")
    await conversation.run("hi", state={"user": "ada"})
    assert await conversation.session.state() == {"user": "ada", "visits": 0}


async def test_state_changes_instructions_model_and_tools_at_next_call(make_conversation):
    models = {"start": CheckedModel(call("put")), "pay": CheckedModel("paid")}
    agent = Agent(
        "A",
        model=lambda ctx: models[ctx.state["step"]],
        instructions=lambda ctx: f"step {ctx.state['step']}",
        tools=[
            tool(make_update_tool(step="pay"), when=lambda ctx: ctx.state["step"] == "start"),
            tool(lookup, when=lambda ctx: ctx.state["step"] == "pay"),
        ],
        state_type=State,
    )
    assert (await make_conversation(agent).run("hi")).output == "paid"
    for step, tools in ("start", ["put"]), ("pay", ["lookup"]):
        (request,) = models[step].requests
        assert request.messages[0]["content"] == f"step {step}"
        assert [each["function"]["name"] for each in request.tools] == tools


async def test_agent_sees_tool_results_after_its_last_tool_is_disabled(make_conversation):
    a = make_agent(
        "A", call("put"), "done", tools=[tool(make_update_tool(done=True), when=lambda ctx: not ctx.state.get("done"))]
    )
    await make_conversation(a).run("hi")
    assert get_offered_tools(a) == {} and "put" in get_request_text(a)


async def test_strict_state_type_accepts_updates():
    class StrictState(BaseModel, strict=True):
        day: datetime.date = datetime.date(2020, 1, 1)
        count: Annotated[int, operator.add] = 0

    def count(ctx: Context) -> None:
        """Count."""
        ctx.update(count=1)

    result = await make_agent("A", call("count"), "ok", tools=[count], state_type=StrictState).run("Go")
    assert await result.session.state() == {"day": "2020-01-01", "count": 1}


async def test_agent_without_state_type_cannot_overwrite_reduced_field(caplog):
    class Notes(BaseModel):
        log: Annotated[list[str], append] = []

    async def log_agent(ctx: Context):
        ctx.update(log=ctx.agent)

    a = Agent(
        "A",
        model=ScriptedModel([call("log_agent"), call("transfer_to_b")]),
        tools=[log_agent],
        handoffs=["B"],
        state_type=Notes,
    )
    result = await a.run("Go")
    await Agent("B", model=ScriptedModel([call("log_agent"), "Done."]), tools=[log_agent]).resume(result.session)
    assert await result.session.state() == {"log": ["A"]}
    assert "state_type" in caplog.text
