import json
import os
import socket
import time
import warnings
from types import SimpleNamespace

import anyio
import pytest

from gravity import LiteLLM, ModelError, OpenAICompatible
from gravity._runtime.backoff import Backoff
from gravity.models._transport import call
from gravity.models._transport.rate_limits import rate_limits
from gravity.models.base import ModelRequest, call_model
from tests.models.fakes import FakeServer, make_call

KEY = "k3y-Zq81xLmw04Ptv"
PROVIDER_PREFIXES = ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "DEEPSEEK_", "OPENROUTER_", "OR_", "GROQ_", "XAI_")
PNG_DATA = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PDF_DATA = "JVBERi0xLjQKJSVFT0YK"
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_DATA}"}}
PDF = {"type": "file", "file": {"filename": "receipt.pdf", "file_data": f"data:application/pdf;base64,{PDF_DATA}"}}


def make_chat_model(url, name="fake", **options):
    return OpenAICompatible(name, base_url=url, **{"api_key": KEY, **options})


def make_litellm_model(url, name="fake", **options):
    return LiteLLM(f"openai/{name}", api_base=url, **{"api_key": KEY, **options})


class TextCollector(list):
    """The arguments of each call of `on_text`."""

    async def __call__(self, text):
        self.append(text)

    @property
    def text(self):
        return "".join(each or "\0" for each in self).rpartition("\0")[2]


async def send_message(model, content="Hello", *, collector=None, tools=(), **fields):
    messages = [{"role": "user", "content": content}]
    return await call_model(model, ModelRequest("Agent", messages, list(tools), on_text=collector, **fields))


async def capture_error(model, content="Hello", **options):
    with pytest.raises(ModelError) as caught:
        await send_message(model, content, **options)
    return caught.value


async def run_turn(team, text, session, collector):
    """Run one turn, as a stream if there is a `collector`."""
    if collector is None:
        return await team.run(text, session)
    async with team.stream(text, session) as stream:
        async for event in stream:
            if event.type in ("text_delta", "text_reset"):
                collector.append(getattr(event, "text", None))
    return stream.result


def make_tool(name, schema=None):
    schema = schema or {"type": "object", "properties": {"id": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}


class CallChain:
    """A conversation in which each call is answered at once."""

    def __init__(self, collector=None):
        messages = [{"role": "user", "content": "Hello"}]
        self.request = ModelRequest("Agent", messages, [make_tool("lookup")], on_text=collector)

    async def call_model(self, model):
        reply = await call_model(model, self.request)
        self.add_reply(reply.calls, json.loads(json.dumps(reply.native)), reply.text)
        return reply

    def add_reply(self, tool_calls, native=None, text=""):
        messages = self.request.messages
        calls = [make_call(*each, id=f"id{len(messages):05}{index:02}") for index, each in enumerate(tool_calls)]
        if native is not None:
            self.request.native[len(messages)] = native
        if calls:
            messages.append({"role": "assistant", "content": text or None, "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": each["id"], "content": "Found"} for each in calls]
        else:
            messages += [{"role": "assistant", "content": text or "Yes."}, {"role": "user", "content": "Go on."}]


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(call, "BACKOFF", Backoff(0, 0))


@pytest.fixture(autouse=True)
def ignore_litellm_warnings():
    """litellm takes a warning that is raised as an error for a failed request."""
    warnings.filterwarnings("ignore", "Pydantic serializer warnings")


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    """No test may reach a provider with the developer's own key or base URL."""
    for name in list(os.environ):
        if name.startswith(PROVIDER_PREFIXES):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def allow_loopback_only(monkeypatch):
    """A routing bug must not send a request to a provider's default host."""
    resolve_host = socket.getaddrinfo

    def resolve_loopback_host(host, *args, **options):
        assert host in ("127.0.0.1", "localhost"), f"Tried to reach {host}"
        return resolve_host(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_host)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def isolate_rate_limits(monkeypatch):
    """Ports are reused, so a `Retry-After` must not outlast its test."""
    monkeypatch.setattr(rate_limits, "_values", {})


@pytest.fixture
def delays(monkeypatch):
    """The arguments of `anyio.sleep`, which returns at once and advances `time.monotonic`."""
    recorded = []
    get_real_time = time.monotonic

    async def sleep(seconds):
        recorded.append(seconds)

    monkeypatch.setattr(call, "BACKOFF", Backoff(0.5, 8, 0.5))
    monkeypatch.setattr(anyio, "sleep", sleep)
    clock = SimpleNamespace(monotonic=lambda: get_real_time() + sum(recorded))
    monkeypatch.setattr("gravity.models._transport.rate_limits.time", clock)
    return recorded


@pytest.fixture
def server():
    with FakeServer() as fake:
        yield fake


@pytest.fixture(params=[make_chat_model, make_litellm_model])
def make_model(request):
    return request.param


@pytest.fixture
def model(make_model, server):
    return make_model(server.url)


@pytest.fixture(params=["plain", "streamed"])
def collector(request):
    return TextCollector() if request.param == "streamed" else None
