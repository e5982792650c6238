"""The limits of size and nesting that docs/pauses.md states, each from both sides."""

import json

import pytest

from gravity import Agent, Answer, Approve, Ask, Context, Handoff, InvalidAnswerError, LimitError, Tool, tool
from gravity.testing import call
from tests.helpers import get_pending_id, get_tool_results

MAX_MESSAGE_SIZE = 32_000_000
MAX_VALUE_SIZE = 4_000_000
MAX_DEPTH = 100
JSON_OVERHEAD = 100
"""Allowance for the quotes, keys and brackets that count toward a size."""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def make_nested(depth):
    value = "core"
    for _ in range(depth):
        value = {"in": value}
    return value


@pytest.fixture(params=["size", "depth"])
def boundary_values(request):
    """The pair of an object just within the limit and an object just over it."""
    if request.param == "size":
        return {"in": "x" * (MAX_VALUE_SIZE - JSON_OVERHEAD)}, {"in": "x" * (MAX_VALUE_SIZE + 1)}
    return make_nested(MAX_DEPTH), make_nested(MAX_DEPTH + 1)


async def test_message_size_limit(harness, open_store):
    team = harness.make_team("Read.")
    large = "x" * (MAX_MESSAGE_SIZE + 1)
    halves = [large[: MAX_MESSAGE_SIZE // 2 + 1]] * 2
    for input in (large, halves, [{"role": "user", "content": half} for half in halves]):
        with pytest.raises(LimitError, match="32,000,000"):
            await team.run(input, "s")
    assert await harness.store.sessions() == []
    await team.run(large[: MAX_MESSAGE_SIZE - JSON_OVERHEAD], "s")
    assert len((await open_store().session("s").messages())[0]["content"]) == MAX_MESSAGE_SIZE - JSON_OVERHEAD


async def test_message_depth_limit(harness):
    team = harness.make_team("Read.")
    with pytest.raises(LimitError, match=r"\b100\b"):
        await team.run([{"type": "text", "text": "Hi", "extra": make_nested(MAX_DEPTH - 1)}], "s")
    assert await harness.store.sessions() == []
    assert (
        await team.run([{"type": "text", "text": "Hi", "extra": make_nested(MAX_DEPTH - 2)}], "s")
    ).output == "Read."


async def test_payload_limits(harness, open_store, boundary_values):
    within_limit, over_limit = boundary_values
    with pytest.raises(LimitError):
        Handoff("B", over_limit)
    agents = [Agent("A", tools=[tool(lambda: Handoff("B", within_limit), name="hand_off")]), Agent("B")]
    await harness.make_team(call("hand_off"), "B here.", agents=agents).run("Go", "s")
    assert [e.payload for e in await open_store().session("s").events() if e.type == "handoff_started"] == [
        within_limit
    ]


async def test_caller_state_limits(harness, open_store, boundary_values):
    within_limit, over_limit = boundary_values
    with pytest.raises(LimitError):
        await harness.make_team().run("Go", "s", state=over_limit)
    assert await harness.store.sessions() == []
    await harness.make_team("Done.").run("Go", "s", state=within_limit)
    assert await open_store().session("s").state() == within_limit


async def test_tool_state_update_limits(harness, open_store, boundary_values):
    def update_state(index: int, ctx: Context):
        ctx.update(**boundary_values[index])

    await harness.make_team(
        call("update_state", index=0), call("update_state", index=1), "Done.", tools=[update_state]
    ).run("Go", "s")
    assert await harness.get_tool_statuses() == [("update_state", "ok"), ("update_state", "error")]
    assert await open_store().session("s").state() == boundary_values[0]


@pytest.mark.parametrize("together", [False, True])
async def test_state_cannot_exceed_size_limit_incrementally(harness, together):
    def update_state(name: str, ctx: Context):
        ctx.update(**{name: "x" * (MAX_VALUE_SIZE // 2 + 1)})

    calls = [call("update_state", name="a"), call("update_state", name="b")]
    team = harness.make_team(*([calls] if together else calls), "Done.", tools=[update_state])
    assert (await team.run("Go", "s")).output == "Done."
    assert list(await harness.session.state()) == ["a"]


async def test_answer_limits(harness, open_store, boundary_values):
    within_limit, over_limit = boundary_values
    team = harness.make_team(call("ask"), "Done.", tools=[tool(lambda: Ask("What?"), name="ask")])
    request = get_pending_id(await team.run("Go", "s"))
    with pytest.raises(InvalidAnswerError):
        await team.resolve(request, Answer(over_limit))
    await team.resolve(request, Answer(within_limit))
    assert [e.value for e in await open_store().session("s").events() if e.type == "request_resolved"] == [within_limit]


async def test_edited_argument_limits(harness, boundary_values):
    within_limit, over_limit = boundary_values
    record_arguments = Tool(
        "record_arguments", "", {"type": "object"}, lambda **args: harness.effects.append(args), needs_approval=True
    )
    team = harness.make_team(call("record_arguments"), "Done.", tools=[record_arguments])
    request = get_pending_id(await team.run("Go", "s"))
    with pytest.raises(InvalidAnswerError):
        await team.resolve(request, Approve(over_limit))
    await team.resolve(request, Approve(within_limit))
    assert harness.effects == [within_limit]


async def test_oversized_tool_result_is_truncated_not_rejected(harness):
    values = [
        "x" * MAX_VALUE_SIZE,
        "x" * (MAX_VALUE_SIZE + 1_000),
        make_nested(MAX_DEPTH),
        make_nested(MAX_DEPTH + 1),
        make_nested(5_000),
    ]
    get_value = tool(lambda index: values[index], name="get_value")
    team = harness.make_team(*[call("get_value", index=index) for index in range(5)], "Done.", tools=[get_value])
    await team.run("Go", "s")
    finished = await harness.get_events("tool_finished")
    complete, truncated, deep, *too_deep = (event.result for event in finished)
    assert {event.status for event in finished} == {"ok"}
    assert complete == values[0] and "truncated" in truncated and len(truncated) < MAX_VALUE_SIZE + JSON_OVERHEAD
    assert "core" in deep and all("nested too deeply" in text and "core" not in text for text in too_deep)
    assert "truncated" in get_tool_results(team)[0] and len(get_tool_results(team)[0]) < 64_000 + JSON_OVERHEAD


async def test_model_argument_limits(harness, boundary_values):
    record_arguments = Tool("record_arguments", "", {"type": "object"}, lambda **args: harness.effects.append(args))
    await harness.make_team(
        *[call("record_arguments", json.dumps(args)) for args in boundary_values], "Done.", tools=[record_arguments]
    ).run("Go", "s")
    assert (harness.effects, await harness.get_tool_statuses()) == (
        [boundary_values[0]],
        [("record_arguments", "ok"), ("record_arguments", "error")],
    )
