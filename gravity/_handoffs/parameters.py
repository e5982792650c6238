"""The parameters of a declared handoff."""

import functools
import json

from pydantic import BaseModel

from gravity._handoffs.values import PARENT, Exit, Handoff
from gravity._validation.core_schemas import forbid_unknown_members
from gravity._validation.json_data import dump_json
from gravity._validation.parameters import Arguments, ModelParameters, NoParameters, Parameters
from gravity._validation.schemas import Schema, build_schema, strip_annotations
from gravity.aliases import Json
from gravity.errors import ConfigError, ToolError


def build_handoff_parameters(declared: Handoff, payload_type: type[BaseModel] | None) -> Parameters:
    # A task or a result reaches its receiver through the arguments alone, so none of them may be discarded.
    carries_message = declared.returns or declared.target is PARENT
    if payload_type is not None:
        if not (isinstance(payload_type, type) and issubclass(payload_type, BaseModel)):
            raise ConfigError("payload= takes a pydantic model class. For a fixed payload, use Handoff(target, value).")
        return _build_payload_parameters(payload_type, carries_message)
    if declared.payload is not None:
        return _FixedTaskParameters() if carries_message else NoParameters()
    if declared.returns:
        return _ReasonParameters("The task, with all that is needed to do it.")
    if declared.target is PARENT:
        return _ReasonParameters("Your result, in full.")
    if declared.history is not None and not isinstance(declared.target, Exit):
        return _FilteredParameters()
    return _ReasonParameters("Why, in a few words.")


@functools.lru_cache(maxsize=1024)
def _build_payload_parameters(model: type[BaseModel], carries_message: bool) -> Parameters:
    extra_policy = forbid_unknown_members if carries_message else None
    return _PayloadParameters(model, build_schema(model, model.__name__), extra_policy=extra_policy)


def _build_reason_schema(description: str) -> Schema:
    return {"type": "object", "properties": {"reason": {"type": "string", "description": description}}}


def _find_values(text: str) -> dict[str, Json]:
    return {name: value for name, value in json.loads(text).items() if value not in (None, "", [], {})}


class _PayloadParameters(ModelParameters):
    """The fields of `payload=`, as plain data."""

    def validate(self, text: str) -> Arguments:
        instance = super().validate(text).validated
        return Arguments(instance.model_dump(round_trip=True), text, instance)


class _ReasonParameters(Parameters):
    """An optional `reason`. What a model sends under other names becomes part of it, and so adds no payload key."""

    def __init__(self, description: str) -> None:
        super().__init__(_build_reason_schema(description))

    def validate(self, text: str) -> Arguments:
        others = _find_values(text)
        reason = others.pop("reason", "")
        if not isinstance(reason, str):
            raise ToolError("reason must be a string.")
        only_value = next(iter(others.values())) if len(others) == 1 else None
        if isinstance(only_value, str) and not reason:
            reason = only_value
        elif others:
            reason = f"{reason}\n{dump_json(others)}".lstrip()
        keywords = {"reason": reason} if reason else {}
        return Arguments(keywords, text, keywords)


class _FilteredParameters(NoParameters):
    """No free text, since it could carry what the handoff's filter hides."""

    def matches_schema(self, stored: Schema | None) -> bool:
        is_format_1 = strip_annotations(stored) == strip_annotations(_build_reason_schema(""))
        return is_format_1 or super().matches_schema(stored)


class _FixedTaskParameters(NoParameters):
    """The payload is fixed, so text that a model sends would not arrive."""

    def validate(self, text: str) -> Arguments:
        if any(isinstance(value, str | list | dict) for value in _find_values(text).values()):
            raise ToolError("this tool takes none, and would not pass them on. Call it with {}.")
        return super().validate(text)
