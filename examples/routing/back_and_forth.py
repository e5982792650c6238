"""A researcher and a writer hand back and forth. A swarm allows that; a plain team raises on the first hand-back."""

from _demo import make_model, print_turn

from gravity import Agent
from gravity.patterns import swarm
from gravity.testing import call


def search(topic: str) -> str:
    """Look up facts about the harbour lighthouse, such as its age or height."""
    return "It is 31 metres tall." if "height" in topic else "It was built in 1874."


researcher = Agent(
    "Researcher",
    description="Finds facts.",
    instructions="Find the facts that are needed, then hand to the writer.",
    tools=[search],
    model=make_model(
        call("search", topic="age"),
        call("transfer_to_writer"),
        call("search", topic="height"),
        call("transfer_to_writer"),
    ),
)
writer = Agent(
    "Writer",
    description="Writes the text once the facts are in.",
    instructions="Write one sentence. If a fact is missing, ask the researcher.",
    model=make_model(
        call("transfer_to_researcher", reason="I need its height"),
        "Since 1874, the 31-metre lighthouse has watched over the harbour.",
    ),
)

result = swarm([researcher, writer]).run_sync("Write about the age and height of the harbour lighthouse.")
print_turn(result, expected_path=["Researcher", "Writer", "Researcher", "Writer"])
