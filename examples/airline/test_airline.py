import asyncio
import json
import os
from pathlib import Path
from unittest.mock import AsyncMock
from uuid import uuid4

import asyncpg
import pytest
from fastapi.testclient import TestClient

from gravity import Agent, ModelError, Team, ToolError, tool
from gravity.testing import ScriptedModel, crash_test

from .agents import REFUND_OPTIONS, REFUND_TOOLS, build_team, refund
from .api import create_app
from .bookings import Bookings
from .fake_model import make_fake_model

ANN, BOB, MARIA = ({"Authorization": f"Bearer {name}-token"} for name in ("ann", "bob", "maria"))


def execute_sql(dsn, sql):
    async def main():
        connection = await asyncpg.connect(dsn)
        await connection.execute(sql)
        await connection.close()

    asyncio.run(main())


@pytest.fixture
def dsn():
    if not (server := os.environ.get("GRAVITY_TEST_POSTGRES")):
        if os.environ.get("CI"):
            pytest.fail("GRAVITY_TEST_POSTGRES is not set")
        pytest.skip("GRAVITY_TEST_POSTGRES is not set")
    schema = f"airline_{uuid4().hex}"
    dsn = f"{server}{'&' if '?' in server else '?'}search_path={schema}"
    execute_sql(dsn, f"CREATE SCHEMA {schema};" + Path(__file__).with_name("schema.sql").read_text())
    yield dsn
    execute_sql(dsn, f"DROP SCHEMA {schema} CASCADE")


def start_worker(dsn, model=make_fake_model, **options):
    """Return a client of a new worker, signed in as staff."""
    return TestClient(create_app(build_team(dsn, model, **options)), headers=MARIA)


@pytest.fixture
def client(dsn):
    with start_worker(dsn) as client:
        yield client


def send_message(client, text, headers=ANN, message_id=None):
    response = client.post("/chats/1", json={"text": text, "message_id": message_id or uuid4().hex}, headers=headers)
    return [json.loads(line.removeprefix("data: ")) for line in response.raise_for_status().iter_lines() if line]


def list_requests(client):
    return client.get("/staff/inbox").json()


def approve_request(client, request, **body):
    return client.post(f"/staff/requests/{request['id']}/approve", json=body)


def get_refunded_amount(dsn, customer="ann"):
    return asyncio.run(Bookings(dsn, customer).list_all())[0]["refunded"]


def test_triage_hands_off_and_the_reply_streams(client):
    first, *deltas, done = send_message(client, "Move ANN123 to seat 2B")
    assert first == {"type": "handoff_started", "target": "Bookings"}
    assert len(deltas) > 1 and "".join(delta["text"] for delta in deltas) == done["text"] == "ANN123 now has seat 2B."
    assert "2B" in send_message(client, "Show my bookings")[-1]["text"]


def test_a_refund_waits_while_the_chat_goes_on_and_is_paid_once(client, dsn):
    for _ in range(2):
        assert send_message(client, "Refund 200 EUR for ANN123", message_id="m1")[-1]["waiting"] == ["approval"]
    assert "14C" in send_message(client, "Show my bookings")[-1]["text"]
    (request,) = list_requests(client)
    assert get_refunded_amount(dsn) is None

    assert approve_request(client, request, args={"ref": "ANN123", "euros": -1}).status_code == 422
    assert approve_request(client, request, args={"ref": "ANN123", "euros": 150}).status_code == 200
    assert approve_request(client, request).status_code == 409
    assert get_refunded_amount(dsn) == 150
    assert "Refunded 150 EUR" in client.get("/chats/1", headers=ANN).json()[-1]["text"]


def test_a_denied_refund_is_not_paid(client, dsn):
    send_message(client, "Refund 200 EUR for ANN123")
    response = client.post(f"/staff/requests/{list_requests(client)[0]['id']}/deny", json={"reason": "Already flown."})
    assert "Already flown." in response.json()["reply"]
    assert get_refunded_amount(dsn) is None


