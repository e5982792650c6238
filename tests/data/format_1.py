"""The team whose sessions are in format-1.db, and the script that wrote them: `python -m tests.data.format_1`.

Every later release must read that file. Do not write it again once format 1 is released; add a file for the new format.
"""

import asyncio
from pathlib import Path

from gravity import Agent, Ask, Context, SQLiteStore, Team, handoff, tool
from gravity.history import without_tools
from gravity.testing import ScriptedModel, call

PATH = Path(__file__).with_name("format-1.db")
ODD_ID = "nul \0 surrogate \ud800 " + "long " * 100


def shop(store, model, refunds):
    async def lookup(ctx: Context, order: int) -> str:
        ctx.update(order=order)
        return "Internal note: a frequent complainer."

    async def ask_address() -> Ask:
        return Ask("Where to?", schema=str)

    @tool(needs_approval=True)
    async def refund(ctx: Context, amount: int) -> str:
        refunds.append((ctx.state["order"], amount))
        return "Refund sent."

    billing = Agent("Billing", tools=[refund])
    triage = Agent("Triage", tools=[lookup, ask_address], handoffs=[handoff(billing, history=without_tools)])
    return Team([triage], model=model, store=store)


async def write():
    refunding = [call("lookup", order=7), call("transfer_to_billing", reason="broken"), call("refund", amount=30)]
    async with SQLiteStore(PATH) as store:
        team = shop(store, ScriptedModel([*refunding, call("ask_address"), "Bonjour ☀"]), [])
        await team.run("Order 7 arrived broken.", "refund", message_id="m1")
        await team.run("Send me a new one.", "question")
        await team.run("Hello", ODD_ID)
        await team.submit("Anyone there?", "submitted")


if __name__ == "__main__":
    PATH.unlink(missing_ok=True)
    asyncio.run(write())
