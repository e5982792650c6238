from gravity import Agent, Ask, Team, handoff
from gravity.testing import ScriptedModel, call
from tests.helpers import gated_pay, lookup, make_agent

REFUND = "Please refund order 1042."


async def ask_size() -> Ask:
    """Ask for the size."""
    return Ask("Which size?", schema=int)


def make_shoe_shop():
    """Hands off to Sales, which asks a question and then answers."""
    sales = Agent("Sales", tools=[ask_size], model=ScriptedModel([call("ask_size"), "Size noted."]))
    return Team([Agent("Triage", handoffs=[sales], model=ScriptedModel([call("transfer_to_sales")]))])


def make_review_team():
    """Lead starts two branches, of which one waits for an approval."""
    buyer = make_agent("SecretBuyer", ["secret plan", call("pay", amount=5)], "secret receipt", tools=[gated_pay])
    reader = make_agent("SecretReader", call("lookup", key="secret"), "secret finding", tools=[lookup])
    handoffs = [handoff(agent, parallel=True) for agent in (buyer, reader)]
    return Team([make_agent("Lead", [call(each.name) for each in handoffs], "Reviewed.", handoffs=handoffs)])
