"""Loopback fakes of the providers, each in its own wire format. They refuse what those providers' docs refuse.

A script's step is text, or a list of `(tool, arguments)` calls. Every fake that can reason does so, and signs as its
provider does.
"""

import base64
import hashlib
import json
import re
import struct
import zlib

import gravity
from tests.models.fakes import (
    FakeServer,
    Response,
    error_response,
    json_response,
    make_call,
    named_stream_response,
    reply_with,
    stream_response,
)

STAND_IN_SIGNATURE = "skip_thought_signature_validator"
LOOKUPS = [("lookup", {"id": "1"}), ("lookup", {"id": "2"})]
# The routes to a provider: the names of the methods that make its model.
LITELLM = "make_litellm_model"
DIRECT = "make_direct_model"


async def find_order(id: str) -> str:
    """Look up an order."""
    return f"Order {id} was paid."


LOOKUP_TOOL = gravity.tool(find_order, name="lookup")


class InvalidRequestError(Exception):
    pass


def require(condition, message):
    if not condition:
        raise InvalidRequestError(message)


def compute_signature(*values):
    return base64.b64encode(hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()).decode()


class Provider(FakeServer):
    name = ""
    model_class = "OpenAICompatible"

    def __init__(self, *script):
        super().__init__(*script)
        self.refusals = []

    def make_litellm_model(self, **options):
        return gravity.LiteLLM(self.name, **{"api_base": self.url, "api_key": "fake-key", **options})

    def make_direct_model(self, **options):
        options = {"base_url": self.url, "api_key": "fake-key", **options}
        return getattr(gravity, self.model_class)(self.name.rpartition("/")[2], **options)

    def respond(self, request):
        try:
            self.check_body(request.body)
        except InvalidRequestError as refusal:
            self.refusals.append(str(refusal))
            return error_response(400, str(refusal))
        step = super().respond(request)
        if isinstance(step, Response):
            return step
        text, calls = (step, []) if isinstance(step, str) else ("", step)
        return self.build_response(request, text, calls, f"{type(self).__name__} thought {len(self.requests)}")


class OpenAI(Provider):
    name = "openai/gpt-4.1"
    fields = frozenset({"role", "content", "tool_calls", "tool_call_id"})
    call_fields = frozenset({"id", "type", "function"})

    def check_body(self, body):
        require(body.get("tools") != [], "tools must not be empty")
        for tool in body.get("tools", ()):
            require(re.fullmatch(r"[\w-]{1,64}", tool["function"]["name"], re.ASCII), "illegal tool name")
        unanswered = []
        for message in body["messages"]:
            require(message.keys() <= self.fields, f"unknown members {message.keys() - self.fields}")
            if message["role"] == "tool":
                require(message["tool_call_id"] in unanswered, "a result without its call")
                unanswered.remove(message["tool_call_id"])
                continue
            require(not unanswered, "a call without its result")
            for each in message.get("tool_calls", ()):
                require(len(each["id"]) <= 40 and each["id"] not in unanswered, "illegal call id")
                require(each.keys() <= self.call_fields, "unknown members in a call")
                unanswered.append(each["id"])
        require(not unanswered, "a call without its result")

    def build_response(self, request, text, calls, thought, **fields):
        calls = [make_call(name, json.dumps(args), f"call_{number}") for number, (name, args) in enumerate(calls)]
        return reply_with(text or None, tool_calls=calls, **fields)(request)


class DeepSeek(OpenAI):
    name = "deepseek/deepseek-v4-pro"
    fields = OpenAI.fields | {"reasoning_content"}

    def check_body(self, body):
        super().check_body(body)
        for message in body["messages"]:
            require(not isinstance(message.get("content"), list), "unknown variant `image_url`, expected `text`")
            if message.get("tool_calls"):
                require(message.get("reasoning_content"), "The reasoning_content must be passed back to the API.")

    def build_response(self, request, text, calls, thought):
        return super().build_response(request, text, calls, thought, reasoning_content=thought)


class Mistral(OpenAI):
    name = "mistral/mistral-medium-latest"

    def check_body(self, body):
        from mistral_common.exceptions import MistralCommonException
        from mistral_common.protocol.instruct.request import ChatCompletionRequest
        from mistral_common.protocol.instruct.validator import MistralRequestValidatorV13, ValidationMode

        super().check_body(body)
        try:
            request = ChatCompletionRequest(model=body["model"], messages=body["messages"], tools=body.get("tools"))
            MistralRequestValidatorV13(ValidationMode.serving).validate_request(request)
        except (MistralCommonException, ValueError) as refusal:
            raise InvalidRequestError(str(refusal)) from None
        for message in body["messages"]:
            require(re.fullmatch("[A-Za-z0-9]{9}", message.get("tool_call_id", "a" * 9)), "illegal call id")


