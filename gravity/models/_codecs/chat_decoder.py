"""Chat-completions replies and chunks, as servers really send them."""

from decimal import Decimal

from gravity._validation.json_data import replace_surrogates
from gravity.aliases import Json
from gravity.models._codecs.chat_calls import CallAssembler, CallFragment
from gravity.models._codecs.decoder import (
    DecodedCall,
    Decoder,
    create_generation_failure,
    create_tokens,
    format_arguments,
    read_count,
)
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.output_schemas import OPENAI_RULES
from gravity.models._codecs.prompt import Codec
from gravity.models._failures import Cause, Failure, classify_embedded_error
from gravity.models.base import Finish
from gravity.usage import Tokens

_REASONING_TEXT_FIELDS = ("reasoning_content", "reasoning")
_REASONING_BLOCK_FIELDS = ("thinking_blocks", "reasoning_details", "reasoning_items")
_BLOCK_TEXT_KEYS = ("thinking", "text", "summary")
_BLOCK_SIZE = 100
_FRAGMENT_SIZE = 20

# Gateways pass on the reasons of the providers behind them. A reason that is not listed is a failure.
_STOP_REASONS = (
    "stop tool_calls tool_call function_call tool_use end_turn end stop_sequence stop_sequences stop_word "
    "eos eos_token endoftext complete completed finished normal"
)
_LENGTH_REASONS = (
    "length max_tokens max_output_tokens token_limit model_length model_context_window_exceeded pause_turn continuation"
)
_REFUSAL_REASONS = (
    "content_filter content_filtered refusal safety recitation prohibited_content sensitive guardrail_intervened "
    "error_toxic blocklist spii language escalation model_armor image_safety image_prohibited_content image_recitation"
)
_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(_STOP_REASONS.split(), "stop"),
    **dict.fromkeys(_LENGTH_REASONS.split(), "length"),
    **dict.fromkeys(_REFUSAL_REASONS.split(), "refused"),
}
_FAILED_NATIVE_REASONS = ("malformed", "unexpected_tool_call", "error", "schema_enforcement_failed")


class _ReasoningBlock:
    """A block streams as pieces of its text; its signature closes it."""

    def __init__(self) -> None:
        self.members: JsonObject = {}
        self.text_pieces: dict[str, list[str]] = {}

    def is_continued_by(self, fragment: JsonObject) -> bool:
        if self.members.get("signature") or self.members.get("data"):
            return False
        return all(self.members.get(key) == fragment.get(key) for key in ("type", "index"))

    def build(self) -> JsonObject:
        return self.members | {key: "".join(pieces) for key, pieces in self.text_pieces.items()}


class ChatDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._call_assembler = CallAssembler(self.calls)
        self._refusal_pieces: list[str] = []
        self._reasoning_pieces: dict[str, list[str]] = {}
        self._reasoning_blocks: dict[str, list[_ReasoningBlock]] = {}
        self._signature_fields: JsonObject = {}

    def add_event(self, event: JsonObject) -> bool:
        if "usage" in event or "error" in event or "x_groq" in event:
            self._read_envelope(event)
        choices = event.get("choices")
        if not choices:
            self._read_envelope(event)
            return False
        choice = choices[0]
        if choice.get("finish_reason"):
            self._read_finish(choice)
            self.identify_response(event.get("id"), event.get("model"))
        if delta := choice.get("delta"):
            content = delta.get("content")
            if len(delta) > 1 or content is None:
                self._read_fields(delta, is_whole=False)
            if content:
                self._add_text(content if type(content) is str else self._read_parts(content))
        return False

    def add_document(self, document: Json) -> None:
        if type(document) is list:  # how Gemini wraps an error
            document = document[0]
        self._read_envelope(document)
        self.identify_response(document.get("id"), document.get("model"))
        if not document.get("choices"):
            raise Failure(Cause.EMPTY_REPLY)
        choice = document["choices"][0]
        self._read_finish(choice)
        self.finish = self.finish or "stop"
        if message := choice["message"]:
            self._read_fields(message, is_whole=True)
            if content := message.get("content"):
                self._add_text(content if type(content) is str else self._read_parts(content))

    def add_finish_reason(self, reason: str) -> None:
        """Record a finish reason. A later `stop` does not hide an earlier truncation or refusal."""
        if reason.lower() in ("null", "none"):
            return
        finish = _FINISHES.get(reason.lower())
        if finish is None:
            raise create_generation_failure(reason)
        if self.finish in (None, "stop"):
            self.finish = finish
            self.finish_reason = reason

    def end_response(self, first_body: JsonObject) -> None:
        super().end_response(first_body)
        if self._refusal_pieces:
            self.finish = "refused"

    def get_text(self) -> str:
        return super().get_text() or replace_surrogates("".join(self._refusal_pieces))

    def get_replay_fields(self) -> JsonObject:
        fields = dict(self._signature_fields)
        for name, pieces in self._reasoning_pieces.items():
            fields[name] = "".join(pieces)
        for name, blocks in self._reasoning_blocks.items():
            fields[name] = [block.build() for block in blocks]
        return fields

    def _read_envelope(self, envelope: JsonObject) -> None:
        if error := envelope.get("error") or (envelope.get("object") == "error" and envelope):
            raise classify_embedded_error(error)
        if usage := envelope.get("usage") or (envelope.get("x_groq") or {}).get("usage"):
            self.usage = read_usage(usage) or self.usage

    def _read_finish(self, choice: JsonObject) -> None:
        if choice.get("error"):
            raise classify_embedded_error(choice["error"])
        native_reason = choice.get("native_finish_reason")
        if type(native_reason) is str and native_reason.lower().startswith(_FAILED_NATIVE_REASONS):
            raise create_generation_failure(native_reason)
        if reason := choice.get("finish_reason"):
            self.add_finish_reason(reason)

    def _read_parts(self, content: list[Json]) -> str:
        """The text of content that comes as parts. Mistral's reasoning is one of them."""
        texts = []
        for part in content:
            if type(part) is str:
                texts.append(part)
            elif part.get("refusal"):
                self._refusal_pieces.append(str(self._retain(part["refusal"])))
            elif thinking := part.get("thinking"):
                self._add_reasoning(thinking if type(thinking) is str else "".join(p.get("text", "") for p in thinking))
            elif part.get("type", "text").endswith("text"):
                texts.append(part.get("text") or "")
        return "".join(texts)

    def _read_fields(self, message: JsonObject, is_whole: bool) -> None:
        # Gateways send one text in several fields.
        reasoning_text = ""
        block_texts = []
        for name, value in message.items():
            if not value or name in ("content", "role"):
                continue
            if name == "tool_calls":
                for fragment in value:
                    self._read_call(fragment, is_whole)
            elif name == "refusal":
                self._refusal_pieces.append(str(self._retain(value)))
            elif name in _REASONING_TEXT_FIELDS and type(value) is str:
                self._reasoning_pieces.setdefault(name, []).append(value)
                self._add_size(len(reasoning_text))
                reasoning_text = value
            elif name in _REASONING_BLOCK_FIELDS:
                block_texts += [self._read_block(name, fragment, is_whole) for fragment in value]
            elif name == "extra_content":
                self._signature_fields[name] = self._retain(value)
            elif name == "provider_specific_fields" and (signatures := value.get("thought_signatures")):
                stored = self._signature_fields.setdefault(name, {"thought_signatures": []})
                stored["thought_signatures"] += self._retain(signatures)
        if reasoning_text or block_texts:
            self._add_reasoning(reasoning_text or "".join(block_texts))

    def _read_block(self, name: str, fragment: JsonObject, is_whole: bool) -> str:
        """Add a fragment of a reasoning block, and return its text."""
        blocks = self._reasoning_blocks.setdefault(name, [])
        comes_in_pieces = not is_whole and name != "reasoning_items"
        if not (comes_in_pieces and blocks and blocks[-1].is_continued_by(fragment)):
            self._add_size(_BLOCK_SIZE)
            blocks.append(_ReasoningBlock())
        block = blocks[-1]
        text = ""
        for key, value in fragment.items():
            if key in _BLOCK_TEXT_KEYS and type(value) is str:
                self._add_size(len(value) + 1)
                block.text_pieces.setdefault(key, []).append(value)
                text = value or text
            elif value is not None and not block.members.get(key):
                block.members[self._retain(key)] = self._retain(value)
        return text

    def _read_call(self, data: JsonObject, is_whole: bool) -> None:
        function = data.get("function") or {}
        if is_whole:
            call = self._add_call(data.get("id"), function.get("name"), function.get("arguments"), {})
        else:
            call_id = str(data.get("id") or "")
            name = str(function.get("name") or "")
            arguments = format_arguments(function.get("arguments"))
            call = self._add_fragment(CallFragment(data.get("index"), call_id, name, arguments))
        if extra_content := data.get("extra_content"):
            call.fields["extra_content"] = self._retain(extra_content)
        if signature := (data.get("provider_specific_fields") or {}).get("thought_signature"):
            call.fields["provider_specific_fields"] = {"thought_signature": self._retain(signature)}

    def _add_fragment(self, fragment: CallFragment) -> DecodedCall:
        call = self._call_assembler.find_call(fragment) or self._add_call(fragment.id, "", "", {})
        id_size = 0 if fragment.id == call.id else len(fragment.id)
        self._add_size(_FRAGMENT_SIZE + id_size + len(fragment.name) + len(fragment.arguments))
        self._call_assembler.extend_call(call, fragment)
        return call


def read_usage(usage: Json) -> Tokens | None:
    input_tokens = read_count(usage, "prompt_tokens")
    output_tokens = read_count(usage, "completion_tokens")
    if input_tokens is None and output_tokens is None:
        return None
    if input_tokens and output_tokens is not None:
        # Some servers count reasoning only in the total.
        output_tokens = max(output_tokens, (read_count(usage, "total_tokens") or 0) - input_tokens)
    details = usage.get("prompt_tokens_details")
    cached = read_count(details, "cached_tokens")
    if cached is None:
        cached = read_count(usage, "prompt_cache_hit_tokens")
    cache_write = read_count(details, "cache_write_tokens")
    if cache_write is None:
        cache_write = read_count(usage, "cache_creation_input_tokens") or None
    tokens = create_tokens(
        input_tokens,
        output_tokens,
        cached=cached,
        cache_write=cache_write,
        reasoning=read_count(usage.get("completion_tokens_details"), "reasoning_tokens"),
    )
    if tokens is not None and (cost := _read_cost(usage)) is not None:
        tokens["cost"] = format(cost, "f")
    return tokens


def _read_cost(usage: JsonObject) -> Decimal | None:
    """The provider's own figure, in US dollars."""
    if (ticks := read_count(usage, "cost_in_usd_ticks")) is not None:  # xAI
        return Decimal(ticks).scaleb(-10)
    if "cost" not in usage:
        return None
    amounts = [usage["cost"]]
    if usage.get("is_byok"):  # OpenRouter's figure is then only its fee
        amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    if all(type(amount) in (int, float) and 0 <= amount < 1e9 for amount in amounts):
        return sum((Decimal(repr(amount)) for amount in amounts), Decimal())
    return None


CHAT_CODEC = Codec(None, OPENAI_RULES, ChatDecoder)
