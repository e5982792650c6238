"""Reads a tool's description and parameters from its function."""

import functools
import inspect
import typing
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from gravity._signatures.annotations import is_context_type, resolve_parameter_type
from gravity._signatures.callables import get_signature, list_layers, unwrap_function
from gravity._signatures.docstrings import parse_docstring
from gravity._validation.parameters import ModelParameters, NoParameters, Parameters
from gravity._validation.schemas import build_schema
from gravity.errors import ConfigError

_BARE_CONTEXT_NAMES = ("ctx", "context")


@dataclass(frozen=True, slots=True)
class ToolSignature:
    """What a model is told about a tool, and how its function is called."""

    description: str
    parameters: Parameters
    context_names: tuple[str, ...] = ()
    positional_names: tuple[str, ...] = ()
    is_unbound_method: bool = False


class _OfferedParameter(NamedTuple):
    name: str
    hint: Any
    default: Any
    default_type: type
    """Part of the cache key, since `1 == True`."""


def read_signature(fn: Callable[..., Any], tool_name: str, *, inject_bare_context: bool = False) -> ToolSignature:
    """With `inject_bare_context`, a parameter `ctx` or `context` needs no annotation to be injected."""
    function = unwrap_function(fn)
    bound_names = {name for layer in list_layers(fn) if isinstance(layer, functools.partial) for name in layer.keywords}
    declared = [each for each in _list_named_parameters(fn, tool_name) if each.name not in bound_names]
    is_unbound_method = bool(declared) and declared[0].name == "self"
    if is_unbound_method:
        del declared[0]
    offered = []
    context_names = []
    for parameter in declared:
        hint = resolve_parameter_type(parameter, function, tool_name)
        if is_context_type(hint) or (inject_bare_context and is_bare_context(parameter)):
            context_names.append(parameter.name)
        else:
            offered.append(_OfferedParameter(parameter.name, hint, parameter.default, type(parameter.default)))
    key = (tool_name, _get_docstring(fn), tuple(offered), (*context_names, *sorted(bound_names)))
    build = _build_cached_interface if _is_hashable(key) else _build_interface
    description, parameters = build(*key)
    positional_names = tuple(each.name for each in declared if each.kind is each.POSITIONAL_ONLY)
    return ToolSignature(description, parameters, tuple(context_names), positional_names, is_unbound_method)


def is_bare_context(parameter: inspect.Parameter) -> bool:
    has_own_default = parameter.default is not parameter.empty and parameter.default is not None
    return parameter.name in _BARE_CONTEXT_NAMES and parameter.annotation is parameter.empty and not has_own_default


def list_context_names(fn: Callable[..., Any], tool_name: str) -> tuple[str, ...]:
    """The parameters of `fn` that are annotated `Context`. Its other annotations need not resolve."""
    function = unwrap_function(fn)
    likely = [each for each in _list_named_parameters(fn, tool_name) if "Context" in str(each.annotation)]
    return tuple(each.name for each in likely if is_context_type(resolve_parameter_type(each, function, tool_name)))


def _list_named_parameters(fn: Callable[..., Any], tool_name: str) -> list[inspect.Parameter]:
    try:
        declared = get_signature(fn).parameters.values()
    except TypeError, ValueError:
        raise ConfigError(f"The signature of tool {tool_name!r} cannot be read. Wrap it in a function.") from None
    return [each for each in declared if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _get_docstring(fn: Callable[..., Any]) -> str:
    """For a callable object, the docstrings of its class and of `__call__`. A method inherits its docstring."""
    layers = list_layers(fn)
    for layer in layers[:-1]:
        if isinstance(layer, functools.partial) and vars(layer).get("__doc__"):
            return str(layer.__doc__)
    function = unwrap_function(fn)
    if function is layers[-1]:
        return (inspect.getdoc(function) if inspect.ismethod(function) else function.__doc__) or ""
    docstrings = (type(layers[-1]).__doc__, function.__doc__)
    return "\n\n".join(inspect.cleandoc(each) for each in docstrings if each)


def _is_hashable(key: Hashable) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _build_interface(
    tool_name: str, docstring: str, offered: tuple[_OfferedParameter, ...], hidden_names: tuple[str, ...]
) -> tuple[str, Parameters]:
    names = [each.name for each in offered]
    untyped_names = [each.name for each in offered if each.hint is Any]
    description, notes = parse_docstring(docstring, [*names, *hidden_names], untyped_names)
    if not offered:
        return description, NoParameters()
    try:
        # The parameters' own names are aliases, since pydantic reserves names such as `schema` or `_id`.
        fields = {f"p{index}": _build_field(each, notes.get(each.name)) for index, each in enumerate(offered)}
        model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
    except Exception as error:
        raise ConfigError(
            f"A model cannot supply the parameters of tool {tool_name!r}: {str(error).split('. Set ')[0]}. "
            "Pass live objects as deps, and take a `ctx: Context` parameter."
        ) from None
    schema = build_schema(model, f"Tool {tool_name!r}")
    del schema["additionalProperties"]
    return description, ModelParameters(model, schema, names=names)


_build_cached_interface = functools.lru_cache(maxsize=1024)(_build_interface)


def _build_field(parameter: _OfferedParameter, note: str | None) -> Any:
    hint = parameter.hint
    default = parameter.default
    if isinstance(default, FieldInfo):
        hint = Annotated[hint, default]
        default = inspect.Parameter.empty
    descriptions = dict.fromkeys(filter(None, [*_list_annotated_descriptions(hint), note]))
    if descriptions:
        hint = Annotated[hint, Field(description=" ".join(descriptions))]
    hint = Annotated[hint, Field(validation_alias=parameter.name)]
    return hint if default is inspect.Parameter.empty else (hint, default)


def _list_annotated_descriptions(hint: Any) -> list[str | None]:
    """The descriptions in `Annotated[...]`: plain text, `Doc(...)` or `Field(description=...)`."""
    if typing.get_origin(hint) is typing.Union:
        members = [member for member in typing.get_args(hint) if member is not type(None)]
        return _list_annotated_descriptions(members[0]) if len(members) == 1 else []
    if typing.get_origin(hint) is not Annotated:
        return []
    return [
        item if isinstance(item, str) else getattr(item, "description", None) or getattr(item, "documentation", None)
        for item in hint.__metadata__
    ]
