"""Returning handoffs: the supervisor, the agent as a tool and the nested team."""

import json

import pytest
from pydantic import BaseModel

from gravity import (
    END,
    PARENT,
    Answer,
    Approve,
    Ask,
    Deny,
    GuardError,
    Handoff,
    HandoffCycleError,
    HandoffDepthError,
    LimitError,
    Limits,
    ModelError,
    Router,
    Team,
    handoff,
    history,
    tool,
)
from gravity.patterns import pipeline, supervisor, swarm
from gravity.testing import call, record
from tests.helpers import call_transfer, gated_pay, get_request_text, get_tool_results, lookup, make_agent, raise_error


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    @tool(needs_approval=True)
    def pay(amount: int) -> str:
        """Pay."""
        payments.append(amount)
        return f"paid-{amount}"

    return pay


def make_stop_handoff():
    return handoff(Handoff(END, "stopped"), name="stop")


def refuse_all(*args):
    raise GuardError("no")


@pytest.mark.parametrize("declare", [lambda b: {"handoffs": [handoff(b, returns=True)]}, lambda b: {"tools": [b]}])
async def test_sender_sees_result_but_not_worker_history(make_conversation, declare):
    b = make_agent("B", ["thinking-aloud", call("lookup", key="x")], "the-result", tools=[lookup])
    a = make_agent("A", call_transfer("B", reason="the-task"), "final", "later", **declare(b))
    conversation = make_conversation(a)
    result = await conversation.run("question")
    assert (result.output, result.path, result.usage.requests) == ("final", ["A", "B", "A"], 4)
    assert get_tool_results(a) == ["the-result"]
    assert "the-task" in get_request_text(b, 0) and "question" in get_request_text(b, 0)
    assert (await conversation.run("next")).path == ["A"]
    assert "found-x" not in get_request_text(a) and "thinking-aloud" not in get_request_text(a)
    assert get_request_text(a).count("the-result") == 1


async def test_manual_loop_receives_return_as_handoff(store):
    b = make_agent("B", "the-result")
    a = make_agent("A", call_transfer("B"), "final", tools=[b])
    session = store.session("s")
    assert (await a.run("hi", session)).handoff.returns
    returned = await b.run("a note for b", session)
    assert (returned.status, returned.handoff.target, returned.handoff.payload) == ("handoff", "A", "the-result")
    assert (await a.run("a note for a", session)).output == "final"
    assert "a note for b" in get_request_text(b) and "a note for a" in get_request_text(a)


async def test_worker_may_hand_off_before_return(make_conversation):
    c = make_agent("C", "from-c")
    a = make_agent("A", call_transfer("B"), "final", tools=[make_agent("B", call_transfer("C"), handoffs=[c])])
    assert (await make_conversation(a).run("hi")).path == ["A", "B", "C", "A"]
    assert get_tool_results(a) == ["from-c"]


async def test_then_runs_before_return(make_conversation):
    a = make_agent("A", call_transfer("B"), "final", tools=[make_agent("B", "draft", then=make_agent("C", "polished"))])
    assert (await make_conversation(a).run("hi")).path == ["A", "B", "C", "A"]
    assert get_tool_results(a) == ["polished"]


async def test_parent_returns_one_level_and_end_ends_turn(make_conversation):
    c = make_agent(
        "C", call("up"), call("stop"), handoffs=[handoff(Handoff(PARENT, {"n": 1}), name="up"), make_stop_handoff()]
    )
    b = make_agent("B", call_transfer("C"), call_transfer("C"), tools=[c])
    a = make_agent("A", call_transfer("B"), "again", tools=[b])
    conversation = make_conversation(a)
    result = await conversation.run("hi")
    assert (result.output, result.path) == ("stopped", ["A", "B", "C", "B", "C"])
    assert json.loads(get_tool_results(b)[0]) == {"n": 1}
    assert (await conversation.team.agents["A"].run("next", conversation.session)).output == "again"


async def test_next_message_goes_to_lead_after_end_in_worker(make_team_conversation):
    conversation = make_team_conversation(
        make_agent(
            "A",
            call_transfer("B"),
            "lead again",
            tools=[make_agent("B", call("stop"), "worker", handoffs=[make_stop_handoff()])],
        )
    )
    await conversation.run("hi")
    assert (await conversation.run("next")).output == "lead again"


async def test_parent_without_caller_is_end(make_conversation):
    result = await make_conversation(
        make_agent("A", call("up"), handoffs=[handoff(Handoff(PARENT, [1]), name="up")])
    ).run("hi")
    assert (result.status, result.output) == ("completed", [1])


