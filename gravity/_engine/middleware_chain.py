"""Calling a model or a tool through its middleware."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gravity._validation.sequences import read_sequence
from gravity.context import Context
from gravity.emitter import Observer
from gravity.errors import ConfigError, ModelError
from gravity.middleware import CallModel, CallTool, Middleware, ToolInvocation
from gravity.models.base import ModelRequest, Reply


class MiddlewareStack(NamedTuple):
    """For each kind of call, the middleware that overrides its method, from the outermost."""

    model: Sequence[Middleware] = ()
    tool: Sequence[Middleware] = ()

    def wrap_in(self, outer: Sequence[Middleware]) -> MiddlewareStack:
        model = [each for each in outer if type(each).wrap_model_call is not Middleware.wrap_model_call]
        tool = [each for each in outer if type(each).wrap_tool_call is not Middleware.wrap_tool_call]
        return MiddlewareStack((*model, *self.model), (*tool, *self.tool))


NO_MIDDLEWARE = MiddlewareStack()


def read_middleware(items: Iterable[Middleware]) -> Sequence[Middleware]:
    middleware = read_sequence(items, "middleware")
    for each in middleware:
        if not isinstance(each, Middleware):
            raise ConfigError(f"middleware takes instances of subclasses of Middleware; got {each!r:.100}.")
    return middleware


class _ObserverMiddleware(Middleware):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    async def wrap_model_call(self, ctx: Context, request: ModelRequest, call_next: CallModel) -> Reply:
        assert request.model is not None
        with self._observer.around_model(request.model, request):
            return await call_next(request)

    async def wrap_tool_call(self, ctx: Context, call: ToolInvocation, call_next: CallTool) -> Any:
        if call.tool.instant:
            return await call_next(call)
        with self._observer.around_tool(call.id):
            return await call_next(call)


def add_observer(stack: MiddlewareStack, observer: Observer) -> MiddlewareStack:
    return stack.wrap_in([observer if isinstance(observer, Middleware) else _ObserverMiddleware(observer)])


async def call_through_model_middleware(
    middleware: Sequence[Middleware], ctx: Context, request: ModelRequest, call: CallModel
) -> Reply:
    for each in reversed(middleware):
        call = functools.partial(_wrap_model_call, each, ctx, call)
    try:
        return await call(request)
    except ModelError, AssertionError:
        raise
    except Exception as error:
        raise ModelError(f"Model middleware raised {type(error).__name__}. Call resume() to try again.") from error


async def _wrap_model_call(middleware: Middleware, ctx: Context, call_next: CallModel, request: ModelRequest) -> Reply:
    reply = await middleware.wrap_model_call(ctx, request, call_next)
    if not isinstance(reply, Reply):
        raise ModelError(
            f"{type(middleware).__name__}.wrap_model_call must return a Reply, not {type(reply).__name__}."
        )
    return reply


def build_tool_chain(middleware: Sequence[Middleware], ctx: Context, call: CallTool) -> CallTool:
    for each in reversed(middleware):
        call = functools.partial(_wrap_tool_call, each, ctx, call)
    return call


def _wrap_tool_call(middleware: Middleware, ctx: Context, call_next: CallTool, call: ToolInvocation) -> Any:
    return middleware.wrap_tool_call(ctx, call, call_next)
