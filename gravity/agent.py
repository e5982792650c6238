"""The members of a conversation: agents, routers and people."""

import functools
import itertools
import unicodedata
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Never, Self, TypeForm, Unpack, cast

from pydantic import BaseModel

from gravity._engine.middleware_chain import NO_MIDDLEWARE, read_middleware
from gravity._engine.registry import AgentConfig, AgentRegistry, ToolSet, build_redactor
from gravity._handoffs.transfer import Transfer
from gravity._handoffs.values import Exit, Named
from gravity._signatures.callables import check_hooks
from gravity._validation.output import OutputParser
from gravity._validation.redaction import Redact, check_redact
from gravity._validation.sequences import read_sequence
from gravity._validation.state import get_state_rules
from gravity._validation.suggestions import check_keywords
from gravity.context import Context
from gravity.driver import Driver
from gravity.emitter import Emitter, check_emitter
from gravity.errors import ConfigError
from gravity.handoff import Handoff, HandoffOptions, Parallel, handoff
from gravity.history import Filter, check_filter
from gravity.middleware import Middleware
from gravity.models._resolve import resolve_model
from gravity.models.base import Model
from gravity.stores.base import Store, check_store
from gravity.tools import Tool, ToolList, tool

type ModelSource[Deps = Any] = str | Model | Callable[[Context[Deps]], str | Model | Awaitable[str | Model]]
type Instructions[Deps = Any] = str | Callable[[Context[Deps]], str | Awaitable[str]]
type RouterFunction[Deps = Any] = Callable[
    [Context[Deps]], Handoff | Parallel | str | Awaitable[Handoff | Parallel | str]
]

_NO_OUTPUT_TYPE: Any = None
"""With `TypeForm[Output] | None`, mypy refuses `output=A | B`, and pyright infers `None` as the default `Output`."""


