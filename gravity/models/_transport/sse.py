"""The body of an HTTP response: one JSON document, or server-sent events."""

from gravity.models._codecs.decoder import Decoder
from gravity.models._codecs.json_text import parse_reply_json
from gravity.models._failures import Cause, Failure, classify_embedded_error

MAX_RECORD_SIZE = 32_000_000
"""Bytes in a document or in one event."""
MAX_STREAM_SIZE = 256_000_000
"""Bytes in a stream, where each token comes in an envelope of its own."""

_DOCUMENT_STARTS = (b"{", b"[")


class BodyParser:
    """Feeds a decoder from bytes, however they are split. The first byte gives the format: servers mislabel it."""

    def __init__(self, decoder: Decoder) -> None:
        self.is_done = False
        self._decoder = decoder
        self._first_byte = b""
        self._buffer = bytearray()
        self._event_data = bytearray()
        self._is_error_event = False
        self._has_events = False
        self._size = 0

    def feed(self, data: bytes) -> None:
        self._size += len(data)
        if len(self._buffer) + len(self._event_data) > MAX_RECORD_SIZE or self._size > MAX_STREAM_SIZE:
            raise Failure(Cause.REPLY_TOO_LARGE)
        if not self._first_byte:
            data = data.lstrip(b"\xef\xbb\xbf \t\r\n")
            self._first_byte = data[:1]
        end = 0
        if self._first_byte not in _DOCUMENT_STARTS:
            # A carriage return at the very end may be half of a line break.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if not end:
            self._buffer += data
            return
        lines = (bytes(self._buffer) + data[:end]).splitlines()
        self._buffer[:] = data[end:]
        with self._decoder.check_shape():
            self._read_lines(lines)

    def close(self) -> None:
        """Process the end of the body."""
        if self._first_byte in _DOCUMENT_STARTS:
            with self._decoder.check_shape():
                self._decoder.add_document(parse_reply_json(self._buffer))
        elif not self.is_done:
            try:
                self.feed(b"\n\n")
            except Failure as failure:
                if failure.cause is not Cause.MALFORMED_REPLY:  # otherwise the stream ended inside an event
                    raise
            if not self._has_events and self._first_byte not in (b"", b":"):
                raise Failure(Cause.NOT_JSON)

    def _read_lines(self, lines: list[bytes]) -> None:
        """The per-token loop. Nearly every line is blank, an event's name, or one whole JSON object."""
        add_event = self._decoder.add_event
        is_idle = not self._event_data and not self._is_error_event
        for line in lines:
            if is_idle:
                if not line:
                    continue
                if line.startswith(b"data:"):
                    event = parse_reply_json(line[5:]) if b"}" in line else None
                    if type(event) is dict:
                        self._has_events = True
                        if add_event(event):
                            self.is_done = True
                            return
                        continue
                elif line.startswith(b"event:") and b"error" not in line:
                    continue
            self._read_field(line)
            if self.is_done:
                return
            is_idle = not self._event_data and not self._is_error_event

    def _read_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.strip()
        if name == b"data":
            self._has_events = True
            self.is_done = value == b"[DONE]"
            self._event_data += value
        elif name == b"event":
            self._is_error_event = value == b"error"
        elif name == b"error":
            raise classify_embedded_error(parse_reply_json(value) or value.decode(errors="replace"))
        elif not line:
            self._dispatch_event()

    def _dispatch_event(self) -> None:
        data = bytes(self._event_data)
        self._event_data.clear()
        event = parse_reply_json(data)
        if self._is_error_event:
            error = event.get("error", event) if type(event) is dict else data.decode(errors="replace")
            raise classify_embedded_error(error)
        if type(event) is dict:
            self.is_done = self._decoder.add_event(event)
        elif data.startswith(b"{"):
            raise Failure(Cause.MALFORMED_REPLY)
