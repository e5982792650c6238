"""Listen to a conversation's events as they happen."""

import asyncio

from gravity import Agent, Handoff, Team
from gravity.testing import ScriptedModel, call


def transfer_to_support(reason: str) -> Handoff:
    """Send an upset customer to support."""
    return Handoff("Support", {"reason": reason})


triage_model = ScriptedModel([call("transfer_to_support", reason="urgent")])
team = Team(
    [
        Agent("Triage", model=triage_model, tools=[transfer_to_support]),
        Agent("Support", model=ScriptedModel(["I'm on it."])),
    ]
)
team.events.on("*", lambda event: print(f"{event.agent:8} {event.type}"))


@team.events.on("handoff_started")
async def page_support(event):
    print(f"         paging {event.target}: {event.payload['reason']}")


asyncio.run(team.run("I need urgent help!"))
