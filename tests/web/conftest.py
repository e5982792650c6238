import json
import socket
import threading
import uuid
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

from gravity.web import App, Customer, Operator


def authorize(request):
    """The token `staff` is an operator's. Any other is that of the customer whose session has this id."""
    name = request.headers.get("authorization", "").removeprefix("Bearer ")
    if name == "staff":
        return Operator("staff")
    return Customer(name) if name else None


@contextmanager
def run_server(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=2))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def parse_events(lines):
    """The events of a stream, each with its SSE id as `seq`."""
    seq = None
    for line in lines:
        if line.startswith("id: "):
            seq = int(line[4:])
        elif line.startswith("data: "):
            yield json.loads(line[6:]) | {"seq": seq}
            seq = None


def make_run_body(thread, text=None, id=None, **fields):
    messages = [] if text is None else [{"id": id or uuid.uuid4().hex, "role": "user", "content": text}]
    return {"threadId": thread, "runId": "run", "messages": messages, **fields}


def get_field_values(events, kind, field):
    return [event[field] for event in events if event["type"] == kind]


def get_text(events):
    return "".join(get_field_values(events, "TEXT_MESSAGE_CONTENT", "delta"))


def make_resume(events, payload=None, status="resolved"):
    return [{"interruptId": events[-1]["outcome"]["interrupts"][0]["id"], "status": status, "payload": payload}]


def list_stored_events(server, session, kind):
    return [event for event in server.call_api("events", session=session)["events"] if event["type"] == kind]


def get_snapshot_contents(events):
    """The contents of the messages in the last snapshot."""
    return [message.get("content") for message in get_field_values(events, "MESSAGES_SNAPSHOT", "messages")[-1]]


class ServerClient:
    def __init__(self, url, http):
        self.url = url
        self.http = http

    def post(self, path, token, data, **headers):
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json", **headers}
        return self.http.post(path, content=data if isinstance(data, bytes) else json.dumps(data), headers=headers)

    def run_turn(self, token, *args, **fields):
        return self._parse_response(self.post("agui", token, make_run_body(*args, **fields)))

    def follow_thread(self, token, thread, after=0, **params):
        headers = {"authorization": f"Bearer {token}", "last-event-id": str(after)}
        return self._parse_response(self.http.get("agui", params={"threadId": thread, **params}, headers=headers))

    def call_api(self, name, **data):
        return self.post(f"api/{name}", "staff", data).raise_for_status().json()

    def _parse_response(self, response):
        assert response.status_code == 200, response.text
        return list(parse_events(response.text.split("\n")))


@pytest.fixture
def mount():
    """`mount(team)` serves the team inside a FastAPI app, under a prefix and so without a lifespan."""
    with ExitStack() as stack:

        def mount_team(team, **options):
            host = FastAPI()
            host.mount("/help/desk", App(team, **{"authorize": authorize, **options}))
            url = f"{stack.enter_context(run_server(host))}/help/desk/"
            return ServerClient(url, stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=30)))

        yield mount_team
