"""`handoffs=` and `handoff()`."""

import datetime
import enum

import pytest
from pydantic import BaseModel, Field, field_validator

from gravity import (
    END,
    Agent,
    Approve,
    ConfigError,
    Context,
    Deny,
    Handoff,
    ModelError,
    Team,
    UnknownAgentError,
    handoff,
    tool,
)
from gravity.testing import FunctionModel, call
from tests.helpers import (
    call_transfer,
    get_offered_tools,
    get_request_text,
    get_tool_results,
    lookup,
    make_agent,
    raise_error,
)


class Urgency(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Ticket(BaseModel):
    order_id: int = Field(gt=0, alias="orderId")
    urgency: Urgency = Urgency.LOW
    due: datetime.date | None = None


@pytest.mark.parametrize(
    ("step", "target", "payload"),
    [
        (call("transfer_to_billing_agent", reason="invoice"), "Billing Agent", {"reason": "invoice"}),
        (call_transfer("Named"), "Named", None),
        (call_transfer("Fixed"), "Fixed", {"tier": 2}),
        (call("escalate", level=3), "Named", {"level": 3}),
        (call("custom"), "Fixed", None),
    ],
)
async def test_all_declaration_forms_can_be_combined(make_conversation, step, target, payload):
    def escalate(level: int) -> Handoff:
        """Escalate."""
        return Handoff("Named", {"level": level})

    billing = make_agent("Billing Agent", "Billing Agent")
    declared = [billing, "Named", Handoff("Fixed", {"tier": 2}), escalate, handoff("Fixed", name="custom")]
    a = make_agent("A", step, tools=[lookup], handoffs=declared)
    conversation = make_conversation(a, make_agent("Named", "Named"), make_agent("Fixed", "Fixed"))
    result = await conversation.run("hi")
    assert (result.output, result.path, result.last_agent.name) == (target, ["A", target], target)
    assert [event.payload for event in await conversation.get_events("handoff_started")] == [payload]
    names = ["lookup", "transfer_to_billing_agent", "transfer_to_named", "transfer_to_fixed", "escalate", "custom"]
    assert list(get_offered_tools(a)) == names
    assert a.handoffs == declared


async def test_team_discovers_agents_at_any_depth(make_conversation):
    agent = make_agent("N9", "bottom")
    for level in reversed(range(9)):
        agent = make_agent(f"N{level}", call_transfer(agent.name), handoffs=[agent])
    result = await make_conversation(agent).run("hi")
    assert (result.output, result.path) == ("bottom", [f"N{level}" for level in range(10)])


async def test_transfer_tool_uses_target_description():
    b = make_agent("B", description="Handles refunds.")
    c = make_agent("C", description="Handles logins.")
    a = make_agent("A", "ok", handoffs=[b, "C", handoff(b, name="other", description="Mine.")])
    await Team([a, c]).run("hi")
    tools = get_offered_tools(a)
    assert "Handles refunds." in tools["transfer_to_b"]["description"]
    assert "Handles logins." in tools["transfer_to_c"]["description"]
    assert tools["other"]["description"] == "Mine."
    assert list(tools["transfer_to_b"]["parameters"]["properties"]) == ["reason"]
    assert not tools["transfer_to_b"]["parameters"].get("required")


async def test_typed_payload_reaches_callback_as_model_and_target_as_json(make_conversation):
    received = []
    b = make_agent("B", "ok", instructions=lambda ctx: f"order {ctx.payload['order_id']} due {ctx.payload['due']}")
    transfer = handoff(b, payload=Ticket, on_handoff=lambda ctx, ticket: received.append((ctx.agent, ticket)))
    a = make_agent("A", call_transfer("B", orderId=7, urgency="high", due="2030-01-02"), handoffs=[transfer])
    await make_conversation(a).run("hi")
    assert received == [("A", Ticket(orderId=7, urgency=Urgency.HIGH, due=datetime.date(2030, 1, 2)))]
    assert "order 7 due 2030-01-02" in get_request_text(b)
    assert get_offered_tools(a)["transfer_to_b"]["parameters"]["required"] == ["orderId"]


async def test_payload_validator_applies_once(make_conversation):
    class Price(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def from_euros(cls, value):
            return value * 100

    received = []
    transfer = handoff(make_agent("B", "ok"), payload=Price, on_handoff=lambda ctx, price: received.append(price.cents))
    conversation = make_conversation(make_agent("A", call_transfer("B", cents=2), handoffs=[transfer]))
    await conversation.run("hi")
    assert received == [event.payload["cents"] for event in await conversation.get_events("handoff_started")] == [200]


@pytest.mark.parametrize("arguments", ['{"orderId": 0}', "{}", '{"orderId": 7', "null", "[7]", ""])
async def test_invalid_payload_is_returned_to_model(make_conversation, arguments):
    received = []
    transfer = handoff(
        make_agent("B", "ok"), payload=Ticket, on_handoff=lambda ctx, ticket: received.append(ticket.order_id)
    )
    a = make_agent("A", call("transfer_to_b", arguments), call_transfer("B", orderId=5), handoffs=[transfer])
    assert (await make_conversation(a).run("hi")).path == ["A", "B"]
    assert received == [5]
    assert len(get_tool_results(a)) == 1


async def test_empty_argument_string_is_accepted(make_conversation):
    assert (
        await make_conversation(make_agent("A", call("transfer_to_b", ""), handoffs=[make_agent("B", "ok")])).run("hi")
    ).output == "ok"


async def test_callbacks_of_every_signature(make_conversation):
    received = []

    async def with_payload(ctx, payload):
        received.append(payload)
        ctx.update(hops=3)

    d = make_agent("D", "ok")
    c = make_agent("C", call_transfer("D", reason="why"), handoffs=[handoff(d, on_handoff=with_payload)])
    b = make_agent("B", call_transfer("C"), handoffs=[handoff(c, on_handoff=lambda ctx: received.append(ctx.deps))])
    conversation = make_conversation(
        make_agent("A", call_transfer("B"), handoffs=[handoff(b, on_handoff=lambda: received.append("bare"))])
    )
    await conversation.run("hi", deps="deps")
    assert received == ["bare", "deps", {"reason": "why"}]
    assert await conversation.session.state() == {"hops": 3}


async def test_only_first_of_two_handoffs_has_effects(make_conversation):
    received = []
    b = make_agent("B", "from b")
    c = make_agent("Sales", "from c")
    handoffs = [
        handoff(Handoff(b, update={"b": 1}), on_handoff=lambda: received.append("B")),
        handoff(Handoff(c, update={"c": 1}), on_handoff=lambda: received.append("Sales")),
    ]
    conversation = make_conversation(make_agent("A", [call_transfer("B"), call_transfer("Sales")], handoffs=handoffs))
    assert (await conversation.run("hi")).output == "from b"
    assert (received, await conversation.session.state()) == (["B"], {"b": 1})
    assert [event.target for event in await conversation.get_events("handoff_rejected")] == ["Sales"]
    assert "Sales" in get_request_text(b)


async def test_when_is_evaluated_before_each_model_call(make_conversation):
    def verify(ctx: Context) -> str:
        """Verify."""
        ctx.update(verified=True)
        return "yes"

    transfer = handoff(make_agent("B", "ok"), when=lambda ctx: ctx.state.get("verified"))
    a = make_agent(
        "A",
        call_transfer("B"),
        call("verify"),
        call_transfer("B"),
        tools=[verify],
        handoffs=[transfer, handoff(END, when=False)],
    )
    conversation = make_conversation(a)
    assert (await conversation.run("hi")).path == ["A", "B"]
    assert [list(get_offered_tools(a, index)) for index in range(3)] == [
        ["verify"],
        ["verify"],
        ["verify", "transfer_to_b"],
    ]
    assert len(await conversation.get_events("handoff_started")) == 1


async def test_handoff_function_may_return_none(make_conversation):
    @handoff(name="maybe")
    async def decide(amount: int) -> Handoff | None:
        """Pass large amounts on."""
        return Handoff("B") if amount > 100 else None

    a = make_agent("A", call("maybe", amount=1), "small", call("maybe", amount=500), handoffs=[decide])
    b = make_agent("B", "large")
    conversation = make_conversation(a, b)
    assert (await conversation.run("one")).output == "small"
    assert "no transfer" in get_tool_results(a)[0].lower()
    assert (await conversation.run("two")).path == ["A", "B"]
    assert "maybe" not in get_request_text(b)


@pytest.mark.parametrize("approved", [True, False])
async def test_sender_stays_active_while_handoff_awaits_approval(make_conversation, approved):
    received = []
    transfer = handoff(
        make_agent("B", "b"),
        payload=Ticket,
        needs_approval=True,
        on_handoff=lambda ctx, ticket: received.append(ticket.order_id),
    )
    conversation = make_conversation(make_agent("A", call_transfer("B", orderId=1), "a", handoffs=[transfer]))
    waiting = await conversation.run("hi")
    assert (waiting.status, waiting.last_agent.name, received) == ("waiting", "A", [])
    result = await conversation.resume({waiting.pending[0].id: Approve({"orderId": 2}) if approved else Deny("no")})
    assert (result.output, received) == (("b", [2]) if approved else ("a", []))


async def test_first_handoff_wins_even_if_it_needs_approval(make_conversation):
    b = make_agent("B", "b")
    c = make_agent("C", "c")
    conversation = make_conversation(
        make_agent("A", [call_transfer("B"), call_transfer("C")], handoffs=[handoff(b, needs_approval=True), c])
    )
    waiting = await conversation.run("hi")
    assert (await conversation.resume({waiting.pending[0].id: Approve()})).path == ["A", "B"]


@pytest.mark.parametrize("option", ["on_handoff", "history", "needs_approval"])
async def test_hook_exception_leaves_sender_active(make_conversation, option):
    b = make_agent("B")
    a = make_agent(
        "A",
        call_transfer("B"),
        "still me",
        "again",
        handoffs=[handoff(Handoff(b, update={"x": 1}), **{option: raise_error})],
    )
    conversation = make_conversation(a)
    assert (await conversation.run("hi")).path == ["A"]
    assert (await conversation.run("more")).output == "again"
    assert await conversation.session.state() == {}
    assert "s3cret" not in get_request_text(a) + repr([vars(event) for event in await conversation.session.events()])


async def test_when_exception_leaves_session_resumable(make_conversation):
    a = make_agent("A", call_transfer("B"), handoffs=[handoff(make_agent("B", "ok"), when=lambda ctx: ctx.deps["vip"])])
    conversation = make_conversation(a)
    with pytest.raises(KeyError):
        await conversation.run("hi", deps={})
    assert (await conversation.resume(deps={"vip": True})).path == ["A", "B"]


async def test_must_hand_off_rejects_text_reply(make_conversation):
    b = make_agent("B", "ok")
    a = make_agent("A", "I'll pass you to billing", call_transfer("B"), handoffs=[b], must_hand_off=True)
    conversation = make_conversation(a)
    assert (await conversation.run("hi")).path == ["A", "B"]
    assert "transfer_to_b" in get_request_text(a)
    assert "pass you" not in get_request_text(b) + str(await conversation.session.messages())


async def test_must_hand_off_raises_after_bounded_retries(make_conversation):
    requests = []
    model = FunctionModel(lambda request: requests.append(1) or "no")
    with pytest.raises(ModelError, match="must_hand_off"):
        await make_conversation(Agent("A", model=model, handoffs=[make_agent("B")], must_hand_off=True)).run("hi")
    assert 1 < len(requests) < 10


async def test_any_agent_name_gets_stable_tool_name():
    names = ["客服", "账单", "Équipe Réseau", "Поддержка", "x" * 90, "x" * 89 + "y", "🙂", "Sales 客服", "Sales 账单"]
    targets = [make_agent(name, name) for name in names]
    tools = [handoff(name).name for name in names]
    for index, name in enumerate(names):
        a = make_agent("A", call(tools[index]), handoffs=targets)
        assert (await Team([a]).run("hi")).output == name
        assert list(get_offered_tools(a)) == tools


def test_conflicting_names_fail_at_construction():
    with pytest.raises(ConfigError, match=r"Sales EU.*sales-eu"):
        make_agent("A", handoffs=["Sales EU", "sales-eu"])
    with pytest.raises(ConfigError, match="transfer_to_b"):
        make_agent("A", tools=[tool(lookup, name="transfer_to_b")], handoffs=["B"])
    with pytest.raises(ConfigError, match="'B'"):
        Team([make_agent("A", handoffs=[make_agent("B")]), make_agent("B")])


@pytest.mark.parametrize(
    "declared",
    [{"handoffs": ["Biling"]}, {"handoffs": [Handoff("Biling")]}, {"then": "Biling"}, {"tools": [handoff("Biling")]}],
)
def test_missing_target_fails_at_construction(declared):
    with pytest.raises(UnknownAgentError, match="'Billing'"):
        Team([make_agent("A", **declared), make_agent("Billing"), make_agent("Support")])


async def test_missing_target_at_run_time_suggests_closest_name(make_team_conversation):
    def hand_off() -> Handoff:
        """Hand off."""
        return Handoff("Biling")

    conversation = make_team_conversation(
        make_agent("A", *[call("hand_off")] * 4, "still me", handoffs=[hand_off]),
        make_agent("Billing"),
        make_agent("Support"),
    )
    with pytest.raises(UnknownAgentError, match="'Billing'"):
        await conversation.run("hi")
    assert (await conversation.run("hello?")).path == ["A"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_agent("A", handoffs="B"),
        lambda: make_agent("A", handoffs=[None]),
        lambda: make_agent("A", handoffs=[7]),
        lambda: make_agent("A", must_hand_off=True),
        lambda: handoff("B", payload={"a": 1}),
        lambda: handoff("B", on_handoff=lambda a, b, c: None),
        lambda: handoff("B", name="not legal"),
        lambda: handoff("B", history=3),
        lambda: handoff(END, returns=True),
        lambda: Handoff(None),
        lambda: Handoff("B", object()),
    ],
)
def test_invalid_declaration_is_config_error(build):
    with pytest.raises(ConfigError):
        build()


async def test_handoff_tool_returning_none_does_not_transfer():
    @tool(timeout=5)
    def escalate() -> Handoff | None:
        """Escalate."""

    agent = make_agent("A", call("escalate"), "ok", handoffs=[escalate])
    await agent.run("Go")
    assert "No transfer" in get_tool_results(agent)[0]
