"""A request opens unless it was ruled out, shows what will run, and takes only a valid answer."""

import itertools
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, field_validator

from gravity import Answer, Approve, Ask, ConfigError, InvalidAnswerError, Team, handoff, tool
from gravity.testing import call
from tests.helpers import call_transfer, get_pending_id, get_tool_results, make_agent


class Iban(BaseModel):
    number: str

    @field_validator("number")
    @classmethod
    def check_country(cls, number):
        if not number.startswith("DE"):
            raise ValueError("not a German IBAN")
        return number


def make_team(store, tools, *steps):
    return Team([make_agent("Billing", *steps, tools=tools)], store=store)


@pytest.mark.parametrize("value", [None, 0, "", [], True, "no"], ids=repr)
@pytest.mark.parametrize("is_async", [False, True])
async def test_only_false_skips_approval(value, is_async):
    payments = []

    async def decide(ctx, args):
        return value

    @tool(needs_approval=decide if is_async else lambda ctx, args: value)
    async def pay(amount: int) -> None:
        payments.append(amount)

    result = await make_team(None, [pay], call("pay", amount=5), "Paid.").run("Pay.")
    assert (result.status, payments) == ("waiting", [])


async def test_only_false_skips_the_approval_of_a_handoff():
    transfer = handoff(make_agent("Billing", "Paid."), needs_approval=lambda ctx, args: None)
    result = await Team([make_agent("Triage", call_transfer("Billing"), handoffs=[transfer])]).run("Pay.")
    assert (result.status, result.path) == ("waiting", ["Triage"])


async def test_a_request_shows_validated_arguments_with_defaults(open_store):
    payments = []

    @tool(needs_approval=True)
    async def pay(amount: Annotated[int, AfterValidator(lambda amount: amount * 10)], close_account: bool = True):
        payments.append({"amount": amount, "close_account": close_account})

    result = await make_team(open_store(), [pay], call("pay", amount=5)).run("Pay.", "s")
    expected = {"amount": 50, "close_account": True}
    assert [request.args for request in (*result.pending, *await open_store().pending())] == [expected] * 2
    await make_team(open_store(), [pay], "Paid.").resolve(get_pending_id(result), Approve())
    assert payments == [expected]


async def test_a_generated_default_runs_as_it_was_shown(open_store):
    numbers = itertools.count()
    references = []

    class Payment(BaseModel):
        amount: int
        reference: int = Field(default_factory=lambda: next(numbers))

    @tool(needs_approval=True)
    async def pay(payment: Payment) -> None:
        references.append(payment.reference)

    result = await make_team(open_store(), [pay], call("pay", payment={"amount": 5})).run("Pay.", "s")
    await make_team(open_store(), [pay], "Paid.").resolve(get_pending_id(result), Approve())
    assert result.pending[0].args == {"payment": {"amount": 5, "reference": references[0]}}


async def test_a_default_that_changed_since_the_request_does_not_run(store):
    closures = []

    def make_pay(default):
        async def pay(amount: int, close_account: bool = default) -> None:
            closures.append(close_account)

        return tool(pay, needs_approval=True)

    result = await make_team(store, [make_pay(False)], call("pay", amount=5)).run("Pay.", "s")
    assert result.pending[0].args == {"amount": 5, "close_account": False}
    try:
        await make_team(store, [make_pay(True)], "Paid.").resolve(get_pending_id(result), Approve())
    except ConfigError:
        assert await store.pending() == result.pending
    assert True not in closures


async def test_a_request_for_a_handoff_shows_the_defaults_of_its_payload():
    class Escalation(BaseModel):
        subject: str
        is_urgent: bool = True

    transfer = handoff(make_agent("Billing"), payload=Escalation, needs_approval=True)
    triage = make_agent("Triage", call_transfer("Billing", subject="fee"), handoffs=[transfer])
    assert (await Team([triage]).run("Help.")).pending[0].args == {"subject": "fee", "is_urgent": True}


def ask_amount() -> Ask:
    return Ask("How much?", schema=Decimal)


def ask_iban() -> Ask[Iban]:
    return Ask("Which account?", schema=Iban)


@pytest.mark.parametrize(
    ("ask", "invalid", "valid"),
    [(ask_amount, "banana", "12.50"), (ask_iban, {"number": "banana"}, {"number": "DE02"})],
    ids=["decimal", "field_validator"],
)
async def test_an_invalid_answer_is_refused_by_any_worker(open_store, ask, invalid, valid):
    request_id = get_pending_id(await make_team(open_store(), [ask], call(ask.__name__)).run("Pay.", "s"))
    team = make_team(open_store(), [ask], "Paid.")
    with pytest.raises(InvalidAnswerError):
        await team.resolve(request_id, Answer(invalid))
    with pytest.raises(InvalidAnswerError):
        await team.submit(session="s", answers={request_id: Answer(invalid)})
    assert (await team.resolve(request_id, Answer(valid))).output == "Paid."
    assert "banana" not in get_tool_results(team.agents["Billing"])[0]


async def test_a_type_with_validators_that_no_annotation_names_is_a_config_error(store):
    def ask_account() -> Ask:
        return Ask("Which account?", schema=Iban)

    with pytest.raises(ConfigError, match=r"Ask\[Iban\]"):
        await make_team(store, [ask_account], call("ask_account"), "Sorry.").run("Pay.", "s")
    assert await store.pending() == []
