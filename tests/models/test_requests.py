"""What is sent."""

import copy

import pytest

from gravity import OpenAICompatible
from gravity.errors import ConfigError
from gravity.models.base import ModelRequest
from tests.models.conftest import IMAGE, KEY, TextCollector, make_chat_model, make_litellm_model, send_message
from tests.models.fakes import completion_response, error_response, reply_with

PARTS = [{"type": "text", "text": "What is this?"}, IMAGE]
TOOL = {"type": "function", "function": {"name": "a", "parameters": {"type": "object", "properties": {}}}}


@pytest.mark.parametrize("end", ["", "/", "\n", "/chat/completions", "/chat/completions/ "])
async def test_keys_and_addresses_as_people_paste_them(make_model, server, end):
    server.script = [reply_with("Hi")]
    await send_message(make_model(f" {server.url}{end}", api_key=f"{KEY}\n"))
    [request] = server.requests
    assert (request.path, request.headers["authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")


@pytest.mark.parametrize("end", ["", "/chat/completions"])
async def test_a_query_string_stays_at_the_end(server, end):
    server.script = [reply_with("Hi")]
    await send_message(make_chat_model(f"{server.url}{end}?api-version=2025-01-01"))
    assert server.requests[0].path == "/v1/chat/completions?api-version=2025-01-01"
    with pytest.raises(ConfigError, match="OpenAICompatible"):
        make_litellm_model(f"{server.url}{end}?api-version=2025-01-01")


async def test_the_direct_transport_sends_no_key_unless_given_one(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = [reply_with("Hi")]
    await send_message(OpenAICompatible("fake", base_url=server.url))
    assert "authorization" not in server.requests[0].headers


async def test_parameters_reach_the_body(make_model, server):
    server.script = [reply_with("Hi")]
    model = make_model(server.url, temperature=0, extra_body={"top_k": 3}, tool_choice="auto")
    await send_message(model, tools=[TOOL])
    await send_message(model)
    with_tools, without = (request.body for request in server.requests)
    assert with_tools == without | {"tools": [TOOL], "tool_choice": "auto"}
    assert without == {"model": "fake", "messages": without["messages"], "temperature": 0, "top_k": 3}


@pytest.mark.parametrize(
    "options",
    [
        {"url": "localhost:8000"},
        {"url": f"ftp://user:{KEY}@host"},
        {"url": "http://host:port"},
        {"api_key": f"{KEY}\nmore"},
        {"api_key": f"{KEY}…"},
        {"retries": -1},
        {"retries": 1, "max_retries": 2},
        {"timeout": "soon"},
        {"stream": True},
        {"n": 2},
        {"max_concurrency": 0},
    ],
)
def test_bad_options_fail_at_construction(make_model, options):
    with pytest.raises(ConfigError) as caught:
        make_model(**{"url": "http://127.0.0.1/v1", **options})
    assert KEY not in str(caught.value)


async def test_any_text_can_be_sent(model, server):
    server.script = [reply_with("Hi")]
    await send_message(model, "nul \0 half \ud83d whole 😀")
    assert server.requests[0].body["messages"][0]["content"] == "nul \0 half \ufffd whole 😀"


async def test_a_large_request(server):
    server.script = [reply_with("Hi")]
    await send_message(make_chat_model(server.url), "x" * 2**21)
    assert len(server.requests[0].body["messages"][0]["content"]) == 2**21


async def test_the_request_is_left_as_it_was(make_model, server):
    server.script = [error_response(400, "No images"), reply_with("Hi")]
    request = ModelRequest("Agent", [{"role": "user", "content": PARTS}], [TOOL])
    before = copy.deepcopy(request)
    await make_model(server.url, "gemini-3-deepseek").complete(request)
    assert request == before


async def test_a_server_that_refuses_stream_options_is_asked_without(server):
    server.script = [error_response(422, "Extra inputs are not permitted: stream_options"), reply_with("Hi")]
    assert (await send_message(make_chat_model(server.url), collector=TextCollector())).text == "Hi"
    assert ["stream_options" in request.body for request in server.requests] == [True, False]


async def test_cookies_are_not_kept(server):
    server.script = [completion_response("Hi")]
    server.script[0].headers["set-cookie"] = "tenant=1"
    for _ in range(2):
        await send_message(make_chat_model(server.url.replace("127.0.0.1", "localhost")))
    assert "cookie" not in server.requests[1].headers
