"""The four protocols that Gravity speaks itself, checked against the official SDKs' types."""

import json
from typing import get_args

import pytest
from anthropic.types import StopReason
from google.genai.types import BlockedReason, FinishReason
from openai.types.chat.chat_completion import Choice
from openai.types.responses import ResponseError, ResponseStatus
from openai.types.responses.response import IncompleteDetails
from pydantic import BaseModel

from gravity import Agent, ConfigError, ContentFilterError, ModelError, Team
from tests.models.conftest import (
    IMAGE,
    PDF,
    PDF_DATA,
    CallChain,
    TextCollector,
    capture_error,
    make_tool,
    run_turn,
    send_message,
)
from tests.models.fakes import (
    ReceivedRequest,
    completion_response,
    json_response,
    make_call,
    make_chunk,
    named_stream_response,
    stream_response,
)
from tests.models.providers import (
    DIRECT,
    LITELLM,
    LOOKUP_TOOL,
    LOOKUPS,
    PROTOCOLS,
    ROUTES,
    Anthropic,
    Gemini,
    OpenAI,
    Responses,
    make_output_message,
    reply_with_items,
)
from tests.models.sdk_types import check_against_sdk

TOOL_USE = {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {"id": "1"}}
FUNCTION_CALL = {"type": "function_call", "call_id": "call_1", "name": "lookup", "arguments": '{"id": "1"}'}
GEMINI_CALL = {"functionCall": {"id": "1", "name": "lookup", "args": {"id": "1"}}}


class Refund(BaseModel):
    amount: int
    currency: str = "EUR"


def messages_response(blocks, stop_reason="end_turn"):
    usage = {"input_tokens": 8, "output_tokens": 5}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "fake", "usage": usage}
    return json_response(message | {"content": blocks, "stop_reason": stop_reason})


def gemini_response(parts, reason="STOP", **members):
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": reason, **members}
    usage = {"promptTokenCount": 8, "candidatesTokenCount": 5, "totalTokenCount": 13}
    return json_response({"candidates": [candidate], "usageMetadata": usage})


async def get_outcome(provider, step, route=DIRECT, collector=None):
    """The reply's finish, or whether its error is retryable."""
    with provider(step) as server:
        try:
            reply = await send_message(getattr(server, route)(retries=0), collector=collector)
        except ModelError as error:
            return "retryable" if error.retryable else "permanent"
    assert not (reply.finish == "refused" and reply.calls)
    return reply.finish


@pytest.mark.parametrize("start", range(4), ids=lambda start: PROTOCOLS[start].__name__)
async def test_one_conversation_changes_provider_at_each_handoff(start, collector):
    providers = PROTOCOLS[start:] + PROTOCOLS[:start]
    with (
        providers[0](LOOKUPS, [("transfer_to_b", {})]) as a,
        providers[1](LOOKUPS, [("transfer_to_c", {})]) as b,
        providers[2](LOOKUPS, [("transfer_to_d", {})]) as c,
        providers[3](LOOKUPS, '{"amount": 5}') as d,
    ):
        agent = Agent("D", model=d.make_direct_model(), instructions="Refund.", tools=[LOOKUP_TOOL], output=Refund)
        for name, server in (("C", c), ("B", b), ("A", a)):
            agent = Agent(
                name, model=server.make_direct_model(), instructions="Route.", tools=[LOOKUP_TOOL], handoffs=[agent]
            )
        result = await run_turn(Team([agent]), [{"type": "text", "text": "Refund this."}, PDF, IMAGE], "s", collector)

    assert (result.path, result.output) == (["A", "B", "C", "D"], Refund(amount=5))
    assert (result.usage.requests, result.usage.input_tokens, result.usage.cached_tokens) == (8, 88, 24)
    for server in (a, b, c, d):
        assert server.refusals == []
        for request in server.requests:
            check_against_sdk(request)
        last_body = json.dumps(server.requests[-1].body)
        assert PDF_DATA in last_body and "JSON Schema" not in last_body
        assert ('"currency"' in last_body) == (server is d)
        thinkers = {provider for provider in providers if f"{provider.__name__} thought" in last_body}
        assert thinkers == {type(server)} & {Responses, Anthropic}


@pytest.mark.parametrize(
    "body",
    [
        {"model": "m", "messages": []},
        {"model": "m", "max_tokens": 1, "messages": [], "unknown": 1},
        {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": [IMAGE]}]},
    ],
)
def test_the_sdk_check_rejects_invalid_bodies(body):
    with pytest.raises(AssertionError):
        check_against_sdk(ReceivedRequest("/v1/messages", {}, body, 0))


async def test_every_stop_reason_of_messages_is_mapped():
    outcomes = {
        reason: await get_outcome(Anthropic, messages_response([TOOL_USE], reason))
        for reason in get_args(StopReason)
        if reason != "pause_turn"
    }
    assert outcomes == {
        **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "stop"),
        **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
        "refusal": "refused",
        "schema_enforcement_failed": "retryable",
    }


