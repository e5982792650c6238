"""A refund waits for a manager, who approves it from a second process.

Run `python examples/refund_approval.py`. It works in a temporary directory, with a fake model.
"""

import asyncio
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from gravity import Agent, AlreadyResolvedError, Approve, Context, ModelRequest, SQLiteStore, Team, tool
from gravity.testing import FunctionModel, Step, call


class Payments:
    """A fake payment service. A repeated idempotency key pays nothing more."""

    def __init__(self, directory: Path, customer: str) -> None:
        self.directory = directory
        self.customer = customer

    def refund(self, euros: int, key: str) -> None:
        (self.directory / f"{key}.refund").write_text(f"{euros} EUR to {self.customer}")


@tool(needs_approval=lambda ctx, args: args["euros"] > 50, expires_in=timedelta(days=3), idempotent=True)
def refund(order: int, euros: int, ctx: Context[Payments]) -> str:
    """Refund an order."""
    ctx.deps.refund(euros, key=ctx.idempotency_key)
    return f"Refunded {euros} EUR for order {order}."


def get_fake_reply(request: ModelRequest) -> Step:
    """Reply from the request alone, as a real model does, so that any process can continue the conversation."""
    last_message = request.messages[-1]
    if request.agent == "Triage":
        return call("transfer_to_billing", reason="The customer wants a refund.")
    if last_message["role"] == "tool":
        return last_message["content"].splitlines()[-1]
    if last_message["content"] == "Thank you.":
        return "You are welcome."
    return call("refund", order=7, euros=120)


def make_team(directory: Path) -> Team:
    billing = Agent("Billing", instructions="Handle refunds.", tools=[refund])
    triage = Agent("Triage", instructions="Send the customer to the right agent.", handoffs=[billing])
    return Team(
        [triage],
        model=FunctionModel(get_fake_reply),
        store=SQLiteStore(directory / "sessions.db"),
        deps=lambda session_id: Payments(directory, session_id),
    )


async def run_manager(directory: Path) -> None:
    """The second process. All that it knows of the conversation is in the store."""
    team = make_team(directory)
    async with team.store:
        for request in await team.store.pending():
            print(f"Inbox: {request.message} {request.args}")
            result = await team.resolve(request.id, Approve({**request.args, "euros": 100}, by="manager"))
            print(f"Approved, for 100 EUR. {result.last_agent.name}: {result.output}")
            try:
                await team.resolve(request.id, Approve(by="another manager"))
            except AlreadyResolvedError as error:
                print(f"A second click: {error}")


async def run_customer(directory: Path, text: str) -> None:
    team = make_team(directory)
    async with team.store:
        result = await team.run(text, "customer-42")
    print(f"Customer: {text}\n{result.last_agent.name}: {result.output or '(waits for a manager)'}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        asyncio.run(run_customer(directory, "Order 7 arrived broken. I want my 120 EUR back."))
        subprocess.run([sys.executable, __file__, directory_name], check=True, timeout=60)
        asyncio.run(run_customer(directory, "Thank you."))
        print("Payments:", [path.read_text() for path in directory.glob("*.refund")])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(run_manager(Path(sys.argv[1])))
    else:
        main()
