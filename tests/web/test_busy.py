"""Reaching a running or waiting turn over HTTP: queueing, steering, cancelling and signals."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import pytest

from gravity import Agent, ConfigError, MemoryStore, Team, Wait
from gravity.demo import QUESTION, desk
from gravity.testing import FunctionModel, call
from gravity.web import App, Operator
from tests.helpers import get_request_text, make_agent, wait_until
from tests.web.conftest import (
    get_field_values,
    get_text,
    list_stored_events,
    make_run_body,
    parse_events,
)
from tests.web.teams import REFUND


class BlockingTeam:
    """The model streams some text for the message "slow" and blocks until `release` is set."""

    def __init__(self):
        self.release = threading.Event()
        self.team = Team([Agent("A", model=FunctionModel(self._reply))])

    async def _reply(self, request):
        text = request.messages[-1]["content"]
        if text == "slow":
            await request.on_text("Re: slow")
            await anyio.to_thread.run_sync(self.release.wait, 30, abandon_on_cancel=True)
        return f"Re: {text.split()[-1]}"

    def wait_until_queued(self):
        wait_until(lambda: anyio.run(self.team.store.read_commands, "a"))


@pytest.fixture
def blocking():
    blocking = BlockingTeam()
    yield blocking
    blocking.release.set()


@contextmanager
def start_slow_turn(server):
    """Yields the rest of the run's events, once its model is blocked."""
    body = make_run_body("a", "slow", "m1")
    with server.http.stream("POST", "agui", json=body, headers={"authorization": "Bearer a"}) as response:
        events = parse_events(response.iter_lines())
        assert any(event.get("delta") for event in events)
        yield events


def test_a_queued_message_streams_only_its_own_turn(mount, blocking):
    server = mount(blocking.team)
    with start_slow_turn(server) as first, ThreadPoolExecutor() as pool:
        second = pool.submit(server.run_turn, "a", "a", "next")
        blocking.wait_until_queued()
        blocking.release.set()
        assert list(first)[-1]["result"] == "Re: slow"
        assert (get_text(second.result()), second.result()[-1]["result"]) == ("Re: next", "Re: next")


def test_a_steering_message_joins_the_running_turn(mount, blocking):
    server = mount(blocking.team, on_busy="steer")
    with start_slow_turn(server) as first, ThreadPoolExecutor() as pool:
        second = pool.submit(server.run_turn, "a", "a", "next")
        blocking.wait_until_queued()
        blocking.release.set()
        assert list(first)[-1]["result"] == second.result()[-1]["result"] == "Re: next"
    assert len(list_stored_events(server, "a", "run_completed")) == 1
    # The stream attaches before or after the holder takes its message, so the reply is text or in a snapshot.
    assert "Re: next" in json.dumps(second.result()[:-1])


def test_an_interrupting_message_cancels_the_running_turn(mount, blocking):
    server = mount(blocking.team, on_busy="interrupt")
    with start_slow_turn(server) as first:
        assert get_text(server.run_turn("a", "a", "next")) == "Re: next"
        assert list(first)[-1]["outcome"] == {"type": "cancelled"}
    with pytest.raises(ConfigError, match="on_busy"):
        App(desk(), authorize=lambda request: None, on_busy="keep")


def test_a_customer_stops_their_turn_through_another_server(mount, blocking):
    server = mount(blocking.team, max_turns=1)
    other_server = mount(blocking.team)
    with start_slow_turn(server) as events:
        assert other_server.post("agui/cancel", "b", {"threadId": "a"}).status_code == 403
        assert other_server.post("agui/cancel", "a", {"threadId": "a"}).json() == {"status": "cancelled"}
        rest = list(events)
    assert [event["type"] for event in rest] == ["TEXT_MESSAGE_END", "STEP_FINISHED", "RUN_FINISHED"]
    replay = server.follow_thread("a", "a")
    assert rest[-1]["outcome"] == replay[-1]["outcome"] == {"type": "cancelled"}
    assert get_text(replay) == "slowRe: slow"
    assert list_stored_events(server, "a", "run_cancelled")[0]["by"] == "customer"


def test_only_an_operator_cancels_a_turn_that_waits_for_staff(mount):
    server = mount(desk())
    server.run_turn("a", "a", REFUND)
    assert server.post("agui/cancel", "a", {"threadId": "a"}).status_code == 403
    assert server.post("agui/cancel", "staff", {"threadId": "a"}).json() == {"status": "cancelled"}
    assert server.call_api("inbox")["rows"] == []


