"""One turn with a side effect, a handoff and an approval, for tests that break it in different ways."""

from collections import Counter
from pathlib import Path

from gravity import Agent, Approve, Context, Team, tool
from gravity.stores.base import Batch
from gravity.testing import FunctionModel, call

MESSAGE = "Refund order 7, please."
ANSWER = "That is settled."


class Ledger:
    """The outside world: a file that any process adds lines to, and that a kill does not undo."""

    def __init__(self, directory):
        self.path = Path(directory, "ledger")
        self.path.touch()

    def add(self, session, what):
        with self.path.open("a") as file:
            file.write(f"{session} {what}\n")

    def count_lines(self, session):
        lines = (line.split(" ", 1) for line in self.path.read_text().splitlines())
        return Counter(what for name, what in lines if name == session)


def make_reply(request):
    """Calls each tool once, whatever came of it, so that only the engine could repeat one."""
    called = {each["function"]["name"] for message in request.messages for each in message.get("tool_calls", ())}
    if request.agent == "Triage":
        return call("transfer_to_billing") if "open_case" in called else call("open_case")
    return ANSWER if "refund" in called else call("refund", order=7)


def make_refund_team(store, ledger, during=lambda effect: None):
    """`during(effect)` runs inside each tool, just after its effect."""

    def act(ctx, effect):
        ledger.add(ctx.session_id, effect)
        during(effect)
        return "done"

    async def open_case(ctx: Context) -> str:
        return act(ctx, "case")

    @tool(needs_approval=True)
    async def refund(ctx: Context, order: int) -> str:
        return act(ctx, "refund")

    billing = Agent("Billing", tools=[refund])
    return Team([Agent("Triage", tools=[open_case], handoffs=[billing])], model=FunctionModel(make_reply), store=store)


async def finish_turn(team, session):
    """Take the turn to its end from wherever it stands, as a client that retries would."""
    result = await team.run(MESSAGE, session, message_id="m1")
    if result.status == "waiting":
        result = await team.resolve(result.pending[0].id, Approve(by="manager"))
    assert (result.status, result.output, result.path) == ("completed", ANSWER, ["Triage", "Billing"])
    return result


async def audit_effects(store, ledger, session):
    """Check that the journal and the world agree, and give the status of each tool's call."""
    events, effects = await store.session(session).events(), ledger.count_lines(session)
    counts = Counter(event.type for event in events)
    once = ("user_message", "handoff_started", "request_opened", "request_resolved", "run_completed")
    assert [counts[kind] for kind in once] == [1] * len(once)
    statuses = {}
    for name, effect in (("open_case", "case"), ("refund", "refund")):
        [statuses[effect]] = [event.status for event in events if event.type == "tool_finished" and event.tool == name]
        assert (statuses[effect], effects[effect]) in (("ok", 1), ("unknown", 1), ("unknown", 0))
    return statuses


async def append_events(store, session, *events, status="idle", release=True, **options):
    """Add events through the store interface, for tests that need no engine."""
    claim = await store.claim(session, 0)
    assert await store.append(
        Batch(session, claim.epoch, len(claim.facts), events, "A", status, release=release, **options)
    )
