"""Tools: functions that a model may call."""

import copy
import functools
import inspect
import threading
import types
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Concatenate, Protocol, Self, TypedDict, Unpack, cast, overload
from weakref import WeakSet

from gravity._signatures.annotations import list_answer_types
from gravity._signatures.callables import check_hooks, unwrap_function
from gravity._signatures.functions import ToolSignature, list_context_names, read_signature
from gravity._signatures.names import get_function_tool_name, is_valid_tool_name
from gravity._validation.answers import AnswerTypes
from gravity._validation.json_data import to_seconds
from gravity._validation.parameters import Parameters, build_parameters
from gravity._validation.suggestions import check_keywords
from gravity.aliases import Duration, Json
from gravity.context import Context
from gravity.errors import ConfigError
from gravity.pauses import Ask, Wait

type Condition = bool | Callable[[Context], bool | Awaitable[bool]]
type ApprovalCondition = bool | Callable[[Context, dict[str, Any]], bool | Awaitable[bool]]

_DEFAULT_TIMEOUT = 300.0


class ToolOptions(TypedDict, total=False):
    """How a tool runs.

    Attributes:
        when: Whether the tool is on offer, or a function of `ctx` that decides it before each model call.
        needs_approval: Whether a call waits for a person, or a function of `ctx` and the validated arguments.
        expires_in: How long the request for approval stays open. By default, for ever.
        idempotent: The engine may run a call again, with the same `ctx.idempotency_key`, if it was interrupted.
        timeout: After this long, 300 seconds by default, a call is closed as `unknown`. None for no limit.
    """

    when: Condition | None
    needs_approval: ApprovalCondition
    expires_in: Duration | None
    idempotent: bool
    timeout: Duration | None