def get_member(value, name):
    """Gemini takes a member's name in snake case or camel case."""
    return value.get(name) or value.get(re.sub("_(.)", lambda match: match[1].upper(), name))


def check_gemini_schema(schema):
    if isinstance(schema, dict):
        require("$ref" not in schema and "$defs" not in schema, "unknown name $ref")
        require(str(schema.get("type")).lower() != "object" or schema.get("properties"), "properties must be non-empty")
        for member in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), schema.get("items")):
            check_gemini_schema(member)


class GeminiCompatible(OpenAI):
    """Gemini's chat-completions endpoint."""

    name = "gemini/gemini-3.8-flash"
    call_fields = OpenAI.call_fields | {"extra_content"}

    def check_body(self, body):
        super().check_body(body)
        for tool in body.get("tools", ()):
            check_gemini_schema(tool["function"].get("parameters"))
        for first in (message["tool_calls"][0] for message in body["messages"] if message.get("tool_calls")):
            signature = first.get("extra_content", {}).get("google", {}).get("thought_signature")
            require(signature, "Function call is missing a thought_signature")
            require(
                signature in (STAND_IN_SIGNATURE, compute_signature(first["function"]["name"])),
                "Corrupted thought signature",
            )

    def build_response(self, request, text, calls, thought):
        calls = [make_call(name, json.dumps(args), f"call_{number}") for number, (name, args) in enumerate(calls)]
        for first in calls[:1]:
            first["extra_content"] = {"google": {"thought_signature": compute_signature(first["function"]["name"])}}
        return reply_with(text or None, tool_calls=calls)(request)


class Gemini(Provider):
    name = "gemini/gemini-3.8-flash"
    model_class = "Gemini"

    def check_body(self, body):
        for tool in body.get("tools", ()):
            for function in get_member(tool, "function_declarations") or ():
                check_gemini_schema(function.get("parameters"))
        contents = body["contents"]
        require(contents[0].get("role") != "model" and contents[-1].get("role") != "model", "must end with the user")
        unanswered = []
        for content in contents:
            parts = content["parts"]
            require(parts and all(part != {"text": ""} for part in parts), "parts must not be empty")
            results = [found["name"] for part in parts if (found := get_member(part, "function_response"))]
            require(results == unanswered, "each call needs one response, directly after it")
            calls = [part for part in parts if get_member(part, "function_call")]
            unanswered = [get_member(part, "function_call")["name"] for part in calls]
            if calls:
                valid = compute_signature(unanswered[0]), base64.b64encode(STAND_IN_SIGNATURE.encode()).decode()
                require(calls[0].get("thoughtSignature") in valid, "the thought signature is missing or corrupted")

    def build_response(self, request, text, calls, thought):
        parts = [{"functionCall": {"name": name, "args": args}} for name, args in calls] or [{"text": text}]
        if calls:
            parts[0]["thoughtSignature"] = compute_signature(calls[0][0])
        parts.insert(0, {"text": thought, "thought": True})
        usage = {"promptTokenCount": 11, "candidatesTokenCount": 5, "totalTokenCount": 16, "cachedContentTokenCount": 3}

        def reply(parts, **more):
            return {"candidates": [{"content": {"role": "model", "parts": parts}, "index": 0, **more}]}

        if "streamGenerateContent" not in request.path:
            return json_response(reply(parts, finishReason="STOP") | {"usageMetadata": usage})
        last = reply([{"text": ""}], finishReason="STOP") | {"usageMetadata": usage}
        return stream_response(*(reply([part]) for part in parts), last, done=False)


