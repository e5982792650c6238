"""Every response in recordings of real providers. What is expected is read from each one with plain code."""

import json
from pathlib import Path

import pytest

from gravity import Anthropic, Gemini, ModelError, OpenAICompatible, OpenAIResponses
from tests.helpers import skip_unless_ci
from tests.models.conftest import CallChain, TextCollector
from tests.models.fakes import Response
from tests.models.sdk_types import check_against_sdk

RECORDINGS = Path(__file__).parents[3] / "shared" / "data" / "provider_traffic.jsonl"
MODEL_CLASSES = {"chat": OpenAICompatible, "responses": OpenAIResponses, "messages": Anthropic, "gemini": Gemini}


def load_calls(protocol):
    if not RECORDINGS.exists():
        skip_unless_ci(f"{RECORDINGS} is absent; see CONTRIBUTING.md")
    conversations = map(json.loads, RECORDINGS.read_text(encoding="utf-8").splitlines())
    return [
        call | {"name": each["name"]}
        for each in conversations
        for call in each["calls"]
        if call["protocol"] == protocol
    ]


def parse_events(reply):
    if not isinstance(reply, str):
        return [reply]
    return [json.loads(line[5:]) for line in reply.splitlines() if line.startswith("data: {")]


def read_chat(events):
    messages = [choice.get("message") or choice["delta"] for event in events for choice in event["choices"]]
    contents = [message.get("content") or "" for message in messages]
    text = "".join(each if isinstance(each, str) else "".join(p.get("text", "") for p in each) for each in contents)
    calls = []
    for function in (call["function"] for message in messages for call in message.get("tool_calls") or ()):
        if function.get("name"):
            calls.append([function["name"], ""])
        calls[-1][1] += function.get("arguments") or ""
    usage = [event["usage"] for event in events if event.get("usage")][-1]
    details = [detail for message in messages for detail in message.get("reasoning_details") or ()]
    signatures = [detail.get("signature") or detail.get("data") for detail in details]
    return (
        text,
        [(name, json.loads(args)) for name, args in calls],
        usage["prompt_tokens"],
        usage["total_tokens"],
        signatures,
    )


def read_responses(events):
    response = events[-1].get("response", events[-1])
    items = [event["item"] for event in events if event.get("type") == "response.output_item.done"] or response[
        "output"
    ]
    answers = [item for item in items if item["type"] == "message" and item.get("phase") != "commentary"]
    text = "".join(part["text"] for item in answers for part in item["content"])
    calls = [(item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"]
    signatures = [item.get("encrypted_content") or item.get("phase") for item in items]
    return text, calls, response["usage"]["input_tokens"], response["usage"]["total_tokens"], signatures


def read_messages(events):
    blocks = events[0].get("content") or [event.get("content_block") or event.get("delta") or {} for event in events]
    calls = [(block["name"], block["input"]) for block in blocks if block.get("type") == "tool_use"]
    usage = [event["usage"] for event in events if "usage" in event][-1]
    input_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
    signatures = [block.get("signature") or block.get("data") for block in blocks]
    text = "".join(block.get("text", "") for block in blocks)
    return text, calls, input_tokens, input_tokens + usage["output_tokens"], signatures


def read_gemini(events):
    parts = [part for event in events for part in event["candidates"][0]["content"]["parts"]]
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    calls = [(part["functionCall"]["name"], part["functionCall"]["args"]) for part in parts if "functionCall" in part]
    usage = events[-1]["usageMetadata"]
    input_tokens = usage["promptTokenCount"] + usage.get("toolUsePromptTokenCount", 0)
    return text, calls, input_tokens, usage["totalTokenCount"], [part.get("thoughtSignature") for part in parts]


READERS = {"chat": read_chat, "responses": read_responses, "messages": read_messages, "gemini": read_gemini}


def serve_recording(server, call):
    body = call["reply"] if isinstance(call["reply"], str) else json.dumps(call["reply"])
    server.script = [Response([body.encode()], call["status"])]
    return MODEL_CLASSES[call["protocol"]]("recorded", base_url=server.url, retries=0)


def is_error(call):
    return call["status"] != 200 or "event: error" in call["reply"]


@pytest.mark.parametrize("protocol", MODEL_CLASSES)
async def test_each_reply_is_read_and_what_it_signed_goes_back(server, protocol):
    calls = [call for call in load_calls(protocol) if not is_error(call)]
    assert len(calls) > 40
    for call in calls:
        text, tool_calls, input_tokens, total_tokens, signatures = READERS[protocol](parse_events(call["reply"]))
        if text.lstrip().startswith("<think>"):
            text = text.partition("</think>")[2].lstrip()
        model = serve_recording(server, call)
        chain = CallChain(collector := TextCollector())
        reply = await chain.call_model(model)
        assert reply.text == collector.text == text, call["name"]
        assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == tool_calls, call["name"]
        assert (reply.usage["input_tokens"], reply.usage["output_tokens"]) == (
            input_tokens,
            total_tokens - input_tokens,
        )

        await chain.call_model(model)
        next_body = json.dumps(server.requests[-1].body)
        positions = [next_body.index(signature) for signature in signatures if signature]
        assert positions == sorted(positions), call["name"]
        if protocol != "chat":  # the reasoning fields of other servers are not in OpenAI's types
            check_against_sdk(server.requests[-1])


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
async def test_each_error_names_its_cause(server, protocol):
    calls = [call for call in load_calls(protocol) if is_error(call)]
    assert calls
    for call in calls:
        with pytest.raises(ModelError) as caught:
            await CallChain().call_model(serve_recording(server, call))
        recorded = json.dumps(call["reply"])
        assert caught.value.retryable == ("tool_use_failed" in recorded), call["name"]
        assert ("unknown or retired" in str(caught.value)) == ("not_found" in recorded), call["name"]
