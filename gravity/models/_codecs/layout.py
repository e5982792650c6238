"""The order of a reply's text, calls and provider-specific items, for protocols that need it back.

A stored layout is a list of segments. It holds no answer text and no arguments: those are in the journal's message,
where a guard, a filter or middleware may have changed them.

    {"kind": "item", "item": ...}                  sent back as it came
    {"kind": "text", "item": ..., "length": n}     the next n characters of the text, and their other members
    {"kind": "call", "item": ...}                  the call whose `segment` is this index, and its other members
"""

from typing import NamedTuple

from gravity.models._codecs.json_text import JsonObject


class Segment(NamedTuple):
    """A piece of an assistant message. `item` holds the provider's members, beside `text` or `call`."""

    item: JsonObject
    text: str | None = None
    call: JsonObject | None = None


class LayoutBuilder:
    def __init__(self) -> None:
        self.segments: list[JsonObject] = []

    def add_item(self, item: JsonObject) -> None:
        self.segments.append({"kind": "item", "item": item})

    def add_text(self, length: int, item: JsonObject) -> None:
        """Text without other members is merged into such text before it."""
        last = self.segments[-1] if self.segments else None
        if not item and last is not None and last["kind"] == "text" and not last["item"]:
            last["length"] += length
        elif item or length:
            self.segments.append({"kind": "text", "item": item, "length": length})

    def add_call(self, item: JsonObject) -> JsonObject:
        """Returns the fields that tie a call to its segment."""
        self.segments.append({"kind": "call", "item": item})
        return {"segment": len(self.segments) - 1}

    def get_replay_fields(self) -> JsonObject:
        """Nothing is stored for a reply that consists of plain text and calls."""
        return {"layout": self.segments} if any(segment["item"] for segment in self.segments) else {}


def split_message(message: JsonObject) -> list[Segment]:
    """An assistant message's segments: in the order of its layout if it has one, and otherwise text before calls."""
    text = message.get("content") or ""
    calls = message.get("tool_calls") or ()
    layout = message.get("layout")
    if layout is None:
        segments = [Segment({}, text)] if text else []
        return segments + [Segment({}, call=call) for call in calls]
    is_text_unchanged = len(text) == sum(stored.get("length", 0) for stored in layout)
    calls_by_segment = {call["segment"]: call for call in calls if "segment" in call}
    segments = []
    offset = 0
    for index, stored in enumerate(layout):
        if stored["kind"] == "item":
            segments.append(Segment(stored["item"]))
        elif stored["kind"] == "text":
            end = offset + stored["length"] if is_text_unchanged else len(text)
            segments.append(Segment(stored["item"], text[offset:end]))
            offset = end
        elif index in calls_by_segment:
            segments.append(Segment(stored["item"], call=calls_by_segment[index]))
    if offset < len(text):
        first_call_index = next((index for index, segment in enumerate(segments) if segment.call), len(segments))
        segments.insert(first_call_index, Segment({}, text))
    return segments + [Segment({}, call=call) for call in calls if "segment" not in call]
