"""Repairs values that fail validation only because of how a server or a model encoded them."""

from gravity._validation.arguments import decode_value
from gravity._validation.json_data import MAX_CONTAINERS, MAX_DEPTH
from gravity._validation.schemas import (
    Schema,
    get_allowed_types,
    get_item_schema,
    get_json_type,
    get_member_schema,
    list_alternatives,
    select_alternative,
)
from gravity.aliases import Json
from gravity.errors import LimitError

_MAX_VISITS = 20_000
"""Values that one repair examines. The rest stay as they are, so that a refusal is cheap."""
_CHARACTERS_PER_VISIT = 10
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class Coercer:
    """Decodes text where the schema allows no text, and reads `null` as an omitted member where it allows no `null`.

    A value whose type the schema allows is never changed, so nothing with two possible meanings is.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._remaining_visits = _MAX_VISITS
        self._remaining_containers = MAX_CONTAINERS
        self.has_changed = False

    def coerce(self, value: Json, schema: Json, depth: int = 0) -> Json:
        self._remaining_visits -= 1
        if self._remaining_visits < 0 or depth >= MAX_DEPTH:
            return value
        alternatives = list_alternatives(schema, self._root)
        if type(value) is str:
            value = self._decode_text(value, get_allowed_types(alternatives))
        if not isinstance(value, dict | list):
            return value
        selected = select_alternative(alternatives, value)
        if selected is None:
            return value
        if isinstance(value, dict):
            self._coerce_members(value, selected, depth + 1)
        else:
            for index, item in enumerate(value):
                value[index] = self.coerce(item, get_item_schema(selected, index), depth + 1)
                if self._remaining_visits < 0:
                    break
        return value

    def _coerce_members(self, members: dict[str, Json], schema: Schema, depth: int) -> None:
        for name in list(members):
            if self._remaining_visits < 0:
                break
            member_schema = get_member_schema(schema, name)
            members[name] = self.coerce(members[name], member_schema, depth)
            is_optional = name in schema.get("properties", ()) and name not in schema.get("required", ())
            if members[name] in (None, "null") and is_optional:
                allowed = get_allowed_types(list_alternatives(member_schema, self._root))
                if get_json_type(members[name]) not in allowed:
                    del members[name]
                    self.has_changed = True

    def _decode_text(self, text: str, allowed: set[str]) -> Json:
        if "string" in allowed:
            return text
        self._remaining_containers -= text.count("{") + text.count("[")
        if self._remaining_containers < 0:
            return text
        self._remaining_visits -= min(len(text) // _CHARACTERS_PER_VISIT, _MAX_VISITS // 4)
        try:
            decoded = _PYTHON_CONSTANTS[text] if text in _PYTHON_CONSTANTS else decode_value(text)
        except ValueError, LimitError:
            return text
        if get_json_type(decoded) not in allowed:
            return text
        self.has_changed = True
        return decoded
