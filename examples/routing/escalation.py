"""Three levels of support. Each escalation carries a typed payload, and a callback logs it."""

from _demo import make_model, print_turn
from pydantic import BaseModel

from gravity import Agent, Team, handoff
from gravity.testing import call


class Escalation(BaseModel):
    problem: str
    tried: list[str] = []


def log_escalation(ctx, escalation: Escalation):
    print(f"{ctx.agent} escalates {escalation.problem!r}, having tried {escalation.tried}")


def escalate_to(agent):
    return handoff(agent, name="escalate", payload=Escalation, on_handoff=log_escalation)


level3 = Agent(
    "Level 3",
    description="Lost or corrupt data.",
    instructions="You are an engineer. Data can be restored from the nightly backup.",
    model=make_model("I will restore last night's backup."),
)
level2 = Agent(
    "Level 2",
    description="Problems that a restart does not fix.",
    instructions="You fix settings. Escalate anything about lost data.",
    handoffs=[escalate_to(level3)],
    model=make_model(call("escalate", problem="data loss", tried=["restart", "sync settings"])),
)
level1 = Agent(
    "Level 1",
    instructions="You answer simple questions. Escalate what a restart does not fix.",
    handoffs=[escalate_to(level2)],
    model=make_model(call("escalate", problem="files are missing", tried=["restart"])),
)

print_turn(
    Team([level1]).run_sync("My files are gone, even after a restart."), expected_path=["Level 1", "Level 2", "Level 3"]
)
