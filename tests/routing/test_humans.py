"""A `Human` as a member, with `say` and `transfer`."""

import pytest

from gravity import (
    END,
    PARENT,
    Approve,
    ConfigError,
    GuardError,
    Handoff,
    Human,
    InvalidAnswerError,
    LimitError,
    Limits,
    Team,
    UnknownAgentError,
    handoff,
    history,
    tool,
)
from gravity.testing import call
from tests.helpers import (
    call_transfer,
    get_request_text,
    get_tool_results,
    lookup,
    make_agent,
    make_echo_model,
    reject_card_numbers,
    reject_forbidden,
)


@pytest.fixture
async def human_conversation(make_team_conversation):
    """A session that `A` has handed off to `Staff`."""
    conversation = make_team_conversation(
        make_agent("A", call_transfer("Staff", reason="upset"), "a again", "a more", handoffs=[Human("Staff")]),
        make_agent("B", "b"),
    )
    result = await conversation.run("question")
    assert (result.status, result.path, result.last_agent.name) == ("waiting", ["A", "Staff"], "Staff")
    return conversation


async def test_messages_are_stored_while_human_is_active(human_conversation, open_store):
    for text in ("hello?", "anyone?"):
        assert (await human_conversation.run(text)).status == "waiting"
    assert (await human_conversation.resume()).status == "waiting"
    (request,) = await open_store().pending()
    assert (request.kind, request.agent, request.args) == ("human", "Staff", {"reason": "upset"})
    assert [message["content"] for message in (await human_conversation.session.messages())[-2:]] == [
        "hello?",
        "anyone?",
    ]
    assert len(human_conversation.agents[0].model.requests) == 1


async def test_human_sends_message_and_transfers_back(human_conversation, open_store):
    assert (await human_conversation.team.say(human_conversation.session, "staff-words", by="op-1")).status == "waiting"
    await human_conversation.run("user-words")
    result = await human_conversation.team.transfer(
        human_conversation.session, Handoff("A", {"note": "refund-given"}), by="op-1"
    )
    assert (result.output, result.pending, await open_store().pending()) == ("a again", [], [])
    prompt = get_request_text(human_conversation.agents[0])
    assert prompt.index("staff-words") < prompt.index("user-words") < prompt.index("refund-given")
    assert (await human_conversation.run("more")).output == "a more"
    assert (await human_conversation.get_events("handoff_started"))[-1].by == "op-1"


async def test_operator_transfer_accepts_filter_and_update(human_conversation):
    await human_conversation.team.transfer(
        human_conversation.session, Handoff("B", history=history.none, update={"ok": True}), by="op"
    )
    assert "question" not in get_request_text(human_conversation.agents[1])
    assert await human_conversation.session.state() == {"ok": True}


async def test_operator_transfer_to_end_completes_turn(human_conversation):
    result = await human_conversation.team.transfer(human_conversation.session, Handoff(END, "Goodbye."), by="op")
    assert (result.status, result.output, result.pending) == ("completed", "Goodbye.", [])
    assert (await human_conversation.run("new matter")).path == ["A"]


async def test_invalid_calls_leave_human_active(human_conversation):
    (request,) = await human_conversation.session.pending()
    with pytest.raises(UnknownAgentError):
        await human_conversation.team.transfer(human_conversation.session, Handoff("Nobody"), by="op")
    with pytest.raises(InvalidAnswerError):
        await human_conversation.resume({request.id: Approve()})
    with pytest.raises(ConfigError):
        await human_conversation.team.say(human_conversation.session, " ", by="op")
    assert (await human_conversation.run("hello", on_pending="cancel")).status == "waiting"
    assert await human_conversation.session.pending() == [request]


async def test_operator_transfers_to_human_and_between_humans(make_team_conversation):
    conversation = make_team_conversation(make_agent("A", "a"), Human("Staff"), Human("Manager"), sticky=False)
    await conversation.run("hi")
    with pytest.raises(ConfigError):
        await conversation.team.say(conversation.session, "too early", by="op")
    for name in ("Staff", "Manager"):
        result = await conversation.team.transfer(conversation.session, Handoff(name), by="op")
        assert [(request.kind, request.agent) for request in result.pending] == [("human", name)]
        assert (await conversation.run("hello")).status == "waiting"


