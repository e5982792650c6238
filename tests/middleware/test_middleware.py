import copy
from decimal import Decimal

import pytest

from gravity import (
    Agent,
    Approve,
    ConfigError,
    Handoff,
    MemoryStore,
    Middleware,
    ModelError,
    Price,
    Reply,
    StoreError,
    Team,
    ToolError,
    handoff,
    history,
    tool,
)
from gravity.testing import ScriptedModel, call
from tests.helpers import (
    CrashOnEventStore,
    call_transfer,
    get_pending_id,
    get_request,
    get_request_text,
    get_tool_results,
    lookup,
    make_agent,
)

pytestmark = pytest.mark.anyio

USAGE = {"input_tokens": 1_000_000, "output_tokens": 0, "cached_tokens": 0}
PRICES = {"scripted": Price(input=1, output=1)}


def wrap_model(function):
    """Return middleware that calls `function(request, call_next)` for each model call."""

    class ModelMiddleware(Middleware):
        async def wrap_model_call(self, ctx, request, call_next):
            return await function(request, call_next)

    return ModelMiddleware()


def wrap_tool(function):
    """Return middleware that calls `function(call, call_next)` for each tool call."""

    class ToolMiddleware(Middleware):
        async def wrap_tool_call(self, ctx, call, call_next):
            return await function(call, call_next)

    return ToolMiddleware()


class LoggingMiddleware(Middleware):
    def __init__(self, name, log):
        self.name = name
        self.log = log

    async def wrap_model_call(self, ctx, request, call_next):
        self.log.append(f"{self.name}:model")
        return await call_next(request)

    async def wrap_tool_call(self, ctx, call, call_next):
        self.log.append(f"{self.name}:{call.name}")
        return await call_next(call)


async def replace_reply(request, call_next):
    await call_next(request)
    return Reply("Replaced.")


async def skip_model(request, call_next):
    return Reply("Skipped.")


async def call_twice(argument, call_next):
    await call_next(argument)
    return await call_next(argument)


async def raise_secret(argument, call_next):
    raise RuntimeError("s3cret")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("is_cloned", [False, True])
async def test_order_is_outer_team_then_inner_team_then_agent(is_cloned):
    log = []
    names = ["first", "second", "inner", "agent"]
    first, second, inner, own = (LoggingMiddleware(name, log) for name in names)
    agent = make_agent("A", call("lookup", key="k"), "Done.", tools=[lookup], middleware=[own])
    team = Team([Team([agent], middleware=[inner])], middleware=[first, second])

    await (team.clone() if is_cloned else team).run("Hi")

    assert log == [f"{name}:{kind}" for kind in ("model", "lookup", "model") for name in names]


async def test_team_middleware_does_not_stay_on_the_agent_or_in_a_clone_that_replaces_it():
    log = []
    agent = make_agent("A", "One.", "Two.")
    team = Team([agent], middleware=[LoggingMiddleware("team", log)])

    await agent.run("Hi")
    await team.clone(middleware=[LoggingMiddleware("clone", log)]).run("Hi")

    assert log == ["clone:model"]


async def test_handoffs_and_summaries_are_wrapped():
    log = []
    second = make_agent("B", "Done.")
    transfer = handoff(second, history=history.summary(ScriptedModel(["A summary."]), keep=0))
    first = make_agent("A", call_transfer("B"), handoffs=[transfer])

    await Team([first, second], middleware=[LoggingMiddleware("team", log)]).run("Hi")

    assert log == ["team:model", "team:transfer_to_b", "team:model", "team:model"]


async def test_change_in_place_affects_only_that_request():
    async def append_mark(request, call_next):
        request.messages[0]["content"][0]["text"] += "!"
        request.tools[0]["function"]["description"] += "!"
        return await call_next(request)

    agent = make_agent("A", call("lookup", key="k"), "Done.", tools=[lookup], middleware=[wrap_model(append_mark)])

    await agent.run([{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "https://a.test/i"}}])

    assert get_request(agent).messages[0]["content"][0]["text"] == "Hi!"
    assert get_request(agent).tools[0]["function"]["description"] == "Look something up.!"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda messages: [{"role": "system", "content": "Be brief."}, *copy.deepcopy(messages)], {2: "a", 4: "b"}),
        (lambda messages: messages[2:], {1: "b"}),
        (lambda messages: messages[-1:], {}),
    ],
)
async def test_native_data_follows_its_message(change, expected):
    async def change_messages(request, call_next):
        is_last = len(request.messages) == 5
        return await call_next(copy.replace(request, messages=change(request.messages)) if is_last else request)

    steps = [Reply("One.", native="a"), Reply("Two.", native="b"), "Three."]
    agent = make_agent("A", *steps, middleware=[wrap_model(change_messages)], store=MemoryStore())
    for text in "123":
        await agent.run(text, "s")

    assert get_request(agent).native == expected


