import asyncio
import shutil
import threading
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
from fastapi import FastAPI

from gravity.web import App
from tests.helpers import skip_unless_ci
from tests.web.browser import launch_chromium
from tests.web.conftest import authorize, run_server


@pytest.fixture(scope="package")
def browser():
    if not (shutil.which("chromium") and find_spec("playwright")):
        skip_unless_ci("Chromium or Playwright is not installed; see CONTRIBUTING.md")
    with launch_chromium() as browser:
        yield browser


class RestartableServer:
    """Serves a team under a prefix. `restart` puts a new app at the same address, and ends the old one's streams."""

    def __init__(self, stack, team, options):
        self._app = App(team, **{"authorize": authorize, **options})
        host = FastAPI()
        host.mount("/help/desk", self)
        self.url = f"{stack.enter_context(run_server(host))}/help/desk/"

    def restart(self, team, **options):
        old_app = self._app
        self._app = App(team, **{"authorize": authorize, **options})
        old_app.hang_up()

    async def __call__(self, scope, receive, send):
        await self._app(scope, receive, send)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda team, **options: RestartableServer(stack, team, options)


class Gate:
    """Blocks a model or a tool until the test opens it."""

    def __init__(self):
        self._opened = threading.Event()

    async def wait(self):
        await asyncio.to_thread(self._opened.wait)

    def open(self):
        self._opened.set()


@pytest.fixture
def gate(serve):
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def open_page(serve, browser):
    """Opens a server's page. The test fails on a script error, a CSP violation, or a request to another origin."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(30_000)
    errors = []

    def open_new_page(server, session=None, token="staff"):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Failed to load" in message.text or errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or errors.append(request.url))
        page.goto(f"{server.url}#token={token}" + (f"&session={session}" if session else ""))
        return page

    yield open_new_page
    context.close()
    assert errors == []
