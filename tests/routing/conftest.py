import pytest

from gravity import Team
from tests.rules import check_runs


class Conversation:
    """One session. Every call gets a new store object and a new team, as it would after a restart.

    With `manual_loop`, calls go to the active agent and this class follows the handoffs, in place of a `Team`.
    """

    def __init__(self, open_store, agents, *, manual_loop=False, **team_options):
        self.open_store = open_store
        self.agents = agents
        self.manual_loop = manual_loop
        self.team_options = team_options
        self.active_agent = agents[0].name

    @property
    def session(self):
        return self.open_store().session("s")

    @property
    def team(self):
        return Team(self.agents, **self.team_options)

    async def run(self, text, **options):
        result = await self._get_driver().run(text, self.session, **options)
        return await self._follow_handoffs(result, options.get("deps"))

    async def resume(self, answers=None, **options):
        result = await self._get_driver().resume(self.session, answers, **options)
        return await self._follow_handoffs(result, options.get("deps"))

    async def get_events(self, event_type):
        """Return the stored events of `event_type`, after checking that every run is closed."""
        events = await self.session.events()
        check_runs(events)
        return [event for event in events if event.type == event_type]

    def _get_driver(self):
        return self.team.agents[self.active_agent] if self.manual_loop else self.team

    async def _follow_handoffs(self, result, deps):
        while result.handoff:
            self.active_agent = result.handoff.target
            result = await self._get_driver().resume(self.session, deps=deps)
        return result


@pytest.fixture
def anyio_backend(backend):
    """Routing does not depend on the event loop, so each store is paired with one."""
    return "trio" if backend == "memory" else "asyncio"


@pytest.fixture(params=["memory", "sqlite"])
def backend(request):
    return request.param


@pytest.fixture(params=["team", "manual_loop"])
def make_conversation(request, open_store):
    """`make_conversation(*agents)`, driven by a `Team` and by a manual loop."""
    return lambda *agents: Conversation(open_store, agents, manual_loop=request.param == "manual_loop")


@pytest.fixture
def make_team_conversation(open_store):
    """`make_team_conversation(*agents, **team_options)`, for behaviour that only a `Team` has."""
    return lambda *agents, **team_options: Conversation(open_store, agents, **team_options)
