"""Inspects any callable: a function, a method, a partial, a decorated function or an object."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import Any

from gravity.errors import ConfigError


def get_signature(fn: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but a name that was imported only for type checking is no error."""
    return inspect.signature(fn, annotation_format=Format.FORWARDREF)


def list_layers(fn: Callable[..., Any]) -> list[Any]:
    """`fn`, followed by each callable that it wraps, as a decorator or as a partial."""
    layers: list[Any] = [fn]
    while True:
        outer = layers[-1]
        if isinstance(outer, functools.partial):
            layers.append(outer.func)
        elif hasattr(outer, "__wrapped__"):
            layers.append(outer.__wrapped__)
        else:
            return layers


def unwrap_function(fn: Callable[..., Any]) -> Any:
    """The function or class whose name, docstring and annotations describe `fn`."""
    innermost = list_layers(fn)[-1]
    if inspect.isroutine(innermost) or inspect.isclass(innermost):
        return innermost
    return type(innermost).__call__


def accepts_arguments(fn: Callable[..., Any], count: int) -> bool:
    """Whether `fn` can be called with `count` positional arguments."""
    try:
        get_signature(fn).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a builtin without a signature
        pass
    return True


def check_hooks(hooks: Iterable[object], argument_count: int, message: str) -> None:
    """Raise `ConfigError(message)` unless each of `hooks` takes `argument_count` positional arguments."""
    if not all(callable(hook) and accepts_arguments(hook, argument_count) for hook in hooks):
        raise ConfigError(message)