def test_cancelling_an_unknown_thread_stores_nothing(mount):
    server = mount(desk())
    assert server.post("agui/cancel", "a", {"threadId": "a"}).status_code == 200
    assert server.call_api("sessions")["rows"] == []


async def charge_card() -> Wait:
    """Charge the card."""
    return Wait("payment-7", schema=int)


def test_a_wait_is_no_interrupt_and_only_an_operator_sends_its_signal(mount):
    agent = make_agent("A", call("charge_card"), "Still waiting.", "Paid.", tools=[charge_card])
    server = mount(agent)
    first = server.run_turn("a", "a", "Pay")
    assert (first[-1]["outcome"], get_field_values(first, "CUSTOM", "name")) == ({"type": "success"}, ["waiting"])
    assert not any(word in json.dumps(first) for word in ("payment", "charge"))
    assert get_field_values(server.follow_thread("staff", "a"), "CUSTOM", "value") == [{"signal": "payment-7"}]
    request_id = list_stored_events(server, "a", "request_opened")[0]["request_id"]
    resume = [{"interruptId": request_id, "status": "resolved", "payload": 1}]
    for token in ("a", "staff"):
        assert server.post("agui", token, make_run_body("a", resume=resume)).status_code == 403
    second = server.run_turn("a", "a", "Done yet?")
    assert get_text(second) == "Still waiting."

    signal = {"threadId": "a", "signal": "payment-7", "data": 4200, "messageId": "delivery-1"}
    for token, changes, status in [
        ("a", {}, 403),
        ("staff", {"data": "much"}, 422),
        ("staff", {"signal": ""}, 422),
        ("staff", {"threadId": "b"}, 404),
    ]:
        assert server.post("agui/signal", token, signal | changes).status_code == status
    assert [server.post("agui/signal", "staff", signal).json()["duplicate"] for _ in range(2)] == [False, True]
    assert get_text(server.follow_thread("a", "a", second[-1]["seq"], wait=True)) == "Paid."
    assert "4200" in get_request_text(agent)


def test_a_customer_gets_the_reply_to_a_scheduled_prompt_but_not_its_note(mount):
    team = Team([make_agent("A", "Hello.", "How did it go?")])
    server = mount(team)
    server.run_turn("a", "a", "Hi", "m1")
    anyio.run(team.schedule_prompt, "a", "secret note")
    wait_until(lambda: len(list_stored_events(server, "a", "run_completed")) == 2)
    replay = server.follow_thread("a", "a")
    assert get_text(replay) == "HiHello.How did it go?"
    assert "secret" not in json.dumps([replay, server.run_turn("a", "a", "Hi", "m1")])


@pytest.mark.parametrize("limit", [{"sessions": "acme/1"}, {"prefix": "acme/"}, {"sessions": lambda id: "acme" in id}])
def test_a_limited_operator_reaches_only_their_sessions(mount, limit):
    server = mount(desk(), authorize=lambda request: Operator("lead", **limit))
    for thread, is_allowed in [("acme/1", True), ("other/1", False)]:
        responses = [
            server.post("agui", "lead", make_run_body(thread, QUESTION)),
            server.http.get("agui", params={"threadId": thread}),
            server.post("agui/cancel", "lead", {"threadId": thread}),
            server.post("agui/signal", "lead", {"threadId": thread, "signal": "paid"}),
        ]
        assert [response.status_code for response in responses] == ([200, 200, 200, 202] if is_allowed else [403] * 4)


def test_servers_on_two_namespaces_share_no_thread(mount):
    store = MemoryStore()
    first, second = (mount(desk(store=store.with_namespace(name))) for name in ("first", "second"))
    request_id = first.run_turn("a", "a", REFUND)[-1]["outcome"]["interrupts"][0]["id"]
    assert second.run_turn("a", "a", QUESTION)[-1]["outcome"] == {"type": "success"}
    assert "Please refund" not in get_text(second.follow_thread("staff", "a"))
    assert second.post("api/decide", "staff", {"id": request_id, "decision": "approve"}).status_code == 404
    assert [len(server.call_api("inbox")["rows"]) for server in (first, second)] == [1, 0]
