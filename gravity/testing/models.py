"""Models for tests, which call nothing outside the process."""

import copy
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from gravity._validation.json_data import copy_json, dump_json, to_json
from gravity._validation.suggestions import suggest_name
from gravity.errors import ConfigError, ModelError
from gravity.models.base import Model, ModelRequest, Reply, ToolCall

type Step = str | ToolCall | Sequence[str | ToolCall] | Reply | Exception
"""Text; a call; several calls, optionally with text; a whole `Reply`; or an error to raise."""


def call(tool: str, arguments: str | dict[str, Any] | None = None, /, **args: Any) -> ToolCall:
    """A tool call for a script: `call("lookup", id=7)`. Text as second argument is sent as it is, JSON or not."""
    if isinstance(arguments, str):
        return ToolCall(tool, arguments)
    return ToolCall(tool, dump_json(to_json({**(arguments or {}), **args}, "The call's arguments")))


class FunctionModel(Model):
    """A model whose every reply is `fn(request)`, sync or async: one step, as in a `ScriptedModel`."""

    def __init__(self, fn: Callable[[ModelRequest], Step | Awaitable[Step]], *, name: str = "function") -> None:
        self.fn = fn
        self.name = name

    async def complete(self, request: ModelRequest) -> Reply:
        step = self.fn(request)
        if inspect.isawaitable(step):
            step = await step
        reply = _to_reply(step)
        if request.on_text:
            for word in re.findall(r"\s*\S+\s*|\s+", reply.text):
                await request.on_text(word)
        return reply


class ScriptedModel(FunctionModel):
    """A model that returns its steps in order, and fails if it is asked for more.

    Args:
        strict: A step that calls a tool that is not on offer fails the test with `AssertionError`. Otherwise the engine
            tells the model of its mistake, and the script goes on.

    Attributes:
        requests: A snapshot of each request that it received.
    """

    def __init__(self, steps: Iterable[Step], *, name: str = "scripted", strict: bool = False) -> None:
        if isinstance(steps, str | ToolCall):
            raise ConfigError('ScriptedModel takes a list of steps, such as ScriptedModel(["Hello"]).')
        super().__init__(self._get_next_step, name=name)
        self.steps = list(steps)
        self.strict = strict
        self.requests: list[ModelRequest] = []
        self._lock = threading.Lock()

    def _get_next_step(self, request: ModelRequest) -> Step:
        snapshot = copy.replace(
            request,
            messages=copy_json(request.messages),
            tools=copy_json(request.tools),
            native=copy_json(request.native),
            on_text=None,
            on_reasoning=None,
        )
        with self._lock:
            self.requests.append(snapshot)
            request_count = len(self.requests)
        if request_count > len(self.steps):
            raise ModelError(
                f"The script has {len(self.steps)} step(s), and {request.agent!r} asked for step {request_count}. "
                "Add a step, or look at .requests to see why it was asked again."
            )
        step = self.steps[request_count - 1]
        if self.strict:
            _check_tools_offered(_to_reply(step), request, request_count)
        return step


def _check_tools_offered(reply: Reply, request: ModelRequest, step_number: int) -> None:
    offered = [spec["function"]["name"] for spec in request.tools]
    for each in reply.calls:
        if each.name not in offered:
            raise AssertionError(
                f"Step {step_number} of the script calls {each.name!r}, which is not on offer to {request.agent!r}."
                f"{suggest_name(each.name, offered)} Its tools are: {', '.join(offered) or 'none'}."
            )


def _to_reply(step: object) -> Reply:
    if isinstance(step, str):
        return Reply(step)
    if isinstance(step, ToolCall):
        return Reply(calls=(step,))
    if isinstance(step, Reply):
        return copy.replace(step)
    if isinstance(step, Exception):
        raise step
    if isinstance(step, list | tuple) and all(isinstance(part, str | ToolCall) for part in step):
        text = "".join(part for part in step if isinstance(part, str))
        return Reply(text, [part for part in step if isinstance(part, ToolCall)])
    raise AssertionError(f"A step is text, call(...), a list of those, a Reply or an exception; got {step!r:.200}.")
