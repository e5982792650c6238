"""A user's program for the type checkers. Each ignored error must be reported, or the check fails."""

from collections.abc import Coroutine
from decimal import Decimal
from typing import Any, assert_type

from gravity import Agent, Ask, Context, Handoff, Tool, handoff, tool


class Bank:
    balance = 0

    @tool(needs_approval=True)
    def withdraw(self, amount: int) -> bool:
        return amount <= self.balance


@tool
def get_balance(ctx: Context[Bank], currency: str = "EUR") -> int:
    return ctx.deps.balance


@tool(timeout=5)
async def ask_amount() -> Ask[Decimal]:
    return Ask("How much?", schema=Decimal)


@handoff
def to_billing(topic: str) -> Handoff | None:
    return Handoff("Billing", topic)


@handoff(returns=True)
def to_support(priority: int) -> Handoff:
    return Handoff("Support", priority)


def ask_anything() -> Ask:
    return Ask("What?", schema={"type": "string"})


async def use_tools() -> None:
    ctx = Context(deps=Bank())
    assert_type(ctx.deps, Bank)
    assert_type(get_balance(ctx), int)
    assert_type(Bank().withdraw(5), bool)
    assert_type(to_billing("fees"), Handoff | None)
    assert_type(to_support(priority=1), Handoff)
    assert_type(Ask("How many?", schema=list[int]), Ask[list[int]])
    pending: Coroutine[Any, Any, Ask[Decimal]] = ask_amount()
    await pending
    get_balance(ctx, currency=1)  # type: ignore[arg-type]
    Bank().withdraw("5")  # type: ignore[arg-type]
    to_support("high")  # type: ignore[arg-type]


tools: list[Tool] = [get_balance, ask_amount, Bank().withdraw, tool(ask_anything)]
agent = Agent("Teller", tools=tools, handoffs=[to_billing, to_support, handoff("Sales")])
