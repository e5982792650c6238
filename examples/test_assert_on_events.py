"""Assert on events in a test. Run it with pytest."""

import pytest

from gravity import Agent, HandoffCycleError, Team
from gravity.testing import ScriptedModel, call, record


def make_team(triage_steps, billing_steps):
    billing = Agent("Billing", model=ScriptedModel(billing_steps), handoffs=["Triage"])
    return Team([Agent("Triage", model=ScriptedModel(triage_steps), handoffs=[billing])])


def test_a_double_charge_goes_to_billing():
    team = make_team([call("transfer_to_billing", reason="charged twice")], ["Refunded."])
    with record(team) as events:
        result = team.run_sync("I was charged twice.")
    events.assert_handoffs(("Triage", "Billing"))
    events.assert_emitted("handoff_started", payload={"reason": "charged twice"})
    assert result.output == "Refunded."


def test_billing_cannot_send_the_customer_back():
    team = make_team([call("transfer_to_billing")], [call("transfer_to_triage")])
    with record(team) as events, pytest.raises(HandoffCycleError):
        team.run_sync("I was charged twice.")
    events.assert_order("handoff_started", "handoff_rejected", "run_failed")
