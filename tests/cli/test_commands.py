"""Finding the app, bad input, the demo, and the commands that start an integration."""

import re
import signal
import subprocess
import sys
import urllib.request

import pytest

from gravity import Approve
from gravity.demo import desk
from tests.models.fakes import FakeServer, reply_with


@pytest.mark.parametrize("app", ["app.py:team", "./app.py:team", "outer:app.team", "pkg.a:team", "pkg/a.py:team"])
def test_the_ways_to_name_an_app(gravity, app):
    (gravity.directory / "outer.py").write_text("import app\nprint('loading')")
    (package := gravity.directory / "pkg").mkdir()
    (package / "__init__.py").write_text("from app import team")
    (package / "a.py").write_text("from . import team")
    assert gravity.run_json("graph", app)["edges"][0] == {"source": "Triage", "target": "Billing", "kind": "handoff"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["graph", "app"], "module:attribute"),
        (["graph", "nowhere:team"], "no module 'nowhere'"),
        (["graph", "nowhere.py:team"], "no file"),
        (["graph", "app:taem"], "Did you mean app:team"),
        (["graph", "app:store"], "SQLiteStore, and not a Team"),
        (["graph", "gravity.demo:desk"], "Call it in the module"),
        (["graph", "broken:team"], "No module named 'absent_package'"),
        (["show", "app:team", "nobody"], "no session 'nobody'"),
        (["approve", "app:team", "nothing"], "no request 'nothing'"),
        (["approve", "app:in_memory", "nothing"], "in memory"),
        (["demo", "--base-url", "unused"], "needs --model"),
    ],
)
def test_bad_input_names_its_cause(gravity, args, cause):
    (gravity.directory / "broken.py").write_text("import absent_package")
    failed = gravity(*args, code=1)
    assert cause in failed.stderr
    assert failed.stdout == ""


def test_the_text_of_an_apps_exception_needs_debug(gravity):
    (gravity.directory / "leaky.py").write_text(
        "from gravity import Router\nrouter = Router('R', lambda ctx: {}['hunter' + str(2)])"
    )
    failed = gravity("chat", "leaky:router", input="Hi", code=1).stderr
    assert ("KeyError" in failed, "leaky.py, line 2" in failed, "hunter2" in failed) == (True, True, False)
    assert "hunter2" in gravity("--debug", "chat", "leaky:router", input="Hi", code=1).stderr


@pytest.mark.parametrize("command", ["inbox", "sessions", "check"])
def test_an_in_memory_team_says_why_it_is_empty(gravity, command):
    listing = gravity(command, "app:in_memory", "--json")
    assert listing.stdout == "[]\n"
    assert "in memory" in listing.stderr


def test_graph_is_mermaid(gravity):
    assert (
        gravity("graph", "app:billing").stdout == 'flowchart LR\n    n0["Billing"]\n    n1(["Staff"])\n    n0 --> n1\n'
    )


def run_with_setup(gravity, setup, *args):
    command = [sys.executable, "-c", f"import sys, types\n{setup}\nfrom gravity.cli import main\nmain()", *args]
    return subprocess.run(command, cwd=gravity.directory, capture_output=True, text=True, timeout=60)


def test_help_loads_nothing_heavy(gravity):
    heavy = ["litellm", "aiohttp", "starlette", "temporalio", "jsonschema_rs", "rich.markdown", "gravity.demo"]
    process = run_with_setup(gravity, f"sys.modules.update(dict.fromkeys({heavy}))", "--help")
    assert process.returncode == 0, process.stderr
    assert "approve" in process.stdout


@pytest.mark.parametrize(
    ("args", "extra"),
    [
        (["serve", "app:team", "--port", "0"], "serve"),
        (["demo", "--serve", "--port", "0"], "serve"),
        (["worker", "app:team", "--temporal", ""], "temporal"),
    ],
)
def test_a_missing_extra_names_the_install_command(gravity, args, extra):
    process = run_with_setup(
        gravity, "sys.modules.update(dict.fromkeys(['starlette', 'uvicorn', 'temporalio']))", *args
    )
    assert process.returncode == 1
    assert f"gravity-handoff[{extra}]" in process.stderr
    assert "Traceback" not in process.stderr


