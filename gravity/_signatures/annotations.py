"""Resolves annotations one at a time, so that an unresolvable one does not affect the others."""

import contextlib
import inspect
import re
import sys
import types
import typing
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any

from gravity._signatures.callables import get_signature, unwrap_function
from gravity.context import Context
from gravity.errors import ConfigError
from gravity.pauses import Ask, Wait

_CONTEXT_SOURCE = re.compile(r"""['"]?(gravity\.)?Context\[.*|gravity\.Context""")


def resolve_parameter_type(parameter: inspect.Parameter, function: Any, tool_name: str) -> Any:
    """The type of a `parameter` of `function`, or `Any` if it has no annotation."""
    hint = parameter.annotation
    if hint is parameter.empty:
        return Any
    if isinstance(hint, type) or is_context_type(hint):
        return hint
    source = hint.__forward_arg__ if isinstance(hint, typing.ForwardRef) else hint
    # Its module or its type argument may have been imported only for type checking.
    if isinstance(source, str) and _CONTEXT_SOURCE.fullmatch(source):
        return Context
    try:
        return _evaluate_hint(hint, function)
    except Exception as error:
        raise ConfigError(
            f"The type {source!r} of parameter {parameter.name!r} of tool {tool_name!r} cannot be resolved ({error}). "
            "Define or import it at the top of the tool's module, outside TYPE_CHECKING."
        ) from None


def is_context_type(hint: Any) -> bool:
    return any((typing.get_origin(member) or member) is Context for member in _list_union_members(hint))


def list_return_types(fn: Callable[..., Any]) -> list[Any]:
    """The members of the return annotation of `fn`, with those of an awaitable's result. Empty if unresolvable."""
    try:
        hint = _evaluate_hint(get_signature(fn).return_annotation, unwrap_function(fn))
    except Exception:
        return []
    members = _list_union_members(hint)
    for member in members:
        if typing.get_origin(member) in (Awaitable, Coroutine):
            members += _list_union_members(typing.get_args(member)[-1])
    return members


def list_answer_types(fn: Callable[..., Any]) -> list[Any]:
    """The type `T` of each `Ask[T]` or `Wait[T]` in the return annotation of `fn`, and `Any` for a bare `Ask`."""
    asks = [member for member in list_return_types(fn) if (typing.get_origin(member) or member) in (Ask, Wait)]
    return [next(iter(typing.get_args(ask)), Any) for ask in asks]


def _list_union_members(hint: Any) -> list[Any]:
    origin = typing.get_origin(hint)
    if isinstance(hint, typing.TypeAliasType):
        with contextlib.suppress(NameError, RecursionError):
            return _list_union_members(hint.__value__)
    if origin is Annotated:
        return _list_union_members(typing.get_args(hint)[0])
    if origin is typing.Union:
        return [member for argument in typing.get_args(hint) for member in _list_union_members(argument)]
    return [hint]


def _evaluate_hint(hint: Any, function: Any) -> Any:
    module_scope = getattr(function, "__globals__", None) or vars(sys.modules.get(function.__module__, types))
    local_scope = {kind.__name__: kind for kind in (Context, Ask, Wait) if kind.__name__ not in module_scope}
    local_scope |= _read_closure(function)
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    return typing.get_type_hints(holder, module_scope, local_scope, include_extras=True)["hint"]


def _read_closure(function: Any) -> dict[str, Any]:
    """The variables of enclosing functions, which an annotation in quotes may name."""
    variables = {}
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            variables[function.__code__.co_freevars[index]] = cell.cell_contents
    return variables
