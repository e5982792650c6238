import pytest

from gravity.web import Operator
from tests.helpers import get_pending_id
from tests.web.page.helpers import list_events, make_refund_desk

SESSION_COMMANDS = {
    "events": {},
    "view": {"agent": "Billing"},
    "usage": {},
    "watch": {},
    "message": {"text": "Hi", "message_id": "m"},
    "say": {"text": "Hi"},
    "transfer": {"target": "Manager"},
    "resume": {},
    "retry": {"seq": 1, "seen_seq": 9, "text": "Hi", "message_id": "m"},
    "fork": {"fork_id": "own-2"},
    "stop": {"seen_seq": 99},
}


@pytest.mark.parametrize("scope", [{"prefix": "own-"}, {"sessions": lambda session: session.startswith("own-")}])
def test_every_command_and_listing_is_limited_to_the_operators_sessions(mount, scope):
    team = make_refund_desk([])
    team.run_sync("refund 1", "own-1")
    for number in range(60):
        request_id = get_pending_id(team.run_sync("refund 2", f"foreign-{number}"))
    server = mount(team, authorize=lambda request: Operator("staff", **scope))
    for name, body in SESSION_COMMANDS.items():
        assert server.post(f"api/{name}", "staff", {"session": "foreign-59", **body}).status_code == 403, name
    assert server.post("api/decide", "staff", {"id": request_id, "decision": "approve"}).status_code == 404
    assert list_events(team, "foreign-59", "request_resolved") == []
    assert server.post("api/fork", "staff", {"session": "own-1", "fork_id": "foreign-x"}).status_code == 403
    inbox = server.call_api("inbox")
    assert ([row["session_id"] for row in inbox["rows"]], inbox["total"]) == (["own-1"], 1)
    assert [row["id"] for row in server.call_api("sessions")["rows"]] == ["own-1"]
    assert server.call_api("sessions", text=request_id)["rows"] == []
