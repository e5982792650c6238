"""Replies and stream events of OpenAI's Responses API."""

from gravity._validation.json_data import replace_surrogates
from gravity.aliases import Json
from gravity.models._codecs.decoder import (
    ITEM_SIZE,
    MAX_NAME_LENGTH,
    MAX_REPLY_SIZE,
    Decoder,
    create_generation_failure,
    create_tokens,
    read_count,
)
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.layout import LayoutBuilder
from gravity.models._codecs.output_schemas import OPENAI_RULES
from gravity.models._codecs.prompt import Codec
from gravity.models._failures import Cause, Failure, classify_embedded_error
from gravity.models.base import Finish

_REASONING_EVENTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_INCOMPLETE_FINISHES: dict[str, Finish] = {
    "max_output_tokens": "length",
    "max_messages": "length",
    "reasoning_deadline_exceeded": "length",
    "steered": "length",
    "content_filter": "refused",
}
_SUMMARY_SEPARATOR = "\n\n"


class ResponsesDecoder(Decoder):
    """Deltas are only forwarded. The reply is built from the finished items."""

    def __init__(self) -> None:
        super().__init__()
        self._finished_ids: list[Json] = []
        self._layout = LayoutBuilder()
        self._answer_pieces: list[str] = []
        self._answer_size = 0
        self._has_message = False
        self._is_in_commentary = False
        self._has_streamed_reasoning = False
        self._has_refusal = False

    def add_event(self, event: JsonObject) -> bool:
        event_type = event.get("type")
        if event_type == "response.output_text.delta":
            if self._is_in_commentary:
                self._stream_reasoning(event["delta"])
            else:
                self._add_text(event["delta"])
        elif event_type in _REASONING_EVENTS:
            self._stream_reasoning(event["delta"])
        elif event_type == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._stream_reasoning(_SUMMARY_SEPARATOR)
        elif event_type == "response.output_item.added":
            self._is_in_commentary = event["item"].get("phase") == "commentary"
        elif event_type == "response.output_item.done":
            self._finished_ids.append(self._retain(event["item"].get("id")))
            self._read_item(event["item"])
        elif event_type in _FINAL_EVENTS:
            self._read_response({"status": event_type.removeprefix("response.")} | event["response"])
            return True
        elif event_type == "error" or event.get("error"):
            raise classify_embedded_error(event.get("error") or event)
        return False

    def add_document(self, document: Json) -> None:
        if not document.get("error") and "output" not in document:
            raise Failure(Cause.MALFORMED_REPLY)
        self._read_response(document)

    def get_text(self) -> str:
        # Some gateways send text only as deltas.
        return "".join(self._answer_pieces) if self._has_message else super().get_text()

    def get_replay_fields(self) -> JsonObject:
        segments = self._layout.segments
        # Ids matter only beside other items, and a message's phase always does.
        is_plain = all(segment["kind"] != "item" and segment["item"].keys() <= {"id"} for segment in segments)
        return {} if is_plain else self._layout.get_replay_fields()

    def _stream_reasoning(self, text: str) -> None:
        self._has_streamed_reasoning = True
        self._add_reasoning(text)

    def _read_response(self, response: JsonObject) -> None:
        if response.get("error"):
            raise classify_embedded_error(response["error"])
        finish = _read_finish(response)
        self.identify_response(response.get("id"), response.get("model"))
        for item in self._list_unread_items(response.get("output") or []):
            self._read_item(item)
        usage = response.get("usage") or {}
        input_details = usage.get("input_tokens_details")
        self.usage = create_tokens(
            read_count(usage, "input_tokens"),
            read_count(usage, "output_tokens"),
            cached=read_count(input_details, "cached_tokens"),
            cache_write=read_count(input_details, "cache_write_tokens"),
            reasoning=read_count(usage.get("output_tokens_details"), "reasoning_tokens"),
        )
        self.finish = "refused" if self._has_refusal else finish

    def _list_unread_items(self, output: list[JsonObject]) -> list[JsonObject]:
        """The items of the final response for which no `done` event came."""
        if len(output) <= len(self._finished_ids):
            return []
        finished_ids = set(self._finished_ids)
        if finished_ids <= {item.get("id") for item in output} and None not in finished_ids:
            return [item for item in output if item.get("id") not in finished_ids]
        return output[len(self._finished_ids) :]

    def _read_item(self, item: JsonObject) -> None:
        self._add_size(ITEM_SIZE)
        if item["type"] == "message":
            self._read_message(item)
        elif item["type"] == "function_call":
            fields = self._layout.add_call(self._select_members(item, ("id", "namespace")))
            self._add_call(item.get("call_id"), item["name"], item.get("arguments"), fields)
        else:
            if item["type"] == "reasoning" and not self._has_streamed_reasoning:
                parts = item.get("summary") or item.get("content") or ()
                self._add_reasoning(_SUMMARY_SEPARATOR.join(part["text"] for part in parts))
            self._layout.add_item(self._retain({key: value for key, value in item.items() if value is not None}))

    def _read_message(self, item: JsonObject) -> None:
        self._has_message = True
        texts = []
        for part in item.get("content") or ():
            self._has_refusal |= part.get("type") == "refusal"
            texts.append(part.get("text") or part.get("refusal") or "")
        text = replace_surrogates("".join(texts))
        members = self._select_members(item, ("id", "phase"))
        if members.get("phase") == "commentary":
            if not self._has_streamed_reasoning:
                self._add_reasoning(text)
            self._layout.add_item(self._retain(item))
            return
        self._answer_size += len(text)
        if self._answer_size > MAX_REPLY_SIZE:  # counted apart, as the deltas held the same text
            raise Failure(Cause.REPLY_TOO_LARGE)
        self._answer_pieces.append(text)
        self._layout.add_text(len(text), members)

    def _select_members(self, item: JsonObject, names: tuple[str, ...]) -> JsonObject:
        return {name: item[name][:MAX_NAME_LENGTH] for name in names if type(item.get(name)) is str}


def _read_finish(response: JsonObject) -> Finish:
    status = response.get("status") or "completed"
    if status in ("completed", "complete"):
        return "stop"
    reason = (response.get("incomplete_details") or {}).get("reason")
    if status == "incomplete" and reason in _INCOMPLETE_FINISHES:
        return _INCOMPLETE_FINISHES[reason]
    raise create_generation_failure(reason or status)


RESPONSES_CODEC = Codec("responses", OPENAI_RULES, ResponsesDecoder)
