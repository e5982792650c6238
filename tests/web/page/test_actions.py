"""An action goes to what the operator saw."""

import pytest

from gravity import END, Deny, Team, tool
from gravity.concurrency import run_blocking
from gravity.testing import call
from tests.helpers import make_agent
from tests.web.page.helpers import (
    click_button,
    freeze_page,
    get_button,
    get_message_box,
    list_events,
    lose_next_response,
    make_refund_desk,
    send_message,
    wait_for_text,
)


def test_repeated_clicks_approve_one_refund_and_closed_cards_stay(serve, open_page):
    payments = []
    team = make_refund_desk(payments)
    for _ in range(6):
        team.run_sync("Enough messages to scroll.", "a")
    second_id = team.run_sync("refund 10 20", "a").pending[1].id
    page = open_page(serve(team))
    button = get_button(page, "Approve").first
    button.hover()
    box = button.bounding_box()
    button.dblclick()
    wait_for_text(page, ".request", "Approved by staff")
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    assert button.bounding_box() == box
    run_blocking(lambda: team.resolve(second_id, Deny("Too much", by="colleague")))
    wait_for_text(page, ".request", "Denied by colleague")
    assert (payments, page.locator(".request").count()) == ([10], 2)


def test_expired_and_cancelled_cards_stay_with_their_outcome(serve, open_page):
    @tool(needs_approval=True, expires_in=0.001)
    def pay() -> str:
        """Pay."""

    @tool(needs_approval=True)
    def ship() -> str:
        """Ship."""

    team = Team([make_agent("A", call("pay"), call("ship"), tools=[pay, ship])])
    team.run_sync("Hi", "a")
    page = open_page(serve(team, sweep_every=0.05))
    wait_for_text(page, ".request", "Approval for ship")
    run_blocking(lambda: team.cancel_turn("a", by="colleague"))
    wait_for_text(page, ".request", "Expired at")
    wait_for_text(page, ".request", "Cancelled")
    assert [button.is_disabled() for button in get_button(page, "Approve").all()] == [True, True]


@pytest.mark.parametrize("ending", ["colleague closes", "colleague closes unseen", "operator hands on"])
def test_a_reply_is_never_stored_as_the_customer(serve, open_page, ending):
    team = make_refund_desk([])
    team.run_sync("Hi", "a")
    page = open_page(serve(team))
    click_button(page, "Take over")
    wait_for_text(page, ".request", "With Manager")
    get_message_box(page).fill("refund 500")
    if ending == "colleague closes unseen":
        freeze_page(page)
        wait_for_text(page, ".request", "With Manager")
    if ending == "operator hands on":
        page.get_by_label("Hand to").select_option("Billing")
        click_button(page, "Hand on")
        page.locator("#composer .primary:not([aria-disabled=true])").wait_for()
    else:
        run_blocking(lambda: team.transfer("a", END, by="colleague"))
    if ending != "colleague closes unseen":
        wait_for_text(page, ".request", "Ended by")
    get_message_box(page).press("Enter")
    wait_for_text(page, "#composer", "by 'colleague'" if "unseen" in ending else "Not sent")
    assert [event.content for event in list_events(team, "a", "user_message")] == ["Hi"]
    assert list_events(team, "a", "agent_message") == []
    page.get_by_label("Write as the customer").check()
    click_button(page, "Send as customer")
    wait_for_text(page, ".request", "Approval for refund")


def test_a_double_click_on_take_over_only_takes_over(serve, open_page):
    team = make_refund_desk([])
    team.run_sync("Hi", "a")
    page = open_page(serve(team))
    get_button(page, "Take over").dblclick()
    wait_for_text(page, ".request", "With Manager")
    page.mouse.down()
    page.mouse.up()
    send_message(page, "Still here.")
    wait_for_text(page, "#lines", "Manager (staff)")
    assert [request.kind for request in run_blocking(team.store.pending)] == ["human"]


def test_drafts_and_edits_belong_to_their_session_and_request(serve, open_page):
    team = make_refund_desk([])
    team.run_sync("refund 10", "first")
    team.run_sync("refund 20", "second")
    page = open_page(serve(team), "first")
    get_message_box(page).fill("For the first customer")
    page.get_by_label("amount").fill("7")
    page.locator("#inbox").get_by_text("first").locator("xpath=ancestor::button").click()
    assert page.get_by_label("amount").input_value() == "7"
    for session, draft, amount in [("second", "", "20"), ("first", "For the first customer", "7")]:
        page.locator(f"#inbox [data-session={session}]").click()
        wait_for_text(page, "#title", session)
        assert (page.get_by_label("amount").input_value(), get_message_box(page).input_value()) == (amount, draft)


@pytest.mark.parametrize(("command", "event_type"), [("say", "agent_message"), ("message", "user_message")])
def test_a_message_that_is_sent_again_after_a_lost_response_is_stored_once(serve, open_page, command, event_type):
    team = make_refund_desk([])
    team.run_sync("Hi", "a")
    if command == "say":
        run_blocking(lambda: team.transfer("a", "Manager", by="staff"))
    page = open_page(serve(team))
    lose_next_response(page, command)
    send_message(page, "Once.")
    wait_for_text(page, "#composer", "The message was sent")
    with page.expect_response(f"**/api/{command}") as response:
        page.locator("#composer .primary").click()
    assert response.value.ok
    assert [event.content for event in list_events(team, "a", event_type)].count("Once.") == 1


def test_every_argument_is_visible_beside_a_long_one(serve, open_page):
    @tool(needs_approval=True)
    def refund(note: str, amount: int) -> str:
        """Refund."""

    team = Team([make_agent("A", call("refund", note="A long note.\n" * 400, amount=4900), tools=[refund])])
    team.run_sync("Hi", "a")
    page = open_page(serve(team))
    wait_for_text(page, "#inbox", "amount: 4900")
    assert page.get_by_label("amount").input_value() == "4900"
    for element in (page.get_by_label("note"), page.get_by_label("amount"), get_button(page, "Approve")):
        box = element.bounding_box()
        assert 100 < box["y"] < 700 - box["height"]
    page.get_by_text("Show all").click()
    assert page.locator(".request details pre").inner_text().count("A long note.") == 400