@pytest.mark.parametrize("route", [DIRECT, LITELLM])
async def test_only_stop_is_a_good_ending_of_gemini(route, collector):
    outcomes = {}
    for reason in FinishReason:
        response = gemini_response([GEMINI_CALL], reason.value)
        step = response if collector is None else stream_response(json.loads(response.pieces[0]), done=False)
        outcomes[reason.value] = await get_outcome(Gemini, step, route, collector)
    if route == LITELLM and collector is not None:
        del outcomes["FINISH_REASON_UNSPECIFIED"]  # in a stream, litellm keeps no trace of it
    assert [reason for reason, outcome in outcomes.items() if outcome == "stop"] == ["STOP"]
    assert (outcomes["MAX_TOKENS"], outcomes["SAFETY"], outcomes["SPII"]) == ("length", "refused", "refused")
    assert outcomes["MALFORMED_FUNCTION_CALL"] == outcomes["UNEXPECTED_TOOL_CALL"] == "retryable"


async def test_every_ending_of_responses_is_mapped(collector):
    reasons = get_args(get_args(IncompleteDetails.model_fields["reason"].annotation)[0])
    for reason in reasons:
        step = reply_with_items([FUNCTION_CALL], "incomplete", incomplete_details={"reason": reason})
        expected = "refused" if reason == "content_filter" else "length"
        assert await get_outcome(Responses, step, collector=collector) == expected
    for status in get_args(ResponseStatus):
        expected = "stop" if status == "completed" else "retryable"
        assert await get_outcome(Responses, reply_with_items([FUNCTION_CALL], status), collector=collector) == expected
    for code in get_args(ResponseError.model_fields["code"].annotation):
        step = reply_with_items([FUNCTION_CALL], "failed", error={"code": code, "message": "Failed"})
        is_retryable = code in ("server_error", "rate_limit_exceeded", "vector_store_timeout")
        assert await get_outcome(Responses, step, collector=collector) == ("retryable" if is_retryable else "permanent")


@pytest.mark.parametrize("route", [DIRECT, LITELLM])
async def test_every_finish_reason_of_chat_completions_is_mapped(route, collector):
    expected = {
        **dict.fromkeys(("stop", "tool_calls", "function_call", "eos"), "stop"),
        **dict.fromkeys(("content_filter", "sensitive", "guardrail_intervened"), "refused"),
        **dict.fromkeys(("error", "function_call_filter: MALFORMED_FUNCTION_CALL", "unheard_of"), "retryable"),
        "length": "length",
    }
    assert set(get_args(Choice.model_fields["finish_reason"].annotation)) <= expected.keys()
    calls = [make_call("lookup", index=0)]
    outcomes = {}
    for reason in expected:
        step = completion_response(finish=reason, tool_calls=calls)
        if collector is not None:
            step = stream_response(make_chunk(tool_calls=calls), make_chunk(reason))
        outcomes[reason] = await get_outcome(OpenAI, step, route, collector)
    assert outcomes == expected


@pytest.mark.parametrize("reason", BlockedReason)
async def test_a_prompt_that_gemini_blocks_is_a_content_filter_error(reason):
    with Gemini(json_response({"promptFeedback": {"blockReason": reason.value}})) as server:
        assert type(await capture_error(server.make_direct_model())) is ContentFilterError
    assert len(server.requests) == 1


@pytest.mark.parametrize("provider", PROTOCOLS)
async def test_a_stream_without_its_ending_is_never_an_answer(provider):
    class TruncatingProvider(provider):
        def build_response(self, *args):
            response = super().build_response(*args)
            del response.pieces[{OpenAI: -3, Anthropic: -2}.get(provider, -1) :]
            return response

    with TruncatingProvider("Half") as server:
        assert "cut off" in str(
            await capture_error(server.make_direct_model(), collector=(collector := TextCollector()))
        )
    assert (len(server.requests), collector.text) == (3, "")


