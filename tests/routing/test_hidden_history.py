"""What a filter hid stays hidden: it returns neither with a call's outcome nor in a handoff's arguments."""

from dataclasses import replace

import pytest

from gravity import Agent, Answer, Approve, Ask, Deny, handoff, history, tool
from gravity.testing import FunctionModel, call
from tests.helpers import call_transfer, dump_messages, get_pending_id, make_agent

CARD = "4242-4242"
IMAGE_URL = "data:image/png;base64,UkVDRUlQVA=="
SECRETS = (CARD, "receipt-77", IMAGE_URL)


@tool(needs_approval=True, expires_in=60)
async def refund(card: str) -> list[str]:
    return ["receipt-77", IMAGE_URL]


async def ask_code(card: str) -> Ask:
    return Ask("What is the code?")


def mask_arguments(items):
    return [replace(item, calls=tuple(replace(each, arguments="{}") for each in item.calls)) for item in items]


class Scenario:
    """Desk makes a call that waits, and at the next message hands off to Partner through `history_filter`."""

    def __init__(self, conversation_factory, history_filter, *, tool_name="refund", **partner_options):
        self.requests = []
        self.steps = {"Desk": [call(tool_name, card=CARD), call_transfer("Partner")], "Partner": [], "Third": []}
        model = FunctionModel(self.make_reply)
        partner = Agent("Partner", model=model, handoffs=["Desk", Agent("Third", model=model)], **partner_options)
        desk = Agent("Desk", model=model, tools=[refund, ask_code], handoffs=[handoff(partner, history=history_filter)])
        self.conversation = conversation_factory(desk)

    def make_reply(self, request):
        self.requests.append((request.agent, dump_messages(request)))
        return self.steps[request.agent].pop(0) if self.steps[request.agent] else "Noted."

    async def hand_off(self):
        """Return the id of the request that stays open."""
        await self.conversation.run("Refund me.")
        return get_pending_id(await self.conversation.run("Book a flight.", on_pending="keep"))

    async def find_secrets(self, agent):
        """The secrets that `agent` was shown, or would be shown now."""
        view = await self.conversation.team.view(self.conversation.session, agent)
        shown = " ".join([dump_messages(view), *(text for name, text in self.requests if name == agent)])
        return [secret for secret in SECRETS if secret in shown]


@pytest.mark.parametrize("history_filter", [history.none, history.without_tools, history.last(2)])
async def test_an_approved_calls_outcome_goes_only_to_agents_that_may_see_the_call(make_conversation, history_filter):
    scenario = Scenario(make_conversation, history_filter)
    await scenario.conversation.resume({await scenario.hand_off(): Approve()})
    await scenario.conversation.run("Any news?")
    assert await scenario.find_secrets("Partner") == []
    assert await scenario.find_secrets("Desk") == list(SECRETS)


@pytest.mark.parametrize(
    ("tool_name", "answer"),
    [("refund", Deny("See receipt-77.")), ("ask_code", Answer("receipt-77")), ("refund", Approve({"card": CARD}))],
    ids=["denied", "answered", "edited"],
)
async def test_every_other_answer_stays_hidden_too(make_team_conversation, tool_name, answer):
    scenario = Scenario(make_team_conversation, history.none, tool_name=tool_name)
    await scenario.conversation.resume({await scenario.hand_off(): answer})
    assert await scenario.find_secrets("Partner") == []


@pytest.mark.parametrize("outcome", ["expired", "cancelled"])
async def test_a_call_that_gets_no_answer_stays_hidden_too(make_team_conversation, advance_clock, outcome):
    scenario = Scenario(make_team_conversation, history.none)
    await scenario.hand_off()
    advance_clock(61 if outcome == "expired" else 0)
    await scenario.conversation.run("Any news?", on_pending="cancel")
    assert await scenario.find_secrets("Partner") == []


async def test_an_outcome_does_not_restore_arguments_that_a_filter_masked(make_team_conversation):
    scenario = Scenario(make_team_conversation, mask_arguments)
    await scenario.conversation.resume({await scenario.hand_off(): Approve()})
    assert CARD not in await scenario.find_secrets("Partner")


async def test_a_hidden_outcome_is_not_passed_on(make_team_conversation):
    scenario = Scenario(make_team_conversation, history.none)
    await scenario.conversation.resume({await scenario.hand_off(): Approve()})
    scenario.steps["Partner"] = [call_transfer("Third")]
    assert (await scenario.conversation.run("Someone else, please.")).path == ["Partner", "Third"]
    assert await scenario.find_secrets("Third") == []


async def test_an_agent_that_was_not_active_at_the_outcome_does_not_catch_up_on_it(make_team_conversation):
    scenario = Scenario(make_team_conversation, history.none)
    request_id = await scenario.hand_off()
    scenario.steps["Partner"] = [call_transfer("Desk")]
    await scenario.conversation.run("Back to the desk, please.", on_pending="keep")
    await scenario.conversation.resume({request_id: Approve()})
    await scenario.conversation.team.agents["Partner"].run("Any news?", scenario.conversation.session)
    assert await scenario.find_secrets("Partner") == []


async def test_a_hidden_outcome_does_not_reach_the_receivers_window(make_team_conversation):
    summary_model = make_agent("Summary", *["A summary."] * 10).model
    scenario = Scenario(make_team_conversation, history.none, history=history.summary(summary_model, keep=1, over=2))
    await scenario.conversation.resume({await scenario.hand_off(): Approve()})
    for _ in range(3):
        await scenario.conversation.run("Go on.")
    assert summary_model.requests
    assert not any(CARD in dump_messages(request) for request in summary_model.requests)


@pytest.mark.parametrize("history_filter", [None, history.last(10)])
async def test_a_receiver_that_may_see_the_call_gets_its_outcome(make_conversation, history_filter):
    scenario = Scenario(make_conversation, history_filter)
    result = await scenario.conversation.resume({await scenario.hand_off(): Approve()})
    assert result.last_agent.name == "Partner"
    assert await scenario.find_secrets("Partner") == list(SECRETS)
