"""Converting a tool's result to text and chat-completions content parts."""

import base64
import contextlib
import json
from collections.abc import Callable
from email.message import Message
from typing import Any

from mcp import types

from gravity import ToolError

type ContentPart = dict[str, Any]

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_AUDIO_FORMATS = {
    "audio/wav": "wav",
    "audio/x-wav": "wav",
    "audio/wave": "wav",
    "audio/mpeg": "mp3",
    "audio/mp3": "mp3",
}
_TEXT_SUBTYPES = ("json", "xml", "yaml")


def convert_result(result: types.CallToolResult, redact: Callable[[str], str]) -> str | list[str | ContentPart]:
    """Return text, or a list of text and attachments. An error result raises `ToolError`, with its text redacted."""
    blocks = [block for block in result.content if _is_for_model(block)]
    parts = [_convert_block(block) for block in blocks]
    texts = [part for part in parts if isinstance(part, str)]
    # Structured content has no audience, and may repeat a block that is for the user alone.
    has_structured_content = result.structured_content is not None and len(blocks) == len(result.content)
    if has_structured_content and not _is_repeated_in(result.structured_content, texts):
        structured_text = json.dumps(result.structured_content, ensure_ascii=False)
        texts.append(structured_text)
        parts.append(structured_text)
    if result.is_error:
        raise ToolError(redact("\n".join(texts)) or "The tool failed, and gave no reason.")
    if result.content and not blocks:
        return "The call succeeded. Its result is for the user alone, and is not shown here."
    if len(texts) == len(parts):
        return "\n".join(texts)
    return parts


def _is_for_model(block: types.ContentBlock) -> bool:
    audience = block.annotations.audience if block.annotations else None
    return not audience or "assistant" in audience


def _convert_block(block: types.ContentBlock) -> str | ContentPart:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[resource {block.name}: {block.uri}]"
        case types.ImageContent() | types.AudioContent():
            return _convert_binary(block.data, block.mime_type)
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    return _convert_binary(resource.blob, resource.mime_type, filename=resource.uri.rpartition("/")[2])


def _convert_binary(data: str, content_type: str | None, filename: str = "") -> str | ContentPart:
    """`data` is base64."""
    header = Message()
    header["Content-Type"] = content_type or "application/octet-stream"
    media_type = header.get_content_type()
    data_url = f"data:{media_type};base64,{data}"
    if media_type in _IMAGE_TYPES:
        return {"type": "image_url", "image_url": {"url": data_url}}
    if media_type in _AUDIO_FORMATS:
        return {"type": "input_audio", "input_audio": {"data": data, "format": _AUDIO_FORMATS[media_type]}}
    if media_type == "application/pdf":
        return {"type": "file", "file": {"filename": filename or "document.pdf", "file_data": data_url}}
    if media_type.startswith("text/") or media_type.endswith(_TEXT_SUBTYPES):
        with contextlib.suppress(ValueError, LookupError):
            return base64.b64decode(data).decode(header.get_content_charset("utf-8"))
    return f"[{content_type or 'binary'} content, which cannot be shown]"


def _is_repeated_in(structured: object, texts: list[str]) -> bool:
    """Whether `texts` hold the structured content. Servers send both, and wrap a non-object as `{"result": ...}`."""
    if not texts:
        return False
    parsed_texts = []
    for text in texts:
        with contextlib.suppress(ValueError, RecursionError):
            parsed_texts.append(json.loads(text))
    if structured in parsed_texts:
        return True
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        structured = structured["result"]
    return structured in (parsed_texts, texts, *parsed_texts, *texts)
