"""A router decides in code, so routing costs no model call. With `sticky=False` it sees every message."""

from _demo import make_model, print_turn

from gravity import Agent, Handoff, Router, Team

KEYWORDS = {"refund": "Billing", "invoice": "Billing", "parcel": "Shipping"}


def route_by_keyword(ctx):
    for word, target in KEYWORDS.items():
        if word in ctx.input.lower():
            return Handoff(target, {"keyword": word})
    return "Is this about an invoice, a refund or a parcel?"


billing = Agent("Billing", instructions="Invoices are under Settings.", model=make_model("It is under Settings."))
shipping = Agent("Shipping", instructions="Parcels take three days.", model=make_model("It takes three days."))
team = Team([Router("Keywords", route_by_keyword), billing, shipping], sticky=False)

print_turn(team.run_sync("Hello?", "chat"), expected_path=["Keywords"])
print_turn(team.run_sync("Where is my invoice?", "chat"), expected_path=["Keywords", "Billing"])
print_turn(team.run_sync("And my parcel?", "chat"), expected_path=["Keywords", "Shipping"])
