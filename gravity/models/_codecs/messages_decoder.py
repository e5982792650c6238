"""Replies and stream events of Anthropic's Messages API."""

from dataclasses import dataclass, field

from gravity.aliases import Json
from gravity.models._codecs.decoder import ITEM_SIZE, Decoder, create_generation_failure, create_tokens, read_count
from gravity.models._codecs.json_text import JsonObject, parse_reply_json
from gravity.models._codecs.layout import LayoutBuilder
from gravity.models._codecs.output_schemas import ANTHROPIC_RULES
from gravity.models._codecs.prompt import Codec
from gravity.models._failures import classify_embedded_error
from gravity.models.base import Finish

_FINISHES: dict[str, Finish] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",  # if it is not continued
    "refusal": "refused",
}
_STRING_DELTAS = {"thinking_delta": "thinking", "signature_delta": "signature", "compaction_delta": "content"}


@dataclass(slots=True)
class _Block:
    """A content block: its members at the start, and the pieces that deltas added to each."""

    members: JsonObject
    pieces: dict[str, list[str]] = field(default_factory=dict)
    text_pieces: list[str] = field(default_factory=list)
    input_pieces: list[str] = field(default_factory=list)

    def build(self) -> JsonObject:
        block = dict(self.members)
        for name, pieces in self.pieces.items():
            block[name] = (block.get(name) or "") + "".join(pieces)
        if block["type"] == "text":
            block["text"] = "".join(self.text_pieces)
        if input_text := "".join(self.input_pieces):
            block["input"] = parse_reply_json(input_text.encode(errors="replace")) or {}
        return block


class MessagesDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[_Block] = []
        self._blocks_by_index: dict[int, _Block] = {}
        self._layout = LayoutBuilder()
        self._usage_counts: JsonObject = {}
        self._is_paused = False
        self._container_id: Json = None
        self._finished_count = 0

    def add_event(self, event: JsonObject) -> bool:
        event_type = event.get("type")
        if event_type == "content_block_delta":
            delta = event["delta"]
            block = self._blocks_by_index.get(event["index"]) or self._start_block(event["index"], {"type": "text"})
            if delta["type"] == "text_delta":
                if self._add_text(delta["text"]):
                    block.text_pieces.append(self._text_pieces[-1])
            else:
                self._read_delta(block, delta)
        elif event_type == "content_block_start":
            self._start_block(event["index"], event["content_block"])
        elif event_type == "message_start":
            self._read_usage(event["message"].get("usage"))
            self.identify_response(event["message"].get("id"), event["message"].get("model"))
        elif event_type == "message_delta":
            self._read_usage(event.get("usage"))
            self._read_stop(event["delta"])
        elif event_type == "error" or event.get("error"):
            raise classify_embedded_error(event.get("error") or event)
        return event_type == "message_stop"

    def add_document(self, document: Json) -> None:
        if document.get("error"):
            raise classify_embedded_error(document["error"])
        for index, members in enumerate(document["content"]):
            self._start_block(index, members)
        self._read_usage(document.get("usage"))
        self._read_stop(document)
        self.identify_response(document.get("id"), document.get("model"))

    def begin_response(self) -> None:
        super().begin_response()
        self._blocks_by_index = {}
        self._usage_counts = {}

    def end_response(self, first_body: JsonObject) -> JsonObject | None:
        super().end_response(first_body)
        with self.check_shape():
            for block in self._blocks[self._finished_count :]:
                self._finish_block(block)
            self._finished_count = len(self._blocks)
            if not self._is_paused:
                return None
            content = [block.build() for block in self._blocks if block.members["type"] != "text" or block.text_pieces]
        body = first_body | {"messages": [*first_body["messages"], {"role": "assistant", "content": content}]}
        return body | {"container": self._container_id} if self._container_id else body

    def get_replay_fields(self) -> JsonObject:
        return self._layout.get_replay_fields()

    def _start_block(self, index: int, members: JsonObject) -> _Block:
        self._add_size(ITEM_SIZE)
        block = self._blocks_by_index[index] = _Block(
            {key: value for key, value in members.items() if value is not None}
        )
        self._blocks.append(block)
        if members["type"] == "text":
            if members.get("text") and self._add_text(members["text"]):
                block.text_pieces.append(self._text_pieces[-1])
        elif members["type"] == "thinking":
            self._add_reasoning(members.get("thinking") or "")
        return block

    def _read_delta(self, block: _Block, delta: JsonObject) -> None:
        if delta["type"] == "input_json_delta":
            self._add_size(len(delta["partial_json"]) + 1)
            block.input_pieces.append(delta["partial_json"])
        elif delta["type"] == "citations_delta":
            block.members.setdefault("citations", []).append(self._retain(delta["citation"]))
        elif name := _STRING_DELTAS.get(delta["type"]):
            block.pieces.setdefault(name, []).append(delta[name])
            if name == "thinking":
                self._add_reasoning(delta[name])
            else:
                self._add_size(len(delta[name]) + 1)

    def _finish_block(self, block: _Block) -> None:
        members = block.members
        if members["type"] == "text":
            citations = {"citations": self._retain(members["citations"])} if members.get("citations") else {}
            self._layout.add_text(sum(map(len, block.text_pieces)), citations)
        elif members["type"] == "tool_use":
            is_direct = members.get("caller", {}).get("type", "direct") == "direct"
            fields = self._layout.add_call({} if is_direct else {"caller": self._retain(members["caller"])})
            arguments = "".join(block.input_pieces) or members.get("input") or {}
            self._add_call(members.get("id"), members["name"], arguments, fields)
        else:
            self._layout.add_item(self._retain(block.build()))

    def _read_stop(self, message: JsonObject) -> None:
        self._container_id = (message.get("container") or {}).get("id") or self._container_id
        reason = message.get("stop_reason")
        if reason is None:
            return
        if reason not in _FINISHES:
            raise create_generation_failure(reason)
        self.finish = _FINISHES[reason]
        self.finish_reason = reason
        self._is_paused = reason == "pause_turn"

    def _read_usage(self, usage: JsonObject | None) -> None:
        """A stream's counts are cumulative, and an event may leave some out."""
        counts = self._usage_counts
        counts |= {name: value for name, value in (usage or {}).items() if value is not None}
        cached = read_count(counts, "cache_read_input_tokens")
        cache_write = read_count(counts, "cache_creation_input_tokens")
        self.usage = create_tokens(
            (read_count(counts, "input_tokens") or 0) + (cached or 0) + (cache_write or 0),
            read_count(counts, "output_tokens"),
            cached=cached,
            cache_write=cache_write,
            reasoning=read_count(counts.get("output_tokens_details"), "thinking_tokens"),
        )


MESSAGES_CODEC = Codec("messages", ANTHROPIC_RULES, MessagesDecoder)
