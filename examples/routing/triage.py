"""Triage hands to billing or technical support, and whoever answered gets the next message."""

from _demo import make_model, print_turn

from gravity import Agent, Team
from gravity.testing import call

billing = Agent(
    "Billing",
    description="Charges, refunds and invoices.",
    instructions="You work in billing. Double charges are refunded within five days.",
    model=make_model("I have refunded the second charge.", "Within five days."),
)
technical = Agent(
    "Technical Support",
    description="Errors, crashes and logins.",
    instructions="You work in technical support. Most crashes are fixed by an update.",
    model=make_model("Please update the app."),
)
triage = Agent(
    "Triage",
    instructions="Send each customer to the right team.",
    handoffs=[billing, technical],
    model=make_model(call("transfer_to_billing", reason="double charge"), call("transfer_to_technical_support")),
)
team = Team([triage])

print_turn(team.run_sync("I was charged twice.", "first"), expected_path=["Triage", "Billing"])
print_turn(team.run_sync("When will I see the money?", "first"), expected_path=["Billing"])
print_turn(team.run_sync("The app crashes.", "second"), expected_path=["Triage", "Technical Support"])
