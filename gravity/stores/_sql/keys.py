"""The encoding of arbitrary text as a column value and as a key."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

MAX_KEY_LENGTH = 256
_UNSTORABLE = re.compile("[\x00\x01\ud7ff-\udfff]")
_ESCAPED = re.compile("[\x01\ud7ff]([0-9a-f]{4})")
# No escaped text contains these.
_NAMESPACE_MARKER = "\x01:"
WORK_MARKER = "\x01w"


class KeyColumns(NamedTuple):
    """The columns `id`, `long_id` and `namespace`."""

    key: str
    long_id: str | None
    namespace: str


def escape_text(text: str) -> str:
    """`text` without NUL or surrogates. Each escape starts with an adjacent code point, which preserves the order."""
    return _UNSTORABLE.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    marker = "\x01" if match[0] <= "\x01" else "\ud7ff"
    return f"{marker}{ord(match[0]):04x}"


def unescape_text(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _shorten_key(text: str) -> str:
    """A key that was shortened to fit an index is longer than any that was not."""
    return text if len(text) <= MAX_KEY_LENGTH else f"{text[:MAX_KEY_LENGTH]}#{hash_text(text)}"


def encode_keys(keys: Iterable[str]) -> str:
    """The argument of `{in_json_array}`."""
    return json.dumps(list(keys), ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Namespace:
    """Makes the keys of one namespace's sessions and requests.

    Attributes:
        name: The value of the column `namespace`. Empty for the default namespace.
        key_prefix: What its keys start with. No id can produce it, so the keys of two namespaces never collide.
    """

    name: str = ""
    key_prefix: str = ""

    def make_child(self, name: str) -> Namespace:
        path = f"{self.name}{_NAMESPACE_MARKER}{escape_text(name)}" if self.name else escape_text(name)
        return Namespace(_shorten_key(path), _NAMESPACE_MARKER + hash_text(path)[:32])

    def make_key(self, id: str) -> str:
        return self.key_prefix + _shorten_key(escape_text(id))

    def make_key_columns(self, id: str) -> KeyColumns:
        text = escape_text(id)
        key = self.key_prefix + _shorten_key(text)
        return KeyColumns(key, None if key == text else text, self.name)


def find_upper_bound(prefix: str) -> str | None:
    """The least storable text that is greater than every text which starts with `prefix`, if there is one."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return None
    successor = "\ue000" if stem[-1] == "\ud7ff" else chr(ord(stem[-1]) + 1)
    return stem[:-1] + successor
