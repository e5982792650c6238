"""The server's end of the four model protocols: read a request, and encode a scripted step as a reply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator

from benchmarks.conversation import ANSWER, CHUNK_COUNT, Call, Step, generate_id

_INPUT_TOKENS = 100
_OUTPUT_TOKENS = 10
_TOTAL_TOKENS = _INPUT_TOKENS + _OUTPUT_TOKENS


def _split_text(text: str) -> list[str]:
    chunk_size = len(ANSWER) // CHUNK_COUNT
    return [text[start : start + chunk_size] for start in range(0, len(text), chunk_size)]


def _encode_data(data: dict) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _encode_event(event_type: str, **data: object) -> str:
    return f"event: {event_type}\n{_encode_data({'type': event_type, **data})}"


class Protocol(ABC):
    """A protocol, bound to one request's body and model name."""

    messages_key = "messages"
    system_key: str | None = None

    def __init__(self, body: dict, model: str) -> None:
        self.body = body
        self.model = model

    @property
    def messages(self) -> list[dict]:
        return self.body[self.messages_key]

    def list_tool_names(self) -> list[str]:
        return [tool["name"] for tool in self.body.get("tools") or ()]

    @abstractmethod
    def encode_reply(self, step: Step) -> dict:
        """Return the JSON body of a reply that is not streamed."""

    @abstractmethod
    def encode_stream(self, step: Step) -> Iterator[str]:
        """Yield the server-sent events of a streamed reply."""


class ChatCompletions(Protocol):
    def list_tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.body.get("tools") or ()]

    def encode_reply(self, step: Step) -> dict:
        if isinstance(step, Call):
            message = {"role": "assistant", "content": None, "tool_calls": [step.to_chat_completions()]}
        else:
            message = {"role": "assistant", "content": step}
        choice = {"index": 0, "message": message, "finish_reason": self._get_finish_reason(step)}
        return self._wrap("chat.completion", choices=[choice], usage=self._build_usage())

    def encode_stream(self, step: Step) -> Iterator[str]:
        if isinstance(step, Call):
            deltas = [{"tool_calls": [{"index": 0, **step.to_chat_completions()}]}]
        else:
            deltas = [{"content": text} for text in _split_text(step)]
        deltas[0]["role"] = "assistant"
        for delta in deltas:
            yield self._encode_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": None}])
        yield self._encode_chunk(choices=[{"index": 0, "delta": {}, "finish_reason": self._get_finish_reason(step)}])
        yield self._encode_chunk(choices=[], usage=self._build_usage())
        yield "data: [DONE]\n\n"

    def _encode_chunk(self, **fields: object) -> str:
        return _encode_data(self._wrap("chat.completion.chunk", **fields))

    def _wrap(self, object_type: str, **fields: object) -> dict:
        return {"id": "chatcmpl-1", "created": 1, "model": self.model, "object": object_type, **fields}

    def _get_finish_reason(self, step: Step) -> str:
        return "tool_calls" if isinstance(step, Call) else "stop"

    def _build_usage(self) -> dict:
        return {"prompt_tokens": _INPUT_TOKENS, "completion_tokens": _OUTPUT_TOKENS, "total_tokens": _TOTAL_TOKENS}


