"""The content of a message: text, or a list of chat-completions parts."""

import re
from typing import Any

from gravity._validation.json_data import MAX_INPUT, to_json
from gravity.aliases import Json
from gravity.errors import ConfigError

type Part = dict[str, Json]

_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_STEP_MARKER = {"type": "step-start"}
"""The AI SDK writes it between the steps of a reply. It has no content."""
_DATA_URL = re.compile(r"data:(?P<media_type>[\w.+-]+/[\w.+-]+)(?P<parameters>(?:;[^;,]{1,200}){0,5}),")
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav"}


def read_content(content: Any, what: str = "The message") -> Json:
    """Text, or a checked copy of a list of content parts."""
    if content is None or isinstance(content, str):
        return content or ""
    return normalize_content(to_json(content, what, limit=MAX_INPUT), what)


def normalize_content(content: Json, what: str) -> Json:
    """Text, or chat-completions parts, for `content` that is JSON data already."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ConfigError(f"{what} must have text or a list of parts as its content, not {type(content).__name__}.")
    parts = []
    for index, given in enumerate(content):
        if part := _read_part(given):
            parts.append(part)
        elif given != _STEP_MARKER:
            raise ConfigError(
                f"{what} has a content part at index {index} that is not a chat-completions part. Use "
                '{"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}.'
            )
    return parts


def _read_part(part: Json) -> Part | None:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return None
    kind = part.get("type")
    if isinstance(part.get("text"), str):
        if kind == "text":
            return part
        if kind in _TEXT_PART_TYPES or part.keys() == {"text"}:
            return {"type": "text", "text": part["text"]}
    if kind == "refusal" and isinstance(part.get("refusal"), str):
        return {"type": "text", "text": part["refusal"]}
    if kind in ("file", "input_audio") and isinstance(part.get(kind), dict):
        return part
    return read_attachment(part)


def get_text(content: Json) -> str:
    """The text of a message, without its other parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def read_attachment(value: Json) -> Part | None:
    """`value` as a chat-completions part, if it is an image, a file or audio: as a data URL or in a provider's form."""
    match value:
        case str():
            return _read_data_url(value)
        case {"type": "image_url", "image_url": str(url)}:
            return {**value, "image_url": {"url": url}}
        case {"type": "image_url", "image_url": {"url": str()}}:
            return dict(value)
        case {"type": "file", "file": {"file_data": str()} | {"file_id": str()}}:
            return dict(value)
        case {"type": "input_audio", "input_audio": {"data": str()}}:
            return dict(value)
        case {"type": "input_image", "image_url": str(url)} | {
            "type": "image",
            "source": {"type": "url", "url": str(url)},
        }:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "input_file", "file_data": str()} | {"type": "input_file", "file_id": str()}:
            return {"type": "file", "file": {key: member for key, member in value.items() if key != "type"}}
        case (
            {
                "type": "image" | "document",
                "source": {"type": "base64", "media_type": str(media_type), "data": str(data)},
            }
            | {"type": "image" | "audio", "mimeType": str(media_type), "data": str(data)}
            | {"inline_data": {"mime_type": str(media_type), "data": str(data)}}
            | {"inlineData": {"mimeType": str(media_type), "data": str(data)}}
        ):
            return _read_data_url(f"data:{media_type};base64,{data}")
    return None


def _read_data_url(url: str) -> Part | None:
    if url.startswith("data:image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    match = _DATA_URL.match(url)
    if match is None or not match["parameters"].endswith(";base64"):
        return None
    category, _, subtype = match["media_type"].partition("/")
    if category == "audio":
        audio = {"data": url[match.end() :], "format": _AUDIO_FORMATS.get(subtype, subtype)}
        return {"type": "input_audio", "input_audio": audio}
    if match["media_type"] == "application/pdf":
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}
    return None
