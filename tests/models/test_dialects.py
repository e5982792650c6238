"""What each provider needs of a request, and what a transport keeps for it, through `Model.complete`."""

import json

import pytest
from pydantic import BaseModel

from gravity.errors import ModelError
from tests.models.conftest import CallChain, TextCollector, make_chat_model, make_tool, send_message
from tests.models.fakes import error_response, make_call, make_chunk, reply_with, stream_response
from tests.models.providers import (
    DIRECT,
    LITELLM,
    LOOKUPS,
    PROVIDERS,
    ROUTES,
    Anthropic,
    Bedrock,
    DeepSeek,
    Gemini,
    GeminiCompatible,
    Mistral,
    OpenAI,
)


@pytest.mark.parametrize(("provider", "route"), ROUTES)
async def test_a_chain_of_calls(provider, route, collector):
    with provider(LOOKUPS, LOOKUPS, "Done") as server:
        chain = CallChain(collector)
        replies = [await chain.call_model(getattr(server, route)()) for _ in range(3)]
    assert server.refusals == []
    assert [(name, json.loads(arguments)) for name, arguments in replies[0].calls] == LOOKUPS
    assert replies[2].text == "Done"
    assert replies[2].usage.items() >= {"input_tokens": 11, "output_tokens": 5, "cached_tokens": 3}.items()


@pytest.mark.parametrize(("provider", "route"), ROUTES)
async def test_calls_that_another_model_made(provider, route):
    with provider(LOOKUPS, "Done") as server:
        chain = CallChain()
        chain.add_reply([("lookup", json.dumps({"id": "nul \0 half \ud83d"}))], {"model": "other", "fields": {"x": 1}})
        await chain.call_model(getattr(server, route)())
        assert (await chain.call_model(getattr(server, route)())).text == "Done"
    assert server.refusals == []


@pytest.mark.parametrize("provider", [Anthropic, Bedrock])
async def test_reasoning_effort_is_a_thinking_budget_too(provider):
    with provider("Done") as server:
        chain, model = CallChain(), server.make_litellm_model(reasoning_effort="low")
        assert (await send_message(model)).native is not None
        chain.add_reply([("lookup", "{}")])
        assert (await chain.call_model(model)).native is None
    assert server.refusals == []


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_stream_that_stops_early_is_never_an_answer(provider):
    class TruncatingProvider(provider):
        def build_response(self, *args):
            response = super().build_response(*args)
            del response.pieces[{Anthropic: -2, Bedrock: -2, Gemini: -1}.get(provider, -3) :]
            return response

    with TruncatingProvider("Half") as server, pytest.raises(ModelError, match="cut off"):
        await send_message(server.make_litellm_model(), collector=TextCollector())
    assert len(server.requests) == 3


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("status", "requests"), [(400, 1), (401, 1), (429, 3), (500, 3), (503, 3)])
async def test_one_retry_policy_for_every_provider(provider, collector, status, requests):
    with provider(error_response(status, retry_after="0")) as server, pytest.raises(ModelError) as caught:
        await send_message(server.make_litellm_model(), collector=collector)
    assert (len(server.requests), caught.value.retry_after) == (requests, 0)


@pytest.mark.parametrize("provider", [OpenAI, Gemini, DeepSeek, Mistral])
async def test_the_fakes_refuse_a_call_without_its_result(provider):
    chain = CallChain()
    chain.add_reply([("lookup", "{}"), ("lookup", "{}")])
    chain.request.messages[-1] = {"role": "user", "content": "Well?"}
    with provider("Done") as server, pytest.raises(ModelError, match="refused"):
        await chain.call_model(server.make_litellm_model())


@pytest.mark.parametrize("provider", [Anthropic, Bedrock])
async def test_the_fakes_refuse_thinking_that_was_changed(provider):
    with provider(LOOKUPS, "Done") as server:
        chain = CallChain()
        await chain.call_model(server.make_litellm_model())
        chain.request.native[1]["fields"]["thinking_blocks"][0]["thinking"] += "!"
        assert (await chain.call_model(server.make_litellm_model())).text == "Done"
    assert "Invalid signature" in server.refusals[0]


class Node(BaseModel):
    title: str
    children: list[Node] = []
    parent: Node | None = None


class Tree(BaseModel):
    root: Node


@pytest.mark.parametrize(("provider", "route"), [(Gemini, LITELLM), (GeminiCompatible, DIRECT)])
async def test_gemini_gets_no_empty_object_and_no_reference(provider, route):
    schemas = {"type": "object", "properties": {}}, Tree.model_json_schema(), Node.model_json_schema()
    with provider("Done") as server:
        await send_message(
            getattr(server, route)(), tools=[make_tool(*each) for each in zip("abc", schemas, strict=True)]
        )
    assert server.refusals == []
    assert json.dumps(server.requests[0].body).count('"children"') >= 4


async def test_a_densely_recursive_schema_stays_small():
    node = {"type": "object", "properties": {f"p{n}": {"$ref": f"#/$defs/{n}"} for n in range(12)}}
    node["properties"]["name"] = {"type": "string"}
    with GeminiCompatible("Done") as server:
        await send_message(
            server.make_direct_model(), tools=[make_tool("a", node | {"$defs": {str(n): node for n in range(12)}})]
        )
    assert server.refusals == []
    assert len(json.dumps(server.requests[0].body)) < 200_000


async def test_signed_ids_go_back_as_they_came_but_stay_unique(server):
    details = [{"type": "reasoning.encrypted", "data": "abc", "id": "tool_1", "index": 0}]
    server.script = [reply_with(tool_calls=[make_call("lookup", id="tool_1")], reasoning_details=details)]
    chain = CallChain()
    for _ in range(3):
        await chain.call_model(make_chat_model(server.url))
    _, first, result, second, other = server.requests[2].body["messages"]
    assert first["reasoning_details"] == second["reasoning_details"] == details
    assert first["tool_calls"][0]["id"] == result["tool_call_id"] == "tool_1"
    assert second["tool_calls"][0]["id"] == other["tool_call_id"] == "id0000300"


async def test_streamed_reasoning_details_are_joined(server):
    block = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    fragments = {"text": "Let "}, {"text": "me see"}, {"signature": "sig"}
    chunks = [make_chunk(reasoning=each.get("text"), reasoning_details=[block | each]) for each in fragments]
    server.script = [stream_response(*chunks, make_chunk(tool_calls=[make_call("lookup")]), make_chunk("tool_calls"))]
    chain = CallChain(TextCollector())
    for _ in range(2):
        await chain.call_model(make_chat_model(server.url))
    assert server.requests[1].body["messages"][1]["reasoning_details"] == [
        block | {"text": "Let me see", "signature": "sig"}
    ]


async def test_reasoning_that_the_server_refuses_is_left_out(server):
    refusal = error_response(400, "property 'reasoning' is unsupported")
    server.script = [reply_with(tool_calls=[make_call("lookup")], reasoning="Hm"), refusal, reply_with("Done")]
    chain = CallChain()
    await chain.call_model(make_chat_model(server.url))
    assert (await chain.call_model(make_chat_model(server.url))).text == "Done"
    assert ["reasoning" in each.body["messages"][1] for each in server.requests[1:]] == [True, False]


@pytest.mark.parametrize("provider", [DeepSeek, GeminiCompatible])
async def test_a_model_under_an_alias_says_what_it_needs(provider):
    with provider("Done") as server:
        chain = CallChain()
        chain.add_reply([("lookup", "{}")])
        assert (await chain.call_model(make_chat_model(server.url, "alias"))).text == "Done"
    assert len(server.refusals) == 1
