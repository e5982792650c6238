"""A model that repeats a call does not repeat its effect."""

import itertools
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator, BaseModel

from gravity import (
    Agent,
    Answer,
    Approve,
    Ask,
    Context,
    GuardError,
    MemoryStore,
    ModelError,
    OutcomeUnknownError,
    StoreError,
    Team,
    handoff,
    tool,
)
from gravity.testing import FunctionModel, call
from tests.helpers import (
    CrashOnEventStore,
    call_transfer,
    gated_pay,
    get_pending_id,
    get_tool_results,
    lookup,
    make_agent,
    reject_forbidden,
)

PAY = call("pay", amount=10)
EQUIVALENT_CALLS = [
    call("pay", '{"amount": 10.0}'),
    call("pay", amount="10"),
    call("pay", amount=10, currency="EUR"),
    call("pay", currency="EUR", amount=10),
]


class Bank:
    """Records the idempotency key of each payment. The outcome of the first `unknown_count` is unknown."""

    def __init__(self, unknown_count=1):
        self.keys = []
        self.unknown_count = unknown_count

    async def pay(self, ctx: Context, amount: float, currency: str = "EUR") -> str:
        self.keys.append(ctx.idempotency_key)
        if len(self.keys) <= self.unknown_count:
            raise OutcomeUnknownError("The connection dropped.")
        return "Paid."


def make_insistent_agent(tools, *replies):
    """An agent whose model cycles through `replies` for ever."""
    steps = itertools.cycle(replies)
    return Agent("Billing", model=FunctionModel(lambda request: next(steps)), tools=tools)


async def test_a_call_that_timed_out_runs_once_however_the_model_insists():
    attempts = []

    @tool(timeout=0.001)
    async def pay(amount: int) -> None:
        attempts.append(amount)
        await anyio.sleep_forever()

    with pytest.raises(ModelError):
        await make_insistent_agent([pay], PAY).run("Pay.")
    assert attempts == [10]


@pytest.mark.parametrize("repeat", [PAY, *EQUIVALENT_CALLS], ids=lambda repeat: repeat.arguments)
async def test_an_unknown_call_runs_again_only_after_the_next_message_and_with_its_key(repeat):
    bank = Bank()
    agent = make_agent("Billing", PAY, repeat, "I cannot tell.", repeat, "Paid.", tools=[bank.pay])
    result = await agent.run("Pay.")
    assert len(bank.keys) == 1
    assert "unknown" in get_tool_results(agent)[1].lower()
    await agent.run("It did not arrive. Try again.", result.session)
    assert bank.keys == [bank.keys[0]] * 2


async def test_a_call_with_other_arguments_runs_after_an_unknown_one():
    bank = Bank()
    await make_agent("Billing", PAY, call("pay", amount=10, currency="USD"), "Paid.", tools=[bank.pay]).run("Pay.")
    assert len(set(bank.keys)) == 2


@pytest.mark.parametrize("repeat", [PAY, *EQUIVALENT_CALLS], ids=lambda repeat: repeat.arguments)
async def test_an_idempotent_tool_runs_again_at_once_with_its_key(repeat):
    bank = Bank()
    await make_agent("Billing", PAY, repeat, "Paid.", tools=[tool(bank.pay, idempotent=True)]).run("Pay.")
    assert bank.keys == [bank.keys[0]] * 2


async def test_a_gated_tool_runs_again_after_a_new_approval_with_its_key():
    bank = Bank()
    agent = make_agent("Billing", PAY, EQUIVALENT_CALLS[0], "Paid.", tools=[tool(bank.pay, needs_approval=True)])
    result = await agent.run("Pay.")
    result = await agent.resume(result.session, {get_pending_id(result): Approve()})
    assert "may have taken effect" in result.pending[0].message
    await agent.resume(result.session, {get_pending_id(result): Approve()})
    assert bank.keys == [bank.keys[0]] * 2