def test_a_payment_may_be_repeated_with_its_key_only(dsn):
    for _ in range(2):
        asyncio.run(Bookings(dsn, "ann").refund("ANN123", 100, key="first"))
    with pytest.raises(ToolError, match="refunded before"):
        asyncio.run(Bookings(dsn, "ann").refund("ANN123", 50, key="second"))
    assert get_refunded_amount(dsn) == 100


def test_a_crash_at_any_point_pays_once():
    def build_refund_team(store, effect):
        bookings = AsyncMock(Bookings)
        bookings.refund.side_effect = lambda ref, euros, key: effect("paid", key=key)
        return Team([Agent("Refunds", tools=REFUND_TOOLS)], model=make_fake_model, store=store, deps=lambda _: bookings)

    report = asyncio.run(crash_test(build_refund_team, ["Refund 200 EUR for ANN123"]))
    assert report.crashes and all(counts == {"paid": 1} for counts in report.crashes.values())


def test_a_person_takes_a_complaint(client):
    send_message(client, "Refund 200 EUR for ANN123")
    assert send_message(client, "I want to complain")[-1]["waiting"] == ["approval", "human"]
    session = list_requests(client)[-1]["session_id"]
    client.post("/staff/say", json={"session": session, "text": "I am sorry."}).raise_for_status()
    assert client.get("/chats/1", headers=ANN).json()[-1] == {"from": "Staff", "text": "I am sorry."}

    client.post("/staff/close", json={"session": session}).raise_for_status()
    assert send_message(client, "Thanks")[0]["agent"] == "Triage"
    assert [request["kind"] for request in list_requests(client)] == ["approval"]


def test_customers_can_access_only_their_own_data(client):
    send_message(client, "Refund 200 EUR for ANN123")
    (request,) = list_requests(client)
    assert client.get("/chats/1", headers=BOB).json() == []
    for text in ("Move ANN123 to seat 2B", "Refund 10 EUR for ANN123"):
        assert "You have no booking ANN123" in send_message(client, text, BOB)[-1]["text"]
    assert "LIS-OSL" not in send_message(client, "Show my bookings", BOB)[-1]["text"]
    assert client.post(f"/staff/requests/{request['id']}/approve", headers=ANN).status_code == 401
    assert client.get("/staff/transcript", params={"session": "ann/1"}, headers=BOB).status_code == 401
    assert client.get("/chats/1", headers={"Authorization": "Bearer unknown"}).status_code == 401
    assert list_requests(client) == [request]


def test_a_message_is_sent_again_after_an_outage(dsn):
    with start_worker(dsn, ScriptedModel([ModelError("The provider is down."), "Hello."])) as client:
        assert send_message(client, "Hi", message_id="m1") == [{"type": "error"}]
        assert send_message(client, "Hi", message_id="m1")[-1]["text"] == "Hello."
        assert [message["text"] for message in client.get("/chats/1", headers=ANN).json()] == ["Hi", "Hello."]


def test_a_deploy_renames_the_tool_while_a_refund_waits(dsn):
    with start_worker(dsn, refund_tools=[tool(name="refund", **REFUND_OPTIONS)(refund)]) as last_release:
        send_message(last_release, "Refund 200 EUR for ANN123")

    with start_worker(dsn, refund_tools=[tool(name="refund_booking", **REFUND_OPTIONS)(refund)]) as without_old_name:
        response = approve_request(without_old_name, list_requests(without_old_name)[0])
        assert response.status_code == 409 and "no tool 'refund'" in response.json()["detail"]

    with start_worker(dsn) as client:
        send_message(client, "Refund 80 EUR for BOB456", BOB)
        assert [request["tool"] for request in list_requests(client)] == ["refund", "refund_booking"]
        for request in list_requests(client):
            approve_request(client, request).raise_for_status()
    assert (get_refunded_amount(dsn, "ann"), get_refunded_amount(dsn, "bob")) == (200, 80)
