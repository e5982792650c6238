"""Parallel handoffs over AG-UI."""

import json

from tests.web.conftest import get_field_values, get_text, make_resume
from tests.web.teams import make_review_team


def test_a_customer_sees_nothing_of_a_branch_at_any_cursor(mount):
    server = mount(make_review_team())
    first = server.run_turn("a", "a", "Review", "m1")
    server.run_turn("staff", "a", resume=make_resume(first, {"approved": True}))
    replay = server.follow_thread("a", "a")
    assert (get_text(replay), get_field_values(replay, "STEP_STARTED", "stepName")) == ("ReviewReviewed.", ["Lead"])
    responses = [first, server.run_turn("a", "a", "Review", "m1")]
    responses += [server.follow_thread("a", "a", after) for after in range(replay[-1]["seq"])]
    assert "secret" not in json.dumps(responses).lower()


def test_each_branch_is_a_subagent_for_an_operator(mount):
    server = mount(make_review_team())
    first = server.run_turn("staff", "a", "Review")
    names = {event["subagentRunId"]: event["name"] for event in first if event["type"] == "SUBAGENT_STARTED"}
    assert sorted(names.values()) == ["SecretBuyer", "SecretReader"]
    calls = [event for event in first if event["type"] == "TOOL_CALL_START" and "subagentRunId" in event]
    assert {event["toolCallName"]: names[event["subagentRunId"]] for event in calls} == {
        "pay": "SecretBuyer",
        "lookup": "SecretReader",
    }
    results = {
        names[each["subagentRunId"]]: each.get("result") for each in first if each["type"] == "SUBAGENT_FINISHED"
    }
    assert results == {"SecretBuyer": None, "SecretReader": "secret finding"}
    second = server.run_turn("staff", "a", resume=make_resume(first, {"approved": True}))
    assert get_field_values(second, "SUBAGENT_FINISHED", "result") == ["secret receipt"]
    assert get_text(first) + get_text(second) == "Reviewed."
