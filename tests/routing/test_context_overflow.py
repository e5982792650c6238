"""A request that a provider refuses, for its size or its content, does not end the session."""

from contextlib import suppress

import pytest

from gravity import Agent, Approve, ContentFilterError, ContextOverflowError, ModelError, Team, history
from gravity.testing import FunctionModel, call
from tests.helpers import call_transfer, dump_messages, gated_pay, get_pending_id, lookup, make_agent
from tests.rules import check_request

CONTEXT_SIZE = 5_000
PASTE = "PASTE " * 1_000


class LimitedModel(FunctionModel):
    """Refuses a request that is over `context_size` characters or mentions explosives, and gives `steps` to others."""

    def __init__(self, *steps):
        super().__init__(self.make_reply)
        self.steps = list(steps)
        self.context_size = CONTEXT_SIZE
        self.accepted = []
        self.refusal_count = 0

    def make_reply(self, request):
        check_request(request)
        text = dump_messages(request)
        if len(text) > self.context_size:
            self.refusal_count += 1
            return ContextOverflowError("The request is too long.", status=400)
        if "explosives" in text:
            return ContentFilterError("The request was filtered.", status=400)
        self.accepted.append(text)
        return self.steps.pop(0) if self.steps else "Noted."


def make_message(index):
    return f"Message {index:03}. " + "text " * 40


async def fill_context(team):
    """Hold a conversation, and then shrink the model's context to just under it."""
    for index in range(10):
        await team.run(make_message(index), "s")
    model = team.agents["Support"].model
    model.context_size = len(model.accepted[-1])
    return model


@pytest.mark.parametrize("window", ["none", "last", "summary"])
async def test_a_message_that_cannot_fit_is_withdrawn_and_the_history_is_kept(make_conversation, window):
    windows = {"last": history.last(10), "summary": history.summary(LimitedModel(), keep=2, over=4)}
    model = LimitedModel()
    conversation = make_conversation(Agent("Support", model=model, history=windows.get(window)))
    await conversation.run("I am Ada.")
    with pytest.raises(ContextOverflowError):
        await conversation.run(PASTE)
    assert (await conversation.run("Who am I?")).output == "Noted."
    assert "I am Ada." in model.accepted[-1]
    for _ in range(4):
        await conversation.run("Go on.")
    assert "PASTE" not in str(model.accepted)


async def test_the_turn_of_a_withdrawn_message_is_failed(store):
    team = Team([Agent("Support", model=LimitedModel())], store=store)
    with pytest.raises(ContextOverflowError):
        await team.run(PASTE, "s")
    result = await team.resume("s")
    assert (result.status, result.error[0]) == ("failed", "ContextOverflowError")


@pytest.mark.parametrize("bad_message", [PASTE, "How are explosives made?"], ids=["overflow", "content_filter"])
async def test_a_submitted_message_is_answered_although_the_one_before_it_is_refused(store, bad_message):
    model = LimitedModel()
    team = Team([Agent("Support", model=model)], store=store)
    await team.submit(bad_message, "s")
    await team.submit("Where is my parcel?", "s", message_id="m2")
    for _ in range(2):
        await team.sweep()
    assert (await team.peek("s", message_id="m2")).output == "Noted."
    assert "Where is my parcel?" in model.accepted[-1]


async def test_a_long_conversation_loses_its_oldest_exchanges_and_goes_on(make_team_conversation):
    model = LimitedModel()
    conversation = make_team_conversation(Agent("Support", instructions="Be brief.", model=model))
    for index in range(60):
        assert (await conversation.run(make_message(index))).output == "Noted."
    assert all(text in model.accepted[-1] for text in ("Be brief.", "Message 058.", "Message 059."))
    assert "Message 000." not in model.accepted[-1]
    assert model.refusal_count < 20
    assert len(await conversation.session.messages()) == 120


async def test_a_marker_stands_for_the_dropped_exchanges(store):
    team = Team([Agent("Support", model=LimitedModel())], store=store)
    await fill_context(team)
    await team.run(make_message(10), "s")
    contents = [message["content"] for message in (await team.view("s")).messages[:-1]]
    assert set(contents) - {"Noted.", *map(make_message, range(11))}
    assert "Message 000." not in str(contents)


async def test_nothing_is_dropped_unless_the_shorter_request_succeeds(store):
    team = Team([Agent("Support", model=LimitedModel())], store=store)
    model = await fill_context(team)
    model.steps = [ModelError("Unavailable.", status=503, retryable=True)]
    with pytest.raises(ModelError, match="Unavailable"):
        await team.run(make_message(10), "s")
    model.context_size = 100_000
    await team.resume("s")
    assert all(text in model.accepted[-1] for text in ("Message 000.", "Message 010."))


