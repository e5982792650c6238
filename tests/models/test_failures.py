"""Retries, fallbacks, and what errors say."""

import json
import socket
import threading
import traceback

import pytest

from gravity import Agent, ContentFilterError, Team
from gravity.errors import ConfigError, ContextOverflowError, ModelError
from gravity.models.fallback import Fallback
from gravity.models.litellm import LiteLLM
from gravity.testing import record
from tests.models.conftest import IMAGE, KEY, TextCollector, capture_error, make_chat_model, send_message
from tests.models.fakes import (
    DISCONNECT,
    FakeServer,
    Response,
    completion_response,
    error_response,
    json_response,
    make_chunk,
    reply_with,
    stream_response,
)
from tests.models.providers import PROTOCOLS


@pytest.mark.parametrize(
    "response",
    [
        error_response(408),
        error_response(409),
        error_response(429),
        error_response(500),
        error_response(503),
        error_response(529),
        DISCONNECT,
    ],
)
async def test_a_retryable_error_is_retried_twice(model, server, collector, response, delays):
    server.script = [response, response, reply_with("Hi"), response]
    assert (await send_message(model, collector=collector)).text == "Hi"
    assert 0.25 <= delays[0] <= 0.5 <= delays[1] <= 1
    error = await capture_error(model, collector=collector)
    assert (len(server.requests), error.retryable, error.status) == (6, True, response.status or None)


@pytest.mark.parametrize("spelling", ["retries", "max_retries", "num_retries"])
@pytest.mark.parametrize("count", [0, 3])
async def test_retries_do_not_multiply(make_model, server, spelling, count):
    server.script = [error_response(500)]
    await capture_error(make_model(server.url, **{spelling: count}))
    assert len(server.requests) == count + 1
    assert spelling not in server.requests[0].body


@pytest.mark.parametrize(("header", "seconds"), [({"retry_after": "7"}, 7), ({"retry_after_ms": "1500"}, 1.5)])
async def test_retry_after_is_honoured(model, server, collector, delays, header, seconds):
    server.script = [error_response(429, **header), reply_with("Hi")]
    await send_message(model, collector=collector)
    assert seconds - 0.5 <= delays[0] <= seconds * 1.1


@pytest.mark.parametrize(("value", "timeout"), [("3600", 600), ("Fri, 01 Jan 2100 00:00:00 GMT", 600), ("50", 40)])
async def test_a_wait_that_is_too_long_is_not_begun(make_model, server, delays, value, timeout):
    server.script = [error_response(429, retry_after=value)]
    error = await capture_error(make_model(server.url, timeout=timeout))
    assert (delays, error.retry_after >= 50) == ([], True)


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "1e999"])
async def test_an_invalid_retry_after_is_ignored(model, server, delays, value):
    server.script = [error_response(429, retry_after=value), reply_with("Hi")]
    await send_message(model)
    assert 0.25 <= delays[0] <= 0.5


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (error_response(401, "Unauthorized"), "API key is missing or invalid"),
        (error_response(400, "API key not valid. Please pass a valid API key."), "API key is missing or invalid"),
        (error_response(403), "denied"),
        (error_response(404, "The model `fake` does not exist"), "model name"),
        (error_response(400, "Model Not Exist"), "model name"),
        (error_response(400, "Unsupported parameter: 'top_k'"), "Unsupported parameter: 'top_k'"),
        (json_response({"error": {"message": "Over quota", "code": "insufficient_quota"}}, 429), "billing"),
    ],
)
async def test_a_permanent_error_is_named_and_not_retried(model, server, collector, response, cause):
    server.script = [response]
    error = await capture_error(model, collector=collector)
    assert cause in str(error)
    assert (len(server.requests), error.retryable, error.status) == (1, False, response.status)


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.",
        "prompt is too long: 210000 tokens > 200000 maximum",
        "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576).",
        "the request exceeds the available context size, try increasing it",
    ],
)
async def test_overflow_has_its_own_type(model, server, collector, message):
    server.script = [error_response(400, message)]
    assert type(await capture_error(model, collector=collector)) is ContextOverflowError
    assert len(server.requests) == 1


async def test_a_server_that_is_down(make_model, collector):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        text = str(await capture_error(make_model(f"http://{host}/v1"), collector=collector))
    assert host in text and "could not connect" in text