async def test_return_restores_visit_counts_and_depth(make_conversation):
    a = make_agent("A", *[call_transfer("B")] * 5, "final", tools=[make_agent("B", *"12345")])
    result = await make_conversation(a).run("hi", limits=Limits(max_depth=1))
    assert (result.output, get_tool_results(a)) == ("final", list("12345"))


async def test_several_returning_handoffs_run_in_call_order(make_conversation):
    received = []
    b = make_agent("B", "b-one", "b-two")
    c = make_agent("C", "c-one")
    tools = [
        lookup,
        *(handoff(x, returns=True, on_handoff=lambda ctx, payload: received.append(payload)) for x in (b, c)),
    ]
    reply = [
        call_transfer("B", reason="t1"),
        call("lookup", key="x"),
        call_transfer("C", reason="t2"),
        call_transfer("B", reason="t3"),
    ]
    a = make_agent("A", reply, "final", tools=tools)
    assert (await make_conversation(a).run("hi")).output == "final"
    assert get_tool_results(a) == ["b-one", "found-x", "c-one", "b-two"]
    assert [payload["reason"] for payload in received] == ["t1", "t2", "t3"]
    assert "t2" in get_request_text(c) and "t3" in get_request_text(b)


@pytest.mark.parametrize(("reply", "path"), [("BC", ["A", "B", "A"]), ("CB", ["A", "C"])])
async def test_first_of_returning_and_plain_handoff_wins(make_conversation, reply, path):
    a = make_agent(
        "A",
        [call_transfer(name) for name in reply],
        "final",
        tools=[make_agent("B", "b")],
        handoffs=[make_agent("C", "c")],
    )
    conversation = make_conversation(a)
    assert (await conversation.run("hi")).path == path
    assert [event.target for event in await conversation.get_events("handoff_rejected")] == [reply[1]]


async def test_typed_answer_returns_as_json(make_conversation):
    class Score(BaseModel):
        stars: int

    a = make_agent("A", call_transfer("B"), "final", tools=[make_agent("B", '{"stars": 4}', output=Score)])
    assert (await make_conversation(a).run("hi")).output == "final"
    assert Score.model_validate_json(get_tool_results(a)[0]).stars == 4


async def test_filter_applies_to_worker_on_every_call(make_conversation):
    b = make_agent("B", "one", "two")
    a = make_agent(
        "A",
        call_transfer("B", reason="t1"),
        call_transfer("B", reason="t2"),
        "final",
        tools=[b.as_tool(history=history.none)],
    )
    await make_conversation(a).run("card-4242")
    assert "card-4242" not in get_request_text(b) and "t2" in get_request_text(b)


async def test_later_receiver_sees_result_but_not_worker_history(make_conversation):
    c = make_agent("C", "ok")
    b = make_agent("B", call("lookup", key="x"), "the-result", tools=[lookup])
    await make_conversation(make_agent("A", call_transfer("B"), call_transfer("C"), tools=[b], handoffs=[c])).run("hi")
    assert (
        "the-result" in get_request_text(c)
        and "found-x" not in get_request_text(c)
        and "transfer_to" not in get_request_text(c)
    )


@pytest.mark.parametrize(("answer", "amounts"), [(Approve(), [5]), (Deny("no"), [])])
async def test_approval_in_nested_worker_is_reported_and_resumes_that_worker(
    make_conversation, pay, payments, answer, amounts
):
    c = make_agent("C", call("pay", amount=5), "c-done", tools=[pay])
    b = make_agent("B", call_transfer("C"), "b-done", tools=[c])
    a = make_agent("A", [call_transfer("B"), call_transfer("D")], "final", tools=[b, make_agent("D", "d-done")])
    conversation = make_conversation(a)
    waiting = await conversation.run("hi")
    (request,) = waiting.pending
    assert (waiting.status, request.agent, payments) == ("waiting", "C", [])
    result = await conversation.resume({request.id: answer})
    assert (result.output, payments, get_tool_results(a), get_tool_results(b)) == (
        "final",
        amounts,
        ["b-done", "d-done"],
        ["c-done"],
    )
    await conversation.get_events("run_completed")


