"""A typed support desk. Strict mypy and pyright check its deps, its output, its tools and its listeners."""

import asyncio
from dataclasses import dataclass
from typing import assert_type

from pydantic import BaseModel

from gravity import Agent, Context, Result, Stream, Team, tool
from gravity.events import HandoffStarted, ToolFinished
from gravity.testing import ScriptedModel, call


@dataclass
class Shop:
    name: str
    totals_by_order: dict[int, int]


class Refund(BaseModel):
    order_id: int
    euros: int


@tool(idempotent=True)
def get_total(ctx: Context[Shop], order_id: int) -> int:
    """Look up the total of an order, in euros."""
    return ctx.deps.totals_by_order[order_id]


def build_instructions(ctx: Context[Shop]) -> str:
    return f"Decide on refunds for {ctx.deps.name}."


def check_refund(ctx: Context[Shop], refund: Refund) -> bool:
    return refund.euros <= ctx.deps.totals_by_order[refund.order_id]


def print_handoff(event: HandoffStarted) -> None:
    print(event.agent, "->", event.target)


shop = Shop("Tea House", {1042: 49})
billing = Agent(
    "Billing",
    model=ScriptedModel([call("get_total", order_id=1042), *['{"order_id": 1042, "euros": 49}'] * 2]),
    instructions=build_instructions,
    tools=[get_total],
    output=Refund,
    answer_guards=[check_refund],
)
assert_type(billing, Agent[Shop, Refund])
triage = Agent("Triage", model=ScriptedModel([call("transfer_to_billing")]), handoffs=[billing], must_hand_off=True)

# Any member may answer, so a team's output type is declared and not inferred.
team = Team[Shop, Refund]([triage], deps=shop)
team.events.on("handoff_started", print_handoff)


@team.events.on("tool_finished")
async def print_tool_status(event: ToolFinished) -> None:
    print(event.tool, event.status)


async def main() -> None:
    assert_type(get_total(Context(deps=shop), 1042), int)

    result = await team.run("Order 1042 arrived broken.", "customer-7")
    assert_type(result, Result[Refund])
    print(f"Refund of {result.output.euros} EUR for order {result.output.order_id}")

    async with team.stream("Please confirm that.", "customer-7") as stream:
        assert_type(stream, Stream[Refund])
        async for event in stream:
            if event.type == "text_delta":
                print(assert_type(event.text, str), end="")
    assert_type(stream.result.output, Refund)

    for event in await result.session.events():
        if event.type == "handoff_started":
            assert_type(event, HandoffStarted)
            print(f"\nEvent {event.seq} is the handoff to {event.target}")


if __name__ == "__main__":
    asyncio.run(main())
