"""Every example runs as a user would run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.fakes import FakeServer, reply_with

EXAMPLES = Path(__file__).parent.parent / "examples"
SCRIPTS = sorted(
    path.relative_to(EXAMPLES).as_posix()
    for path in EXAMPLES.rglob("*.py")
    if not path.name.startswith(("_", "test_")) and path.parent.name not in ("airline", "webhook")
)
EXPECTED_OUTPUTS = {
    "chain_in_a_loop.py": "Triage -> Support -> Billing: The second charge is reversed.",
    "listen_to_events.py": "paging Support: urgent",
    "remote_agent.py": "Desk -> Courier: Parcel 1042 goes to 12 Quay Street.",
    "refund_approval.py": "Payments: ['100 EUR to customer-42']",
    "routing/back_and_forth.py": "Researcher -> Writer -> Researcher -> Writer: Since 1874",
    "routing/chain.py": "Outline -> Draft -> Edit -> Translate: Fermé lundi",
    "routing/escalation.py": "Level 2 escalates 'data loss', having tried ['restart', 'sync settings']",
    "routing/hub.py": "Weather -> Hub: Take the 9:04",
    "routing/keywords.py": "Keywords -> Shipping: It takes three days.",
    "routing/last_three.py": "How can I help with order 1042?\n</agent_message>",
    "routing/map_documents.py": "25 complaints in 100 documents",
    "routing/nested_team.py": "Approving refund({'order': 1042})",
    "routing/parallel_review.py": "Backups are not encrypted.\nApproving: ['Finance wants to call",
    "routing/person.py": "Staff -> Assistant: The fee is waived.",
    "routing/steps.py": "{'step': 'resolve', 'facts': ['order 1042', 'cracked screen']}",
    "routing/triage.py": "Triage -> Technical Support: Please update the app.",
    "routing/vip.py": "Desk -> Concierge: Of course",
    "support_desk.py": "Billing: Order 1042",
    "typed_support.py": "Refund of 49 EUR for order 1042",
}
"""A substring of each script's output. A new example needs a line here."""


def run_example(script, directory, **variables):
    env = {name: value for name, value in os.environ.items() if name not in ("MODEL", "BASE_URL", "API_KEY")}
    env |= {"PYTHONUTF8": "1", **variables}
    process = subprocess.run(
        [sys.executable, EXAMPLES / script], cwd=directory, env=env, capture_output=True, encoding="utf-8", timeout=120
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("script", sorted({*SCRIPTS, *EXPECTED_OUTPUTS}))
def test_an_example_runs(script, tmp_path):
    output = run_example(script, tmp_path)
    assert script in EXPECTED_OUTPUTS, f"Add a substring of this output to EXPECTED_OUTPUTS:\n{output}"
    assert EXPECTED_OUTPUTS[script] in output


def test_an_example_runs_on_a_named_model(tmp_path):
    with FakeServer(reply_with("From billing."), reply_with("From shipping.")) as server:
        output = run_example("routing/keywords.py", tmp_path, MODEL="some-model", BASE_URL=server.url)
    assert "Keywords -> Shipping: From shipping." in output
    assert len(server.requests) == 2
