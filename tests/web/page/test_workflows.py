"""An operator's work from start to end."""

from gravity import Human, ModelError, Price, Reply, Team, handoff
from gravity.concurrency import run_blocking
from gravity.demo import desk
from gravity.testing import call
from tests.helpers import get_request_text, make_agent
from tests.web.page.helpers import (
    click_button,
    get_button,
    get_message_box,
    list_events,
    lose_next_response,
    make_refund_desk,
    send_message,
    wait_for_text,
)
from tests.web.teams import REFUND


def test_a_refund_is_edited_approved_and_denied(serve, open_page):
    page = open_page(serve(desk()))
    send_message(page, REFUND)
    wait_for_text(page, "#inbox", "Approve refund")
    wait_for_text(page, ".node.active text", "Billing")
    page.get_by_label("amount").fill("20")
    click_button(page, "Approve with edits")
    wait_for_text(page, "#lines", "Refunded $20.00 for order 1042.")
    wait_for_text(page, "#inbox", "Nothing waits.")
    wait_for_text(page, "#panel", "Request approved by staff")
    for tab, text in [("Agent's view", "You work in billing."), ("Usage", "Billing · stand-in"), ("State", "_1042")]:
        click_button(page, tab)
        page.get_by_role("region", name=tab).get_by_text(text).wait_for()
    send_message(page, REFUND)
    card = page.locator(".request.open")
    card.get_by_label("Reason").fill("Paid already")
    click_button(card, "Deny")
    wait_for_text(page, "#lines", "was not approved")


def test_an_operator_takes_over_replies_hands_on_and_closes(serve, open_page):
    team = desk()
    team.run_sync("The app crashes", "a")
    page = open_page(serve(team))
    click_button(page, "Take over")
    wait_for_text(page, ".request", "With Manager")
    send_message(page, "I am on it.")
    wait_for_text(page, "#lines", "Manager (staff)")
    page.get_by_label("Hand to").select_option("Billing")
    click_button(page, "Hand on")
    wait_for_text(page, "#lines", "What is the order's number?")
    click_button(page, "Take over")
    click_button(page, "Close")
    wait_for_text(page, "#status", "idle")


def test_an_operator_resumes_a_session_that_a_worker_gave_up(serve, open_page):
    team = Team([make_agent("A", ModelError("No such model."), "Here.")])
    run_blocking(lambda: team.submit("Hi", "broken"))
    run_blocking(team.sweep)
    page = open_page(serve(team, sweep_every=None))
    wait_for_text(page, "#status", "failed")
    click_button(page, "Resume")
    wait_for_text(page, "#lines", "Here.")


def test_a_person_answers_the_agent_that_waits(serve, open_page):
    delegation = handoff(Human("Expert"), returns=True)
    agent = make_agent("A", call(delegation.name), "The expert agrees.", handoffs=[delegation])
    team = Team([agent])
    team.run_sync("Hi", "a")
    page = open_page(serve(team))
    get_message_box(page).fill("I agree.")
    click_button(page, "Answer the agent")
    wait_for_text(page, "#lines", "The expert agrees.")
    assert "I agree." in get_request_text(agent)


def test_cost_and_stored_reasoning_are_shown_and_a_signature_is_not(serve, open_page):
    native = {"fields": {"thinking_blocks": [{"thinking": "Two and two.", "signature": "opaque"}]}}
    reply = Reply("Four.", usage={"input_tokens": 1_000, "output_tokens": 500, "cached_tokens": 0}, native=native)
    team = Team([make_agent("A", reply)], prices={"scripted": Price(input=1, output=4)})
    team.run_sync("Sum?", "a")
    page = open_page(serve(team))
    page.locator("#lines").get_by_text("Reasoning").click()
    wait_for_text(page, "#lines", "Two and two.")
    page.locator(".model_finished summary").click()
    wait_for_text(page, ".model_finished pre", "Two and two.")
    assert "opaque" not in page.content()
    click_button(page, "Usage")
    wait_for_text(page, "#panel table", "$0.003")


def test_a_message_is_edited_and_retried_once_and_the_session_is_forked(serve, open_page):
    team = make_refund_desk([])
    for text in ("Hi", "refund 10"):
        team.run_sync(text, "a")
    page = open_page(serve(team))
    wait_for_text(page, ".request", "Approval for refund")
    get_button(page, "Edit and retry").last.click()
    page.get_by_role("textbox", name="Edited message").fill("Never mind")
    lose_next_response(page, "retry")
    click_button(page, "Retry as customer")
    wait_for_text(page, "#lines", "The message was sent.")
    click_button(page, "Retry as customer")
    page.get_by_role("textbox", name="Edited message").wait_for(state="hidden")
    wait_for_text(page, "#lines", "Noted: Never mind")
    wait_for_text(page, "#lines .withdrawn", "refund 10")
    wait_for_text(page, ".request", "Cancelled")
    assert [event.content for event in list_events(team, "a", "user_message")] == ["Hi", "refund 10", "Never mind"]
    get_button(page, "Fork before this").last.click()
    wait_for_text(page, "#title", "a-fork-")
    wait_for_text(page, "#lines", "This session is a copy of a.")
    wait_for_text(page, "#lines .withdrawn", "Never mind")


def test_a_timeline_row_shows_what_the_agent_was_shown_at_that_call(serve, open_page):
    team = Team([make_agent("A", "One.", "Two.", instructions=lambda ctx: "Be brief.")])
    for text in ("First message", "Later message"):
        team.run_sync(text, "a")
    page = open_page(serve(team))
    page.locator(".model_finished summary").first.click()
    click_button(page, "Show what the agent was shown")
    view = page.get_by_role("region", name="Agent's view")
    view.get_by_text("cannot be rebuilt exactly").wait_for()
    assert view.locator("pre").all_inner_texts() == [
        message["content"] for message in team.agents["A"].model.requests[0].messages
    ]
    click_button(page, "Show as of now")
    view.get_by_text("Later message").wait_for()
