"""One agent moves through steps: the state decides its instructions and tools, from its very next model call."""

from typing import Annotated, Literal

import anyio
from _demo import MODEL, make_model, print_turn
from pydantic import BaseModel

from gravity import Agent, Context, Team, tool
from gravity.state import append
from gravity.testing import call

STEPS = {
    "identify": "Ask for the order number, and record it.",
    "diagnose": "Ask what is wrong, and record it.",
    "resolve": "Tell the customer that a replacement is on its way.",
}


class Claim(BaseModel):
    step: Literal["identify", "diagnose", "resolve"] = "identify"
    facts: Annotated[list[str], append] = []


@tool(when=lambda ctx: ctx.state["step"] == "identify")
def record_order(ctx: Context, number: int) -> str:
    """Record the order number."""
    ctx.update(step="diagnose", facts=f"order {number}")
    return "Recorded."


@tool(when=lambda ctx: ctx.state["step"] == "diagnose")
def record_fault(ctx: Context, fault: str) -> str:
    """Record what is wrong."""
    ctx.update(step="resolve", facts=fault)
    return "Recorded."


claims = Agent(
    "Claims",
    instructions=lambda ctx: STEPS[ctx.state["step"]],
    tools=[record_order, record_fault],
    state_type=Claim,
    model=make_model(
        call("record_order", number=1042),
        "What is wrong with it?",
        call("record_fault", fault="cracked screen"),
        "A replacement is on its way.",
    ),
)
team = Team([claims])


async def main():
    for message, expected_step in [("It is about order 1042.", "diagnose"), ("The screen is cracked.", "resolve")]:
        result = await team.run(message, "claim")
        print_turn(result, expected_path=["Claims"])
        state = await result.session.state()
        print(state)
        assert MODEL or state["step"] == expected_step


anyio.run(main)
