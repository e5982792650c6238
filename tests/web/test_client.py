import json
import shutil
import subprocess
from pathlib import Path

import pytest

from gravity import Human, Team
from gravity.testing import call
from gravity.web import Customer, Operator
from tests.helpers import gated_pay, make_agent, skip_unless_ci
from tests.web.teams import make_review_team, make_shoe_shop

CLIENT = Path(__file__).parent / "client"


def run_client(script, *arguments):
    """The script's output, as JSON data."""
    if not (shutil.which("node") and (CLIENT / "node_modules").exists()):
        skip_unless_ci("@ag-ui/client is not installed; see CONTRIBUTING.md")
    process = subprocess.run(["node", CLIENT / script, *arguments], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)


@pytest.mark.parametrize("token", ["a", "staff"])
def test_the_official_client_completes_a_turn_with_a_handoff_a_pause_and_a_resume(mount, token):
    assert run_client("turn.js", f"{mount(make_shoe_shop()).url}agui", token) == {
        "steps": ["Triage", "Sales", "Sales"],
        "question": "Which size?",
        "result": "Size noted.",
        "messages": ["Shoes, please", "Size noted."],
        "open": [],
    }


def test_the_official_client_edits_regenerates_approves_runs_a_tool_and_talks_to_a_person(mount):
    def authorize(request):
        return Operator("staff") if "staff" in request.headers["authorization"] else Customer("a", approves="pay")

    steps = ["First.", "Second.", "Third.", call("pay", amount=5), "Paid.", call("locate"), "In Oslo."]
    team = Team([make_agent("A", *steps, tools=[gated_pay]), Human("Manager")])
    stages = run_client("conversation.js", mount(team, authorize=authorize, client_tools=["locate"]).url)
    assert stages["edit"] == ["Hello", "Second."]
    assert stages["regenerate"] == ["Hello", "Third."]
    assert stages["approvalRequest"] == ["tool_call", '{"amount": 5}']
    assert stages["approval"][2:] == ["Pay", "pay", '{"status": "ok"}', "Paid."]
    assert stages["clientTool"][6:] == ["Where am I?", "locate", "Oslo", "In Oslo."]
    assert stages["takeover"][-2:] == ["Anyone there?", "Yes."]


def test_the_official_client_accepts_branches_as_subagents(mount):
    assert run_client("subagents.js", mount(make_review_team()).url) == {"result": "Reviewed.", "subagentCount": 2}
