"""Converting a message's content between AG-UI's parts and chat-completions parts."""

import base64
from typing import Any

from ag_ui import core as agui
from starlette.exceptions import HTTPException

from gravity.transcript import Message

type Content = str | list[dict[str, Any]]

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF_TYPE = "application/pdf"
_PDF_URL_PREFIX = f"data:{_PDF_TYPE};base64,"
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_AUDIO_TYPES = {audio_format: media_type for media_type, audio_format in _AUDIO_FORMATS.items()}
_MAX_FILENAME_LENGTH = 255


def parse_content(content: object) -> Content:
    match content:
        case str(text) if text and not text.isspace():
            return text
        case list(parts) if parts:
            return [_parse_part(part) for part in parts]
    raise HTTPException(422, "The message is empty. Its content must be text, or a list of parts.")


def convert_content(content: Content) -> str | list[agui.ContentPart]:
    """An attachment that is not inline data of a type that `parse_content` accepts becomes a text placeholder."""
    if isinstance(content, str):
        return content
    return [_convert_part(part) for part in content]


def is_same_content(received: Content, stored: Content) -> bool:
    """Whether `received` is `stored`, either as it was sent or as a snapshot has it."""
    return convert_content(received) == convert_content(stored)


def _parse_part(part: object) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        # No URLs or file ids: a model client would fetch them from inside this network, or with the server's API key.
        case {"type": str(kind), "source": {"type": "data", "value": str(data)} as source} if _is_base64(data):
            media_type = source.get("mimeType", source.get("mime_type"))
            url = f"data:{media_type};base64,{data}"
            if kind == "image" and media_type in _IMAGE_TYPES:
                return {"type": "image_url", "image_url": {"url": url}}
            if kind == "document" and media_type == _PDF_TYPE:
                return {"type": "file", "file": {"filename": _get_filename(part), "file_data": url}}
            if kind == "audio" and media_type in _AUDIO_TYPES.values():
                return {"type": "input_audio", "input_audio": {"data": data, "format": _AUDIO_FORMATS[media_type]}}
    raise HTTPException(
        422, "A message may hold text, and as base64 data PNG, JPEG, GIF or WebP images, PDFs, and WAV or MP3 audio."
    )


def _get_filename(part: object) -> str:
    match part:
        case {"metadata": {"filename": str(filename)}} if filename:
            return filename[:_MAX_FILENAME_LENGTH]
    return "document.pdf"


def _is_base64(text: str) -> bool:
    try:
        return bool(base64.b64decode(text, validate=True))
    except ValueError:
        return False


def _convert_part(part: dict[str, Any]) -> agui.ContentPart:
    match part:
        case {"image_url": {"url": str(url)}}:
            prefix, separator, data = url.partition(";base64,")
            media_type = prefix.removeprefix("data:")
            if separator and media_type in _IMAGE_TYPES:
                return agui.ImagePart(source=agui.DataSource(value=data, mime_type=media_type))
        case {"file": {"file_data": str(url)} as file} if url.startswith(_PDF_URL_PREFIX):
            source = agui.DataSource(value=url.removeprefix(_PDF_URL_PREFIX), mime_type=_PDF_TYPE)
            return agui.DocumentPart(source=source, metadata={"filename": _get_filename({"metadata": file})})
        case {"input_audio": {"data": str(data), "format": str(audio_format)}} if audio_format in _AUDIO_TYPES:
            return agui.AudioPart(source=agui.DataSource(value=data, mime_type=_AUDIO_TYPES[audio_format]))
    return agui.TextPart(text=Message("", None, [part]).text)
