from contextlib import ExitStack

import pytest

from gravity.web import App
from tests.a2a.servers import BlockedStep, SDKServer
from tests.web.conftest import authorize, run_server


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def start_remote():
    """`start_remote(*steps)` runs an `SDKServer` on loopback."""
    with ExitStack() as stack:

        def start(*steps, **options):
            server = SDKServer(steps, **options)
            server.set_url(stack.enter_context(run_server(server)))
            for step in steps:
                if isinstance(step, BlockedStep):
                    stack.callback(step.released.set)
            return server

        yield start


@pytest.fixture
def serve():
    """`serve(team)` returns the URL of a server with A2A."""
    with ExitStack() as stack:

        def serve_team(team, **options):
            return stack.enter_context(run_server(App(team, **{"authorize": authorize, "a2a": True, **options})))

        yield serve_team