async def test_a_redirect_is_not_followed(server):
    with FakeServer(reply_with("Hi")) as other:
        server.script = [Response([], 307, {"location": f"{other.url}/chat/completions"})]
        assert "redirect" in str(await capture_error(make_chat_model(server.url)))
        assert not other.requests


async def test_a_page_that_is_not_json(model, server):
    server.script = [Response([b"<html>\nSign in\n</html>"], content_type="text/html")]
    assert "JSON" in str(await capture_error(model))


@pytest.mark.parametrize(
    "response",
    [
        json_response({"choices": []}),
        json_response({"choices": [{"message": "Hi"}]}),
        json_response({"error": {"message": "Overloaded", "code": 502}}),
        completion_response("Half", finish="error"),
        Response([]),
        Response([b'{"choices": [{"mess']),
        Response([b'{"choices": [{"mess'], drop=True),
    ],
)
async def test_a_broken_document_is_never_an_answer(model, server, response):
    server.script = [response]
    await capture_error(model)


@pytest.mark.parametrize(
    "broken",
    [
        stream_response(make_chunk(content="Half"), done=False),
        stream_response(make_chunk(content="Half")),
        stream_response(make_chunk(content="Half"), drop=True),
        stream_response(make_chunk(content="Half"), b'data: {"choices": [{"del', done=False),
        stream_response(make_chunk(content="Half"), b'data: {"choices": [{"del\n\n', make_chunk("stop")),
        stream_response(make_chunk(content="Half"), {"error": {"message": "Overloaded"}}, make_chunk("stop")),
        stream_response(make_chunk(content="Half"), b'event: error\ndata: {"message": "Overloaded"}\n\n'),
        stream_response(make_chunk(content="Half"), make_chunk("error")),
    ],
)
async def test_a_broken_stream_is_retracted_and_never_an_answer(model, server, broken):
    server.script = [broken, reply_with("Whole"), broken]
    reply = await send_message(model, collector=(collector := TextCollector()))
    assert (reply.text, collector) == ("Whole", ["Half", None, "Wh", "ole"])
    await capture_error(model, collector=TextCollector())


async def test_an_empty_stream_is_cut_off(model, server):
    server.script = [stream_response(done=False)]
    assert "cut off" in str(await capture_error(model, collector=(collector := TextCollector())))
    assert (collector, len(server.requests)) == ([], 3)


@pytest.mark.parametrize("status", [200, 400, 401, 500])
@pytest.mark.parametrize("quote", [str, repr, json.dumps])
async def test_errors_hold_no_key_and_no_conversation(make_model, server, collector, status, quote, caplog, capfd):
    text = "Zelda's pin is 47118093\n密码 hunter2"

    def echo(request):
        message = f"Bad {request.headers['authorization']} {KEY[:9]}*** {request.headers['x-team']} {request.path}"
        return error_response(status, f"{message} near {quote(text)} in {request.body}")

    server.script = [echo]
    model = make_model(
        f"{server.url}?sig=QuErY9" if make_model is make_chat_model else server.url, extra_headers={"x-team": "HeAdEr7"}
    )
    error = await capture_error(model, text, collector=collector)
    output = f"{error!r} {vars(error)} {model!r} {''.join(traceback.format_exception(error))}"
    output += caplog.text + "".join(capfd.readouterr())
    assert (error.__cause__, error.__context__) == (None, None)
    for private in (KEY[:9], "QuErY9", "HeAdEr7", "Zelda", "47118093", "密码", "u5bc6", "hunter2"):
        assert private not in output


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
async def test_a_missing_key_is_named(server, monkeypatch, provider):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GEMINI_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    server.script = [error_response(401)]
    error = await capture_error(LiteLLM(f"{provider}/some-model", api_base=server.url))
    assert "API key is missing" in str(error) and not error.retryable


async def test_a_name_without_a_provider_is_named(capfd):
    assert "provider prefix" in str(await capture_error(LiteLLM("no-such-model")))
    assert capfd.readouterr() == ("", "")


async def test_a_session_outlives_its_models_failures(model, server):
    server.script = [
        error_response(401, f"Wrong key {KEY}"),
        stream_response(make_chunk(content="Half"), drop=True),
        reply_with("Whole"),
    ]
    team = Team([Agent("Billing", model=model)])
    with record(team) as events, pytest.raises(ModelError, match="API key"):
        await team.run("Hello", "s")
    assert "run_failed" in events.types and KEY not in repr(list(events))
    async with team.stream(None, "s") as run:
        texts = [getattr(event, "text", None) async for event in run if event.type.startswith("text_")]
    assert texts == ["Half", None, "Wh", "ole"]
    assert [message["content"] for message in await run.result.session.messages()] == ["Hello", "Whole"]


