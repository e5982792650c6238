"""Guards, answer guards and typed output."""

from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel

from gravity import END, Agent, Approve, GuardError, Handoff, Human, ModelError, Router, Team, handoff, history, tool
from gravity.testing import FunctionModel, call
from tests.helpers import (
    CheckedModel,
    call_transfer,
    dump_messages,
    get_request_text,
    get_tool_results,
    lookup,
    make_agent,
    make_echo_model,
    raise_error,
    reject_card_numbers,
    reject_forbidden,
)


class Verdict(BaseModel):
    ok: bool
    stars: int


@dataclass
class Point:
    x: int


async def reject_promises(ctx, output):
    if "promise" in str(output):
        raise GuardError("No commitments.")


async def test_refused_input_is_hidden_from_all_agents(make_conversation):
    b = make_agent("B", "ok")
    a = make_agent("A", call_transfer("B"), guards=[reject_card_numbers], handoffs=[b])
    conversation = make_conversation(a)
    with pytest.raises(GuardError, match="No card numbers"):
        await conversation.run("card-4242")
    assert (await conversation.resume()).output is None
    await conversation.run("clean")
    assert "4242" not in get_request_text(a, 0) + get_request_text(b)


@pytest.mark.parametrize(
    "entry",
    [
        lambda b: make_agent("A", call_transfer("B"), call_transfer("B"), handoffs=[b]),
        lambda b: make_agent(
            "A", call_transfer("B"), call_transfer("B"), handoffs=[handoff(b, history=history.without_tools)]
        ),
        lambda b: make_agent("A", call_transfer("B"), call_transfer("B"), "ok", tools=[b]),
        lambda b: make_agent("A", "a", "a", then=b),
        lambda b: Router("A", lambda ctx: Handoff("B")),
    ],
)
async def test_guard_runs_for_every_kind_of_routing(make_team_conversation, entry):
    b = make_agent("B", "ok", guards=[reject_card_numbers])
    conversation = make_team_conversation(entry(b), b)
    with pytest.raises(GuardError):
        await conversation.run("card-4242")
    assert not b.model.requests
    assert (await conversation.run("clean")).output == "ok"
    assert "4242" not in get_request_text(b)


async def test_refused_input_is_excluded_from_summary(make_team_conversation):
    summary_model = FunctionModel(lambda request: "card-4242" if "4242" in dump_messages(request) else "summary-text")
    b = make_agent("B", "ok", guards=[reject_card_numbers])
    conversation = make_team_conversation(
        make_agent(
            "A",
            call_transfer("B"),
            call_transfer("B"),
            handoffs=[handoff(b, history=history.summary(summary_model, keep=0))],
        )
    )
    with pytest.raises(GuardError):
        await conversation.run("card-4242")
    await conversation.run("clean")
    assert "4242" not in get_request_text(b)


async def test_refused_input_is_excluded_from_payload(make_team_conversation):
    b = make_agent("B", "ok", guards=[reject_card_numbers])
    conversation = make_team_conversation(
        make_agent("A", call_transfer("B", reason="gave card-4242"), call_transfer("B"), handoffs=[b])
    )
    with pytest.raises(GuardError):
        await conversation.run("card-4242")
    await conversation.run("clean")
    assert "4242" not in get_request_text(b)


async def test_guard_runs_once_per_run_and_before_summary(make_conversation):
    checks = []
    summary_model = CheckedModel()
    guards = [lambda ctx: checks.append(ctx.input), reject_card_numbers]
    window = history.summary(summary_model, keep=0, over=3)
    conversation = make_conversation(
        make_agent("A", call("lookup", key="x"), "ok", tools=[lookup], guards=guards, history=window)
    )
    await conversation.run("hi")
    with pytest.raises(GuardError):
        await conversation.run("card-4242")
    assert (checks, summary_model.requests) == (["hi", "card-4242"], [])


async def test_guard_exception_fails_closed(make_team_conversation):
    with pytest.raises(RuntimeError):
        await make_team_conversation(make_agent("A", guards=[raise_error])).run("card-4242")
    a = make_agent("A", "ok", guards=[reject_card_numbers])
    await make_team_conversation(a).run("clean")
    assert "4242" not in get_request_text(a)


async def test_guard_refuses_before_approved_tool_starts(make_conversation):
    def require_deps(ctx):
        if not ctx.deps:
            raise GuardError("Suspended.")

    executed = []
    act = tool(lambda: executed.append(1), name="act", description="Act.", needs_approval=True)
    conversation = make_conversation(make_agent("A", call("act"), "ok", tools=[act], guards=[require_deps]))
    waiting = await conversation.run("hi", deps=True)
    with pytest.raises(GuardError):
        await conversation.resume({waiting.pending[0].id: Approve()}, deps=False)
    assert (await conversation.run("again", deps=True)).output == "ok"
    assert executed == []


