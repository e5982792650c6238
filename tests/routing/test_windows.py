"""An agent's window keeps the current question, old briefs read as past, and summaries are rare."""

from dataclasses import replace

import pytest

from gravity import Agent, Team, handoff, history
from gravity.testing import FunctionModel, call
from tests.helpers import CheckedModel, call_transfer, dump_messages, get_request, get_request_text, lookup, make_agent

QUESTION = "What is the total of order 7?"
LOOKUPS = [call("lookup", key=str(index)) for index in range(6)]


def mask_digits(items):
    return [replace(item, content=item.content.replace("7", "*")) for item in items]


def get_last_paragraph(request):
    return request.messages[-1]["content"].split("\n\n")[-1]


def join_contents(request):
    return "\n".join(message["content"] or "" for message in request.messages)


@pytest.mark.parametrize("window", [history.last(3), history.last(1), history.none], ids=["last_3", "last_1", "none"])
async def test_a_window_keeps_the_question_through_a_chain_of_calls(make_conversation, window):
    agent = make_agent("Support", "Hello.", *LOOKUPS, "42.", tools=[lookup], history=window)
    conversation = make_conversation(agent)
    await conversation.run("An old question.")
    await conversation.run(QUESTION)
    assert [dump_messages(request).count(QUESTION) for request in agent.model.requests[1:]] == [1] * 7
    assert "An old question." not in get_request_text(agent)


async def test_a_receivers_window_keeps_the_question(make_conversation):
    billing = make_agent("Billing", *LOOKUPS, "42.", tools=[lookup], history=history.last(1))
    await make_conversation(make_agent("Triage", call_transfer("Billing"), handoffs=[billing])).run(QUESTION)
    assert all(QUESTION in dump_messages(request) for request in billing.model.requests)


async def test_a_summary_window_keeps_the_question(make_team_conversation):
    window = history.summary(FunctionModel(lambda request: "A summary."), keep=1, over=3)
    agent = make_agent("Support", *LOOKUPS, "42.", tools=[lookup], history=window)
    await make_team_conversation(agent).run(QUESTION)
    assert all(QUESTION in dump_messages(request) for request in agent.model.requests)


async def test_a_window_keeps_every_submitted_message_that_awaits_its_reply(store):
    agent = make_agent("Support", "42.", history=history.last(1))
    team = Team([agent], store=store)
    await team.submit(QUESTION, "s")
    await team.submit("Please hurry.", "s")
    await team.sweep()
    assert QUESTION in get_request_text(agent)


@pytest.mark.parametrize("history_filter", [history.none, mask_digits], ids=["hidden", "masked"])
async def test_a_window_does_not_restore_what_a_handoffs_filter_took(make_conversation, history_filter):
    partner = make_agent("Partner", *LOOKUPS, "42.", tools=[lookup], history=history.last(1))
    desk = make_agent("Desk", call_transfer("Partner"), handoffs=[handoff(partner, history=history_filter)])
    await make_conversation(desk).run(QUESTION)
    assert not any(QUESTION in dump_messages(request) for request in partner.model.requests)


@pytest.mark.parametrize(
    "window",
    [mask_digits, lambda items: mask_digits(items)[-2:], lambda items: mask_digits(items[-2:])],
    ids=["mask", "mask_then_cut", "cut_then_mask"],
)
async def test_a_window_that_masks_the_question_never_shows_it_unmasked(make_team_conversation, window):
    agent = make_agent("Support", *LOOKUPS, "42.", tools=[lookup], history=window)
    await make_team_conversation(agent).run(QUESTION)
    assert not any(QUESTION in dump_messages(request) for request in agent.model.requests)


async def test_a_brief_stops_instructing_once_its_turn_has_ended(make_conversation):
    billing = make_agent("Billing", *["Noted."] * 4, history=history.last(1))
    triage = make_agent("Triage", call_transfer("Billing", reason="A double charge."), handoffs=[billing])
    conversation = make_conversation(triage)
    for text in ("I was charged twice.", "Thanks.", "One more thing.", QUESTION):
        await conversation.run(text)
    assert get_last_paragraph(get_request(billing, 0)) not in join_contents(get_request(billing))
    assert get_last_paragraph(get_request(billing)) == QUESTION


async def test_only_a_workers_current_task_instructs_it(make_conversation):
    worker = make_agent("Worker", "41.", "42.", history=history.last(5))
    steps = [call_transfer("Worker", reason="First."), "41.", call_transfer("Worker", reason="Second."), "42."]
    conversation = make_conversation(make_agent("Lead", *steps, tools=[worker]))
    await conversation.run("One.")
    await conversation.run("Two.")
    assert join_contents(get_request(worker)).count(get_last_paragraph(get_request(worker, 0))) == 1


async def test_a_default_summary_window_summarises_a_few_times_in_100_turns():
    summary_model = CheckedModel(*["A summary."] * 100)
    team = Team([Agent("Chat", model=FunctionModel(lambda request: "Noted."), history=history.summary(summary_model))])
    for index in range(100):
        await team.run(f"Message {index}.", "s")
    assert 1 <= len(summary_model.requests) <= 10


async def test_a_default_summary_on_a_handoff_summarises_at_once(make_team_conversation):
    billing = make_agent("Billing", "Paid.")
    transfer = handoff(billing, history=history.summary(CheckedModel("A summary.")))
    conversation = make_team_conversation(
        make_agent("Triage", "A.", "B.", call_transfer("Billing"), handoffs=[transfer])
    )
    for text in ("The first message.", "The second.", "The third."):
        await conversation.run(text)
    assert "A summary." in get_request_text(billing)
    assert "The first message." not in get_request_text(billing)