class Tool[**P = ..., R = Any]:
    """A tool in its explicit form. `schema` is a pydantic model or a JSON Schema, and a call runs `execute(**args)`.

    `execute` may be sync or async, and a parameter of it annotated `Context` is injected. The options are `tool`'s.
    """

    transfers = False
    """Whether the tool exists to hand off. Other agents are not shown its calls."""
    instant = False
    """Whether the body is Gravity's own, and so neither waits nor has an effect."""

    def __init__(
        self, name: str, description: str, schema: Any, execute: Callable[P, R], **options: Unpack[ToolOptions]
    ) -> None:
        if not callable(execute):
            raise ConfigError(f"Tool {name!r} needs a function to execute, not {type(execute).__name__}.")
        function = unwrap_function(execute)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"Tool {name!r} is a generator. Return one result, and use ctx.emit for progress.")
        self.execute: Callable[..., Any] = execute
        self.is_async = inspect.iscoroutinefunction(execute) or inspect.iscoroutinefunction(type(execute).__call__)
        self._is_from_function = isinstance(schema, ToolSignature)
        if isinstance(schema, ToolSignature):
            self._signature = schema
            self.schema: Any = schema.parameters.schema
        else:
            parameters = build_parameters(schema, f"The schema of tool {name!r}")
            self._signature = ToolSignature(description, parameters, list_context_names(execute, name))
            self.schema = schema
        self._configure(name, description, options)

    def _configure(self, name: str, description: str, options: ToolOptions) -> None:
        _check_options(name, description, options)
        self.name = name
        self.description = description
        self._options = options
        self.when = options.get("when")
        self.needs_approval = options.get("needs_approval") or False
        self.idempotent = options.get("idempotent") or False
        self.expires_in = _to_optional_seconds(options.get("expires_in"), "expires_in")
        self.timeout = _to_optional_seconds(options.get("timeout", _DEFAULT_TIMEOUT), "timeout")
        self.parameters: Parameters = self._signature.parameters
        self.wants_context = bool(self._signature.context_names)
        self.spec: dict[str, Json] = {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": self.parameters.schema},
        }

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """A decorated function can still be called."""
        result: R = self.execute(*args, **kwargs)
        return result

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` read the function's signature."""
        return self.execute

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__[Owner, **Rest](
        self: Tool[Concatenate[Owner, Rest], R], instance: Owner, owner: type | None = None
    ) -> Tool[Rest, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """A method that was decorated in its class is bound to the instance that it is read from."""
        if instance is None or not self.unbound:
            return self
        bound = copy.copy(self)
        bound.execute = types.MethodType(self.execute, instance)
        bound._signature = copy.replace(self._signature, is_unbound_method=False)
        return bound

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def unbound(self) -> bool:
        """Whether this is a method that still lacks its instance."""
        return self._signature.is_unbound_method

    def invoke(self, args: dict[str, Any], ctx: Context | None) -> Any:
        """Run the body with parsed arguments. What it returns may be awaitable."""
        signature = self._signature
        if not (signature.context_names or signature.positional_names):
            return self.execute(**args)
        keywords = args | dict.fromkeys(signature.context_names, ctx)
        positional = [keywords.pop(name) for name in signature.positional_names]
        return self.execute(*positional, **keywords)

    def as_handoff(self) -> Tool[P, R]:
        """This tool, as an item of an agent's `handoffs=`."""
        if self.transfers:
            return self
        changed = copy.copy(self)
        changed.transfers = True
        if self._is_from_function:
            changed._signature = read_signature(self.execute, self.name, inject_bare_context=True)
            changed.schema = changed._signature.parameters.schema
            changed._configure(self.name, self.description, self._options)
        return changed

    def build_answer_schema(self, ask: Ask | Wait) -> dict[str, Json] | None:
        """The JSON Schema to store with a question that this tool returned."""
        return self._answer_types.build_schema(ask.schema)

    def validate_answer(self, schema: dict[str, Json] | None, value: Json) -> Json:
        """The validated answer to a question that was stored with `schema`. `ToolError` says why it does not fit."""
        return self._answer_types.validate(schema, value)

    @functools.cached_property
    def _answer_types(self) -> AnswerTypes:
        return AnswerTypes(list_answer_types(self.execute))


class ToolList(list[Tool]):
    """Tools that change while the application runs. Give it to an agent as `tools=`, or as one item of that list."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        super().__init__(tools)
        self._subscribers: WeakSet[_Subscriber] = WeakSet()
        self._lock = threading.Lock()

    def replace(self, tools: Iterable[Tool]) -> None:
        """Offer `tools` from each agent's next model call on. It may be called from any thread."""
        with self._lock:
            self[:] = tools
            for subscriber in self._subscribers:
                subscriber.reload_tools()

    def subscribe(self, subscriber: _Subscriber) -> None:
        with self._lock:
            self._subscribers.add(subscriber)


class _Subscriber(Protocol):
    def reload_tools(self) -> None: ...


def _check_options(name: str, description: str, options: ToolOptions) -> None:
    if not is_valid_tool_name(name):
        raise ConfigError(f"Tool name {name!r} must be 1 to 64 letters, digits, '_' or '-'. Pass another name=.")
    if not isinstance(description, str):
        raise ConfigError(f"The description of tool {name!r} must be text, not {type(description).__name__}.")
    check_keywords(options, {"name", "description", *ToolOptions.__optional_keys__}, "A tool", ConfigError)
    if not isinstance(when := options.get("when"), bool | None):
        check_hooks([when], 1, f"when= of tool {name!r} must be a bool or take (ctx).")
    if not isinstance(needs_approval := options.get("needs_approval"), bool | None):
        check_hooks([needs_approval], 2, f"needs_approval= of tool {name!r} must be a bool or take (ctx, args).")
    if not isinstance(idempotent := options.get("idempotent"), bool | None):
        raise ConfigError(f"idempotent= of tool {name!r} must be a bool, not {type(idempotent).__name__}.")


def _to_optional_seconds(duration: Duration | None, what: str) -> float | None:
    return None if duration is None else to_seconds(duration, what)


class ToolDecorator(Protocol):
    """What `tool(...)` and `handoff(...)` return when they are given only options."""

    def __call__[**P, R](self, fn: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool[**P, R](
    fn: Callable[P, R], *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> ToolDecorator: ...
def tool(
    fn: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool | ToolDecorator:
    """Make a tool of a sync or async function, to set its options. It works as a decorator too.

    The name, the description and the schema come from the function, its docstring and its signature. A parameter
    annotated `Context` is injected. A sync function runs in a thread.
    """
    if fn is None:
        return cast(ToolDecorator, functools.partial(tool, name=name, description=description, **options))
    if isinstance(fn, Tool):
        changed = copy.copy(fn)
        changed._configure(name or fn.name, description or fn.description, fn._options | options)
        return changed
    if not callable(fn):
        raise ConfigError(f"A tool must be a function or a Tool, not {fn!r}.")
    if name is None:
        name = get_function_tool_name(fn)
    signature = read_signature(fn, name)
    return Tool(name, signature.description if description is None else description, signature, fn, **options)
