"""The service as the channel sees it."""

from datetime import timedelta
from queue import Queue

import pytest
from fastapi.testclient import TestClient

from gravity import SQLiteStore
from gravity.testing import FunctionModel

from .demo import TOKENS, get_reply
from .service import create_app

TIMEOUT = 30


class Channel:
    """Calls the webhooks, and records what the service sends and what the model is asked."""

    client: TestClient

    def __init__(self):
        self.replies = Queue()
        self.job_ids = Queue()
        self.model_inputs = Queue()

    async def send_message(self, tenant, chat, text):
        self.replies.put((tenant, chat, text))

    async def start_export(self, tenant, chat, job_id):
        self.job_ids.put(job_id)

    async def get_model_reply(self, request):
        self.model_inputs.put(request.messages[-1]["content"])
        return await get_reply(request)

    def post(self, tenant, path, **body):
        headers = {"Authorization": f"Bearer {TOKENS[tenant]}"}
        return self.client.post(f"/{tenant}/chats/ann/{path}", json=body, headers=headers)

    def get_reply(self):
        return self.replies.get(timeout=TIMEOUT)


@pytest.fixture
def channel(tmp_path):
    channel = Channel()
    model = FunctionModel(channel.get_model_reply)
    app = create_app(SQLiteStore(tmp_path / "sessions.db"), model, channel, TOKENS, follow_up_delay=timedelta())
    with TestClient(app) as channel.client:
        yield channel
    assert channel.replies.empty()


def test_tenants_with_the_same_chat_and_message_id_are_separate(channel):
    for tenant in TOKENS:
        assert channel.post(tenant, "messages", id="m1", text=f"Hello {tenant}").json() == {"duplicate": False}
        assert channel.get_reply() == (tenant, "ann", f"You wrote: Hello {tenant}")
    response = channel.client.post("/acme/chats/ann/stop", headers={"Authorization": "Bearer globex-token"})
    assert response.status_code == 401


def test_a_redelivered_message_gets_one_reply(channel):
    channel.post("acme", "messages", id="m1", text="Hello")
    assert channel.post("acme", "messages", id="m1", text="Hello").json() == {"duplicate": True}
    assert channel.get_reply()[2] == "You wrote: Hello"
    assert channel.post("acme", "messages", id="m1", text="Hello").json() == {"duplicate": True}
    assert channel.post("acme", "messages", id="m1", text="Other text").status_code == 409


def test_the_stop_button_ends_the_turn_and_queued_messages_get_one_reply(channel):
    channel.post("acme", "messages", id="m1", text="Write an essay")
    assert channel.model_inputs.get(timeout=TIMEOUT) == "Write an essay"
    channel.post("acme", "messages", id="m2", text="Never mind")
    channel.post("acme", "messages", id="m3", text="Thanks")
    assert channel.post("acme", "stop").json() == {"status": "cancelled"}
    assert channel.get_reply()[2].endswith("Never mind\n\nThanks")


def test_the_chat_continues_during_a_job_whose_result_and_follow_up_arrive_once(channel):
    channel.post("acme", "messages", id="m1", text="Send my invoices")
    job_path = f"jobs/{channel.job_ids.get(timeout=TIMEOUT)}"
    channel.post("acme", "messages", id="m2", text="Still there?")
    assert channel.get_reply()[2] == "You wrote: Still there?"
    assert channel.post("acme", job_path, url="not a URL").status_code == 422
    for is_duplicate in (False, True):
        assert channel.post("acme", job_path, url="https://example.com/1.csv").json() == {"duplicate": is_duplicate}
    assert channel.get_reply()[2] == "Your invoices are at https://example.com/1.csv"
    assert channel.get_reply()[2] == "Was the export what you needed?"