@pytest.mark.parametrize(
    ("provider", "event"),
    [
        (Anthropic, {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
        (Responses, {"type": "error", "code": "server_error", "message": "Overloaded"}),
    ],
)
async def test_an_error_event_is_retried(provider, event):
    with provider(named_stream_response([event]), "Hi") as server:
        assert (await send_message(server.make_direct_model(), collector=TextCollector())).text == "Hi"


@pytest.mark.parametrize(("provider", "route"), ROUTES)
async def test_reasoning_is_streamed_apart_from_the_answer(provider, route):
    reasoning = TextCollector()
    with provider("It costs 90.") as server:
        model = getattr(server, route)()
        reply = await send_message(model, collector=(collector := TextCollector()), on_reasoning=reasoning)
    has_reasoning = provider.__name__ not in ("OpenAI", "Mistral", "GeminiCompatible")
    assert reasoning.text == f"{provider.__name__} thought 1" * has_reasoning
    assert reply.text == collector.text == "It costs 90."


async def test_commentary_is_not_part_of_the_answer_and_goes_back_with_its_phase(collector):
    items = [make_output_message("Let me see.", "commentary"), make_output_message("Paid.", "final_answer")]
    with Responses(reply_with_items(items), "Bye") as server:
        chain = CallChain(collector)
        assert (await chain.call_model(server.make_direct_model())).text == "Paid."
        assert collector is None or collector.text == "Paid."
        await chain.call_model(server.make_direct_model())
    assert server.requests[1].body["input"][1:3] == items
    assert server.requests[1].body["store"] is False


async def test_the_blocks_of_a_claude_reply_go_back_in_order():
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
    blocks = [
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "text", "text": "Searching. "},
        search,
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        {"type": "text", "text": "Found."},
        TOOL_USE,
    ]
    with Anthropic(
        messages_response(blocks[:3], "pause_turn"), messages_response(blocks[3:], "tool_use"), "Done"
    ) as server:
        model = server.make_direct_model(
            thinking=None, provider_tools=[{"type": "web_search_20250305", "name": "web_search"}]
        )
        server.check_body = lambda body: None
        chain = CallChain()
        reply = await chain.call_model(model)
        await chain.call_model(model)
    assert (reply.text, len(reply.calls), reply.usage["input_tokens"]) == ("Searching. Found.", 1, 16)
    assert server.requests[1].body["messages"][1] == {"role": "assistant", "content": blocks[:3]}
    assert server.requests[2].body["messages"][1]["content"] == blocks
    assert [tool["name"] for tool in server.requests[2].body["tools"]] == ["lookup", "web_search"]
    assert "Searching" not in json.dumps(reply.native)
    check_against_sdk(server.requests[2])


async def test_a_reply_that_pauses_without_end_is_cut_off():
    with Anthropic(messages_response([{"type": "text", "text": "a"}], "pause_turn")) as server:
        server.check_body = lambda body: None
        assert (await send_message(server.make_direct_model())).finish == "length"
    assert len(server.requests) == 11


async def test_gemini_continues_with_its_token_and_gets_a_last_signature_back():
    last_parts = [{"text": "two."}, {"text": "", "thoughtSignature": "c2ln"}]
    first = gemini_response([{"text": "One, "}], "CONTINUATION", continuationToken="dG9r")
    with Gemini(first, gemini_response(last_parts), "Bye") as server:
        chain = CallChain()
        reply = await chain.call_model(server.make_direct_model())
        await chain.call_model(server.make_direct_model())
    assert (reply.text, reply.finish, reply.usage["output_tokens"]) == ("One, two.", "stop", 10)
    assert server.requests[1].body == server.requests[0].body | {"continuationToken": "dG9r"}
    assert server.requests[2].body["contents"][1]["parts"] == [{"text": "One, two."}, last_parts[1]]


async def test_gemini_can_call_a_tool_whose_name_starts_with_a_digit():
    def call_first_tool(request):
        name = request.body["tools"][0]["functionDeclarations"][0]["name"]
        assert name[0] == "_"
        return [(name, {})]

    with Gemini(call_first_tool) as server:
        assert (await send_message(server.make_direct_model(), tools=[make_tool("3d")])).calls == [("3d", "{}")]


@pytest.mark.parametrize("provider", PROTOCOLS)
async def test_reasoning_goes_back_after_a_filter_removed_a_call_and_the_text(provider):
    with provider(LOOKUPS, "Done") as server:
        reply = await CallChain().call_model(server.make_direct_model())
        chain = CallChain()
        chain.add_reply(reply.calls[:1], reply.native, "Another text")
        assert (await chain.call_model(server.make_direct_model())).text == "Done"
    assert server.refusals == []
    assert "Another text" in json.dumps(server.requests[1].body)
    check_against_sdk(server.requests[1])


@pytest.mark.parametrize(
    ("provider", "route", "step"),
    [
        (
            OpenAI,
            DIRECT,
            completion_response(tool_calls=[make_call("lookup", '{"id":"1"}'), make_call("lookup", '{"id": "1"}')]),
        ),
        (OpenAI, LITELLM, completion_response(tool_calls=[make_call("lookup", '{"id": "1"}')] * 2)),
        (
            OpenAI,
            DIRECT,
            stream_response(
                *(make_chunk(tool_calls=[make_call("lookup", index=n)]) for n in (0, 1)), make_chunk("stop")
            ),
        ),
        (Responses, DIRECT, reply_with_items([FUNCTION_CALL] * 2)),
        (Anthropic, DIRECT, messages_response([TOOL_USE] * 2, "tool_use")),
        (Gemini, DIRECT, gemini_response([GEMINI_CALL] * 2)),
    ],
)
async def test_a_call_listed_twice_under_one_id_is_one_call(provider, route, step):
    with provider(step, "Done") as server:
        chain = CallChain()
        assert len((await chain.call_model(getattr(server, route)())).calls) == 1
        await chain.call_model(getattr(server, route)())
    assert server.refusals == []


@pytest.mark.parametrize("provider", PROTOCOLS)
async def test_equal_calls_without_a_shared_id_stay_two(provider):
    with provider([LOOKUPS[0]] * 2) as server:
        assert len((await send_message(server.make_direct_model())).calls) == 2


@pytest.mark.parametrize(
    ("provider", "route", "name", "forced", "relaxed"),
    [
        (OpenAI, DIRECT, "tool_choice", "required", "auto"),
        (OpenAI, LITELLM, "tool_choice", "required", "auto"),
        (OpenAI, DIRECT, "tool_choice", {"type": "function", "function": {"name": "lookup"}}, "auto"),
        (OpenAI, DIRECT, "tool_choice", "none", "none"),
        (Responses, DIRECT, "tool_choice", {"type": "function", "name": "lookup"}, "auto"),
        (Anthropic, DIRECT, "tool_choice", {"type": "tool", "name": "lookup"}, {"type": "auto"}),
        (Gemini, DIRECT, "toolConfig", {"functionCallingConfig": {"mode": "ANY"}}, None),
    ],
)
async def test_a_forced_tool_choice_holds_for_the_first_call_of_a_run(provider, route, name, forced, relaxed):
    with provider(LOOKUPS, "Done", LOOKUPS, "Done") as server:
        team = Team([Agent("A", model=getattr(server, route)(**{name: forced}), tools=[LOOKUP_TOOL])])
        for _ in range(2):
            await team.run("Hello", "s")
    assert [request.body.get(name) for request in server.requests] == [forced, relaxed] * 2


@pytest.mark.parametrize("cache", [True, False])
async def test_prompt_caching_is_on_unless_switched_off(cache):
    with Anthropic("Hi") as claude, Responses("Hi") as openai, Gemini("Hi") as gemini:
        for server in (claude, openai, gemini):
            agent = Agent("A", model=server.make_direct_model(cache=cache), instructions="Help.")
            await Team([agent]).run("Hello", "alice@example.com")
            check_against_sdk(server.requests[0])
    body = claude.requests[0].body
    assert ("cache_control" in body, "cache_control" in body["system"][0]) == (cache, cache)
    body = openai.requests[0].body
    assert ("prompt_cache_key" in body, "prompt_cache_options" in body) == (cache, not cache)
    assert "alice" not in json.dumps(body)
    assert ("cacheControl" in gemini.requests[0].body) == (not cache)


@pytest.mark.parametrize(("provider", "tool"), [(Responses, {"type": "web_search"}), (Gemini, {"googleSearch": {}})])
async def test_provider_tools_are_added_to_the_agents(provider, tool):
    with provider("Hi") as server:
        await send_message(server.make_direct_model(provider_tools=[tool]), tools=[make_tool("lookup")])
    assert server.requests[0].body["tools"][1:] == [tool]
    check_against_sdk(server.requests[0])


@pytest.mark.parametrize(
    ("provider", "options"),
    [
        (Responses, {"tools": []}),
        (Responses, {"provider_tools": {"type": "web_search"}}),
        (Responses, {"api_base": "http://127.0.0.1"}),
        (Responses, {"text": "short"}),
        (Anthropic, {"system": "Help."}),
        (Anthropic, {"tool_choice": "required"}),
        (Anthropic, {"thinking": True}),
        (Anthropic, {"max_tokens": "many"}),
        (Gemini, {"generation_config": {"candidate_count": 2}}),
        (Gemini, {"generationConfig": 1}),
    ],
)
def test_bad_options_fail_at_construction(provider, options):
    with provider() as server, pytest.raises(ConfigError):
        server.make_direct_model(**options)


async def test_claudes_default_output_limit_follows_a_refusal():
    refusal = json_response({"error": {"message": "max_tokens: 64000 > 8192, which is the maximum allowed"}}, 400)
    with Anthropic(refusal, "Hi") as server:
        model = server.make_direct_model()
        for _ in range(2):
            await send_message(model)
    limits = [(request.body["max_tokens"], "stream" in request.body) for request in server.requests]
    assert limits == [(64_000, True), (8192, False), (8192, False)]