async def test_a_repeat_that_its_approval_function_lets_through_does_not_run():
    bank = Bank()
    pay = tool(bank.pay, needs_approval=lambda ctx, args: args["amount"] > 100)
    await make_agent("Billing", PAY, PAY, "I cannot tell.", tools=[pay]).run("Pay.")
    assert len(bank.keys) == 1


async def test_a_call_that_a_crash_interrupted_is_not_repeated_by_the_next_worker():
    bank = Bank(unknown_count=0)
    store = MemoryStore()
    with pytest.raises(StoreError):
        crashing_store = CrashOnEventStore(store, "tool_finished")
        await make_agent("Billing", PAY, tools=[bank.pay], store=crashing_store).run("Pay.", "s")
    await make_agent("Billing", PAY, "I cannot tell.", tools=[bank.pay], store=store).resume("s")
    assert len(bank.keys) == 1


async def test_an_interrupted_handoff_callback_is_not_repeated_by_the_next_worker():
    tickets = []
    store = MemoryStore()

    def make_team(store, *steps):
        transfer = handoff(make_agent("Support", "Hello."), on_handoff=lambda: tickets.append("ticket"))
        return Team([make_agent("Triage", *steps, handoffs=[transfer])], store=store)

    with pytest.raises(StoreError):
        await make_team(CrashOnEventStore(store, "handoff_started"), call_transfer("Support")).run("Help.", "s")
    await make_team(store, call_transfer("Support"), "I cannot tell.").resume("s")
    assert tickets == ["ticket"]


async def test_an_unknown_call_is_not_repeated_by_another_agent():
    bank = Bank()
    senior = make_agent("Senior", PAY, "I cannot tell.", tools=[bank.pay])
    await Team([make_agent("Junior", PAY, call_transfer("Senior"), tools=[bank.pay], handoffs=[senior])]).run("Pay.")
    assert len(bank.keys) == 1


async def test_an_unknown_call_is_not_repeated_after_a_pause():
    def ask_name() -> Ask:
        return Ask("Your name?")

    bank = Bank()
    agent = make_agent("Billing", PAY, call("ask_name"), PAY, "I cannot tell.", tools=[bank.pay, ask_name])
    result = await agent.run("Pay.")
    await agent.resume(result.session, {get_pending_id(result): Answer("Ada")})
    assert len(bank.keys) == 1


async def test_a_refused_message_does_not_allow_the_repeat():
    bank = Bank()
    steps = [PAY, ModelError("Unavailable."), PAY, "I cannot tell."]
    team = Team([make_agent("Billing", *steps, tools=[bank.pay], guards=[reject_forbidden])])
    with pytest.raises(ModelError):
        await team.run("Pay.", "s")
    with pytest.raises(GuardError):
        await team.run("Something forbidden.", "s")
    await team.resume("s")
    assert len(bank.keys) == 1


async def test_each_of_two_identical_unknown_calls_keeps_its_own_key():
    bank = Bank(unknown_count=2)
    agent = make_agent("Billing", [PAY, PAY], "I cannot tell.", [PAY, PAY], "Paid.", tools=[bank.pay])
    await agent.run("Try again.", (await agent.run("Pay twice.")).session)
    assert len(set(bank.keys[:2])) == 2
    assert sorted(bank.keys[2:]) == sorted(bank.keys[:2])


async def test_a_key_is_not_used_again_once_its_call_has_succeeded():
    bank = Bank()
    agent = make_agent("Billing", PAY, "I cannot tell.", EQUIVALENT_CALLS[0], "Paid.", PAY, "Paid.", tools=[bank.pay])
    session = (await agent.run("Pay.")).session
    await agent.run("Try again.", session)
    await agent.run("Pay the next invoice too.", session)
    assert bank.keys[0] == bank.keys[1] != bank.keys[2]