FAKE_INTEGRATIONS = """
def serve(team, **options): print(team.name, options)
async def run_worker(team, address, **options): print(team.name, address, options)
sys.modules['gravity.web'] = sys.modules['gravity.temporal'] = types.SimpleNamespace(serve=serve, run_worker=run_worker)
"""


@pytest.mark.parametrize(
    ("command", "passed"),
    [
        ("serve app:team --port 81 --token t", "{'host': '127.0.0.1', 'port': 81, 'token': 't', 'a2a': False}"),
        ("serve app:team --a2a", "{'host': '127.0.0.1', 'port': 8000, 'token': None, 'a2a': True}"),
        ("demo --serve", "{'host': '127.0.0.1', 'port': 8000, 'token': None, 'open_browser': True}"),
        (
            "worker app:team --temporal a:1 --max-turns 5",
            "a:1 {'namespace': 'default', 'task_queue': None, 'max_turns': 5}",
        ),
    ],
)
def test_options_reach_the_integration(gravity, command, passed):
    assert run_with_setup(gravity, FAKE_INTEGRATIONS, *command.split()).stdout.endswith(f"Triage {passed}\n")


def test_the_demo_runs_on_a_stand_in_and_says_so(gravity):
    output = gravity("demo", "--model", "", "--base-url", "").stdout
    assert "stand-in" in output.splitlines()[0]
    assert 'look_up_order {"order_id": 1042}' in output
    assert "Triage -> Billing\nBilling: Order 1042" in output


def test_the_demo_sends_no_key_that_it_was_not_given(gravity, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-this-server")
    with FakeServer(reply_with("Hello there."), reply_with("Hello again.")) as server:
        args = ("demo", "Hi", "--model", "small", "--base-url", server.url)
        assert "Triage: Hello there." in gravity(*args).stdout
        gravity(*args, "--api-key", "given")
    keys = [{name.lower(): value for name, value in r.headers.items()}.get("authorization") for r in server.requests]
    assert keys == [None, "Bearer given"]


def test_the_demo_reaches_a_model_through_litellm_and_names_a_missing_key(gravity, monkeypatch):
    with FakeServer(reply_with("Hello there.")) as server:
        for name in ("OPENAI_API_BASE", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY"):
            monkeypatch.delenv(name, raising=False)
        assert "OPENAI_API_KEY" in gravity("demo", "Hi", "--model", "openai/x", code=1).stderr
        monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-fake")
        assert "Triage: Hello there." in gravity("demo", "Hi", "--model", "openai/x").stdout
    assert len(server.requests) == 1


async def test_the_stand_in_follows_the_conversation():
    team = desk()
    assert (await team.run("Hello", "s")).path == ["Triage"]
    assert "4.2" in (await team.run("The app crashes.", "s")).output
    assert "number" in (await team.run("I want a refund.", "s")).output
    for text, outcome in (("1043", "Refunded $12.50"), ("Refund order 1043 again.", "Nothing was refunded")):
        [request] = (await team.run(text, "s")).pending
        assert outcome in (await team.resolve(request.id, Approve())).output
    assert [request.kind for request in (await team.run("I want to complain.", "s")).pending] == ["human"]


def test_the_demo_serves_its_desk_with_something_to_show(gravity, monkeypatch):
    monkeypatch.setenv("BROWSER", "true")
    server = gravity.start("demo", "--serve", "--port", "0", "--token", "t")
    address = next(found[0] for line in server.stdout if (found := re.search(r"http://[^#]+", line.decode())))
    headers = {"Authorization": "Bearer t", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}api/inbox", b"{}", headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        assert b"Billing wants to call refund" in response.read()
    server.send_signal(signal.SIGINT)
    assert (server.communicate()[1], server.returncode) == (b"", 0)
