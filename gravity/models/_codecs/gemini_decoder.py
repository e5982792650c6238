"""Replies and stream events of Gemini's generateContent API. Each event has the shape of a whole reply."""

from gravity.aliases import Json
from gravity.models._codecs.decoder import ITEM_SIZE, Decoder, create_generation_failure, create_tokens, read_count
from gravity.models._codecs.gemini_encoder import decode_tool_name
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.layout import LayoutBuilder
from gravity.models._codecs.output_schemas import GEMINI_RULES
from gravity.models._codecs.prompt import Codec
from gravity.models._failures import Cause, Failure, classify_embedded_error
from gravity.models.base import Finish

_REFUSAL_REASONS = (
    "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII ESCALATION MODEL_ARMOR "
    "IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION"
)
_FINISHES: dict[str, Finish] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",  # if it is not continued
    **dict.fromkeys(_REFUSAL_REASONS.split(), "refused"),
}
_PERMANENT_FAILURES = ("MISSING_THOUGHT_SIGNATURE", "PUP_LIMITED_DISABLED")


class GeminiDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._layout = LayoutBuilder()
        self._unsigned_length = 0
        self._usage_metadata: Json = None
        self._continuation_token: Json = None

    def add_event(self, event: JsonObject) -> bool:
        self._usage_metadata = event.get("usageMetadata") or self._usage_metadata
        candidates = event.get("candidates")
        if not candidates:
            if event.get("error"):
                raise classify_embedded_error(event["error"])
            if reason := (event.get("promptFeedback") or {}).get("blockReason"):
                raise Failure(Cause.CONTENT_FILTER, f"block reason {str(reason)[:100]}")
            return False
        candidate = candidates[0]
        if content := candidate.get("content"):
            for part in content.get("parts") or ():
                if len(part) == 1 and "text" in part:
                    self._unsigned_length += self._add_text(part["text"])
                else:
                    self._read_part(part)
        if reason := candidate.get("finishReason"):
            if reason not in _FINISHES:
                raise create_generation_failure(reason, retryable=reason not in _PERMANENT_FAILURES)
            self.finish = _FINISHES[reason]
            self.finish_reason = reason
            self.identify_response(event.get("responseId"), event.get("modelVersion"))
            self._continuation_token = candidate.get("continuationToken") if reason == "CONTINUATION" else None
        return False

    def add_document(self, document: Json) -> None:
        # A gateway that drops `alt=sse` gets the events as one array.
        events = document if type(document) is list else [document]
        for event in events:
            self.add_event(event)
        if not any(event.get("candidates") for event in events):
            raise Failure(Cause.EMPTY_REPLY)

    def end_response(self, first_body: JsonObject) -> JsonObject | None:
        super().end_response(first_body)
        metadata = self._usage_metadata
        self._usage_metadata = None
        reasoning = read_count(metadata, "thoughtsTokenCount")
        self.usage = create_tokens(
            (read_count(metadata, "promptTokenCount") or 0) + (read_count(metadata, "toolUsePromptTokenCount") or 0),
            (read_count(metadata, "candidatesTokenCount") or 0) + (reasoning or 0),
            cached=read_count(metadata, "cachedContentTokenCount"),
            reasoning=reasoning,
        )
        return first_body | {"continuationToken": self._continuation_token} if self._continuation_token else None

    def get_replay_fields(self) -> JsonObject:
        self._close_text()
        return self._layout.get_replay_fields()

    def _close_text(self) -> None:
        self._layout.add_text(self._unsigned_length, {})
        self._unsigned_length = 0

    def _read_part(self, part: JsonObject) -> None:
        signature = part.get("thoughtSignature")
        text = part.get("text")
        if part.get("thought") and text is not None:
            self._add_reasoning(text)
            if not signature:  # a summary, which need not go back
                return
        elif text is not None and not signature:
            self._unsigned_length += self._add_text(text)
            return
        self._close_text()
        self._add_size(ITEM_SIZE)
        members = {"thoughtSignature": self._retain(signature)} if signature else {}
        if call := part.get("functionCall"):
            fields = self._layout.add_call(members)
            self._add_call(call.get("id"), decode_tool_name(call["name"]), call.get("args") or {}, fields)
        elif text is not None and not part.get("thought"):
            self._layout.add_text(self._add_text(text), members)
        elif part:
            self._layout.add_item(self._retain(part))


GEMINI_CODEC = Codec("gemini", GEMINI_RULES, GeminiDecoder)
