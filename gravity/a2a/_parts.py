"""Conversions between A2A parts and chat-completions content. No URL in a part is ever fetched."""

import base64
import binascii
import json
import re
from collections.abc import Iterable

from a2a.types import Part
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Value

from gravity.aliases import Json
from gravity.toolkit import replace_surrogates

type Content = str | list[dict[str, Json]]

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_AUDIO_TYPES = {audio_format: media_type for media_type, audio_format in _AUDIO_FORMATS.items()}
_PDF_TYPE = "application/pdf"
_JSON_TYPE = "application/json"
INPUT_MEDIA_TYPES = ("text/plain", _JSON_TYPE, *_IMAGE_TYPES, _PDF_TYPE, *_AUDIO_FORMATS)
OUTPUT_MEDIA_TYPES = ("text/plain", _JSON_TYPE)

_DATA_URL_HEADER = re.compile(r"data:(?P<media_type>[\w.+/-]+)[^,]*;base64,")
_MAX_EXACT_INTEGER = 2**53
"""A data part holds every number as a double."""
_MAX_DATA_DEPTH = 25
"""Protobuf parses 100 nested messages, and a JSON object takes three."""


def read_data(part: Part) -> Json:
    """The value of a data part. Raises `ValueError` for NaN and infinity."""
    return _restore_integers(MessageToDict(part.data))


def _restore_integers(value: Json) -> Json:
    match value:
        case float() if value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
            return int(value)
        case list():
            return [_restore_integers(item) for item in value]
        case dict():
            return {key: _restore_integers(member) for key, member in value.items()}
    return value


def build_text_part(text: str) -> Part:
    """Protobuf refuses a lone surrogate, which stored text may have."""
    return Part(text=replace_surrogates(text))


def build_value_part(value: Json) -> Part:
    """A text part for a string, else a data part. Data that one cannot hold is sent as JSON text."""
    if isinstance(value, str):
        return build_text_part(value)
    if _fits_data_part(value):
        return Part(data=ParseDict(value, Value()), media_type=_JSON_TYPE)
    return Part(text=json.dumps(value), media_type=_JSON_TYPE)


def _fits_data_part(value: Json, depth: int = 0) -> bool:
    if depth > _MAX_DATA_DEPTH:
        return False
    match value:
        case str():
            return value == replace_surrogates(value)
        case int():
            return abs(value) <= _MAX_EXACT_INTEGER
        case list():
            return all(_fits_data_part(item, depth + 1) for item in value)
        case dict():
            return all(_fits_data_part(member, depth + 1) for member in (*value, *value.values()))
    return True


def format_parts(parts: Iterable[Part], separator: str = "\n") -> str:
    """The parts as text. A binary file or a URL is only named."""
    return separator.join(map(_format_part, parts))


def _format_part(part: Part) -> str:
    if (text := _read_text(part)) is not None:
        return text
    description = " ".join(filter(None, (part.filename, part.media_type, part.url)))
    return f"[file: {description}]"


def _read_text(part: Part) -> str | None:
    """None unless the part is text, data or a text file."""
    if part.HasField("data"):
        return json.dumps(read_data(part), ensure_ascii=False)
    if part.HasField("url"):
        return None
    if not part.HasField("raw"):
        return part.text
    is_text_file = part.media_type.startswith(("text/", _JSON_TYPE))
    return part.raw.decode(errors="replace") if is_text_file else None


def parse_content(parts: Iterable[Part]) -> Content:
    """A caller's message as input for a team."""
    content = [_parse_part(part) for part in parts]
    if any(part["type"] != "text" for part in content):
        return content
    text = "\n".join(part["text"] for part in content)
    if not text.strip():
        raise InvalidParamsError("message.parts holds no text, data or file.")
    return text


def _parse_part(part: Part) -> dict[str, Json]:
    try:
        text = _read_text(part)
    except ValueError:
        raise InvalidParamsError("A data part holds NaN or an infinite number.") from None
    if text is not None:
        return {"type": "text", "text": text}
    if part.HasField("url"):  # some model clients would fetch it from inside this network
        raise ContentTypeNotSupportedError("A part with a url is not fetched. Send the file's bytes as raw.")
    encoded = base64.b64encode(part.raw).decode()
    data_url = f"data:{part.media_type};base64,{encoded}"
    if part.media_type in _IMAGE_TYPES:
        return {"type": "image_url", "image_url": {"url": data_url}}
    if part.media_type == _PDF_TYPE:
        return {"type": "file", "file": {"filename": part.filename or "document.pdf", "file_data": data_url}}
    if part.media_type in _AUDIO_FORMATS:
        return {"type": "input_audio", "input_audio": {"data": encoded, "format": _AUDIO_FORMATS[part.media_type]}}
    raise ContentTypeNotSupportedError(f"A file's mediaType must be one of {', '.join(INPUT_MEDIA_TYPES)}.")


def build_parts(content: Content) -> list[Part]:
    if isinstance(content, str):
        return [build_text_part(content)]
    return [_build_part(part) or build_text_part(f"[{part['type']}]") for part in content]


def _build_part(part: dict[str, Json]) -> Part | None:
    match part:
        case {"type": "text", "text": str(text)}:
            return build_text_part(text)
        case {"image_url": {"url": str(url)}} if not url.startswith("data:"):
            return Part(url=replace_surrogates(url))
        case {"image_url": {"url": str(url)}}:
            return _build_file_part(url)
        case {"file": {"file_data": str(url)} as file}:
            return _build_file_part(url, str(file.get("filename", "")))
        case {"input_audio": {"data": str(data), "format": str(audio_format)}}:
            return _build_file_part(f"data:{_AUDIO_TYPES.get(audio_format, f'audio/{audio_format}')};base64,{data}")
    return None


def _build_file_part(data_url: str, filename: str = "") -> Part | None:
    header = _DATA_URL_HEADER.match(data_url)
    if header is None:
        return None
    try:
        raw = base64.b64decode(data_url[header.end() :].encode())
    except binascii.Error:
        return None
    return Part(raw=raw, media_type=header["media_type"], filename=replace_surrogates(filename))
