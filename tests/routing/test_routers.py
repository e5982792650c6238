"""Routing in code: routers, `END` and `then`."""

import pytest

from gravity import (
    END,
    ConfigError,
    GravityError,
    Handoff,
    HandoffCycleError,
    HandoffDepthError,
    Limits,
    Router,
    SelfHandoffError,
    Team,
    handoff,
)
from gravity.testing import call
from tests.helpers import call_transfer, get_request_text, lookup, make_agent, raise_error


async def test_router_decides_without_model(make_conversation):
    async def route(ctx):
        return Handoff("B", {"word": "bill"}, update={"routed": True}) if "bill" in ctx.input else "Say more."

    b = make_agent("B", "ok")
    conversation = make_conversation(Router("R", route), b)
    result = await conversation.run("hm")
    assert (result.output, result.usage.requests) == ("Say more.", 0)
    result = await conversation.run("my bill")
    assert (result.path, result.usage.requests) == (["R", "B"], 1)
    assert "Say more." in get_request_text(b)
    assert await conversation.session.state() == {"routed": True}


async def test_router_may_be_revisited(make_conversation):
    def route(ctx):
        step = ctx.state.get("step", 0)
        return Handoff(END, {"steps": step}) if step == 2 else Handoff("AB"[step], update={"step": step + 1})

    result = await make_conversation(
        Router("R", route), make_agent("A", "a", then="R"), make_agent("B", "b", then="R")
    ).run("hi")
    assert (result.output, result.path) == ({"steps": 2}, ["R", "A", "R", "B", "R"])


async def test_router_cycle_raises_depth_error(make_conversation):
    with pytest.raises(HandoffDepthError):
        await make_conversation(Router("R", lambda ctx: Handoff("S")), Router("S", lambda ctx: Handoff("R"))).run("hi")


async def test_endless_returning_handoffs_between_routers_raise(make_conversation):
    with pytest.raises(GravityError):
        await make_conversation(
            Router("R", lambda ctx: Handoff("S", returns=True)), Router("S", lambda ctx: "done")
        ).run("hi")


async def test_router_receives_returned_answer_as_payload(make_conversation):
    router = Router("R", lambda ctx: f"got {ctx.payload}" if ctx.payload else Handoff("B", returns=True))
    conversation = make_conversation(router, make_agent("B", "one", "two"))
    assert (await conversation.run("hi")).output == "got one"
    assert (await conversation.run("again")).output == "got two"


@pytest.mark.parametrize(("fn", "error"), [(raise_error, RuntimeError), (lambda ctx: None, ConfigError)])
async def test_router_failure_leaves_sender_active(make_team_conversation, fn, error):
    conversation = make_team_conversation(make_agent("A", call_transfer("R"), "still me", handoffs=[Router("R", fn)]))
    with pytest.raises(error):
        await conversation.run("hi")
    assert (await conversation.run("more")).path == ["A"]
    assert "s3cret" not in repr([vars(event) for event in await conversation.session.events()])


async def test_router_forwards_only_history_visible_to_it(make_conversation):
    b = make_agent("B", "ok")
    router = Router("R", lambda ctx: Handoff("B", ctx.payload))
    filtered = handoff(Handoff(router, "the-payload"), history=lambda items: [])
    a = make_agent("A", call_transfer("R"), handoffs=[filtered])
    await make_conversation(a, b).run("card-4242")
    assert "the-payload" in get_request_text(b) and "card-4242" not in get_request_text(b)


async def test_end_completes_turn_with_payload(make_conversation):
    def close() -> Handoff:
        """Close."""
        return Handoff(END, {"ticket": 7}, update={"closed": True})

    conversation = make_conversation(
        make_agent("A", [call("close"), call("lookup", key="x")], "next", tools=[close, lookup])
    )
    result = await conversation.run("hi")
    assert (result.status, result.output, result.handoff) == ("completed", {"ticket": 7}, None)
    assert (await conversation.resume()).output == {"ticket": 7}
    assert await conversation.session.state() == {"closed": True}
    assert (await conversation.run("more")).output == "next"


async def test_then_needs_no_model_call_and_is_tracked(make_conversation):
    b = make_agent("B", "second", then="A")
    with pytest.raises(HandoffCycleError) as caught:
        await make_conversation(make_agent("A", "first", then=b)).run("hi")
    assert caught.value.path == ["A", "B", "A"]
    assert "first" in get_request_text(b)


async def test_then_to_self_is_rejected():
    with pytest.raises((ConfigError, SelfHandoffError)):
        await Team([make_agent("A", "a", then="A")]).run("hi", limits=Limits(max_visits=5))


async def test_handoff_takes_precedence_over_then(make_conversation):
    result = await make_conversation(
        make_agent("A", call_transfer("C"), then=make_agent("B"), handoffs=[make_agent("C", "c")])
    ).run("hi")
    assert result.path == ["A", "C"]
