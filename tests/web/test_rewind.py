"""Edits and regenerates, which rewind the session."""

import functools

import anyio
import pytest

from gravity import Ask, ModelError, Team, handoff
from gravity.demo import desk
from gravity.testing import call
from gravity.transcript import read_transcript
from gravity.web import Customer
from tests.helpers import call_transfer, get_request_text, lookup, make_agent
from tests.web.conftest import (
    get_snapshot_contents,
    get_text,
    list_stored_events,
    make_resume,
    make_run_body,
)
from tests.web.teams import REFUND, make_shoe_shop


def test_the_same_run_id_is_a_retry_and_a_new_one_regenerates_on_any_server(mount):
    team = Team([make_agent("A", "First.", "Second.")])
    first, second = mount(team), mount(team)
    first.run_turn("a", "a", "Hi", "m1", runId="r1")
    assert second.run_turn("a", "a", "Hi", "m1", runId="r1")[-1]["result"] == "First."
    assert get_text(second.run_turn("a", "a", "Hi", "m1", runId="r2")) == "Second."
    assert get_snapshot_contents(first.run_turn("a", "a", "Hi", "m1", runId="r2")) == ["Hi", "Second."]
    assert "First." not in get_request_text(team.agents["A"])
    assert len(list_stored_events(first, "a", "rewound")) == 1


def test_an_edit_withdraws_its_turn_and_all_later_ones(mount):
    team = Team([make_agent("A", "One.", "Two.", "Three.", "Edited.")])
    server = mount(team)
    runs = [server.run_turn("a", "a", text, text, runId=text) for text in ("red", "green", "blue")]
    assert get_text(server.run_turn("a", "a", "black", "green", runId="edit")) == "Edited."
    assert not any(word in get_request_text(team.agents["A"]) for word in ("green", "blue"))
    expected = ["red", "One.", "black", "Edited."]
    assert [message.text for message in anyio.run(read_transcript, team, "a")] == expected
    assert get_text(server.follow_thread("a", "a")) == "".join(expected)
    missed = server.follow_thread("a", "a", runs[-1][-1]["seq"])
    assert (get_snapshot_contents(missed), get_text(missed)) == (["red", "One."], "blackEdited.")
    for text in ("green", "blue"):  # late retries
        assert server.post("agui", "a", make_run_body("a", text, text, runId=text)).status_code == 409


def test_a_message_without_a_client_id_can_be_edited(mount):
    team = Team([make_agent("A", "One.", "Two.")])
    anyio.run(team.run, "Hi", "a")
    message_id = anyio.run(read_transcript, team, "a")[0].id
    server = mount(team)
    assert get_text(server.run_turn("a", "a", "Hello", message_id)) == "Two."
    assert get_snapshot_contents(server.run_turn("a", "a", "Hello", message_id)) == ["Hello", "Two."]


def test_a_message_that_a_guard_refused_can_be_edited(mount):
    server = mount(make_agent("A", "Hello.", guards=[lambda ctx: ctx.input != "rude"]))
    assert server.run_turn("a", "a", "rude", "m1")[-1]["code"] == "refused"
    assert get_text(server.run_turn("a", "a", "polite", "m1")) == "Hello."


def test_a_customer_may_rewind_past_a_handoff(mount):
    triage = make_agent("Triage", call_transfer("Sales"), "Triage here.", handoffs=[make_agent("Sales", "Sales here.")])
    server = mount(Team([triage]))
    server.run_turn("a", "a", "Buy", "m1")
    assert get_text(server.run_turn("a", "a", "Hello", "m1")) == "Triage here."


def make_tool_team():
    return Team([make_agent("A", call("lookup", key="k"), "Found.", "Again.", tools=[lookup])])


def make_callback_team():
    transfer = handoff(make_agent("B", "Here."), on_handoff=lambda ctx: None)
    return Team([make_agent("A", call(transfer.name), "Again.", handoffs=[transfer])])


