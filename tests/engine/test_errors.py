"""Invalid replies are returned to the model, configuration errors raise, and a failure leaves the turn resumable."""

import logging

import pytest
import trio.testing

from gravity import (
    Agent,
    ConfigError,
    Context,
    Handoff,
    LimitError,
    Limits,
    MemoryStore,
    ModelError,
    Reply,
    ToolError,
    handoff,
)
from gravity.testing import FunctionModel, ScriptedModel, call, record
from tests.helpers import dump_messages
from tests.rules import check_request


@pytest.mark.parametrize("arguments", ['{"reason": "cu', "7", "[1]", '"text"', '{"reason": NaN}', "[" * 5000])
async def test_invalid_arguments_are_returned_to_model_without_running_callback(arguments):
    called = []
    model = ScriptedModel([call("transfer_to_b", arguments), call("transfer_to_b", "")])
    agent = Agent("A", model=model, handoffs=[handoff("B", on_handoff=lambda: called.append(len(model.requests)))])
    assert (await agent.run("Go")).handoff == Handoff("B")
    assert called == [2]
    check_request(model.requests[1])
    assert model.requests[1].messages[-1]["content"].startswith("Error: The arguments")


async def test_unknown_tool_error_lists_available_tools():
    model = ScriptedModel([call("look up!"), "Sorry."])
    await Agent("A", model=model, handoffs=["B"]).run("Go")
    check_request(model.requests[1])
    assert "transfer_to_b" in model.requests[1].messages[-1]["content"]


@pytest.mark.parametrize("invalid_value", ["", " \n", Reply("Half an ans", finish="length"), call("missing")])
async def test_invalid_reply_is_retried_a_bounded_number_of_times(invalid_value):
    assert (await Agent("A", model=ScriptedModel([invalid_value, "Whole."])).run("Go")).output == "Whole."
    model = ScriptedModel([invalid_value] * 4 + ["At last."])
    agent = Agent("A", model=model, store=MemoryStore())
    with pytest.raises(ModelError, match=r"\b4\b"):
        await agent.run("Go", "s")
    assert (await agent.resume("s")).output == "At last."
    for request in model.requests:
        check_request(request)


async def test_truncated_call_does_not_run_even_if_it_parses():
    executed = []

    def pay(amount: int = 1000):
        executed.append(amount)

    await Agent("A", model=ScriptedModel([Reply(calls=[call("pay", "")], finish="length"), "No."]), tools=[pay]).run(
        "Go"
    )
    assert executed == []


@pytest.mark.parametrize("failure", [Reply("I cannot", finish="refused"), ModelError("down"), KeyError("sk-secret")])
async def test_message_is_retained_after_model_error(failure):
    model = ScriptedModel([failure, "Back."])
    agent = Agent("A", model=model, store=MemoryStore())
    with pytest.raises(ModelError) as raised:
        await agent.run("My question", "s")
    assert (await agent.resume("s")).output == "Back."
    assert model.requests[1].messages == [{"role": "user", "content": "My question"}]
    assert "sk-secret" not in f"{raised.value} {await agent.store.session('s').events()}"


async def test_tool_exception_reaches_model_as_type_name_only(caplog):
    def raise_value_error():
        raise ValueError("password=hunter2")

    def raise_tool_error():
        raise ToolError("No such order.")

    model = ScriptedModel([[call("raise_value_error"), call("raise_tool_error")], "Sorry."])
    result = await Agent("A", model=model, tools=[raise_value_error, raise_tool_error]).run("Go")
    request_text = dump_messages(model.requests[1])
    assert "ValueError" in request_text and "No such order." in request_text
    assert "hunter2" not in f"{request_text} {await result.session.events()}"
    assert [entry.exc_info[0] for entry in caplog.records if entry.levelno == logging.ERROR] == [ValueError]


@pytest.mark.parametrize(("limit_name", "limit", "call_count"), [("max_turns", 3, 3), ("max_tokens", 15, 2)])
async def test_limit_error_ends_turn_and_next_message_succeeds(limit_name, limit, call_count):
    async def repeat():
        return "ok"

    looping = Reply(calls=[call("repeat")], usage={"input_tokens": 7, "output_tokens": 1, "cached_tokens": None})
    model = ScriptedModel([looping] * call_count + ["Fine."])
    agent = Agent("A", model=model, tools=[repeat], store=MemoryStore())
    with pytest.raises(LimitError, match=limit_name):
        await agent.run("Go", "s", limits=Limits(**{limit_name: limit}))
    assert (await agent.resume("s")).error[0] == "LimitError"
    assert (await agent.run("Stop", "s")).output == "Fine."
    check_request(model.requests[-1])


def test_models_and_tools_time_out_by_default():
    async def hang():
        await trio.sleep_forever()

    async def main():
        steps = iter([lambda: call("hang"), hang])
        agent = Agent("A", model=FunctionModel(lambda request: next(steps)()), tools=[hang])
        with record(agent) as events, pytest.raises(ModelError, match="600"):
            await agent.run("Go")
        events.assert_emitted("tool_finished", status="unknown")
        return trio.current_time()

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == pytest.approx(900, abs=2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": ""},
        {"name": "two\nlines"},
        {"model": 7},
        {"instructions": None},
        {"tools": print},
        {"tools": [lambda: 1]},
        {"tools": ["lookup"]},
        {"handoffs": "Billing"},
        {"handoffs": ["Sales EU", "sales-eu"]},
        {"guards": [lambda: None]},
        {"history": 3},
        {"state_type": dict},
        {"store": "sessions.db"},
        {"must_hand_off": True},
    ],
)
def test_invalid_agent_option_raises_at_construction(arguments):
    with pytest.raises(ConfigError):
        Agent(**{"name": "A"} | arguments)


@pytest.mark.parametrize("invalid_value", [None, 7, [], b"bytes", [{"role": "robot"}], [{"type": "video"}]])
async def test_invalid_input_is_rejected_before_anything_is_stored(invalid_value):
    agent = Agent("A", model=ScriptedModel([]), store=MemoryStore())
    with pytest.raises(ConfigError):
        await agent.run(invalid_value, "s")
    assert await agent.store.sessions() == []


@pytest.mark.parametrize(("error", "distinct_key_count"), [(TimeoutError(), 1), (ToolError("Card declined."), 2)])
async def test_retry_after_unexpected_exception_reuses_idempotency_key(error, distinct_key_count):
    keys = []

    async def pay(ctx: Context, amount: int):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise error

    await Agent("A", model=ScriptedModel([call("pay", amount=5)] * 3 + ["Paid."]), tools=[pay]).run("Go")
    assert len(set(keys[:2])) == distinct_key_count and keys[2] not in keys[:2]
