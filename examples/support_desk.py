"""A customer was charged twice: triage hands off to billing, which looks up the order and answers."""

import os

from gravity import OpenAICompatible
from gravity.demo import QUESTION, desk

model = os.environ.get("MODEL") or None
if model is None:
    print("Using a fake model. Set MODEL to use a real one.")
elif base_url := os.environ.get("BASE_URL"):
    model = OpenAICompatible(model, base_url=base_url, api_key=os.environ.get("API_KEY"))

team = desk(model)
team.events.on("handoff_started", lambda event: print(f"{event.agent} -> {event.target}"))
team.events.on("tool_started", lambda event: print(f"{event.agent} calls {event.tool}({event.args})"))

result = team.run_sync(QUESTION)
print(f"{result.last_agent.name}: {result.output or 'waiting for a person'}")
