"""Reasoning goes back to the model that produced it, and to no other.

What a reply leaves in `Reply.native`:

    model     the identity of the endpoint that produced it
    protocol  the codec that can send it back; absent for chat completions, whose form every codec reads
    fields    members of the assistant message
    calls     for each call its name, the provider's id and its members; only if the reply is signed
    prefix    a digest of the tools and messages before it; only if the signature is bound to them, as Claude's is
"""

from hashlib import sha256
from typing import Any

from gravity.aliases import Json
from gravity.models._codecs.decoder import Decoder
from gravity.models._codecs.json_text import JsonObject, encode_json

SIGNATURE_SEPARATOR = "__thought__"
"""litellm appends Gemini's signature to a call's id, after this."""

THINKING_TYPES = ("thinking", "redacted_thinking")
_UNSIGNED_FIELDS = {"reasoning_content", "reasoning"}


class History:
    """The messages of one request, and the reasoning that goes into and comes out of them."""

    def __init__(
        self, identity: str, protocol: str | None, messages: list[JsonObject], tools: list[JsonObject]
    ) -> None:
        self.messages = messages
        self._identity = identity
        self._protocol = protocol
        self._tools = tools
        self._hasher: Any = None
        self._hashed_count = 0

    def replay(self, native: dict[int, Json]) -> None:
        """Merge this model's own reasoning into `messages`, where it is still valid."""
        own_records = {index: record for index, record in native.items() if self._is_own(record)}
        if not own_records:
            return
        messages = self.messages = list(self.messages)
        used_ids = {call["id"] for message in messages for call in message.get("tool_calls") or ()}
        for index, record in sorted(own_records.items()):
            if "prefix" in record and record["prefix"] != self._hash_prefix(index):
                continue
            messages[index] = messages[index] | record["fields"]
            if record.get("calls") and messages[index].get("tool_calls"):
                _restore_calls(messages, index, record["calls"], used_ids)

    def record_reply(self, decoder: Decoder) -> Json:
        """What to store with the reply to these messages."""
        fields = decoder.get_replay_fields()
        has_signed_calls = self._protocol is None and any(
            call.fields or SIGNATURE_SEPARATOR in call.id for call in decoder.calls
        )
        if not has_signed_calls and fields.keys() <= _UNSIGNED_FIELDS:
            return {"model": self._identity, "fields": fields} if fields else None
        if "thinking_blocks" in fields or "reasoning_details" in fields:  # the blocks hold the same text
            fields = {name: value for name, value in fields.items() if name not in _UNSIGNED_FIELDS}
        calls = [{"name": call.name, "id": call.id, "fields": call.fields} for call in decoder.calls]
        record = {"model": self._identity, "fields": fields, "calls": calls}
        if self._protocol is not None:
            record["protocol"] = self._protocol
        if self._is_bound_to_prefix(fields):
            record["prefix"] = self._hash_prefix(len(self.messages))
        return record

    def _is_own(self, record: Json) -> bool:
        if type(record) is not dict or record.get("model") != self._identity:
            return False
        return record.get("protocol") in (None, self._protocol)

    def _is_bound_to_prefix(self, fields: JsonObject) -> bool:
        if self._protocol is not None:
            return any(segment.get("item", {}).get("type") in THINKING_TYPES for segment in fields["layout"])
        identity = self._identity.lower()
        return "claude" in identity or ("thinking_blocks" in fields and "gemini" not in identity)

    def _hash_prefix(self, end: int) -> str:
        """The digest of the tools and `messages[:end]`. `end` never decreases, so each message is hashed once."""
        if self._hasher is None:
            self._hasher = sha256(encode_json(self._tools))
        for message in self.messages[self._hashed_count : end]:
            self._hasher.update(encode_json(message))
        self._hashed_count = end
        return str(self._hasher.hexdigest())


def has_bound_chat_reasoning(identity: str, native: dict[int, Json]) -> bool:
    """Whether `identity` produced prefix-bound reasoning through a chat-completions route."""
    records = (record for record in native.values() if type(record) is dict and record.get("model") == identity)
    return any("prefix" in record and "protocol" not in record for record in records)


def _restore_calls(messages: list[JsonObject], index: int, stored_calls: list[JsonObject], used_ids: set[str]) -> None:
    """Give the calls of `messages[index]`, and their results, the provider's ids and members."""
    # A filter may have removed calls, so they are matched by name, in order.
    stored_by_name: dict[str, list[JsonObject]] = {}
    for stored in reversed(stored_calls):
        stored_by_name.setdefault(stored["name"], []).append(stored)
    calls = messages[index]["tool_calls"] = list(messages[index]["tool_calls"])
    for call_index, call in enumerate(calls):
        if len(calls) == len(stored_calls):
            stored = stored_calls[call_index]
        elif candidates := stored_by_name.get(call["function"]["name"]):
            stored = candidates.pop()
        else:
            continue
        call_id = stored["id"]
        if not call_id or call_id in used_ids:
            call_id = call["id"] + "".join(call_id.partition(SIGNATURE_SEPARATOR)[1:])
        used_ids.add(call_id)
        calls[call_index] = call | stored["fields"] | {"id": call_id}
        result_index = index + 1 + call_index
        messages[result_index] = messages[result_index] | {"tool_call_id": call_id}