class Anthropic(Provider):
    """Binds each thinking block to the system prompt, the tools and the messages before it."""

    name = "anthropic/claude-haiku-4-5"
    model_class = "Anthropic"

    def make_direct_model(self, **options):
        return super().make_direct_model(**{"thinking": {"type": "enabled", "budget_tokens": 1024}, **options})

    def make_litellm_model(self, **options):
        thinking = {} if "reasoning_effort" in options else {"thinking": {"type": "enabled", "budget_tokens": 1024}}
        return super().make_litellm_model(**{"api_base": self.origin, **thinking, **options})

    def parse_body(self, body):
        """Whether thinking is on, the tools, and each message's blocks in Anthropic's terms."""
        blocks = [each["content"] for each in body["messages"]]
        blocks = [[{"type": "text", "text": each}] if isinstance(each, str) else each for each in blocks]
        return "thinking" in body, body.get("tools"), blocks

    def sign_thinking(self, body, position, thought):
        """Covers the content of the prefix, and not its spelling or its cache markers."""
        _, tools, messages = self.parse_body(body)
        system = [block["text"] for block in body.get("system", ())]
        tool_names = re.findall(r'"name": "(\w+)"', json.dumps(tools))
        members = ("type", "text", "id", "input", "tool_use_id", "content", "thinking")
        prefix = [[[block.get(name) for name in members] for block in blocks] for blocks in messages[:position]]
        return compute_signature(type(self).__name__, system, tool_names, prefix, thought)

    def check_body(self, body):
        thinking, tools, messages = self.parse_body(body)
        roles = [message["role"] for message in body["messages"]]
        require(roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "roles must alternate")
        unanswered, seen_ids, turn = [], [], 0
        for position, blocks in enumerate(messages):
            require(blocks and all(block.get("text", "x").strip() for block in blocks), "text must not be blank")
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            require(results == unanswered, "each tool_use needs its tool_result in the next message")
            unanswered = [block["id"] for block in blocks if block["type"] == "tool_use"]
            seen_ids += unanswered
            if roles[position] == "user" and not results:
                turn = position + 1
            for block in blocks:
                if block["type"] == "thinking":
                    valid = block.get("signature") == self.sign_thinking(body, position, block["thinking"])
                    require(valid, "Invalid signature in thinking block: it is bound to a different conversation")
        require(
            len(set(seen_ids)) == len(seen_ids) and all(re.fullmatch(r"[\w-]{1,64}", id) for id in seen_ids),
            "illegal ids",
        )
        require(tools or not seen_ids, "tools must be defined when tool_use blocks are present")
        if thinking and turn < len(messages):
            require(messages[turn][0]["type"] == "thinking", "a final assistant turn must start with a thinking block")

    def build_blocks(self, body, text, calls, thought):
        blocks = [{"type": "text", "text": text}] if text else []
        for number, (name, args) in enumerate(calls):
            blocks.append(
                {"type": "tool_use", "id": f"toolu_{len(self.requests)}_{number}", "name": name, "input": args}
            )
        if self.parse_body(body)[0]:
            signature = self.sign_thinking(body, len(body["messages"]), thought)
            blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": signature})
        return blocks

    def build_response(self, request, text, calls, thought):
        blocks, stop = self.build_blocks(request.body, text, calls, thought), "tool_use" if calls else "end_turn"
        usage = {"input_tokens": 8, "cache_read_input_tokens": 3, "output_tokens": 5}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": request.body["model"]}
        if not request.body.get("stream"):
            return json_response(message | {"content": blocks, "stop_reason": stop, "usage": usage})
        events = [
            {"type": "message_start", "message": message | {"content": [], "usage": usage | {"output_tokens": 1}}}
        ]
        for index, block in enumerate(blocks):
            if block["type"] == "thinking":
                start = {"type": "thinking", "thinking": ""}
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in (thought[:4], thought[4:])]
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            elif block["type"] == "text":
                start, deltas = block | {"text": ""}, [{"type": "text_delta", "text": text}]
            else:
                start = block | {"input": {}}
                deltas = [
                    {"type": "input_json_delta", "partial_json": each} for each in ("", json.dumps(block["input"]))
                ]
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}})
        events.append({"type": "message_stop"})
        return named_stream_response(events)


class Responses(Provider):
    """OpenAI's Responses API. It stores nothing, so reasoning must come back whole and before its own item."""

    name = "openai/responses/gpt-6.1-terra"
    model_class = "OpenAIResponses"

    def check_body(self, body):
        items = body["input"]
        unanswered = []
        for item, next_item in zip(items, [*items[1:], {}], strict=True):
            if item.get("type") == "reasoning":
                require(item.get("encrypted_content") == compute_signature(item["id"]), "Invalid encrypted content")
                is_followed = next_item.get("type") == "function_call" or next_item.get("role") == "assistant"
                require(is_followed, "Item of type 'reasoning' was provided without its required following item.")
            elif item.get("type") == "function_call":
                unanswered.append(item["call_id"])
            elif item.get("type") == "function_call_output":
                require(item["call_id"] in unanswered, "No tool call found for function call output")
                unanswered.remove(item["call_id"])
        require(not unanswered, "No tool output found for function call")

    def build_response(self, request, text, calls, thought):
        reasoning_id = f"rs_{len(self.requests)}"
        summary = [{"type": "summary_text", "text": thought}]
        items = [{"type": "reasoning", "id": reasoning_id, "summary": summary}]
        items[0]["encrypted_content"] = compute_signature(reasoning_id)
        if text:
            items.append(make_output_message(text, "final_answer"))
        for index, (name, args) in enumerate(calls):
            ids = {"id": f"fc_{len(self.requests)}_{index}", "call_id": f"call_{len(self.requests)}_{index}"}
            items.append({"type": "function_call", **ids, "name": name, "arguments": json.dumps(args)})
        return reply_with_items(items)(request)