async def test_fallback_retracts_text_and_names_the_model_that_replied(make_model, server):
    server.script = [stream_response(make_chunk(content="Half"), drop=True)]
    with FakeServer(reply_with("Whole")) as backup:
        model = Fallback(make_model(server.url, retries=1), make_chat_model(backup.url, "spare"))
        reply = await send_message(model, collector=(collector := TextCollector()))
    assert (reply.model, collector) == ("spare", ["Half", None, "Half", None, "Wh", "ole"])


async def test_each_member_of_a_fallback_has_its_own_timeout(make_model, server):
    release = threading.Event()
    server.script = [lambda _: release.wait(30) and DISCONNECT]
    with FakeServer(reply_with("Hi")) as backup:
        reply = await send_message(Fallback(make_model(server.url, timeout=0.05), make_chat_model(backup.url)))
    release.set()
    assert reply.text == "Hi"


async def test_fallback_reports_every_failure(server):
    model = Fallback(make_chat_model(server.url, "first"), make_chat_model(server.url, "second"))
    server.script = [error_response(401), error_response(400, "prompt is too long")]
    error = await capture_error(model)
    assert type(error) is ModelError and "API key" in str(error) and "context window" in str(error)
    assert type(await capture_error(model)) is ContextOverflowError


@pytest.mark.parametrize("members", [(), (None,), (["a", "b"],), ("",)])
def test_fallback_refuses_what_is_no_model(members):
    with pytest.raises(ConfigError):
        Fallback(*members)


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (429, {"type": "insufficient_quota", "message": "You exceeded your current quota"}),
        (429, {"code": "project_spend_limit_exceeded", "message": "Limit reached"}),
        (
            429,
            {"type": "rate_limit_error", "message": "Limit", "details": {"error_code": "enforced_spend_limit_reached"}},
        ),
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low to access the API."}),
        (402, {"type": "billing_error", "message": "Payment required"}),
    ],
)
@pytest.mark.parametrize("provider", PROTOCOLS)
async def test_a_spent_quota_is_named_and_not_retried(provider, status, body):
    with provider(json_response({"error": body}, status, x_should_retry="true")) as server:
        error = await capture_error(server.make_direct_model())
    assert "quota" in str(error) and (error.retryable, len(server.requests)) == (False, 1)


@pytest.mark.parametrize(("status", "header", "request_count"), [(500, "false", 1), (400, "true", 3)])
async def test_the_server_can_say_whether_to_retry(model, server, status, header, request_count):
    server.script = [error_response(status, x_should_retry=header)]
    await capture_error(model)
    assert len(server.requests) == request_count


@pytest.mark.parametrize(
    "body",
    [
        {"code": "content_filter", "message": "The response was filtered due to the prompt triggering our policy."},
        {"code": "invalid_prompt", "message": "Invalid prompt: your prompt was flagged as potentially violating"},
        {"code": "content_policy_violation", "message": "Your input image may contain content that is not allowed"},
        {"code": "invalid_request_error", "message": "Content Exists Risk"},
    ],
)
async def test_a_content_filter_has_its_own_type(model, server, collector, body):
    server.script = [json_response({"error": body}, 400)]
    error = await capture_error(model, [IMAGE], collector=collector)
    assert (type(error), error.retryable, len(server.requests)) == (ContentFilterError, False, 1)


@pytest.mark.parametrize("provider", PROTOCOLS)
async def test_a_retired_model_is_named_without_the_key_or_the_conversation(provider):
    with provider(error_response(400, f"The model has been decommissioned. Key {KEY}, input Zelda.")) as server:
        message = str(await capture_error(server.make_direct_model(api_key=KEY), "Zelda"))
    assert "retired" in message and KEY not in message and "Zelda" not in message


async def test_a_key_in_quotes_works(make_model, server):
    server.script = [reply_with("Hi")]
    for key in (f'"{KEY}"', f" '{KEY}'\n", f'"Bearer {KEY}"'):
        await send_message(make_model(server.url, api_key=key))
    assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {KEY}"}