async def test_request_can_go_to_another_model():
    async def fall_back(request, call_next):
        try:
            return await call_next(request)
        except ModelError:
            return await call_next(copy.replace(request, model=ScriptedModel(["Backup."], name="backup")))

    result = await make_agent("A", ModelError("Down."), middleware=[wrap_model(fall_back)]).run("Hi")

    assert [event.model for event in await result.session.events() if event.type == "model_finished"] == ["backup"]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    ("function", "expected_text", "call_count"),
    [(replace_reply, "Replaced.", 1), (skip_model, "Skipped.", 0), (call_twice, "Second reply.", 2)],
)
async def test_stream_and_usage_are_right_when_the_reply_changes(function, expected_text, call_count):
    agent = make_agent("A", Reply("First reply.", usage=USAGE), Reply("Second reply.", usage=USAGE))
    team = Team([agent], middleware=[wrap_model(function)], prices=PRICES)
    text = ""

    async with team.stream("Hi", "s") as stream:
        async for event in stream:
            if event.type == "text_delta":
                text += event.text
            elif event.type == "text_reset":
                text = ""

    assert text == (await team.peek("s")).output == expected_text
    assert len(agent.model.requests) == call_count
    assert (await team.store.session("s").get_usage()).cost == Decimal(call_count)


@pytest.mark.parametrize("is_async", [False, True])
async def test_arguments_and_result_can_be_replaced_and_the_tool_called_twice(is_async):
    keys = []

    def record_key(key: str) -> str:
        keys.append(key)
        return key

    async def record_key_async(key: str) -> str:
        return record_key(key)

    async def change_call(invocation, call_next):
        return f"{await call_twice(copy.replace(invocation, args={'key': 'new'}), call_next)}!"

    tools = [tool(record_key_async if is_async else record_key, name="record")]
    agent = make_agent("A", call("record", key="old"), "Done.", tools=tools, middleware=[wrap_tool(change_call)])

    await agent.run("Hi")

    assert (keys, get_tool_results(agent)) == (["new", "new"], ["new!"])


async def test_skipped_tool_can_be_replaced_by_a_handoff():
    async def hand_off(invocation, call_next):
        return Handoff("B")

    first = make_agent("A", call("lookup", key="k"), tools=[lookup], middleware=[wrap_tool(hand_off)])

    assert (await Team([first, make_agent("B", "From B.")]).run("Hi")).output == "From B."


@pytest.mark.parametrize("event_type", ["model_finished", "tool_finished"])
async def test_recovery_does_not_run_middleware_again(event_type):
    log = []
    store = MemoryStore()
    steps = [call("lookup", key="k"), "Done."] if event_type == "tool_finished" else ["Done."]
    agent = make_agent("A", *steps, tools=[lookup], middleware=[LoggingMiddleware("agent", log)])
    with pytest.raises(StoreError):
        await Team([agent], store=CrashOnEventStore(store, event_type, stored=True)).run("Hi", "s")

    result = await Team([agent], store=store).resume("s")

    assert result.output == "Done."
    assert log == ["agent:model", "agent:lookup", "agent:model"][: 2 * len(steps) - 1]


async def test_approved_arguments_cannot_change():
    @tool(needs_approval=True)
    def pay(amounts: list[int]) -> str:
        return f"paid {amounts}"

    async def add_amount(invocation, call_next):
        invocation.args["amounts"].append(1000)
        return await call_next(invocation)

    agent = make_agent("A", call("pay", amounts=[5]), "Done.", tools=[pay], middleware=[wrap_tool(add_amount)])
    result = await agent.run("Pay.")

    await agent.resume(result.session, {get_pending_id(result): Approve()})

    assert get_tool_results(agent) == ["paid [5]"]


@pytest.mark.parametrize(
    ("function", "message"),
    [(raise_secret, "raised RuntimeError"), (lambda request, call_next: call_next(None), "raised AttributeError")],
)
async def test_exception_in_model_middleware_is_a_model_error(function, message):
    agent = make_agent("A", "Done.")
    store = MemoryStore()

    with pytest.raises(ModelError, match=message):
        await Team([agent], store=store, middleware=[wrap_model(function)]).run("Hi", "s")

    assert "s3cret" not in repr(await store.session("s").events())
    assert (await Team([agent], store=store).resume("s")).output == "Done."


async def test_model_middleware_must_return_a_reply():
    async def return_text(request, call_next):
        return "Hello."

    with pytest.raises(ModelError, match="must return a Reply, not str"):
        await make_agent("A", middleware=[wrap_model(return_text)]).run("Hi")


async def test_exception_in_tool_middleware_is_a_tool_error():
    async def refuse(invocation, call_next):
        raise ToolError("Not allowed.") if invocation.args["key"] == "a" else RuntimeError("s3cret")

    calls = [call("lookup", key="a"), call("lookup", key="b")]
    agent = make_agent("A", calls, "Done.", tools=[lookup], middleware=[wrap_tool(refuse)])

    await agent.run("Hi")

    assert get_tool_results(agent) == ["Error: Not allowed.", "Error: lookup failed with RuntimeError."]
    assert "s3cret" not in get_request_text(agent)


@pytest.mark.parametrize("middleware", [[Middleware], [skip_model], Middleware(), "audit"])
def test_invalid_middleware_is_refused(middleware):
    with pytest.raises(ConfigError, match="middleware"):
        Agent("A", middleware=middleware)
    with pytest.raises(ConfigError, match="middleware"):
        Team([make_agent("A")], middleware=middleware)
