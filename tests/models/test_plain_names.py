"""Plain model names: their routes, their environment variables, and applications that configure litellm."""

import json

import pytest

from gravity import Anthropic, ConfigError, LiteLLM, OpenAIResponses
from gravity.models._resolve import resolve_model
from gravity.models._transport import http
from tests.models import providers
from tests.models.conftest import KEY, capture_error, make_litellm_model, send_message
from tests.models.fakes import completion_response, error_response, reply_with

BEARER = ("authorization", f"Bearer {KEY}")


@pytest.mark.parametrize(
    ("provider", "name", "key_variable", "url_variable", "path", "header"),
    [
        (providers.OpenAI, "openai/ft:a/b", "OPENAI_API_KEY", "OPENAI_API_BASE", "/chat/completions", BEARER),
        (providers.Responses, "openai/responses/x", "OPENAI_API_KEY", "OPENAI_BASE_URL", "/responses", BEARER),
        (
            providers.Anthropic,
            "anthropic/x",
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_API_BASE",
            "/messages",
            ("x-api-key", KEY),
        ),
        (providers.Anthropic, "anthropic/x", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "/messages", BEARER),
        (
            providers.Gemini,
            "gemini/x",
            "GEMINI_API_KEY",
            "GEMINI_API_BASE",
            "/models/x:generateContent",
            ("x-goog-api-key", KEY),
        ),
        (providers.DeepSeek, "deepseek/x", "DEEPSEEK_API_KEY", "DEEPSEEK_API_BASE", "/chat/completions", BEARER),
        (providers.OpenAI, "openrouter/a/x", "OR_API_KEY", "OPENROUTER_API_BASE", "/chat/completions", BEARER),
        (providers.OpenAI, "groq/x", "GROQ_API_KEY", "GROQ_API_BASE", "/chat/completions", BEARER),
        (providers.OpenAI, "xai/x", "XAI_API_KEY", "XAI_API_BASE", "/chat/completions", BEARER),
    ],
)
async def test_variables_are_read_at_each_call(monkeypatch, provider, name, key_variable, url_variable, path, header):
    model = resolve_model(name)
    with provider("Hi") as server:
        monkeypatch.setenv(url_variable, server.url)
        error = await capture_error(model)
        assert key_variable in str(error) and not error.retryable and not server.requests
        monkeypatch.setenv(key_variable, f'"{KEY}"\n')
        reply = await send_message(model)
    [request] = server.requests
    assert (reply.text, reply.model, reply.provider) == ("Hi", name, name.partition("/")[0])
    assert request.path == f"/v1{path}" and header in request.headers.items()
    assert request.body.get("model", "x") == name.partition("/")[2].removeprefix("responses/")


@pytest.mark.parametrize("base_url", [None, "https://eu.api.openai.com/v1"])
async def test_openais_own_host_gets_responses(monkeypatch, base_url):
    urls = []
    post = http.post
    with providers.Responses("Hi") as server:

        async def post_to_loopback(url, *args):
            urls.append(url)
            await post(f"{server.url}/responses", *args)

        monkeypatch.setattr(http, "post", post_to_loopback)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
        monkeypatch.setenv("OPENAI_BASE_URL", base_url or "")
        await send_message(resolve_model("openai/gpt-6.1-terra"))
    assert urls == [f"{base_url or 'https://api.openai.com/v1'}/responses"]
    assert server.requests[0].headers["openai-organization"] == "org-1"


async def test_another_server_gets_responses_once_it_asks_for_them(monkeypatch, server):
    refusal = error_response(400, "Function tools with reasoning_effort are not supported. Please use /v1/responses.")
    server.script = [refusal, providers.reply_with_items([providers.make_output_message("Hi", "final_answer")])]
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    for _ in range(2):
        assert (await send_message(resolve_model("openai/behind-a-gateway"))).text == "Hi"
    assert [request.path for request in server.requests] == ["/v1/chat/completions", "/v1/responses", "/v1/responses"]


async def test_vllm_needs_a_base_url_and_no_key(monkeypatch, server):
    server.script = [reply_with("Hi")]
    assert "HOSTED_VLLM_API_BASE" in str(await capture_error(resolve_model("hosted_vllm/x")))
    monkeypatch.setenv("HOSTED_VLLM_API_BASE", server.url)
    await send_message(resolve_model("hosted_vllm/x"))
    assert "authorization" not in server.requests[0].headers


async def test_openrouter_caches_claude_and_reports_the_cost(monkeypatch, server):
    server.script = [completion_response("Hi", usage={"prompt_tokens": 9, "completion_tokens": 2, "cost": 1.8e-05})]
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    monkeypatch.setenv("OPENROUTER_API_BASE", server.url)
    reply = await send_message(resolve_model("openrouter/anthropic/claude-sonnet-5.6"))
    assert reply.usage["cost"] == "0.000018"
    assert "cache_control" in json.dumps(server.requests[0].body["messages"])


@pytest.mark.parametrize(
    ("model_class", "variable"), [(OpenAIResponses, "OPENAI_API_KEY"), (Anthropic, "ANTHROPIC_API_KEY")]
)
async def test_the_providers_key_does_not_reach_a_server_that_the_code_named(
    monkeypatch, server, model_class, variable
):
    monkeypatch.setenv(variable, KEY)
    server.script = [error_response(401)]
    assert "api_key=" in str(await capture_error(model_class("x", base_url=server.url)))
    assert KEY not in json.dumps(server.requests[0].headers)


@pytest.mark.parametrize(("variable", "value"), [("GROQ_API_KEY", f"{KEY}\nmore"), ("GROQ_API_BASE", f"{KEY}:1")])
async def test_a_bad_variable_is_named_without_its_value(monkeypatch, server, variable, value):
    monkeypatch.setenv("GROQ_API_BASE", server.url)
    monkeypatch.setenv(variable, value)
    message = str(await capture_error(resolve_model("groq/x")))
    assert variable in message and KEY not in message


@pytest.mark.parametrize("setting", ["headers", "model_alias_map", "max_budget", "ssl_verify", "success_callback"])
async def test_an_application_that_configured_litellm_is_not_bypassed(monkeypatch, server, setting):
    server.script = [reply_with("Hi")]
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    await send_message(make_litellm_model(server.url))
    with providers.Gemini("Hi") as gemini:  # litellm registers a callback of its own for Gemini
        await send_message(gemini.make_litellm_model())
    await send_message(resolve_model("openai/fake"))
    values = {"headers": {"x-team": "a"}, "model_alias_map": {"a": "b"}, "max_budget": 1e9, "ssl_verify": False}
    values["success_callback"] = [lambda *args: None]
    monkeypatch.setattr(f"litellm.{setting}", values[setting])
    await send_message(resolve_model("openai/fake"))
    assert ["aiohttp" in request.headers["user-agent"] for request in server.requests] == [False, True, False]


async def test_litellms_proxy_variable_is_honoured(monkeypatch, server):
    server.script = [reply_with("Hi")]
    monkeypatch.setenv("USE_LITELLM_PROXY", "True")
    monkeypatch.setenv("LITELLM_PROXY_API_BASE", server.url)
    monkeypatch.setenv("LITELLM_PROXY_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    await send_message(resolve_model("anthropic/claude-sonnet-5-6"))
    assert server.requests[0].path == "/v1/chat/completions"


def test_every_other_name_is_litellms():
    model = resolve_model("mistral/mistral-large-latest")
    assert (type(model), model.name, resolve_model(model)) == (LiteLLM, "mistral/mistral-large-latest", model)
    with pytest.raises(ConfigError, match="int"):
        resolve_model(3)
