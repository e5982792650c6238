"""A whole team as one agent's tool. An approval inside it pauses the outer turn, which resumes at the same call."""

import anyio
from _demo import make_model, print_turn

from gravity import Agent, Approve, Team, tool
from gravity.testing import call


@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} was refunded."


cashier = Agent(
    "Cashier",
    description="Pays refunds.",
    instructions="Refund the order.",
    tools=[refund],
    model=make_model(call("refund", order=1042), "Order 1042 is refunded."),
)
returns = Agent(
    "Returns",
    description="Returns and refunds.",
    instructions="Broken goods are refunded by the cashier.",
    handoffs=[cashier],
    model=make_model(call("transfer_to_cashier")),
)
assistant = Agent(
    "Assistant",
    instructions="Help the customer. Leave refunds to the returns team.",
    tools=[Team([returns])],
    model=make_model(call("transfer_to_returns", reason="Order 1042 arrived broken"), "Your money is on its way."),
)
team = Team([assistant])


async def main():
    result = await team.run("Order 1042 arrived broken. I want my money back.")
    print_turn(result, expected_path=["Assistant", "Returns", "Cashier"])
    for request in result.pending:
        print(f"Approving {request.tool}({request.args})")
        result = await team.resolve(request.id, Approve(by="manager"))
    print_turn(result, expected_path=["Assistant", "Returns", "Cashier", "Assistant"])


anyio.run(main)
