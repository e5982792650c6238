"""Forms made from a request's schema."""

import datetime
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, field_validator

from gravity import Ask, Team, tool
from gravity.testing import call
from tests.helpers import make_agent
from tests.web.page.helpers import click_button, list_events, wait_for_text


class Address(BaseModel):
    city: str
    floor: int | None = None

    @field_validator("city")
    @classmethod
    def check_city(cls, city):
        if city == "Atlantis":
            raise ValueError("no delivery there")
        return city


class Delivery(BaseModel):
    amount: Decimal
    speed: Literal["slow", "fast"]
    is_gift: bool
    day: datetime.date
    address: Address
    note: str | None = None
    tags: list[str] = []


def wait_for_error(page, label, text):
    page.locator(".field").filter(has=page.get_by_label(label)).get_by_text(text).wait_for()


def test_an_answer_has_typed_fields_with_nothing_preselected_and_errors_beside_them(serve, open_page):
    def ask() -> Ask[Delivery]:
        """Ask."""
        return Ask("Where to?")

    team = Team([make_agent("A", call("ask"), "Booked.", tools=[ask])])
    team.run_sync("Hi", "a")
    page = open_page(serve(team))
    click_button(page, "Answer")
    for label in ("amount", "speed", "is_gift", "day", "city"):
        wait_for_error(page, label, "This is required.")
    page.get_by_label("amount").fill("12,50")
    page.get_by_label("speed").select_option("fast")
    page.get_by_label("is_gift").select_option("No")
    page.get_by_label("day").fill("2030-02-03")
    page.get_by_label("city").fill("Atlantis")
    page.get_by_label("tags").fill("[oops")
    click_button(page, "Answer")
    wait_for_error(page, "amount", "such as 12.50")
    wait_for_error(page, "tags", "Enter valid JSON")
    page.get_by_label("amount").fill("12.50")
    page.get_by_label("tags").fill('["red"]')
    click_button(page, "Answer")
    wait_for_error(page, "city", "no delivery there")
    page.get_by_label("city").fill("Oslo")
    click_button(page, "Answer")
    wait_for_text(page, "#lines", "Booked.")
    answer = Delivery.model_validate(list_events(team, "a", "request_resolved")[0].value)
    address = Address(city="Oslo")
    assert answer == Delivery(
        amount="12.50", speed="fast", is_gift=False, day="2030-02-03", address=address, tags=["red"]
    )


def test_a_blank_answer_is_refused_and_a_keyboard_suffices_on_a_phone(serve, open_page):
    def ask() -> Ask:
        """Ask."""
        return Ask("Which colour?")

    team = Team([make_agent("A", call("ask"), "Noted.", tools=[ask])])
    team.run_sync("مرحبا، أريد حذاء!", "a")
    page = open_page(serve(team), token="")
    page.set_viewport_size({"width": 360, "height": 640})
    page.get_by_label("Token").wait_for()
    page.keyboard.type("staff\n")
    page.get_by_label("Answer").wait_for()
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "Answer":
            break
    page.keyboard.press("Enter")
    wait_for_error(page, "Answer", "This is required.")
    page.keyboard.type("Red")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    wait_for_text(page, "#lines", "Noted.")
    assert page.locator(".line.user .text").evaluate("element => getComputedStyle(element).direction") == "rtl"
    for pane in ("Inbox and sessions", "Inspect", "Chat"):
        click_button(page, pane)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_markup_stays_text_and_arguments_that_were_not_edited_stay_exact(serve, open_page):
    markup = "<i id=made>x</i>"
    calls = []

    @tool(needs_approval=True)
    async def pay(account: int, note: str, amount: int) -> str:
        """Pay."""
        calls.append((account, note, amount))
        return markup

    arguments = {"account": 2**63 - 1, "note": f"{markup}\r\n", "amount": 1}
    team = Team(
        [make_agent(markup, call("pay", **arguments), call("pay", **arguments | {"amount": 3}), markup, tools=[pay])]
    )
    team.run_sync(markup, markup)
    page = open_page(serve(team))
    page.get_by_label("amount").fill("2")
    click_button(page, "Approve with edits")
    wait_for_text(page, ".request", "Approved with edits by staff")
    card = page.locator(".request.open")
    click_button(card, "Edit as JSON")
    card.get_by_label("Arguments").fill(
        card.get_by_label("Arguments").input_value().replace('"amount": 3', '"amount": 4')
    )
    click_button(card, "Approve with edits")
    wait_for_text(page, "#status", "idle")
    for selector in ("#sessions", "#panel", "#title", "#lines"):
        wait_for_text(page, selector, markup)
    assert page.locator("#made").count() == 0
    assert calls == [(2**63 - 1, f"{markup}\r\n", amount) for amount in (2, 4)]