async def test_the_identity_of_a_nested_argument_includes_its_defaults():
    class Order(BaseModel):
        quantity: int = 1

    keys = []

    async def order(ctx: Context, item: Order) -> None:
        keys.append(ctx.idempotency_key)
        raise OutcomeUnknownError("The connection dropped.")

    steps = [call("order", item={}), "I cannot tell.", call("order", item={"quantity": 1}), "I cannot tell."]
    agent = make_agent("Shop", *steps, tools=[order])
    await agent.run("Try again.", (await agent.run("Order.")).session)
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize("repeat", EQUIVALENT_CALLS, ids=lambda repeat: repeat.arguments)
async def test_an_equivalent_call_joins_the_open_request(repeat):
    agent = make_agent("Billing", PAY, repeat, tools=[tool(Bank().pay, needs_approval=True)])
    first = await agent.run("Pay.")
    assert (await agent.run("Well?", first.session, on_pending="keep")).pending == first.pending


@pytest.mark.parametrize("replies", [[PAY], [PAY, *EQUIVALENT_CALLS]], ids=["identical", "equivalent"])
async def test_the_sixth_call_in_a_row_with_one_result_is_a_mistake(replies):
    bank = Bank(unknown_count=0)
    with pytest.raises(ModelError):
        await make_insistent_agent([bank.pay], *replies).run("Pay.")
    assert len(bank.keys) == 5


async def test_a_model_can_answer_after_its_sixth_call_was_sent_back():
    bank = Bank(unknown_count=0)
    agent = make_agent("Billing", *[PAY] * 6, "Paid.", tools=[bank.pay])
    assert (await agent.run("Pay.")).output == "Paid."
    assert get_tool_results(agent).count("Paid.") == len(bank.keys) == 5


async def test_an_idempotent_tool_may_be_polled():
    bank = Bank(unknown_count=0)
    await make_agent("Billing", *[PAY] * 10, "Paid.", tools=[tool(bank.pay, idempotent=True)]).run("Pay.")
    assert len(bank.keys) == 10


async def test_a_call_whose_result_changes_may_be_repeated():
    pages = itertools.count()

    async def read_page() -> int:
        return next(pages) // 4

    await make_agent("Reader", *[call("read_page")] * 12, "Read.", tools=[read_page]).run("Read.")
    assert next(pages) == 12


async def test_another_call_or_another_message_restarts_the_count():
    bank = Bank(unknown_count=0)
    steps = [*[PAY] * 5, call("pay", amount=1), *[PAY] * 5, "Paid.", *[PAY] * 5, "Paid."]
    agent = make_agent("Billing", *steps, tools=[bank.pay])
    await agent.run("Again.", (await agent.run("Pay.")).session)
    assert len(bank.keys) == 16


async def test_a_tool_choice_is_not_forced_again_after_an_error():
    rate_limit = ModelError("Too many requests.", status=429, retryable=True)
    agent = make_agent("Support", call("lookup", key="a"), rate_limit, "Found.", tools=[lookup])
    team = Team([agent])
    with pytest.raises(ModelError):
        await team.run("Find a.", "s")
    await team.resume("s")
    assert [request.is_first_call for request in agent.model.requests] == [True, False, False]


async def test_a_tool_choice_is_not_forced_again_after_an_approval():
    agent = make_agent("Billing", PAY, "Paid.", tools=[gated_pay])
    team = Team([agent])
    await team.resolve(get_pending_id(await team.run("Pay.")), Approve())
    assert [request.is_first_call for request in agent.model.requests] == [True, False]


@pytest.mark.parametrize("is_unknown", [False, True])
async def test_arguments_are_validated_a_bounded_number_of_times_for_each_call(is_unknown):
    validated = []

    def record_key(key):
        validated.append(key)
        return key

    async def send(key: Annotated[int, AfterValidator(record_key)]) -> str:
        if is_unknown:
            raise OutcomeUnknownError("No response.")
        return "Sent."

    replies = [[call("send", key=key) for key in keys] for keys in itertools.batched(range(600), 100, strict=True)]
    await make_agent("Mailer", *replies, "Done.", tools=[send]).run("Send.")
    assert len(validated) <= 10 * 600