@pytest.mark.parametrize(
    ("make_team", "text"), [(make_tool_team, "Hi"), (make_callback_team, "Hi"), (make_shoe_shop, "Hi"), (desk, REFUND)]
)
def test_a_customer_cannot_rewind_past_a_tool_or_a_request(mount, make_team, text):
    server = mount(make_team())
    server.run_turn("a", "a", text, "m1")
    for body in (make_run_body("a", text, "m1", runId="regenerate"), make_run_body("a", "Other", "m1")):
        assert server.post("agui", "a", body).status_code == 403
    assert list_stored_events(server, "a", "rewound") == []


def test_a_customer_cannot_rewind_past_an_operators_transfer(mount):
    server = mount(Team([make_agent("A", "Hello."), make_agent("B", "B here.")]))
    server.run_turn("a", "a", "Hi", "m1")
    server.call_api("transfer", session="a", target="B")
    assert server.post("agui", "a", make_run_body("a", "Other", "m1")).status_code == 403


def test_the_app_may_let_a_customer_rewind_past_a_tool(mount):
    team = make_tool_team()
    server = mount(team, authorize=lambda request: Customer("a", may_rewind=True))
    server.run_turn("a", "a", "Hi", "m1")
    assert get_text(server.run_turn("a", "a", "Hi", "m1", runId="regenerate")) == "Again."
    assert "found-k" in get_request_text(team.agents["A"])


def test_an_operators_edit_cancels_the_open_approval(mount):
    server = mount(desk())
    first = server.run_turn("a", "a", REFUND, "m1")
    approving_edit = make_run_body("a", "The app crashes", "m1", resume=make_resume(first, {"approved": True}))
    assert server.post("agui", "staff", approving_edit).status_code == 409
    edited = server.run_turn("staff", "a", "The app crashes", "m1", resume=make_resume(first, status="cancelled"))
    assert ("4.2" in get_text(edited), server.call_api("inbox")["rows"]) == (True, [])


def test_a_new_run_id_continues_a_turn_that_an_error_left_open(mount):
    server = mount(make_agent("A", call("lookup", key="k"), ModelError("Down."), "Found.", tools=[lookup]))
    assert server.run_turn("a", "a", "Hi", "m1")[-1]["code"] == "failed"
    assert server.run_turn("a", "a", "Hi", "m1", runId="again")[-1]["result"] == "Found."
    assert len(list_stored_events(server, "a", "tool_started")) == 1


def test_a_retry_of_a_redacted_message_is_no_edit(mount):
    server = mount(Team([make_agent("A", "Noted.")], redact=lambda text: text.replace("4242", "****")))
    for _ in range(2):
        assert server.run_turn("a", "a", "Card 4242", "m1")[-1]["result"] == "Noted."
    assert list_stored_events(server, "a", "rewound") == []


def test_a_retry_of_a_redacted_answer_is_no_conflict(mount):
    async def ask_card() -> Ask:
        """Ask."""
        return Ask("Which card?")

    agent = make_agent("A", call("ask_card"), "Noted.", tools=[ask_card], redact=lambda text: text.replace("42", "**"))
    server = mount(agent)
    resume = make_resume(server.run_turn("a", "a", "Hi"), "Card 4242")
    assert [server.run_turn("a", "a", resume=resume)[-1]["result"] for _ in range(2)] == ["Noted."] * 2


def test_a_customer_may_regenerate_a_turn_that_they_stopped(mount):
    team = Team([make_agent("A", "Hello.")])
    server = mount(team, sweep_every=None)
    anyio.run(functools.partial(team.submit, "Hi", "a", message_id="m1"))
    assert server.post("agui/cancel", "a", {"threadId": "a"}).json() == {"status": "cancelled"}
    assert get_text(server.run_turn("a", "a", "Hi", "m1")) == "Hello."


def test_a_steering_message_cannot_be_edited(mount):
    async def steer() -> str:
        """Send a steering message."""
        await team.submit("Also this", "a", on_busy="steer", message_id="m2")
        return "Sent."

    team = Team([make_agent("A", call("steer"), "Done.", tools=[steer])])
    anyio.run(team.run, "Hi", "a")
    server = mount(team)
    response = server.post("agui", "a", make_run_body("a", "Edited", "m2"))
    assert (response.status_code, list_stored_events(server, "a", "rewound")) == (409, [])
