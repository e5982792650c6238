"""Three specialists review a contract at the same time. One needs approval, and the others do not wait for it."""

from _demo import make_model, print_turn

from gravity import Agent, Approve, tool
from gravity.patterns import supervisor
from gravity.testing import call


@tool(needs_approval=True)
def order_credit_report(company: str) -> str:
    """Order a company's credit report, which costs 90 EUR."""
    return f"{company} is rated AA."


legal = Agent(
    "Legal",
    description="Reviews contract terms.",
    instructions="Name the riskiest term in one sentence.",
    model=make_model("Liability has no cap."),
)
finance = Agent(
    "Finance",
    description="Checks a supplier's credit.",
    instructions="Order the supplier's credit report, and report the rating.",
    tools=[order_credit_report],
    model=make_model(call("order_credit_report", company="Acme"), "Acme is rated AA."),
)
security = Agent(
    "Security",
    description="Reviews data handling.",
    instructions="Name the main data risk in one sentence.",
    model=make_model("Backups are not encrypted."),
)
lead = Agent(
    "Lead",
    instructions="Ask all three specialists in one reply, then sum up.",
    model=make_model(
        [
            call("transfer_to_legal", reason="Review the terms."),
            call("transfer_to_finance", reason="Check Acme's credit."),
            call("transfer_to_security", reason="Review the data handling."),
        ],
        "Sign once liability is capped and backups are encrypted.",
    ),
)
team = supervisor(lead, [legal, finance, security], parallel=True)


@team.events.on("handoff_started")
def print_answer(event):
    if event.returned:
        print(f"{event.agent} (branch {event.branch}): {event.payload}")


result = team.run_sync("Review Acme's hosting contract: unlimited liability for us, daily unencrypted backups.")
while result.pending:
    print(f"Approving: {[request.message for request in result.pending]}")
    answers = {request.id: Approve(by="manager") for request in result.pending}
    result = team.run_sync(session=result.session, answers=answers)
print_turn(result, expected_path=["Lead", "Legal", "Finance", "Security", "Lead"])
