"""`output=` is enforced by the provider, and the reply fits the original type."""

import json
from typing import Annotated, Any, Literal

import pytest
from openai.lib._pydantic import _ensure_strict_json_schema
from pydantic import BaseModel, Field, TypeAdapter

from gravity import OpenAICompatible
from tests.models.conftest import TextCollector, make_tool, send_message
from tests.models.fakes import error_response, reply_with
from tests.models.providers import PROTOCOLS, Anthropic, Gemini, OpenAI, Responses
from tests.models.sdk_types import check_against_sdk


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1)


class Dog(BaseModel):
    kind: Literal["dog"]
    lives: int | None = 1


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    favourite: Cat = Field(Cat(kind="cat"), description="The best one.")


class Tree(BaseModel):
    children: list[Tree] = []


def find_schema(body):
    """The schema that a request of any protocol asks the server to enforce, or None."""
    return (
        body.get("response_format", {}).get("json_schema", {}).get("schema")
        or (body.get("text") or body.get("output_config") or {}).get("format", {}).get("schema")
        or body.get("generationConfig", {}).get("responseJsonSchema")
    )


def has_output_prompt(body):
    return "It must fit this JSON Schema" in json.dumps(body)


async def request_output(model, output_type, **options):
    return await send_message(model, output_schema=TypeAdapter(output_type).json_schema(), **options)


@pytest.mark.parametrize("provider", PROTOCOLS)
@pytest.mark.parametrize(
    "output_type", [Home, Tree, list[Cat], int, Literal["a", "b"], dict[str, int], tuple[int, str], Any]
)
async def test_the_schema_is_enforced_or_prompted_and_never_both(provider, output_type):
    unsupported = {Gemini: (), Anthropic: (Tree, dict[str, int], tuple[int, str], Any)}
    is_prompted = output_type in unsupported.get(provider, (dict[str, int], tuple[int, str], Any))
    with provider("{}") as server:
        await request_output(server.make_direct_model(), output_type, tools=[make_tool("lookup")])
    [request] = server.requests
    check_against_sdk(request)
    schema = find_schema(request.body)
    assert (schema is None, has_output_prompt(request.body)) == (is_prompted, is_prompted)
    assert not any(f'"{keyword}":' in json.dumps(schema) for keyword in ("oneOf", "default", "discriminator"))
    if schema is not None and provider is not Gemini:
        assert (schema["type"], schema["additionalProperties"]) == ("object", False)
    if schema is not None and provider in (OpenAI, Responses):
        strict = json.loads(json.dumps(schema))
        assert _ensure_strict_json_schema(strict, path=(), root=strict) == schema
    if provider is Anthropic:
        assert '"minimum":' not in json.dumps(schema)


@pytest.mark.parametrize("provider", [OpenAI, Responses, Anthropic])
@pytest.mark.parametrize(
    ("output_type", "text", "expected"),
    [
        (list[int], '{"value": [1, 2]}', "[1, 2]"),
        (float, '{ "value" : 0.10000000000000000001 }', "0.10000000000000000001"),
        (str | None, '{"value": null}', "null"),
        (list[int], "[1, 2]", "[1, 2]"),
        (bool, '{"value": true, "value": false}', '{"value": true, "value": false}'),
        (int, '<think>Hm</think>{"value": 3}', "3"),
    ],
)
async def test_a_root_that_is_no_object_is_wrapped_and_unwrapped(provider, output_type, text, expected, collector):
    with provider(text) as server:
        reply = await request_output(server.make_direct_model(), output_type, collector=collector)
    assert reply.text == expected
    assert collector in (None, [expected])


async def test_a_null_that_strict_mode_added_means_the_default(collector):
    pets = [{"kind": "cat", "lives": None}, {"kind": "dog", "lives": None}]
    with Responses(json.dumps({"pets": pets, "favourite": None})) as server:
        reply = await request_output(server.make_direct_model(), Home, collector=collector)
    assert Home.model_validate_json(reply.text) == Home(pets=[Cat(kind="cat"), Dog(kind="dog", lives=None)])
    assert collector is None or collector.text == reply.text


@pytest.mark.parametrize(
    ("provider", "message"),
    [
        (OpenAI, "This response_format type is unavailable now"),
        (Responses, "Invalid parameter: 'text.format' of type 'json_schema' is not supported with this model"),
        (Anthropic, "output_config.format: Extra inputs are not permitted"),
        (Gemini, "Function calling with a response mime type: 'application/json' is unsupported"),
    ],
)
async def test_a_server_that_refuses_the_schema_gets_the_prompt_from_then_on(provider, message):
    with provider(error_response(400, message), "[1]") as server:
        model = server.make_direct_model()
        for _ in range(2):
            assert (await request_output(model, list[int])).text == "[1]"
    sent = [(find_schema(request.body) is not None, has_output_prompt(request.body)) for request in server.requests]
    assert sent == [(True, False), (False, True), (False, True)]


async def test_a_server_that_ignores_the_schema_gets_the_prompt_too():
    with Responses("A cat, I think.") as server:
        model = server.make_direct_model()
        for _ in range(2):
            await request_output(model, Cat, collector=TextCollector())
    assert [has_output_prompt(request.body) for request in server.requests] == [False, True]


async def test_an_open_model_sees_the_schema_and_can_still_call_its_tools(server):
    server.script = [reply_with('{"kind": "cat"}')]
    model = OpenAICompatible("qwen3", base_url=server.url)
    await request_output(model, Cat)
    await request_output(model, Cat, tools=[make_tool("lookup")])
    sent = [(find_schema(request.body) is not None, has_output_prompt(request.body)) for request in server.requests]
    assert sent == [(True, True), (False, True)]
