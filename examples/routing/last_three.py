"""The receiver is shown the last three exchanges only. The reply that hands off counts as one."""

from _demo import MODEL, make_model, print_turn

from gravity import Agent, Team, handoff, history
from gravity.testing import call

shipping = Agent(
    "Shipping",
    description="Deliveries and tracking.",
    instructions="You work in shipping. Parcels take three days.",
    model=make_model("Order 1042 will arrive within three days."),
)
front = Agent(
    "Front",
    instructions="Greet the customer, and pass questions about deliveries on.",
    handoffs=[handoff(shipping, history=history.last(3))],
    model=make_model("Thank you. How can I help with order 1042?", call("transfer_to_shipping")),
)
team = Team([front])

print_turn(team.run_sync("Hello, this is about order 1042. My door code is 7731.", "chat"), expected_path=["Front"])
print_turn(team.run_sync("When will it arrive?", "chat"), expected_path=["Front", "Shipping"])

if not MODEL:
    [message] = shipping.model.requests[0].messages[1:]
    print(f"\nShipping was shown:\n{message['content']}")
    assert "7731" not in message["content"]