async def test_request_outcome_triggers_no_model_call_while_human_is_active(make_team_conversation):
    a = make_agent("A", call("lookup", key="x"), "back", tools=[tool(lookup, needs_approval=True)])
    conversation = make_team_conversation(a, Human("Staff"))
    (request,) = (await conversation.run("hi")).pending
    await conversation.team.transfer(conversation.session, Handoff("Staff"), by="op")
    result = await conversation.resume({request.id: Approve()})
    assert (result.status, [each.kind for each in result.pending], len(a.model.requests)) == ("waiting", ["human"], 1)
    await conversation.team.transfer(conversation.session, Handoff("A"), by="op")
    assert "found-x" in get_request_text(a)


async def test_returning_handoff_to_human(make_team_conversation):
    a = make_agent("A", call_transfer("Staff"), "final", handoffs=[handoff(Human("Staff"), returns=True)])
    conversation = make_team_conversation(a)
    assert (await conversation.run("hi")).status == "waiting"
    await conversation.run("user-words")
    result = await conversation.team.transfer(conversation.session, Handoff(PARENT, "go ahead"), by="op")
    assert (result.output, get_tool_results(a)) == ("final", ["go ahead"])
    assert "user-words" in get_request_text(a)


async def test_handoff_to_human_in_manual_loop(make_conversation):
    result = await make_conversation(make_agent("A", call_transfer("Staff"), handoffs=[Human("Staff")])).run("hi")
    assert (result.status, result.pending[0].kind) == ("waiting", "human")


async def test_direct_agent_run_calls_no_model_while_human_is_active(human_conversation):
    await human_conversation.agents[0].run("hello?", human_conversation.session)
    assert len(human_conversation.agents[0].model.requests) == 1
    assert [request.kind for request in await human_conversation.session.pending()] == ["human"]


async def test_sweep_skips_session_with_active_human(make_team_conversation, store):
    conversation = make_team_conversation(
        make_agent("A", call_transfer("Staff"), handoffs=[Human("Staff")]), store=store
    )
    await conversation.run("hi")
    await conversation.run("hello?")
    assert await conversation.team.sweep() == []


async def test_guard_checks_messages_received_while_human_was_active(make_team_conversation):
    a = make_agent("A", call_transfer("Staff"), "back", handoffs=[Human("Staff")], guards=[reject_card_numbers])
    conversation = make_team_conversation(a)
    for text in ("hi", "card-4242", "thanks"):
        await conversation.run(text)
    await conversation.team.transfer(conversation.session, Handoff("A"), by="op")
    assert "card-4242" not in get_request_text(a)


async def test_operator_can_transfer_with_summary_after_limit_error():
    b = make_agent("B", "ok")
    team = Team([make_agent("A", *[call("lookup", key="a")] * 3, tools=[lookup]), b], limits=Limits(max_turns=3))
    with pytest.raises(LimitError):
        await team.run("Go", "s")
    result = await team.transfer("s", Handoff(b, history=history.summary(make_echo_model(), keep=1)), by="operator")
    assert result.output == "ok"


async def test_human_stays_active_if_guard_refuses_transfer():
    team = Team(
        [
            make_agent("A", call_transfer("Staff"), "unused", handoffs=[Human("Staff")]),
            make_agent("B", guards=[reject_forbidden]),
        ]
    )
    await team.run("Help", "s")
    with pytest.raises(GuardError):
        await team.transfer("s", Handoff("B", "forbidden"), by="operator")
    assert [(request.kind, request.agent) for request in await team.store.pending()] == [("human", "Staff")]
    assert (await team.run("Hello?", "s")).status == "waiting"


async def test_duplicate_message_gets_answer_given_after_operator_transfer():
    team = Team([Human("Staff"), make_agent("B", "answer")])
    await team.run("Help", "s", message_id="1")
    await team.transfer("s", "B", by="operator")
    assert (await team.run("Help", "s", message_id="1")).output == "answer"


async def test_operator_transfer_sets_state():
    team = Team([Human("Staff"), make_agent("B", "ok")])
    result = await team.transfer("s", "B", by="operator", state={"tier": "gold"})
    assert await result.session.state() == {"tier": "gold"}