class Member[Deps = Any, Output = Any](Driver[Deps, Output]):
    """Whoever can hold a conversation: an `Agent`, a `Router` or a `Human`."""

    _config: AgentConfig

    def __init__(
        self,
        name: str,
        *,
        description: str | None = None,
        state_type: type[BaseModel] | None = None,
        store: Store | None = None,
        events: Emitter | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not _is_printable(name):
            raise ConfigError(f"A name must be printable text, and not blank; got {name!r}.")
        if not isinstance(description, str | None):
            raise ConfigError(f"The description of {name!r} must be text, not {type(description).__name__}.")
        self.name = name
        self.description = description
        self.state_type = state_type
        self.store = check_store(store)
        self.events = check_emitter(events) or Emitter()

    def as_tool(self, **options: Unpack[HandoffOptions]) -> Tool:
        """This member as another agent's tool: short for `handoff(member, returns=True)`."""
        options["returns"] = True
        return handoff(self, **options)

    def _build_config(self, **fields: Any) -> AgentConfig:
        rules = get_state_rules(self.state_type)
        name = str.__str__(self.name)  # a member of a string enum stands for its value
        return AgentConfig(
            member=self, identity=self._identity, name=name, emitters=(self.events,), rules=rules, **fields
        )

    @functools.cached_property
    def _identity(self) -> object:
        """The same for a member and its clones."""
        return object()

    @functools.cached_property
    def _registry(self) -> AgentRegistry:
        # The members that it reaches are known, to check their requests, but are left to the caller to run.
        configs = {self._config.name: self._config}
        queue = [self._config]
        for config in queue:
            for declared, _ in config.iter_declared_handoffs():
                target = declared.member
                if isinstance(target, Member) and target.name not in configs:
                    configs[target._config.name] = target._config
                    queue.append(target._config)
        return AgentRegistry(
            configs=configs,
            entry=self._config.name,
            emitters=(self.events,),
            store=self.store,
            redactor=build_redactor(configs),
        )

    def _get_registry(self) -> AgentRegistry:
        return self._registry

    def _get_member(self, name: str) -> Member:
        return get_member(self._registry, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


# Without the bound `Any`, pyright infers `object` for `ctx.deps` and `output` in a lambda that is an argument.
class Agent[Deps: Any = Any, Output: Any = Any](Member[Deps, Output]):
    """A model with instructions and tools. Its arguments read back as attributes.

    Args:
        name: Any printable text. Handoffs and stored sessions refer to the agent by it.
        model: A model's name, a `Model`, or a function of `ctx` that returns either before each call.
        instructions: The system message, or a function of `ctx` that returns it before each call.
        description: What the agent is for, as other agents' transfer tools tell their models.
        tools: Functions and `Tool`s. An agent or team here is called as a tool.
        handoffs: Agents, names, `Handoff` values, `handoff(...)` tools, and functions returning `Handoff | None`.
        then: Who takes over after the agent's answer, with no model call to decide it.
        must_hand_off: A text answer goes back to the model, and after a few tries is a `ModelError`.
        output: The type of the answer.
        history: The agent's window: a filter on all that it may see, applied before each model call.
        guards: Functions of `ctx` that run first in each run. One returns False or raises `GuardError` to refuse.
        answer_guards: Functions of `(ctx, output)`. The agent's text is not streamed or stored before they pass it.
        state_type: A pydantic model for the session's state, whose fields may carry reducers.
        store: Where sessions given by id are kept.
        events: An emitter to share. By default the agent has its own.
        middleware: It wraps the agent's model calls and tool calls. The first is outermost.
        redact: A function from text to text, applied to all that enters a session from outside a model.
    """

    def __init__(
        self,
        name: str,
        *,
        model: ModelSource[Deps] | None = None,
        instructions: Instructions[Deps] = "",
        description: str | None = None,
        tools: Iterable[Tool | ToolList | Named | Callable[..., Any]] = (),
        handoffs: Iterable[Tool | Named | str | Exit | Handoff | Callable[..., Any]] = (),
        then: str | Named | Handoff | None = None,
        must_hand_off: bool = False,
        output: TypeForm[Output] = _NO_OUTPUT_TYPE,
        history: Filter | None = None,
        guards: Iterable[Callable[[Context[Deps]], object]] = (),
        answer_guards: Iterable[Callable[[Context[Deps], Output], object]] = (),
        state_type: type[BaseModel] | None = None,
        store: Store | None = None,
        events: Emitter | None = None,
        middleware: Iterable[Middleware[Deps]] = (),
        redact: Redact | None = None,
        **unknown: Never,
    ) -> None:
        check_keywords(unknown, _AGENT_PARAMETERS, "Agent()")
        super().__init__(name, description=description, state_type=state_type, store=store, events=events)
        self.model = model
        self.instructions = instructions
        self.tools: Sequence[Any] = tools if isinstance(tools, ToolList) else read_sequence(tools, "tools")
        self.handoffs: Sequence[Any] = read_sequence(handoffs, "handoffs")
        self.then = then
        self.must_hand_off = must_hand_off
        self.output: Any = output
        self.history = history
        self.guards = read_sequence(guards, "guards")
        self.answer_guards = read_sequence(answer_guards, "answer_guards")
        self.middleware = read_middleware(middleware)
        self.redact = redact
        self._config = self._build_agent_config()

    def _build_agent_config(self) -> AgentConfig:
        name = self.name
        if not isinstance(self.instructions, str):
            check_hooks([self.instructions], 1, f"The instructions of {name!r} must be text, or a function of (ctx).")
        check_hooks(self.guards, 1, f"Each guard of {name!r} must be a function of (ctx).")
        check_hooks(self.answer_guards, 2, f"Each answer guard of {name!r} must be a function of (ctx, output).")
        check_filter(self.history)
        check_redact(self.redact)
        tools = self._build_tool_set()
        if self.must_hand_off and not tools.by_name:
            raise ConfigError(f"{name!r} must hand off, but has no tool to do it with. Give it handoffs=.")
        then = self.then if isinstance(self.then, Handoff | None) else Handoff(self.then)
        if then and (isinstance(then.target, Exit) or then.returns):
            raise ConfigError(f"then= of {name!r} takes an agent or a name. Without it, an answer ends or returns.")
        return self._build_config(
            model=read_model(self.model),
            instructions=self.instructions,
            tools=tools,
            then=then,
            must_hand_off=self.must_hand_off,
            output=None if self.output in (None, str) else _get_output_parser(self.output),
            window=self.history,
            guards=self.guards,
            answer_guards=self.answer_guards,
            middleware=NO_MIDDLEWARE.wrap_in(self.middleware) if self.middleware else NO_MIDDLEWARE,
            redact=(self.redact,) if self.redact else (),
        )

    def _build_tool_set(self) -> ToolSet:
        items = [self.tools] if isinstance(self.tools, ToolList) else self.tools
        tool_lists = [item for item in items if isinstance(item, ToolList)]
        fixed_tools = [_to_tool(item) for item in items if not isinstance(item, ToolList)]
        fixed_tools += map(_to_handoff_tool, self.handoffs)
        if tool_lists:  # raises for a name that is used twice
            _index_tools(self.name, list(itertools.chain(fixed_tools, *tool_lists)))
        return ToolSet(_index_tools(self.name, fixed_tools), tool_lists)

    def clone(self, **changes: Any) -> Self:
        """A copy with some arguments changed. It shares this agent's emitter, unless `events=` is one of them."""
        clone = type(self).__new__(type(self))
        clone._identity = self._identity
        for name, value in vars(self).items():
            if not name.startswith("_") and name not in _AGENT_PARAMETERS:  # a subclass's own attributes
                setattr(clone, name, value)
        Agent.__init__(clone, **{name: getattr(self, name) for name in _AGENT_PARAMETERS} | changes)
        return clone


_AGENT_PARAMETERS = ("name", *(Agent.__init__.__kwdefaults__ or ()))


class Router[Deps: Any = Any](Member[Deps]):
    """A member that decides in code: `fn(ctx)`, sync or async, returns a `Handoff`, a `Parallel`, or an answer.

    A router may be visited again in a turn. After a returning handoff `fn` runs again, with the answer as payload.
    """

    def __init__(
        self,
        name: str,
        fn: RouterFunction[Deps],
        *,
        description: str | None = None,
        state_type: type[BaseModel] | None = None,
        store: Store | None = None,
        events: Emitter | None = None,
    ) -> None:
        super().__init__(name, description=description, state_type=state_type, store=store, events=events)
        check_hooks([fn], 1, f"Router {name!r} needs a function of (ctx).")
        self.fn = fn
        self._config = self._build_config(router=fn)


class Human(Member):
    """A person. While one holds a session, the user's messages are stored and wait, and the inbox lists the session.

    `Team.say` speaks for the person, and `Team.transfer` hands the session on.
    """

    def __init__(
        self, name: str, *, description: str | None = None, store: Store | None = None, events: Emitter | None = None
    ) -> None:
        super().__init__(name, description=description, store=store, events=events)
        self._config = self._build_config(is_human=True)


def get_member(registry: AgentRegistry, name: str) -> Member:
    """The member with this name, or a placeholder for one that only the stored session knows."""
    config = registry.configs.get(name)
    return cast("Member", config.member) if config else Agent(name)


def read_model(model: ModelSource | None) -> Model | Callable[[Context], Any] | None:
    if model is None or isinstance(model, Model):
        return model
    if not callable(model):
        return resolve_model(model)
    check_hooks([model], 1, "model must be a model's name, a Model, or a function of (ctx) that returns one.")
    return model


def _is_printable(name: str) -> bool:
    # str.isprintable alone would refuse the joiners and spaces that real names in many scripts have.
    return name.isprintable() or all(unicodedata.category(char) not in ("Cc", "Cs", "Zl", "Zp") for char in name)


_get_cached_output_parser = functools.lru_cache(maxsize=256)(OutputParser)


def _get_output_parser(output_type: Any) -> OutputParser:
    if isinstance(output_type, dict):
        raise ConfigError("output must be a type, such as a pydantic model, and not a JSON Schema.")
    return _get_cached_output_parser(output_type) if isinstance(output_type, type) else OutputParser(output_type)


def _to_tool(item: Any) -> Tool:
    if isinstance(item, Named):
        return handoff(item, returns=True)
    return item if isinstance(item, Tool) else tool(item)


def _to_handoff_tool(item: Any) -> Tool:
    if item is None:
        raise ConfigError("handoffs= holds None. Give an agent, a name, a Handoff or a function.")
    return item.as_handoff() if isinstance(item, Tool) else handoff(item)


def _index_tools(agent: str, tools: list[Tool]) -> dict[str, Tool]:
    tools_by_name: dict[str, Tool] = {}
    for each in tools:
        if each.unbound:
            raise ConfigError(f"Tool {each.name!r} is a method without its instance. Pass instance.{each.name}.")
        if first := tools_by_name.get(each.name):
            raise ConfigError(
                f"{agent!r} has two tools named {each.name!r}: {_describe_tool(first)} and {_describe_tool(each)}. "
                "Give one of them another name, with tool(..., name=) or handoff(..., name=)."
            )
        tools_by_name[each.name] = each
    return tools_by_name


def _describe_tool(each: Tool) -> str:
    if isinstance(each, Transfer) and each.declared:
        return f"the handoff to {each.declared.target!r}"
    return f"the function {getattr(each.execute, '__qualname__', each.name)}"
