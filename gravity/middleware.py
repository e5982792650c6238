"""Middleware: code around every model call and tool call."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from gravity.context import Context
from gravity.models.base import ModelRequest, Reply
from gravity.tools import Tool

type CallModel = Callable[[ModelRequest], Awaitable[Reply]]
type CallTool = Callable[[ToolInvocation], Awaitable[Any]]


@dataclass(slots=True)
class ToolInvocation:
    """A tool call that is about to run.

    Attributes:
        name: The tool's name.
        args: The validated arguments. Middleware may change them, unless a person has approved them.
        id: The `call_id` of the call's events.
        tool: The tool itself.
    """

    name: str
    args: dict[str, Any]
    id: str
    tool: Tool


class Middleware[Deps = Any]:
    """Subclass it and override either method. One instance serves many sessions at once.

    A method may change its argument, replace the result, or skip `call_next`. What it returns is stored, so recovery
    does not run it again. An exception counts as one of the model or the tool.
    """

    async def wrap_model_call(self, ctx: Context[Deps], request: ModelRequest, call_next: CallModel) -> Reply:
        """Return the reply to `request`. In a stream, the reader gets the model's text as it comes."""
        return await call_next(request)

    async def wrap_tool_call(self, ctx: Context[Deps], call: ToolInvocation, call_next: CallTool) -> Any:
        """Return the tool's value. Handoffs are tool calls too."""
        return await call_next(call)
