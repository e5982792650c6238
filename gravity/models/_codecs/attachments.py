"""Images, files and audio in messages, and their placeholders."""

import base64
import re
from collections.abc import Hashable
from typing import Literal, NamedTuple
from urllib.parse import urlsplit
lazy import mimetypes

from gravity.models._codecs.json_text import JsonObject

type AttachmentKind = Literal["image", "file", "audio"]

_KINDS: dict[str, AttachmentKind] = {"image_url": "image", "input_audio": "audio"}
_DATA_URL_HEADER = re.compile(r"data:([\w.+-]{1,64}/[\w.+-]{1,128})?[^,]{0,200};base64,", re.ASCII)
_MAGIC_NUMBERS = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
    "application/pdf": b"%PDF",
}


class Media(NamedTuple):
    """The content of a part. One of `location`, a URL or base64 data, and `file_id` is set.

    Attributes:
        data_offset: Where the base64 data starts in `location`, or None if that is a remote URL.
    """

    mime_type: str | None
    location: str = ""
    data_offset: int | None = None
    file_id: str | None = None
    filename: str | None = None

    @property
    def is_inline(self) -> bool:
        return self.data_offset is not None

    def get_data(self) -> str:
        return self.location[self.data_offset :]

    def get_data_url(self) -> str:
        return self.location if self.data_offset else f"data:{self.mime_type};base64,{self.location}"


def read_media(part: JsonObject) -> Media | None:
    """The content of a chat-completions `image_url`, `file` or `input_audio` part, or None if it is malformed."""
    content = part.get(part.get("type", ""))
    if not isinstance(content, dict):
        return None
    strings = {name: value for name, value in content.items() if isinstance(value, str) and value}
    filename = strings.get("filename")
    location = strings.get("url") or strings.get("file_data") or strings.get("data") or strings.get("file_id")
    if location is None:
        return None
    mime_type = strings.get("format")
    if part["type"] == "input_audio" and mime_type:
        mime_type = f"audio/{mime_type}"
    if header := _DATA_URL_HEADER.match(location):
        mime_type = (header[1] or mime_type or "application/octet-stream").lower().replace("/jpg", "/jpeg")
        return Media(_detect_image_type(location, header.end()) or mime_type, location, header.end(), None, filename)
    if re.match(r"[a-z][a-z0-9+]{0,15}://", location):
        return Media(mime_type or _guess_mime_type(filename or location), location, None, None, filename)
    mime_type = mime_type or _guess_mime_type(filename or "")
    if location == strings.get("file_id"):
        return Media(mime_type, file_id=location, filename=filename)
    if part["type"] == "image_url":
        return None
    return Media(mime_type or "application/pdf", location, 0, None, filename)


def _guess_mime_type(name: str) -> str | None:
    try:
        return mimetypes.guess_file_type(urlsplit(name).path)[0] if name else None
    except ValueError:
        return None


def _decode_start(data: str, offset: int) -> bytes:
    try:
        return base64.b64decode(data[offset : offset + 16])
    except ValueError:
        return b""


def _detect_image_type(data: str, offset: int) -> str | None:
    """Anthropic refuses an image whose declared type is not that of its data."""
    start = _decode_start(data, offset)
    for mime_type in ("image/png", "image/jpeg", "image/gif"):
        if start.startswith(_MAGIC_NUMBERS[mime_type]):
            return mime_type
    return "image/webp" if start[8:] == b"WEBP" else None


class Attachment:
    """A part of a message that is not text. It compares by identity."""

    __slots__ = ("kind", "message_index", "part", "part_index")

    def __init__(self, message_index: int, part_index: int, part: JsonObject) -> None:
        self.message_index = message_index
        self.part_index = part_index
        self.part = part
        self.kind = _KINDS.get(part.get("type", ""), "file")

    def describe(self) -> str:
        """A description that holds none of the content."""
        media = read_media(self.part)
        is_known_type = media is not None and re.fullmatch(r"[\w.+-]+/[\w.+-]+", media.mime_type or "")
        kind = f"{self.kind} ({media.mime_type})" if media and is_known_type else self.kind
        return f"{kind} at messages[{self.message_index}].content[{self.part_index}]"

    def get_fingerprint(self) -> Hashable:
        """Python caches a string's hash, so this is cheap on later calls."""
        media = read_media(self.part)
        return hash(media) if media else None

    def is_corrupt(self) -> bool:
        """Whether the data does not begin as its type requires."""
        media = read_media(self.part)
        if media is None:
            return True
        magic_number = _MAGIC_NUMBERS.get(media.mime_type or "")
        if media.data_offset is None or magic_number is None:
            return False
        return not _decode_start(media.location, media.data_offset).startswith(magic_number)


def find_attachments(messages: list[JsonObject]) -> list[Attachment]:
    return [
        Attachment(message_index, part_index, part)
        for message_index, message in enumerate(messages)
        if type(message.get("content")) is list
        for part_index, part in enumerate(message["content"])
        if part.get("type") != "text"
    ]


def replace_attachments(messages: list[JsonObject], attachments: list[Attachment]) -> list[JsonObject]:
    """`messages` with a placeholder for each of `attachments`. A message that is left with only text gets a string."""
    contents: dict[int, list[JsonObject]] = {}
    for attachment in attachments:
        if attachment.message_index not in contents:
            contents[attachment.message_index] = list(messages[attachment.message_index]["content"])
        placeholder = (
            f"[{'An image' if attachment.kind == 'image' else 'A file'} was here, which this model cannot read.]"
        )
        contents[attachment.message_index][attachment.part_index] = {"type": "text", "text": placeholder}
    messages = list(messages)
    for index, parts in contents.items():
        is_text_only = all(part.get("type") == "text" for part in parts)
        content = "\n".join(part["text"] for part in parts) if is_text_only else parts
        messages[index] = messages[index] | {"content": content}
    return messages
