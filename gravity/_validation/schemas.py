"""Builds the JSON Schema of a type, and reads what a schema says about its members."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from gravity._validation.json_data import to_json
from gravity._validation.json_schema import check_schema
from gravity.aliases import Json
from gravity.errors import ConfigError

type Schema = dict[str, Json]

_JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}
_MAX_ALTERNATIVES = 1000


class SchemaGenerator(GenerateJsonSchema):
    """Leaves out the titles of fields, which only repeat their names and cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def build_schema(kind: Any, what: str, generator: type[SchemaGenerator] = SchemaGenerator) -> Schema:
    """The JSON Schema of a type. A mapping is one already, and is checked."""
    if isinstance(kind, Mapping):
        given: Schema = to_json(kind, what)
        check_schema(given, what)
        return given
    try:
        schema = TypeAdapter(kind).json_schema(schema_generator=generator)
    except Exception as error:
        raise ConfigError(f"{what} has no JSON Schema: {str(error).splitlines()[0]}") from error
    # A model that contains itself comes as a bare reference, and providers need an object at the top.
    if reference := schema.pop("$ref", None):
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    schema.pop("title", None)
    return dict(to_json(schema, what))


def strip_annotations(schema: Json, keys_are_names: bool = False) -> Json:
    """A schema without descriptions and titles: what must stay the same for an approval to keep its meaning."""
    if isinstance(schema, list):
        return [strip_annotations(member) for member in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: strip_annotations(value, not keys_are_names and key in ("properties", "$defs"))
        for key, value in schema.items()
        if keys_are_names or key not in ("description", "title", "examples")
    }


def get_json_type(value: Json) -> str:
    """The JSON Schema type of `value`, where an integer is a `number`."""
    return _JSON_TYPES[type(value)]


def list_alternatives(schema: Json, root: Schema) -> list[Schema]:
    """The schemas of which a value must fit one, with references followed and unions expanded."""
    alternatives: list[Schema] = []
    queue = [schema]
    for node in queue:
        if len(queue) > _MAX_ALTERNATIVES or node is True:  # the first is a cycle of references
            return [{}]
        if not isinstance(node, dict):
            continue
        if "type" in node or "properties" in node:
            alternatives.append(node)
        elif isinstance(reference := node.get("$ref"), str):
            queue.append(_resolve_reference(reference, root))
        elif members := node.get("anyOf") or node.get("oneOf") or node.get("allOf", [])[:1]:
            queue.extend(members)
        else:
            alternatives.append(node)
    return alternatives


def _resolve_reference(reference: str, root: Schema) -> Json:
    """The target of a local `$ref`. Any other is read as a schema that allows everything."""
    start, *names = reference.split("/")
    target: Json = root if start == "#" else {}
    for name in names:
        target = target.get(name.replace("~1", "/").replace("~0", "~"), {}) if isinstance(target, dict) else {}
    return target


def get_allowed_types(alternatives: list[Schema]) -> set[str]:
    """The JSON types that at least one of `alternatives` allows, where `integer` is `number`."""
    allowed: set[str] = set()
    for node in alternatives:
        if declared := node.get("type"):
            names = [declared] if isinstance(declared, str) else declared
            allowed.update("number" if name == "integer" else name for name in names)
        elif "const" in node:
            allowed.add(get_json_type(node["const"]))
        elif "enum" in node:
            allowed.update(map(get_json_type, node["enum"]))
        else:
            allowed.update(_JSON_TYPES.values())
    return allowed


def select_alternative(alternatives: list[Schema], value: Json) -> Schema | None:
    """The only alternative that `value` can be meant for, judged by its type and its constant members."""
    json_type = get_json_type(value)
    candidates = [node for node in alternatives if json_type in get_allowed_types([node])]
    if len(candidates) > 1 and json_type == "object":
        candidates = [node for node in candidates if _matches_constants(node, value)]
    return candidates[0] if len(candidates) == 1 else None


def _matches_constants(schema: Schema, value: dict[str, Json]) -> bool:
    properties = schema.get("properties", {})
    constants = {name: node["const"] for name, node in properties.items() if isinstance(node, dict) and "const" in node}
    return all(value.get(name, constant) == constant for name, constant in constants.items())


def get_item_schema(schema: Schema, index: int) -> Json:
    """The schema of the item at `index` of an array."""
    items = schema.get("items", True)
    if isinstance(items, list):  # a tuple, before draft 2020-12
        return items[index] if index < len(items) else True
    prefix = schema.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else items


def get_member_schema(schema: Schema, name: str) -> Json:
    """The schema of the member `name` of an object."""
    properties = schema.get("properties", {})
    if name in properties:
        return properties[name]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)