async def test_lead_accepts_answer_to_worker_request(store, pay, payments):
    b = make_agent("B", call("pay", amount=5), "b-done", tools=[pay])
    a = make_agent("A", call_transfer("B"), "final", tools=[b])
    agents = {"A": a, "B": b}
    session = store.session("s")
    await a.run("hi", session)
    waiting = await b.resume(session)
    result = await a.resume(session, {waiting.pending[0].id: Approve()})
    while result.handoff:
        result = await agents[result.handoff.target].resume(session)
    assert (result.output, payments) == ("final", [5])


async def test_question_in_worker(make_conversation):
    ask = tool(lambda: Ask("How many?", schema=int), name="ask", description="Ask.")
    b = make_agent("B", call("ask"), "b-done", tools=[ask])
    conversation = make_conversation(make_agent("A", call_transfer("B"), "final", tools=[b]))
    waiting = await conversation.run("hi")
    assert (await conversation.resume({waiting.pending[0].id: Answer(3)})).output == "final"
    assert get_tool_results(b) == ["3"]


async def test_returning_handoffs_with_and_without_approval_in_one_reply(make_conversation):
    a = make_agent(
        "A",
        [call_transfer("B"), call_transfer("C")],
        "final",
        tools=[make_agent("B", "b"), make_agent("C", "c").as_tool(needs_approval=True)],
    )
    conversation = make_conversation(a)
    waiting = await conversation.run("hi")
    assert (await conversation.resume({waiting.pending[0].id: Approve()})).output == "final"
    assert get_tool_results(a) == ["b", "c"]


async def test_message_that_cancels_worker_request_goes_to_lead(make_team_conversation, pay, payments):
    a = make_agent("A", call_transfer("B"), "lead", tools=[make_agent("B", call("pay", amount=5), tools=[pay])])
    conversation = make_team_conversation(a)
    await conversation.run("hi")
    result = await conversation.run("never mind", on_pending="cancel")
    assert (result.output, result.pending, payments) == ("lead", [], [])


async def test_kept_worker_request_reports_outcome_to_active_agent(make_team_conversation, pay, payments):
    a = make_agent(
        "A", call_transfer("B"), "meanwhile", "it is paid", tools=[make_agent("B", call("pay", amount=5), tools=[pay])]
    )
    conversation = make_team_conversation(a)
    await conversation.run("hi")
    result = await conversation.run("any news?", on_pending="keep")
    assert result.output == "meanwhile"
    result = await conversation.resume({result.pending[0].id: Approve()})
    assert (result.output, payments) == ("it is paid", [5])
    assert "paid-5" in get_request_text(a)


async def test_resume_after_worker_model_error_continues_in_worker(make_conversation):
    conversation = make_conversation(
        make_agent("A", call_transfer("B"), "final", tools=[make_agent("B", ModelError("down"), "b-done")])
    )
    with pytest.raises(ModelError):
        await conversation.run("hi")
    assert (await conversation.resume()).path == ["A", "B", "A"]


@pytest.mark.parametrize(
    ("worker", "limits", "error"),
    [
        (lambda: make_agent("B", *[call("lookup", key="x")] * 9, tools=[lookup]), Limits(max_turns=3), LimitError),
        (lambda: make_agent("B", call_transfer("A"), handoffs=["A"]), None, HandoffCycleError),
        (lambda: make_agent("B", call_transfer("C"), tools=[make_agent("C")]), Limits(max_depth=1), HandoffDepthError),
        (lambda: make_agent("B", guards=[refuse_all]), None, GuardError),
        (lambda: make_agent("B", "bad", answer_guards=[refuse_all]), None, GuardError),
        (lambda: Router("B", raise_error), None, RuntimeError),
    ],
)
async def test_lead_receives_next_message_after_worker_error(make_team_conversation, worker, limits, error):
    conversation = make_team_conversation(make_agent("A", call_transfer("B"), "lead", tools=[worker()]))
    with pytest.raises(error):
        await conversation.run("hi", limits=limits)
    result = await conversation.run("next")
    assert (result.output, result.path) == ("lead", ["A"])
    await conversation.get_events("run_failed")


async def test_nested_team_with_approval(make_team_conversation, pay, payments):
    clerk = make_agent("Clerk", call("pay", amount=5), "settled", tools=[pay])
    inner = Team([make_agent("Triage", call_transfer("Clerk"), handoffs=["Clerk"]), clerk])
    lead = make_agent("Lead", call_transfer("Triage"), "final", tools=[inner])
    conversation = make_team_conversation(lead)
    with record(inner) as received_events:
        waiting = await conversation.run("hi")
        result = await conversation.resume({waiting.pending[0].id: Approve()})
    assert (result.path, get_tool_results(lead), payments) == (["Lead", "Triage", "Clerk", "Lead"], ["settled"], [5])
    assert {event.agent for event in received_events} == {"Triage", "Clerk"}


