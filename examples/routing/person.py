"""Escalation to a person, who finds the session in the inbox, replies, and hands it back."""

import anyio
from _demo import make_model, print_turn

from gravity import Agent, Handoff, Human, Team
from gravity.testing import call

staff = Human("Staff", description="A person, for complaints and for customers who ask for one.")
assistant = Agent(
    "Assistant",
    instructions="Help the customer. Hand over if they ask for a person.",
    handoffs=[staff],
    model=make_model(call("transfer_to_staff", reason="disputes a fee"), "The fee is waived. Anything else?"),
)
team = Team([assistant])


async def main():
    print_turn(await team.run("This fee is wrong. Get me a person.", "chat"), expected_path=["Assistant", "Staff"])
    print_turn(await team.run("Hello? Anyone?", "chat"), expected_path=["Assistant", "Staff"])

    for request in await team.store.pending():
        print(f"Inbox: {request.kind} request in {request.session_id!r}: {request.args}")
        await team.say(request.session_id, "Sorry about that. I have waived the fee.", by="operator-1")
        result = await team.transfer(request.session_id, Handoff(assistant, {"fee": "waived"}), by="operator-1")
        print_turn(result, expected_path=["Staff", "Assistant"])


anyio.run(main)
