"""Your own data, in `deps`, decides which handoff is offered. No prompt can make the model use the other."""

from dataclasses import dataclass

from _demo import make_model, print_turn

from gravity import Agent, Team, handoff
from gravity.testing import call


@dataclass
class Customer:
    name: str
    vip: bool


concierge = Agent(
    "Concierge",
    instructions=lambda ctx: f"You are the concierge of {ctx.deps.name}, whose changes are free.",
    model=make_model("Of course, and at no charge."),
)
support = Agent("Support", instructions="Changing a booking costs 30 euros.", model=make_model("That costs 30 euros."))
desk = Agent(
    "Desk",
    instructions="Pass the customer on.",
    handoffs=[
        handoff(concierge, when=lambda ctx: ctx.deps.vip),
        handoff(support, when=lambda ctx: not ctx.deps.vip),
    ],
    must_hand_off=True,
    model=make_model(call("transfer_to_concierge"), call("transfer_to_support")),
)
team = Team([desk])

print_turn(
    team.run_sync("Can I change my booking?", deps=Customer("Ada", vip=True)), expected_path=["Desk", "Concierge"]
)
print_turn(
    team.run_sync("Can I change my booking?", deps=Customer("Bob", vip=False)), expected_path=["Desk", "Support"]
)