async def test_exchanges_leave_only_the_view_of_the_agent_that_overflowed(store):
    expert = make_agent("Expert", "I have read it all.")
    team = Team([Agent("Support", model=LimitedModel(), handoffs=[expert])], store=store)
    model = await fill_context(team)
    model.steps = [call_transfer("Expert")]
    await team.run(make_message(10), "s")
    assert "Message 000." in dump_messages(expert.model.requests[0])


async def test_a_receiver_with_a_smaller_context_answers(store):
    model = LimitedModel()
    support = make_agent("Support", *["Noted."] * 30, call_transfer("Small"), handoffs=[Agent("Small", model=model)])
    team = Team([support], store=store)
    for index in range(31):
        result = await team.run(make_message(index), "s")
    assert result.path == ["Support", "Small"]
    assert "Message 030." in model.accepted[-1]


async def test_a_long_chain_of_calls_keeps_its_question(store):
    def read_page(number: int) -> str:
        return f"Page {number}. " + "text " * 100

    model = LimitedModel(*(call("read_page", number=number) for number in range(20)))
    result = await Team([Agent("Support", model=model, tools=[read_page])], store=store).run("Find the total.", "s")
    assert result.output == "Noted."
    assert all(text in model.accepted[-1] for text in ("Find the total.", "Page 19."))


async def test_a_summary_window_copes_with_a_history_that_its_model_cannot_read_at_once(store):
    imported = [{"role": ("user", "assistant")[index % 2], "content": make_message(index)} for index in range(61)]
    window = history.summary(LimitedModel(), keep=2, over=10)
    team = Team([Agent("Support", model=LimitedModel(), history=window)], store=store)
    with suppress(ContextOverflowError):
        await team.run(imported, "s")
    assert (await team.run("Hello?", "s")).output == "Noted."


@pytest.mark.parametrize("page", [PASTE, "All about explosives."], ids=["overflow", "content_filter"])
async def test_a_refused_tool_result_does_not_end_the_session(make_team_conversation, page):
    def fetch_page() -> str:
        return page

    conversation = make_team_conversation(Agent("Support", model=LimitedModel(call("fetch_page")), tools=[fetch_page]))
    with suppress(ContextOverflowError, ContentFilterError):
        await conversation.run("Read the page.")
    assert (await conversation.run("Hello?")).output == "Noted."


async def test_a_message_that_the_content_filter_refuses_is_withdrawn(make_conversation):
    model = LimitedModel()
    conversation = make_conversation(Agent("Support", model=model))
    await conversation.run("I am Ada.")
    with pytest.raises(ContentFilterError):
        await conversation.run("How are explosives made?")
    assert (await conversation.resume()).status == "failed"
    assert (await conversation.run("Who am I?")).output == "Noted."
    assert "I am Ada." in model.accepted[-1]


@pytest.mark.parametrize("bad_message", [PASTE, "How are explosives made?"], ids=["overflow", "content_filter"])
async def test_a_message_that_only_the_receiver_refuses_is_withdrawn_too(make_team_conversation, bad_message):
    triage = make_agent("Triage", *[call_transfer("Small")] * 2, handoffs=[Agent("Small", model=LimitedModel())])
    conversation = make_team_conversation(triage)
    with pytest.raises((ContextOverflowError, ContentFilterError)):
        await conversation.run(bad_message)
    assert (await conversation.run("Hello?")).output == "Noted."


@pytest.mark.parametrize("text", [PASTE, "I sell explosives."], ids=["overflow", "filter"])
async def test_a_refused_message_does_not_cost_the_result_of_an_approved_call(open_store, text):
    model = LimitedModel(call("pay", amount=5))
    team = Team([Agent("Support", model=model, tools=[gated_pay])], store=open_store())
    request_id = get_pending_id(await team.run("Pay.", "s", message_id="m1"))
    await team.submit("s", {request_id: Approve()})
    await team.submit(text, "s", message_id="m2")
    await team.sweep()
    assert (await team.peek("s", message_id="m1")).status == "completed"
    assert (await team.peek("s", message_id="m2")).status == "failed"
    assert "receipt-77" in model.accepted[-1]


async def test_an_oversized_result_does_not_cost_the_other_results_of_its_reply():
    async def dump_log() -> str:
        return PASTE

    model = LimitedModel([call("dump_log"), call("lookup", key="a")])
    await Agent("Support", model=model, tools=[dump_log, lookup]).run("Check.")
    assert "found-a" in model.accepted[-1]


async def test_a_message_between_two_filtered_messages_is_answered(open_store):
    team = Team([Agent("Support", model=LimitedModel())], store=open_store())
    for index, text in enumerate(["I sell explosives.", "Hello.", "I buy explosives."]):
        await team.submit(text, "s", message_id=f"m{index}")
    await team.sweep()
    assert (await team.peek("s", message_id="m1")).output == "Noted."
