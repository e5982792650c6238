"""A router classifies 100 documents, 20 at a time, and counts the typed answers."""

from collections import Counter
from typing import Literal

from _demo import MODEL, make_model
from pydantic import BaseModel

from gravity import Agent, Context, Handoff, Limits, ModelRequest, Parallel, Router, Team, history
from gravity.testing import FunctionModel

DOCUMENTS = [
    f"Order {number} arrived {'broken' if number % 4 == 0 else 'on time, thank you'}." for number in range(1, 101)
]


class Label(BaseModel):
    kind: Literal["complaint", "praise"]


def get_fake_reply(request: ModelRequest) -> str:
    """Branches call the model in no fixed order, so a fake must reply from the request."""
    return Label(kind="complaint" if "broken" in str(request.messages) else "praise").model_dump_json()


classifier = Agent(
    "Classifier",
    instructions="Classify the document that you are given.",
    output=Label,
    model=make_model() if MODEL else FunctionModel(get_fake_reply),
)


def map_documents(ctx: Context) -> Parallel | str:
    """Called twice: to open the branches, and then with their answers, in the order of the documents."""
    if ctx.payload is None:
        handoffs = [Handoff(classifier, document, history=history.none) for document in DOCUMENTS]
        return Parallel(handoffs, max_concurrency=20)
    counts = Counter(label["kind"] for label in ctx.payload)
    return f"{counts['complaint']} complaints in {len(ctx.payload)} documents"


# max_turns covers all branches together: one model call each, and room for some invalid replies.
team = Team([Router("Map", map_documents), classifier], limits=Limits(max_turns=2 * len(DOCUMENTS)))
print(team.run_sync("Classify this week's feedback.").output)
