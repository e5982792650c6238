"""Tool schemas for Gemini behind chat completions, where some versions refuse references and empty objects."""

from gravity.aliases import Json
from gravity.models._codecs.json_text import JsonObject

_MAX_RECURSION = 3
_MAX_EXPANSIONS = 1000
_DEFINITION_KEYWORDS = ("$defs", "definitions")


def simplify_tool(tool: JsonObject) -> JsonObject:
    function = dict(tool["function"])
    schema = function.pop("parameters", None) or {}
    if schema.keys() & _DEFINITION_KEYWORDS:
        schema = _ReferenceInliner(schema).expand(schema, ()) or {}
    if schema.get("properties") or schema.keys() & {"anyOf", "oneOf", "allOf"}:
        function["parameters"] = schema
    return tool | {"function": function}


class _ReferenceInliner:
    """Writes out references. Recursion ends after a few levels, by leaving out the subschema that would continue it."""

    def __init__(self, root: JsonObject) -> None:
        self._definitions = {"#": root}
        for keyword in _DEFINITION_KEYWORDS:
            self._definitions |= {f"#/{keyword}/{name}": schema for name, schema in root.get(keyword, {}).items()}
        self._expansion_count = 0

    def expand(self, schema: Json, path: tuple[str, ...]) -> Json:
        """`schema` without references, or None if it is left out. `path` holds the references being expanded."""
        if type(schema) is not dict:
            return schema
        result = {key: value for key, value in schema.items() if key not in (*_DEFINITION_KEYWORDS, "discriminator")}
        if (reference := result.get("$ref")) in self._definitions:
            self._expansion_count += 1
            if path.count(reference) >= _MAX_RECURSION or (path and self._expansion_count > _MAX_EXPANSIONS):
                return None
            del result["$ref"]
            return self.expand(self._definitions[reference] | result, (*path, reference))
        for key, value in result.items():
            if key == "properties":
                expanded = {name: self.expand(member, path) for name, member in value.items()}
                result[key] = {name: member for name, member in expanded.items() if member is not None}
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
                result[key] = [member for each in value if (member := self.expand(each, path)) is not None]
                if result[key] in ([], [{"type": "null"}]):
                    return None
            elif key in ("items", "additionalProperties", "propertyNames", "not"):
                result[key] = self.expand(value, path)
                if result[key] is None:
                    return None
        if "required" in result and "properties" in result:
            result["required"] = [name for name in result["required"] if name in result["properties"]]
        return result
