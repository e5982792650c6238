"""Reads what a tool returned into the text and the attachments that are stored."""

import re
from typing import NamedTuple

from gravity._validation.content import Part, read_attachment
from gravity._validation.json_data import MAX_INPUT, MAX_VALUE, dump_json, to_json, truncate_text
from gravity.aliases import Json

_ATTACHMENT_HINT = re.compile(r'"data:|"type": "(?:image|input_|file|document|audio)|"inline_?[dD]ata"')
_LABELS = {"image_url": "image", "file": "file", "input_audio": "audio"}
_PART_KEYS = frozenset(
    {"type", "image_url", "file", "input_audio", "source", "data", "mimeType", "inline_data", "inlineData"}
    | {"file_data", "file_id", "filename", "detail", "cache_control"}
)


class ToolResult(NamedTuple):
    """In `text`, a placeholder such as `[image 1]` stands for each of the `attachments`."""

    text: str
    attachments: list[Part] | None = None


def read_result(value: object, max_length: int = MAX_VALUE) -> ToolResult:
    """It never fails, because the tool's effect has happened."""
    if type(value) is str and not value.startswith("data:"):
        return ToolResult(truncate_text(value, max_length))
    data = to_json(value, "A tool's result", limit=MAX_INPUT, lenient=True)
    attachments: list[Part] = []
    text = _format_data(data)
    if type(data) is str or _ATTACHMENT_HINT.search(text):
        text = _format_data(_extract_attachments(data, attachments))
    return ToolResult(truncate_text(text, max_length), attachments or None)


def _format_data(data: Json) -> str:
    return data if type(data) is str else dump_json(data)


def _extract_attachments(data: Json, attachments: list[Part]) -> Json:
    """`data` with a placeholder for each attachment, which is appended to `attachments`."""
    if part := read_attachment(data):
        placeholder = _add_attachment(part, attachments)
        other_keys = [key for key in data if key not in _PART_KEYS] if type(data) is dict else []
        others = {key: _extract_attachments(data[key], attachments) for key in other_keys}
        return {"attachment": placeholder, **others} if others else placeholder
    if type(data) is dict:
        return {key: _extract_attachments(member, attachments) for key, member in data.items()}
    if type(data) is list:
        return [_extract_attachments(item, attachments) for item in data]
    return data


def _add_attachment(part: Part, attachments: list[Part]) -> str:
    label = _LABELS[part["type"]]
    size = sum(len(member) for member in part[part["type"]].values() if isinstance(member, str))
    if size > MAX_INPUT // 2:
        return f"[{label} that is too large to show]"
    attachments.append({key: member for key, member in part.items() if key in _PART_KEYS})
    return f"[{label} {len(attachments)}]"
