"""Handoffs: the value that a tool returns, and the builder of such tools."""

import functools
from collections.abc import Callable
from typing import Any, Unpack, cast, overload

from gravity._handoffs.transfer import HandoffOptions, Transfer
from gravity._handoffs.values import END, PARENT, Handoff, Parallel, Target
from gravity.errors import ConfigError
from gravity.tools import Tool, ToolDecorator

__all__ = ["END", "PARENT", "Handoff", "HandoffOptions", "Parallel", "handoff"]


@overload
def handoff(agent_or_name: Target | Handoff, **options: Unpack[HandoffOptions]) -> Tool: ...
@overload
def handoff[**P, R](agent_or_name: Callable[P, R], **options: Unpack[HandoffOptions]) -> Tool[P, R]: ...
@overload
def handoff(**options: Unpack[HandoffOptions]) -> ToolDecorator: ...
def handoff(
    agent_or_name: Target | Handoff | Callable[..., Any] | None = None, **options: Unpack[HandoffOptions]
) -> Tool | ToolDecorator:
    """Build the tool that hands off to an agent or a name.

    It also decorates a function that returns `Handoff | None`, where None means that there is no transfer. In such a
    function, a parameter named `ctx` or `context` is injected even without an annotation.
    """
    if agent_or_name is None:
        return cast(ToolDecorator, functools.partial(handoff, **options))
    if isinstance(agent_or_name, Tool):
        raise ConfigError(f"{agent_or_name!r} is a tool already. Give handoff() the function, with all the options.")
    return Transfer(agent_or_name, options)
