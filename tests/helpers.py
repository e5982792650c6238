"""Helpers that more than one test directory uses."""

import json
import os
import socket
import time

import pytest

from gravity import Agent, GuardError, tool
from gravity.testing import CrashingStore, FunctionModel, ScriptedModel, call
from tests.rules import check_request

WAIT_TIMEOUT = 30
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


class CheckedModel(ScriptedModel):
    """A `ScriptedModel` that checks each request against the providers' rules."""

    def __init__(self, *steps, **options):
        super().__init__(steps, **options)

    async def complete(self, request):
        check_request(request)
        return await super().complete(request)


class CrashOnEventStore(CrashingStore):
    """Crashes at the first write that contains an event of `event_type`: after the write if `stored`, else before."""

    def __init__(self, store, event_type, *, stored=False):
        super().__init__(store)
        self.event_type = event_type
        self.stored = stored

    async def append(self, batch):
        if any(json.loads(event)["type"] == self.event_type for event in batch.facts):
            if self.stored:
                await super().append(batch)
            self.dead = True
        return await super().append(batch)


def make_agent(name, *steps, **options):
    """Return an agent whose model is a `CheckedModel` of `steps`."""
    return Agent(name, model=CheckedModel(*steps), **options)


def call_transfer(agent_name, **arguments):
    """Return a script step that calls the default handoff tool of `agent_name`."""
    return call(f"transfer_to_{agent_name.lower()}", **arguments)


def dump_messages(request):
    """Return the messages of a model request as one JSON string."""
    return json.dumps(request.messages, ensure_ascii=False)


def get_request(owner, index=-1):
    """Return a request that the scripted model of `owner`, an agent or a team, received."""
    return owner.model.requests[index]


def get_request_text(owner, index=-1):
    """Return the messages of `get_request(owner, index)` as one JSON string."""
    return dump_messages(get_request(owner, index))


def get_offered_tools(owner, index=-1):
    """Return the tool definitions of `get_request(owner, index)`, by name."""
    return {tool["function"]["name"]: tool["function"] for tool in get_request(owner, index).tools}


def get_tool_results(owner, index=-1):
    """Return the contents of the tool messages of `get_request(owner, index)`."""
    return [message["content"] for message in get_request(owner, index).messages if message["role"] == "tool"]


def get_pending_id(result):
    """Return the id of the only pending request of `result`."""
    (request,) = result.pending
    return request.id


def lookup(key: str) -> str:
    """Look something up."""
    return f"found-{key}"


@tool(name="pay", needs_approval=True)
def gated_pay(amount: int) -> str:
    """Pay."""
    return "receipt-77"


def make_echo_model():
    """Return a model that replies with its whole request, so that a summary contains all that it was given."""
    return FunctionModel(dump_messages)


def reject_card_numbers(ctx):
    """A guard that checks the user's message."""
    if "4242" in ctx.input:
        raise GuardError("No card numbers.")


def reject_forbidden(ctx):
    """A guard that checks the user's message, the caller's note and the handoff payload."""
    if "forbidden" in f"{ctx.input} {ctx.note} {ctx.payload}":
        raise GuardError("refused")


def raise_error(*args):
    """A failing hook. Its message stands for a secret that must reach neither a model nor the journal."""
    raise RuntimeError("s3cret")


def wait_until(condition):
    """Block until `condition()` is true. For state that another thread or process changes."""
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after {WAIT_TIMEOUT} s in process {os.getpid()}"
        time.sleep(0.005)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def skip_unless_ci(reason):
    """Skip a test whose prerequisite is missing. In CI, where all are installed, fail it."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