async def test_refused_answer_is_neither_streamed_nor_stored(store):
    a = make_agent(
        "A",
        ["I promise", call("lookup", key="x")],
        "I promise!",
        "fine",
        tools=[lookup],
        answer_guards=[reject_promises],
    )
    team = Team([a], store=store)
    received_events = []
    with pytest.raises(GuardError):
        async with team.stream("hi", "s") as run:
            async for event in run:
                received_events.append(event)
    async with team.stream("again", "s") as run:
        assert "".join([event.text async for event in run if event.type == "text_delta"]) == "fine"
    assert "promise" not in repr(
        [vars(event) for event in received_events + await store.session("s").events()]
    ) + get_request_text(a)


async def test_refused_answer_is_not_forwarded(make_conversation):
    b = make_agent("B")
    with pytest.raises(GuardError):
        await make_conversation(make_agent("A", "I promise", answer_guards=[reject_promises], then=b)).run("hi")
    assert not b.model.requests


async def test_answer_guard_checks_end_payload(make_conversation):
    class Words(BaseModel):
        text: str

    finish = handoff(END, payload=Words)
    with pytest.raises(GuardError):
        await make_conversation(
            make_agent("A", call("finish", text="I promise"), handoffs=[finish], answer_guards=[reject_promises])
        ).run("hi")


async def test_typed_output_with_tools_and_after_handoff(make_conversation):
    checked = []
    steps = call("lookup", key="x"), "It is fine.", '{"ok": true}', '```json\n{"ok": true, "stars": 4}\n```'
    b = make_agent(
        "B", *steps, tools=[lookup], output=Verdict, answer_guards=[lambda ctx, output: checked.append(output)]
    )
    conversation = make_conversation(make_agent("A", call_transfer("B"), handoffs=[b], output=int))
    verdict = Verdict(ok=True, stars=4)
    assert ((await conversation.run("hi")).output, (await conversation.resume()).output, checked) == (
        verdict,
        verdict,
        [verdict],
    )
    assert "stars" in get_request_text(b, 0) and get_tool_results(b) == ["found-x"]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (int, "7", 7),
        (list[str], '["a"]', ["a"]),
        (Point, '{"x": 1}', Point(1)),
        (Literal["yes", "no"], '"yes"', "yes"),
        (Literal["yes", "no"], "yes", "yes"),
        (Verdict | None, "null", None),
        (str, "plain", "plain"),
    ],
)
async def test_output_types(kind, text, value):
    assert (await make_agent("A", text, output=kind).run("hi")).output == value


async def test_persistently_invalid_output_is_model_error():
    with pytest.raises(ModelError, match="output"):
        await Agent("A", model=FunctionModel(lambda request: "no"), output=Verdict).run("hi")


async def test_typed_answer_is_payload_of_then(make_conversation):
    router = Router("R", lambda ctx: Handoff("Staff") if ctx.payload["stars"] < 3 else "Thanks!")
    conversation = make_conversation(
        make_agent("A", '{"ok": true, "stars": 5}', output=Verdict, then=router), Human("Staff")
    )
    assert (await conversation.run("hi")).output == "Thanks!"


async def test_senders_output_type_does_not_apply_to_receiver(make_conversation):
    assert (
        await make_conversation(make_agent("A", call_transfer("B"), output=int, handoffs=[make_agent("B", "7")])).run(
            "hi"
        )
    ).output == "7"


async def test_guard_exception_does_not_block_next_message():
    def require_word(ctx):
        ctx.input.split()[0]

    team = Team([make_agent("A", "ok", guards=[require_word])])
    with pytest.raises(IndexError):
        await team.run(" ", "s")
    assert (await team.run("Hello", "s")).output == "ok"


async def test_refused_message_is_excluded_from_later_summary():
    b = make_agent("B", "ok", guards=[reject_forbidden])
    team = Team([Human("Staff"), b])
    for text in ("forbidden", "Hello"):
        await team.run(text, "s")
    await team.transfer("s", Handoff(b, history=history.summary(make_echo_model(), keep=1)), by="operator")
    assert "Hello" in get_request_text(b)
    assert "forbidden" not in get_request_text(b)


async def test_refused_payload_is_hidden_on_later_visit():
    worker = make_agent("Worker", "one", "three", guards=[reject_forbidden])
    lead = make_agent(
        "Lead",
        *[call_transfer("Worker", reason=task) for task in ("first", "forbidden", "third")],
        "ok",
        tools=[worker],
    )
    team = Team([lead])
    with pytest.raises(GuardError):
        await team.run("Go", "s")
    await team.run("Again", "s")
    assert "forbidden" not in get_request_text(worker)
