"""JSON text on the wire."""

import json
import re
from itertools import islice

from pydantic_core import from_json, to_json

from gravity._validation.json_data import dump_json, replace_surrogates
from gravity.aliases import Json
from gravity.models._failures import Cause, Failure

type JsonObject = dict[str, Json]

MAX_TOKEN_COUNT = 600_000
"""Strings, commas and opening brackets in one document or event. Parsed, each can take 50 times its size in memory."""

_TOKEN = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[,{\[]', re.DOTALL)


def encode_json(value: Json) -> bytes:
    """`value` as UTF-8 JSON that every server can read."""
    try:
        return to_json(value)
    except ValueError:  # a lone surrogate
        return replace_surrogates(dump_json(value)).encode()


def parse_arguments(text: str) -> Json:
    """The arguments of a call in a request's history, which are known to be a JSON object."""
    try:
        return from_json(text)
    except ValueError, TypeError:  # a lone surrogate
        return json.loads(text)


def parse_reply_json(data: bytes | bytearray) -> Json:
    """The value of JSON text from a server, or None if it is not JSON. Raises `Failure` if it has too many values."""
    if len(data) > MAX_TOKEN_COUNT and _has_too_many_values(data):
        raise Failure(Cause.REPLY_TOO_LARGE)
    try:
        return from_json(data)
    except ValueError:
        # The fast parser refuses half of a surrogate pair, which a model's tokens can produce.
        try:
            return json.loads(data.decode(errors="replace"), strict=False)
        except ValueError, RecursionError:
            return None


def _has_too_many_values(data: bytes | bytearray) -> bool:
    """Scans without copying, and stops at the limit."""
    return next(islice(_TOKEN.finditer(data), MAX_TOKEN_COUNT, None), None) is not None
