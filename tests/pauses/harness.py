"""Teams whose tools record their side effects, and queries on their session."""

from gravity import Agent, Ask, Context, Team, tool
from gravity.testing import call
from tests.helpers import CheckedModel, CrashOnEventStore, call_transfer
from tests.rules import check_runs

PAY = call("pay", amount=5)
TRANSFER_TO_B = call_transfer("B")


class Harness:
    """Session "s" of `store`, and three tools: `pay` needs approval, `email` does not, and `ask` asks a question."""

    def __init__(self, store):
        self.store = store
        self.session = store.session("s")
        self.effects = []
        self.idempotency_keys = []

        async def pay(amount: int, ctx: Context):
            self.effects.append(f"pay {amount}")
            self.idempotency_keys.append(ctx.idempotency_key)
            return f"paid {amount}"

        async def email(ctx: Context):
            self.effects.append("email")
            self.idempotency_keys.append(ctx.idempotency_key)
            return "email sent"

        async def ask():
            self.effects.append("ask")
            return Ask("How many?", schema=int)

        self.pay = tool(pay, needs_approval=True)
        self.email = tool(email)
        self.ask = tool(ask)

    def make_agent(self, name="A", **options):
        return Agent(name, **{"tools": [self.pay, self.email, self.ask]} | options)

    def make_team(self, *steps, agents=None, tools=None, **options):
        """Return a team whose members share one script. By default A has the tools and can hand off to B."""
        if agents is None:
            agent_options = {} if tools is None else {"tools": tools}
            agents = [self.make_agent(handoffs=[Agent("B")], **agent_options)]
        return Team(agents, **{"model": CheckedModel(*steps), "store": self.store} | options)

    def make_crashing_store(self, event_type, *, stored=False):
        return CrashOnEventStore(self.store, event_type, stored=stored)

    async def get_events(self, event_type):
        return [event for event in await self.session.events() if event.type == event_type]

    async def get_tool_statuses(self):
        return [(event.tool, event.status) for event in await self.get_events("tool_finished")]

    async def assert_idle(self):
        """Assert that every run is closed and no request is open."""
        check_runs(await self.session.events())
        assert await self.session.pending() == []
        assert await self.store.pending() == []
