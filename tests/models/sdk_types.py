"""Checks request bodies against the types of the providers' official SDKs."""

import collections.abc
import json
import types
import typing
from functools import cache

import typing_extensions
from anthropic.types.message_create_params import MessageCreateParams
from google.genai import types as gemini_types
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses.response_create_params import ResponseCreateParams

GEMINI_MEMBERS = {
    "contents": gemini_types.Content,
    "systemInstruction": gemini_types.Content,
    "tools": gemini_types.Tool,
    "toolConfig": gemini_types.ToolConfig,
    "generationConfig": gemini_types.GenerationConfig,
    "cacheControl": gemini_types.RequestCacheControl,
}
PARAMS_BY_OPERATION = {
    "completions": CompletionCreateParams,
    "responses": ResponseCreateParams,
    "messages": MessageCreateParams,
}


def check_against_sdk(request):
    """Assert that a `ReceivedRequest` has every required member, no unknown one, and values of the right types."""
    params = PARAMS_BY_OPERATION.get(request.path.rpartition("/")[2])
    if params is not None:
        assert matches_type(request.body, params), request.body
        return
    for name, value in request.body.items():
        for member in value if isinstance(value, list) else [value]:
            GEMINI_MEMBERS[name].model_validate_json(json.dumps(member))


@cache
def get_member_types(typed_dict):
    return typing_extensions.get_type_hints(typed_dict, include_extras=True)


def matches_type(value, annotation):
    """pydantic validates an `Iterable` lazily and ignores unknown members, so it would pass nearly anything."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return matches_type(value, arguments[0])
    if origin is types.UnionType:
        return any(matches_type(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict) and all(matches_type(member, arguments[1]) for member in value.values())
    if origin is not None:
        return isinstance(value, list) and all(matches_type(item, arguments[0]) for item in value)
    if typing_extensions.is_typeddict(annotation):
        members = get_member_types(annotation)
        required = {name for name, member in members.items() if typing.get_origin(member) is typing.Required}
        if not isinstance(value, dict) or not required <= value.keys() <= members.keys():
            return False
        return all(matches_type(member, members[name]) for name, member in value.items())
    return isinstance(value, int | float if annotation is float else annotation)
