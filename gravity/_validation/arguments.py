"""Reads the text of a call's arguments, however a server encoded them."""

import contextlib
import re
lazy import ast

from gravity._validation.json_data import MAX_VALUE, dump_json, replace_surrogates, to_json
from gravity._validation.json_text import DuplicateKeyError, load_json, load_json_at
from gravity.aliases import Json
from gravity.errors import ConfigError, LimitError, ToolError

_MAX_REPAIR_LENGTH = 50_000
"""Longer text must be valid JSON: parsing it as a Python literal takes hundreds of bytes for each character."""
_MAX_ENCODINGS = 3
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_NEEDS_ENCODING = re.compile(r"\\u|[\x00-\x1f]")


def read_arguments(text: str) -> str:
    """A model's arguments as the text of a JSON object. `ToolError` says why they are none."""
    if text == "{}":  # most transfers
        return text
    if len(text) > MAX_VALUE:
        raise ToolError(f"The arguments are longer than {MAX_VALUE:,} characters.")
    try:
        return replace_surrogates(_normalize_arguments(text))
    except LimitError as error:
        raise ToolError(f"The arguments cannot be read: their JSON {error}.") from None
    except ValueError as error:
        raise ToolError(f"The arguments are not valid JSON ({error}). Send one complete JSON object.") from None


def _normalize_arguments(text: str) -> str:
    with contextlib.suppress(ValueError):
        value = load_json(text)
        if type(value) is dict:
            return dump_json(value) if _NEEDS_ENCODING.search(text) else text
    value = text
    for _ in range(_MAX_ENCODINGS):
        if type(value) is str:
            value = decode_value(value) if value.strip() else None
    if value is None or value == []:
        return "{}"
    if type(value) is not dict:
        raise ToolError("The arguments must be a JSON object, such as {}.")
    return dump_json(value)


def decode_value(text: str) -> Json:
    """The value that `text` encodes: as JSON, perhaps fenced or repeated, or as a Python literal."""
    try:
        return load_json(text)
    except DuplicateKeyError:
        raise
    except ValueError:
        text = text.strip()
        if fenced := _FENCE.fullmatch(text):
            return load_json(fenced[1])
        if len(text) <= _MAX_REPAIR_LENGTH:
            for decode in (_decode_concatenated, _decode_python_literal):
                with contextlib.suppress(ValueError):
                    return decode(text)
        raise


def _decode_concatenated(text: str) -> Json:
    """Some servers stream `{}` before the arguments, or the arguments twice."""
    result: Json = {}
    while text:
        value, end = load_json_at(text, 0)
        is_conflict = bool(value and result) and value != result
        if type(value) is not dict or is_conflict:
            raise ValueError("more than one value")
        result = value or result
        text = text[end:].lstrip()
    return result


def _decode_python_literal(text: str) -> Json:
    # A backslash can mean different things in JSON and in Python, and makes the compiler warn.
    if not text.startswith(("{", "[")) or "\\" in text:
        raise ValueError("not a list or a dict")
    try:
        tree = ast.parse(text, mode="eval")
        value = ast.literal_eval(tree)
        converted = to_json(value, "The value")
    except SyntaxError, TypeError, RecursionError, MemoryError, ConfigError:
        raise ValueError("not a literal") from None
    dicts = [node for node in ast.walk(tree) if isinstance(node, ast.Dict)]
    has_duplicate_key = any(len({ast.dump(key) for key in node.keys if key}) < len(node.keys) for node in dicts)
    if has_duplicate_key or converted != value:
        raise ValueError("not JSON data")
    return converted