class Responses(Protocol):
    messages_key = "input"
    system_key = "instructions"

    def encode_reply(self, step: Step) -> dict:
        item = {"id": generate_id(), "status": "completed"}
        if isinstance(step, Call):
            item |= {"type": "function_call", "call_id": step.id, "name": step.name, "arguments": step.arguments}
        else:
            part = {"type": "output_text", "text": step, "annotations": []}
            item |= {"type": "message", "role": "assistant", "content": [part]}
        return {
            "id": f"resp_{generate_id()}",
            "object": "response",
            "created_at": 1,
            "model": self.model,
            "status": "completed",
            "output": [item],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": _INPUT_TOKENS,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": _OUTPUT_TOKENS,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": _TOTAL_TOKENS,
            },
        }

    def encode_stream(self, step: Step) -> Iterator[str]:
        for sequence_number, (event_type, data) in enumerate(self._list_events(self.encode_reply(step))):
            yield _encode_event(f"response.{event_type}", sequence_number=sequence_number, **data)

    def _list_events(self, response: dict) -> Iterator[tuple[str, dict]]:
        [item] = response["output"]
        location = {"item_id": item["id"], "output_index": 0}
        yield "created", {"response": {**response, "status": "in_progress", "output": [], "usage": None}}
        if item["type"] == "function_call":
            yield "output_item.added", {"output_index": 0, "item": {**item, "status": "in_progress", "arguments": ""}}
            yield "function_call_arguments.delta", {**location, "delta": item["arguments"]}
            yield "function_call_arguments.done", {**location, "name": item["name"], "arguments": item["arguments"]}
        else:
            [part] = item["content"]
            location["content_index"] = 0
            yield "output_item.added", {"output_index": 0, "item": {**item, "status": "in_progress", "content": []}}
            yield "content_part.added", {**location, "part": {**part, "text": ""}}
            for text in _split_text(part["text"]):
                yield "output_text.delta", {**location, "delta": text, "logprobs": []}
            yield "output_text.done", {**location, "text": part["text"], "logprobs": []}
            yield "content_part.done", {**location, "part": part}
        yield "output_item.done", {"output_index": 0, "item": item}
        yield "completed", {"response": response}


class Messages(Protocol):
    system_key = "system"

    def encode_reply(self, step: Step) -> dict:
        if isinstance(step, Call):
            block = {"type": "tool_use", "id": step.id, "name": step.name, "input": step.args}
            stop_reason = "tool_use"
        else:
            block = {"type": "text", "text": step}
            stop_reason = "end_turn"
        return {
            "id": f"msg_{generate_id()}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [block],
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": {"input_tokens": _INPUT_TOKENS, "output_tokens": _OUTPUT_TOKENS},
        }

    def encode_stream(self, step: Step) -> Iterator[str]:
        message = self.encode_reply(step)
        [block] = message["content"]
        if isinstance(step, Call):
            empty_block = {**block, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": step.arguments}]
        else:
            empty_block = {**block, "text": ""}
            deltas = [{"type": "text_delta", "text": text} for text in _split_text(step)]
        yield _encode_event("message_start", message={**message, "content": [], "stop_reason": None})
        yield _encode_event("content_block_start", index=0, content_block=empty_block)
        for delta in deltas:
            yield _encode_event("content_block_delta", index=0, delta=delta)
        yield _encode_event("content_block_stop", index=0)
        ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield _encode_event("message_delta", delta=ending, usage=message["usage"])
        yield _encode_event("message_stop")


class GenerateContent(Protocol):
    messages_key = "contents"
    system_key = "systemInstruction"

    def list_tool_names(self) -> list[str]:
        tools = self.body.get("tools") or ()
        return [declaration["name"] for tool in tools for declaration in tool["functionDeclarations"]]

    def encode_reply(self, step: Step) -> dict:
        return self._build_response(step, finishReason="STOP")

    def encode_stream(self, step: Step) -> Iterator[str]:
        chunks = [step] if isinstance(step, Call) else _split_text(step)
        for chunk in chunks[:-1]:
            yield _encode_data(self._build_response(chunk))
        yield _encode_data(self.encode_reply(chunks[-1]))

    def _build_response(self, step: Step, **candidate_fields: str) -> dict:
        if isinstance(step, Call):
            part = {"functionCall": {"id": step.id, "name": step.name, "args": step.args}}
        else:
            part = {"text": step}
        return {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0, **candidate_fields}],
            "usageMetadata": {
                "promptTokenCount": _INPUT_TOKENS,
                "candidatesTokenCount": _OUTPUT_TOKENS,
                "totalTokenCount": _TOTAL_TOKENS,
            },
            "modelVersion": self.model,
            "responseId": "response-1",
        }
