"""Chain agents in your own loop. The tracker protects it as it does a team."""

import asyncio

from gravity import Agent, MemoryStore
from gravity.testing import ScriptedModel, call

store = MemoryStore()
agents = {
    "Triage": Agent("Triage", model=ScriptedModel([call("transfer_to_support")]), handoffs=["Support"], store=store),
    "Support": Agent("Support", model=ScriptedModel([call("transfer_to_billing")]), handoffs=["Billing"], store=store),
    "Billing": Agent("Billing", model=ScriptedModel(["The second charge is reversed."]), store=store),
}


async def main():
    result = await agents["Triage"].run("I was charged twice.", "user-123")
    while result.handoff:
        print(result.last_agent.name, "hands to", result.handoff.target)
        result = await agents[result.handoff.target].resume("user-123")
    print(f"{' -> '.join(result.path)}: {result.output}")


asyncio.run(main())
