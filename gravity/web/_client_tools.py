"""The client's own tools. A call of one pauses the turn with an `Ask`, which the client's result answers."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from ag_ui import core as agui
from starlette.exceptions import HTTPException

from gravity import Ask, ConfigError, Context, Request, Tool, events
from gravity.toolkit import replace_surrogates

_RESULT_SCHEMA = {"type": "string", "title": "AG-UI client tool result"}
"""Stored with the request, where it marks the call of a client's tool for every worker."""
_MAX_TOOL_COUNT = 64
_MAX_DEFINITION_LENGTH = 20_000
_MAX_SCHEMA_DEPTH = 40


class _ClientTool(Tool):
    """The model is shown the client's schema, but the server does not evaluate it: its patterns are untrusted."""

    def __init__(self, name: str, description: str, parameters: dict[str, Any]) -> None:
        super().__init__(name, description, {"type": "object"}, _ask_client, when=_is_customer_facing)
        self.spec = {**self.spec, "function": {**self.spec["function"], "parameters": parameters}}


def is_client_tool_request(request: events.RequestOpened | Request) -> bool:
    return request.kind == "ask" and request.schema == _RESULT_SCHEMA


def parse_client_tools(definitions: Sequence[agui.Tool], allowed_names: Collection[str] | bool) -> list[Tool]:
    """The tools that the application allows. The others are ignored, since clients send all they have in every run."""
    if isinstance(allowed_names, bool):
        allowed = list(definitions) if allowed_names else []
    else:
        allowed = [definition for definition in definitions if definition.name in allowed_names]
    if len(allowed) > _MAX_TOOL_COUNT:
        raise HTTPException(413, f"A run may have at most {_MAX_TOOL_COUNT} tools.")
    if len({definition.name for definition in allowed}) < len(allowed):
        raise HTTPException(422, "Two tools have the same name.")
    return [_parse_tool(definition) for definition in allowed]


def _parse_tool(definition: agui.Tool) -> Tool:
    label = f"tool {definition.name!r:.100}"
    parameters = definition.parameters or {"type": "object", "properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise HTTPException(422, f"The parameters of {label} must be the JSON Schema of an object.")
    if _is_deeper_than(parameters, _MAX_SCHEMA_DEPTH):
        raise HTTPException(413, f"The parameters of {label} are nested deeper than {_MAX_SCHEMA_DEPTH} levels.")
    schema_text = replace_surrogates(json.dumps({"type": "object"} | parameters, ensure_ascii=False))
    if len(schema_text) + len(definition.description) > _MAX_DEFINITION_LENGTH:
        raise HTTPException(413, f"The definition of {label} is longer than {_MAX_DEFINITION_LENGTH:,} characters.")
    try:
        return _ClientTool(definition.name, replace_surrogates(definition.description), json.loads(schema_text))
    except ConfigError:
        raise HTTPException(422, f"The name of {label} must be 1 to 64 letters, digits, '_' or '-'.") from None


def _is_deeper_than(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(child, depth - 1) for child in children)


async def _is_customer_facing(ctx: Context) -> bool:
    return not ctx.internal


async def _ask_client(**arguments: object) -> Ask:
    return Ask("The customer's client executes this call.", schema=_RESULT_SCHEMA)
