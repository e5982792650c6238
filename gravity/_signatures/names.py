"""Tool names, which providers limit to 64 ASCII letters, digits, underscores and hyphens."""

import re
import unicodedata
import zlib
from collections.abc import Callable
from typing import Any

from gravity._signatures.callables import unwrap_function
from gravity.errors import ConfigError

_MAX_LENGTH = 64
_CHECKSUM_LENGTH = len("_00000000")
_VALID_NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{_MAX_LENGTH}}}")


def is_valid_tool_name(name: object) -> bool:
    return isinstance(name, str) and _VALID_NAME.fullmatch(name) is not None


def build_tool_name(prefix: str, text: str) -> str:
    """A stable tool name for any text. Where letters are lost, a checksum keeps different texts apart."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    slug = re.sub(r"[^a-z0-9]+", "_", letters).strip("_")
    name = prefix + slug
    is_lossless = text.isascii() and len(name) <= _MAX_LENGTH
    if slug and is_lossless:
        return name
    checksum = zlib.crc32(unicodedata.normalize("NFC", text).encode("utf-8", "replace"))
    return f"{name[: _MAX_LENGTH - _CHECKSUM_LENGTH].rstrip('_')}_{checksum:08x}"


def get_function_tool_name(fn: Callable[..., Any]) -> str:
    """The name of a tool that is made from `fn` without `name=`."""
    name: str = getattr(fn, "__name__", None) or unwrap_function(fn).__name__
    if name == "<lambda>":
        raise ConfigError("A lambda has no name to offer to a model. Use tool(fn, name=...).")
    if name == "__call__":
        name = type(fn).__name__
    return name if is_valid_tool_name(name) else build_tool_name("tool_", name)