def make_output_message(text, phase):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": f"msg_{phase}", "role": "assistant", "status": "completed"}
    return message | {"phase": phase, "content": content}


def reply_with_items(items, status="completed", **members):
    """A script step for the Responses API, streamed if the request asks for that."""
    usage = {"input_tokens": 11, "output_tokens": 5, "total_tokens": 16, "input_tokens_details": {"cached_tokens": 3}}
    envelope = {"id": "resp_1", "object": "response", "created_at": 1, "model": "fake", "usage": usage}
    response = envelope | {"status": status, "output": items, **members}

    def respond(request):
        if not request.body.get("stream"):
            return json_response(response)
        events = []
        for index, item in enumerate(items):
            events.append({"type": "response.output_item.added", "output_index": index, "item": item})
            for key, event_type in (("summary", "reasoning_summary_text"), ("content", "output_text")):
                pieces = [piece for part in item.get(key, ()) for piece in (part["text"][:4], part["text"][4:])]
                events += [{"type": f"response.{event_type}.delta", "delta": piece} for piece in pieces]
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        event_type = f"response.{status}" if status in ("incomplete", "failed") else "response.completed"
        return named_stream_response([*events, {"type": event_type, "response": response}])

    return respond


class Bedrock(Anthropic):
    """Claude behind the Converse API."""

    name = "bedrock/converse/us.anthropic.claude-haiku-4-5-20251001-v1:0"

    def make_litellm_model(self, **options):
        credentials = {"aws_access_key_id": "fake-id", "aws_secret_access_key": "fake", "aws_region_name": "us-east-1"}
        return super().make_litellm_model(api_key=None, **credentials, **options)

    def parse_body(self, body):
        def translate(block):
            if "toolUse" in block:
                return {"type": "tool_use", "id": block["toolUse"]["toolUseId"]}
            if "toolResult" in block:
                return {"type": "tool_result", "tool_use_id": block["toolResult"]["toolUseId"]}
            if "reasoningContent" in block:
                reasoning = block["reasoningContent"]["reasoningText"]
                return {"type": "thinking", "thinking": reasoning["text"], "signature": reasoning.get("signature")}
            return {"type": next(iter(block)), **block}

        messages = [[translate(block) for block in message["content"]] for message in body["messages"]]
        return "thinking" in body.get("additionalModelRequestFields", {}), body.get("toolConfig"), messages

    def build_response(self, request, text, calls, thought):
        content, events = [], [("messageStart", {"role": "assistant"})]
        for index, block in enumerate(self.build_blocks(request.body, text, calls, thought)):
            at = {"contentBlockIndex": index}
            if block["type"] == "thinking":
                content.append(
                    {"reasoningContent": {"reasoningText": {"text": thought, "signature": block["signature"]}}}
                )
                pieces = {"text": thought[:4]}, {"text": thought[4:]}, {"signature": block["signature"]}
                deltas = [{"reasoningContent": piece} for piece in pieces]
            elif block["type"] == "text":
                content += (deltas := [{"text": text}])
            else:
                use = {"toolUseId": block["id"], "name": block["name"]}
                content.append({"toolUse": use | {"input": block["input"]}})
                events.append(("contentBlockStart", at | {"start": {"toolUse": use}}))
                deltas = [{"toolUse": {"input": json.dumps(block["input"])}}]
            events += [*(("contentBlockDelta", at | {"delta": delta}) for delta in deltas), ("contentBlockStop", at)]
        stop = {"stopReason": "tool_use" if calls else "end_turn"}
        usage = {"usage": {"inputTokens": 8, "cacheReadInputTokens": 3, "outputTokens": 5, "totalTokens": 16}}
        if not request.path.endswith("converse-stream"):
            return json_response({"output": {"message": {"role": "assistant", "content": content}}, **stop, **usage})
        events += [("messageStop", stop), ("metadata", usage | {"metrics": {"latencyMs": 1}})]
        return Response([encode_frame(*each) for each in events], content_type="application/vnd.amazon.eventstream")


PROVIDERS = [OpenAI, Anthropic, Gemini, DeepSeek, Mistral, Bedrock]
PROTOCOLS = [OpenAI, Responses, Anthropic, Gemini]
ROUTES = [(each, LITELLM) for each in PROVIDERS] + [(each, DIRECT) for each in (*PROTOCOLS, GeminiCompatible, DeepSeek)]


def encode_frame(kind, payload):
    """One message of AWS's binary event stream."""
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    data = json.dumps(payload).encode()
    message = struct.pack(">II", len(headers) + len(data) + 16, len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + data
    return message + struct.pack(">I", zlib.crc32(message))