async def test_team_as_member(make_team_conversation):
    inner = Team([make_agent("Triage", call_transfer("Clerk"), handoffs=[make_agent("Clerk", "c1", "c2")])])
    conversation = make_team_conversation(make_agent("Front", call_transfer("Triage"), handoffs=["Triage"]), inner)
    assert (await conversation.run("hi")).path == ["Front", "Triage", "Clerk"]
    assert (await conversation.run("more")).path == ["Clerk"]


async def test_nested_team_keeps_its_model_and_deps():
    shared = make_agent("unused", "inner")
    inner = Team(
        [shared.clone(name="Triage", model=None, instructions=lambda c: c.deps)], model=shared.model, deps="in"
    )
    lead = make_agent("Lead", call_transfer("Triage"), "final", tools=[inner], instructions=lambda ctx: ctx.deps)
    await Team([lead], deps="out").run("hi")
    assert [agent.model.requests[-1].messages[0]["content"] for agent in (shared, lead)] == ["in", "out"]


async def test_patterns_nest():
    peers = swarm([make_agent("X", call_transfer("Y"), "x-done"), make_agent("Y", call_transfer("X"))])
    stages = pipeline([make_agent("P", "draft"), make_agent("Q", "polished")])
    middle = supervisor(make_agent("Mid", call_transfer("P"), "mid-done"), [stages])
    lead = make_agent("Lead", [call_transfer("X"), call_transfer("Mid")], "final")
    result = await supervisor(lead, [peers, middle]).run("hi")
    assert result.path == ["Lead", "X", "Y", "X", "Lead", "Mid", "P", "Q", "Mid", "Lead"]
    assert get_tool_results(lead) == ["x-done", "mid-done"]


async def test_nested_team_limits_apply():
    inner = Team([make_agent("B", *[call("lookup", key="x")] * 9, "done", tools=[lookup])], limits=Limits(max_turns=2))
    with pytest.raises(LimitError):
        await Team([make_agent("A", call_transfer("B"), "final", tools=[inner])]).run("hi")


async def test_nested_pipeline_restarts_with_each_message(make_team_conversation):
    stages = pipeline([make_agent("P", "p1", "p2"), make_agent("Q", "q1", "q2")])
    conversation = make_team_conversation(make_agent("Front", call_transfer("P"), handoffs=[stages]))
    await conversation.run("one")
    assert (await conversation.run("two")).path == ["P", "Q"]


async def test_stream_attributes_text_to_worker_and_lead():
    async with Team([make_agent("A", call_transfer("B"), "final", tools=[make_agent("B", "inner")])]).stream(
        "hi"
    ) as run:
        texts = [(event.agent, event.text) async for event in run if event.type == "text_delta"]
    assert (texts, run.result.output) == ([("B", "inner"), ("A", "final")], "final")


async def test_worker_answer_is_excluded_from_session_messages(make_conversation):
    conversation = make_conversation(make_agent("A", call_transfer("B"), "final", tools=[make_agent("B", "inner")]))
    await conversation.run("hi")
    assistant_texts = [
        m["content"] for m in await conversation.session.messages() if m["role"] == "assistant" and m["content"]
    ]
    assert assistant_texts == ["final"]


async def test_worker_end_payload_is_part_of_conversation():
    worker = make_agent("Worker", call("finish"), handoffs=[Handoff(END, "booked seat 4A")])
    lead = make_agent("Lead", call_transfer("Worker"), "4A", tools=[worker])
    team = Team([lead])
    result = await team.run("Book a seat", "s")
    assert result.output == "booked seat 4A"
    assert "booked seat 4A" in [message["content"] for message in await result.session.messages()]
    await team.run("Which seat?", "s")
    assert "booked seat 4A" in get_request_text(lead)


async def test_abandoned_returning_handoff_is_not_reported_as_not_taken():
    worker = make_agent("Worker", [call("lookup", key="a"), call("pay", amount=5)], tools=[lookup, gated_pay])
    lead = make_agent("Lead", call_transfer("Worker"), "ok", tools=[worker])
    team = Team([lead])
    await team.run("Go", "s")
    await team.run("Well?", "s", on_pending="cancel")
    assert "not taken" not in get_tool_results(lead)[0]
