"""The page says what is true."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from gravity import Agent, GravityError, Handoff, Human, Router, Team
from gravity.concurrency import run_blocking
from gravity.testing import FunctionModel
from gravity.web import Operator
from tests.helpers import call_transfer, make_agent
from tests.web.page.helpers import (
    authorize_any_operator,
    click_button,
    freeze_page,
    get_button,
    get_message_box,
    lose_next_response,
    make_refund_desk,
    send_message,
    wait_for_text,
)


@pytest.mark.parametrize("cause", ["restart", "deletion"])
def test_a_session_that_is_gone_says_so_and_is_not_joined_to_a_new_one(serve, open_page, cause):
    team = make_refund_desk([])
    team.run_sync("refund 10", "a")
    server = serve(team)
    page = open_page(server)
    wait_for_text(page, "#inbox", "Approve refund")
    if cause == "deletion":
        run_blocking(team.store.session("a").delete)
    else:
        team = make_refund_desk([])
    for _ in range(5):
        team.run_sync("Another customer", "a")
    if cause == "restart":
        server.restart(team)
    wait_for_text(page, "#presence", "This session is gone")
    wait_for_text(page, "#inbox", "Nothing waits.")
    assert get_button(page, "Approve").is_disabled()
    assert "Another customer" not in page.locator("#lines").inner_text()
    click_button(page, "Look up this id again")
    wait_for_text(page, "#lines", "Another customer")
    assert page.locator(".request").count() == 0


def test_a_new_token_brings_the_sign_in_form_and_keeps_edits_and_the_session(serve, open_page):
    team = make_refund_desk([])
    team.run_sync("refund 10", "linked")
    team.run_sync("Hi", "latest")
    server = serve(team)
    page = open_page(server, "linked")
    wait_for_text(page, "#inbox", "Approve refund")
    page.get_by_label("amount").fill("7")
    server.restart(
        team, authorize=lambda request: Operator("staff") if "new" in request.headers["authorization"] else None
    )
    wait_for_text(page, "#login", "does not accept the token")
    assert not page.locator("#inbox").is_visible()
    page.get_by_label("Token").fill("ne€w")
    click_button(page, "Sign in")
    wait_for_text(page, "#login", "That is not a token")
    page.reload()
    page.get_by_label("Token").fill("new")
    click_button(page, "Sign in")
    wait_for_text(page, "#title", "linked")
    assert page.get_by_label("amount").input_value() == "7"
    click_button(page, "Sign out")
    page.get_by_label("Token").wait_for()
    assert (page.evaluate("sessionStorage.length"), page.locator("#lines").count()) == (0, 0)


def test_the_inbox_has_the_true_total_after_its_last_page_is_emptied(serve, open_page):
    team = make_refund_desk([])
    for number in range(301):
        team.run_sync(f"refund {number}", f"s{number}")
    page = open_page(serve(team))
    for first in range(1, 301, 50):
        wait_for_text(page, "#inbox", f"{first} to {first + 49} of 301")
        click_button(page.locator("#inbox"), "Next")
    wait_for_text(page, "#inbox", "301 to 301 of 301")
    page.locator("#inbox .item").click()
    click_button(page, "Approve")
    wait_for_text(page, "#inbox", "251 to 300 of 300")
    assert page.locator("#count").inner_text() == "300"


def test_the_loser_of_a_race_learns_who_won_while_the_tool_runs(serve, gate, open_page):
    payments = []
    team = make_refund_desk(payments, gate)
    team.run_sync("refund 10", "a")
    server = serve(team, authorize=authorize_any_operator)
    loser = open_page(server, token="second")
    wait_for_text(loser, ".request", "Approval for refund")
    freeze_page(loser)
    wait_for_text(loser, ".request", "Approval for refund")
    winner = open_page(server, token="first")
    click_button(winner, "Approve")
    wait_for_text(winner, ".request", "Approved by first")
    click_button(loser, "Deny")
    wait_for_text(loser, ".request", "already approved by 'first'")
    assert payments == []
    gate.open()
    wait_for_text(winner, "#lines", "Paid 10.")


@pytest.mark.parametrize(("button", "status"), [("Take over", "waiting"), ("Stop", "stopped")])
def test_text_and_reasoning_stream_until_the_turn_is_stopped(serve, gate, open_page, button, status):
    async def write_slowly(request):
        await request.on_reasoning("Weighing it.")
        await request.on_text("The first words")
        await gate.wait()
        return "Never shown."

    page = open_page(serve(Team([Agent("A", model=FunctionModel(write_slowly)), Human("Manager")])))
    wait_for_text(page, "#inbox", "Nothing waits.")
    send_message(page, "Hi")
    wait_for_text(page, "#live", "The first words")
    wait_for_text(page, "#live", "Weighing it.")
    click_button(page, button)
    wait_for_text(page, "#lines", "The turn was stopped by staff.")
    wait_for_text(page, "#status", status)
    wait_for_text(page, "#lines", "The first words")
    assert page.locator("#live").inner_text() == ""


def test_an_approval_without_a_response_says_whether_it_was_decided(serve, open_page):
    payments = []
    team = make_refund_desk(payments)
    team.run_sync("refund 10", "a")
    server = serve(team)
    page = open_page(server)
    wait_for_text(page, "#inbox", "Approve refund")
    page.route("**/api/*", lambda route: route.abort())
    server.restart(team)
    wait_for_text(page, "#notice", "may be outdated")
    click_button(page, "Approve")
    wait_for_text(page, ".request", "not known yet")
    page.unroute("**/api/*")
    wait_for_text(page, ".request", "Nothing was decided.")
    lose_next_response(page, "decide")
    click_button(page, "Approve")
    wait_for_text(page, ".request", "It is decided")
    wait_for_text(page, "#lines", "Paid 10.")
    assert payments == [10]


FAILING_TEAMS = {
    "GuardError": lambda: [make_agent("A", "forbidden", answer_guards=[lambda ctx, output: False])],
    "UnknownAgentError": lambda: [Router("A", lambda ctx: Handoff("Nobody"))],
    "HandoffCycleError": lambda: [
        make_agent("A", *[call_transfer("B")] * 9, handoffs=["B"]),
        make_agent("B", *[call_transfer("A")] * 9, handoffs=["A"]),
    ],
}


@pytest.mark.parametrize("error_type", FAILING_TEAMS)
def test_a_turn_that_an_error_ended_is_marked_failed_and_can_be_found(serve, open_page, error_type):
    team = Team(FAILING_TEAMS[error_type]())
    with pytest.raises(GravityError):
        team.run_sync("Hi", "broken")
    page = open_page(serve(team), "other")
    page.get_by_label("Filter by status").select_option("failed")
    page.locator("#sessions [data-session=broken]").filter(has_text="failed").click()
    wait_for_text(page, "#status", "failed")
    wait_for_text(page, "#lines", f"The turn failed: {error_type}")
    assert get_button(page, "Resume").is_disabled()
    assert not any(text in page.locator("main").inner_text() for text in ("Limits", "()", "max_"))


FAILING_APP = """
from gravity import Agent, Team
from gravity.testing import FunctionModel, call

