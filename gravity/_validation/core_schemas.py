"""Derives variants of a pydantic core schema."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from pydantic_core import PydanticCustomError, ValidationError, core_schema

from gravity._validation.json_data import format_path

type Node = dict[str, Any]
type Transform = Callable[[Node], Node]

_DATA_KEYS = frozenset(
    {"config", "custom_error_context", "default", "expected", "function", "members", "metadata", "serialization"}
)
"""Keys of a node whose values are not schemas that take part in validation."""
_COLLECTION_TYPES = frozenset({"list", "tuple", "set", "frozenset", "dict"})
_CLASS_TYPES = frozenset({"model", "dataclass", "typed-dict"})
_RECORD_TYPES = frozenset({"model-fields", "typed-dict", "dataclass-args"})
_MAX_MEMBERS = 5000

union_verdicts: ContextVar[dict[tuple[int, int], tuple[object, str | None]]] = ContextVar("gravity_union_verdicts")
"""For one validation, by the ids of a union and a value: that value, which keeps its id in use, and its error."""


def transform_schema(schema: Any, transform: Transform) -> Any:
    """A copy of `schema` in which `transform` was applied to each node, innermost first. It may change its argument."""
    if type(schema) in (list, tuple):
        return type(schema)(transform_schema(member, transform) for member in schema)
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):
        return {key: transform_schema(member, transform) for key, member in schema.items()}
    node = {key: member if key in _DATA_KEYS else transform_schema(member, transform) for key, member in schema.items()}
    reference = node.pop("ref", None)
    node = transform(node)
    return node if reference is None else {**node, "ref": reference}


def list_nodes(schema: Any) -> list[Node]:
    """Every node of `schema`."""
    nodes: list[Node] = []

    def collect(node: Node) -> Node:
        nodes.append(node)
        return node

    transform_schema(schema, collect)
    return nodes


def reads_other_fields(node: Node) -> bool:
    """Whether the node's validator or default factory is given the fields that were validated before it."""
    if node["type"].startswith("function-"):
        return bool(node["function"]["type"] == "with-info")
    return bool(node.get("default_factory_takes_data"))


def forbid_discarded_members(node: Node) -> Node:
    """Make a member that a record would ignore an error."""
    config = node.get("config", {})
    if node["type"] in _CLASS_TYPES and config.get("extra_fields_behavior") != "allow":
        node["config"] = {**config, "extra_fields_behavior": "forbid"}
    if node["type"] in _RECORD_TYPES and node.get("extra_behavior") == "ignore":
        node["extra_behavior"] = "forbid"
    return node


def forbid_unknown_members(node: Node) -> Node:
    """Like `forbid_discarded_members`, except for a class that sets `extra="ignore"` itself."""
    if node["type"] not in _CLASS_TYPES:
        return node
    config = getattr(node.get("cls"), "model_config", None) or getattr(node.get("cls"), "__pydantic_config__", {})
    return node if config.get("extra") else forbid_discarded_members(node)


def stop_at_first_error(node: Node) -> Node:
    """Bound the number of errors by the size of the type, whatever the size of the value."""
    if node["type"] in _COLLECTION_TYPES:
        node["fail_fast"] = True
    return node


def limit_member_count(node: Node) -> Node:
    """Refuse an object with very many unknown members as a whole. This switches the node to Python mode."""
    behaviors = (node.get("config", {}).get("extra_fields_behavior"), node.get("extra_behavior"))
    if node["type"] in _CLASS_TYPES and "forbid" in behaviors and not node.get("root_model"):
        return dict(core_schema.no_info_before_validator_function(_check_member_count, node))
    return node


def _check_member_count(value: object) -> object:
    if isinstance(value, dict) and len(value) > _MAX_MEMBERS:
        raise PydanticCustomError("too_many_members", "Too many members")
    return value


def keep_structure_only(node: Node) -> Node:
    """Accept at least what `node` accepts, but keep no validated item, so that memory does not grow with the value.

    Validators that would read the discarded items are left out.
    """
    kind = node["type"]
    if kind == "function-after":
        return dict(node["schema"])
    if kind == "chain":
        return dict(node["steps"][0])
    if kind == "json-or-python":
        return dict(node["json_schema"])
    if kind in ("function-wrap", "function-plain", "call") or node.get("custom_init"):
        return {"type": "any"}
    if kind == "default":
        on_error = node.get("on_error")
        return dict(
            core_schema.with_default_schema(node["schema"], default=None, validate_default=False, on_error=on_error)
        )
    node.pop("post_init", None)
    member_key = {"list": "items_schema", "dict": "values_schema"}.get(kind)
    if member_key in node and node[member_key]["type"] not in ("any", "bool", "float", "int", "str"):
        node[member_key] = core_schema.no_info_after_validator_function(lambda item: None, node[member_key])
    return node


def memoize_unions(node: Node) -> Node:
    """Check each value against a union that may be recursive only once, and report one error. It gives no value."""
    if node["type"] != "union" or not any(each["type"] == "definition-ref" for each in list_nodes(node)):
        return node

    def check(value: object, validate: Callable[[object], object]) -> None:
        verdicts = union_verdicts.get()
        key = (id(node), id(value))
        _, problem = verdicts.get(key) or (value, _find_problem(value, validate))
        if _has_nested_container(value):  # otherwise checking it again is cheaper than remembering it
            verdicts[key] = (value, problem)
        if problem is not None:
            raise PydanticCustomError("union", "{problem}", {"problem": problem})

    return dict(core_schema.no_info_wrap_validator_function(check, node))


def _find_problem(value: object, validate: Callable[[object], object]) -> str | None:
    try:
        validate(value)
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False)
        deepest = max(details, key=lambda each: (each["type"] == "union", len(each["loc"])))
        return f"{format_path(deepest['loc'])}: {deepest['msg']}"
    return None


def _has_nested_container(value: object) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return any(isinstance(member, dict | list) for member in members)
