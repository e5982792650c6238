"""A chain of four. Each stage answers and the next takes over, with no model call to decide it."""

from _demo import make_model, print_turn

from gravity import Agent
from gravity.patterns import pipeline

team = pipeline(
    [
        Agent("Outline", instructions="List the points to make.", model=make_model("Closed Monday; open Tuesday.")),
        Agent(
            "Draft", instructions="Write up the outline.", model=make_model("We is closed Monday, and open on Tuesday.")
        ),
        Agent(
            "Edit", instructions="Correct the draft.", model=make_model("We are closed on Monday and open on Tuesday.")
        ),
        Agent(
            "Translate", instructions="Put the edited text into French.", model=make_model("Fermé lundi, ouvert mardi.")
        ),
    ]
)

print_turn(
    team.run_sync("A door sign: we are shut on Monday only."), expected_path=["Outline", "Draft", "Edit", "Translate"]
)