def look_up() -> str:
    "Look up."
    raise KeyError("in the tool")

def get_reply(request):
    if request.messages[-1]["role"] == "tool":
        raise ZeroDivisionError("in the model")
    return call("look_up")

team = Team([Agent("A", tools=[look_up], model=FunctionModel(get_reply))])
"""


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Starts `gravity ...` as a server, with its standard error in `server.log`."""
    monkeypatch.setenv("BROWSER", "true")
    processes = []

    def start_process(*arguments):
        command = [sys.executable, "-m", "gravity", *arguments, "--port", "0", "--token", "staff"]
        with (tmp_path / "server.log").open("w") as log:
            processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=log, text=True))
        line = next(line for line in processes[-1].stdout if line.startswith("Inspector:"))
        return SimpleNamespace(url=line.split()[1].partition("#")[0])

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def test_an_exception_has_its_location_on_the_page_and_its_traceback_in_the_log(run_cli, open_page, tmp_path):
    (tmp_path / "app.py").write_text(FAILING_APP)
    page = open_page(run_cli("serve", "app:team"))
    send_message(page, "Hi")
    wait_for_text(page, "#lines", "KeyError. Raised at app.py:7.")
    wait_for_text(page, "#lines", "ZeroDivisionError. Raised at app.py:11.")
    wait_for_text(page, "#status", "failed")
    assert "resume()" not in page.locator("main").inner_text()
    log = (tmp_path / "server.log").read_text()
    assert 'raise KeyError("in the tool")' in log
    assert 'raise ZeroDivisionError("in the model")' in log


def test_the_demo_answers_a_message_while_its_refund_waits(run_cli, open_page):
    page = open_page(run_cli("demo", "--serve"))
    wait_for_text(page, ".request", "Approval for refund")
    get_message_box(page).fill("The app crashes")
    get_message_box(page).press("Enter")
    wait_for_text(page, "#lines", "Updating to version 4.2")
    assert get_button(page, "Approve").is_enabled()
