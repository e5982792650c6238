"""What the engine knows about the members."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gravity._engine.middleware_chain import NO_MIDDLEWARE, MiddlewareStack
from gravity._handoffs.transfer import Transfer
from gravity._handoffs.values import Handoff, Named
from gravity._validation.output import OutputParser
from gravity._validation.redaction import Redact, Redactor
from gravity._validation.state import StateRules
from gravity._validation.suggestions import suggest_name
from gravity.context import Context
from gravity.emitter import Emitter
from gravity.errors import ConfigError, UnknownAgentError
from gravity.events import StoredLimits
from gravity.history import Filter
from gravity.limits import Limits
from gravity.middleware import Middleware
from gravity.models.base import Model
from gravity.prices import Price
from gravity.stores.base import Store
from gravity.tools import Tool, ToolList


class LimitScope(NamedTuple):
    """A nested team that has limits of its own. They bound what its `members` do in a turn."""

    members: frozenset[str]
    limits: StoredLimits


class ToolSet:
    """Tools by name, and what each model call needs to know about them.

    It follows the changes of `tool_lists`. Of two tools of one name, that in `fixed_tools` or the earlier list counts.
    """

    def __init__(self, fixed_tools: Mapping[str, Tool], tool_lists: Sequence[ToolList] = ()) -> None:
        self.fixed_tools = fixed_tools
        self.tool_lists = tool_lists
        for tool_list in tool_lists:
            tool_list.subscribe(self)
        self.reload_tools()

    def reload_tools(self) -> None:
        tools = dict(self.fixed_tools)
        for tool_list in self.tool_lists:
            for tool in tool_list:
                tools.setdefault(tool.name, tool)
        self.by_name = tools
        self.specs = [tool.spec for tool in tools.values()]
        self.conditional = [tool for tool in tools.values() if tool.when is not None]
        self.has_action_tools = any(not tool.transfers for tool in tools.values())


class DeclaredHandoff(NamedTuple):
    handoff: Handoff
    kind: Literal["handoff", "returns", "then"]


@dataclass(slots=True, kw_only=True)
class AgentConfig:
    """A member's validated arguments, with its team's defaults filled in.

    Attributes:
        identity: The same for a member and its clones.
        router: The function of a `Router`.
        home: The entry of the nested team that the member came with, if that team is not sticky.
    """

    member: Named
    identity: object
    name: str
    emitters: tuple[Emitter, ...]
    rules: StateRules
    is_human: bool = False
    router: Callable[[Context], Any] | None = None
    model: Model | Callable[[Context], Any] | None = None
    instructions: str | Callable[[Context], Any] = ""
    tools: ToolSet = field(default_factory=lambda: ToolSet({}))
    then: Handoff | None = None
    must_hand_off: bool = False
    output: OutputParser | None = None
    window: Filter | None = None
    guards: Sequence[Callable[[Context], Any]] = ()
    answer_guards: Sequence[Callable[[Context, Any], Any]] = ()
    middleware: MiddlewareStack = NO_MIDDLEWARE
    redact: tuple[Redact, ...] = ()
    deps: Any = None
    prices: Mapping[str, Price] | None = None
    on_loop: str | None = None
    home: str | None = None
    limit_scopes: tuple[LimitScope, ...] = ()

    def lacks_model(self) -> bool:
        return self.model is None and self.router is None and not self.is_human

    def iter_declared_handoffs(self) -> Iterator[DeclaredHandoff]:
        """The handoffs that are known without running anything."""
        for tool in self.tools.by_name.values():
            if isinstance(tool, Transfer) and tool.declared:
                yield DeclaredHandoff(tool.declared, "returns" if tool.declared.returns else "handoff")
        if self.then:
            yield DeclaredHandoff(self.then, "then")


@dataclass(slots=True, kw_only=True)
class AgentRegistry:
    """The members that a call knows. A team runs any of them. A single agent runs only itself, the `entry`.

    Attributes:
        emitters: They get the events of an agent that is not in `configs`.
        redactor: Every member's `redact` applies to the whole session, since they share its journal.
    """

    configs: Mapping[str, AgentConfig]
    entry: str
    emitters: tuple[Emitter, ...]
    store: Store | None
    is_team: bool = False
    is_sticky: bool = True
    limits: Limits | None = None
    redactor: Redactor | None = None

    def can_run(self, name: str) -> bool:
        return self.is_team or name == self.entry

    def get_config(self, name: str) -> AgentConfig:
        config = self.configs.get(name)
        if config is None:
            raise self.build_unknown_agent_error(name)
        return config

    def get_config_or_entry(self, name: str) -> AgentConfig:
        return self.configs.get(name) or self.configs[self.entry]

    def find_branch_target_error(self, name: str) -> ConfigError | None:
        config = self.configs.get(name)
        if config and config.is_human:
            return ConfigError(f"{name!r} is a Human, and cannot be a target inside a branch. Hand off after the join.")
        return None

    def merge_limits(self, limits: Limits | None) -> Limits | None:
        """A call's `limits`, with the team's where they leave one out."""
        return limits.over(self.limits) if limits else self.limits

    def build_unknown_agent_error(self, name: str) -> UnknownAgentError:
        if not self.is_team:
            return UnknownAgentError(
                f"The next step belongs to agent {name!r}, but the call was made on {self.entry!r}. "
                f"Resume the session on {name!r}."
            )
        suggestion = suggest_name(name, self.configs)
        return UnknownAgentError(
            f"The team has no member named {name[:200]!r}.{suggestion} Add it, or correct the name."
        )


class TeamDefaults(NamedTuple):
    """What a team lends to the members that lack it. Its `emitter` is added to each member's own."""

    emitter: Emitter
    rules: StateRules
    model: Model | Callable[[Context], Any] | None
    deps: Any
    on_loop: str | None
    prices: Mapping[str, Price] | None
    middleware: Sequence[Middleware]
    redact: Redact | None


def link_members(registry: AgentRegistry, defaults: TeamDefaults) -> None:
    """Complete a new team's own copies of the configurations, and check that every name in them is a member."""
    for config in registry.configs.values():
        config.emitters = tuple(dict.fromkeys((*config.emitters, defaults.emitter)))
        config.rules = config.rules if config.rules.model else defaults.rules
        config.model = config.model or defaults.model
        config.deps = defaults.deps if config.deps is None else config.deps
        config.on_loop = config.on_loop or defaults.on_loop
        if defaults.middleware:
            config.middleware = config.middleware.wrap_in(defaults.middleware)
        if defaults.redact:
            config.redact = (*config.redact, defaults.redact)
        if defaults.prices:
            config.prices = {**defaults.prices, **(config.prices or {})}
        if config.lacks_model():
            raise ConfigError(f"Agent {config.name!r} has no model. Pass model= to it, or to the team.")
        targets = [declared.target for declared, _ in config.iter_declared_handoffs()]
        for target in (*targets, config.on_loop):
            if isinstance(target, str):
                registry.get_config(target)
        for tool in config.tools.by_name.values():
            _check_parallel_target(registry, tool)
        if targets:
            described = {name: _describe_target(registry, tool) for name, tool in config.tools.fixed_tools.items()}
            config.tools = ToolSet(described, config.tools.tool_lists)
    registry.redactor = build_redactor(registry.configs)


def build_redactor(configs: Mapping[str, AgentConfig]) -> Redactor | None:
    functions: list[Redact] = []
    for config in configs.values():
        functions += [function for function in config.redact if function not in functions]
    return Redactor(functions) if functions else None


def _check_parallel_target(registry: AgentRegistry, tool: Tool) -> None:
    declared = tool.declared if isinstance(tool, Transfer) and tool.is_parallel else None
    if declared and (error := registry.find_branch_target_error(declared.target)):
        raise error


def _describe_target(registry: AgentRegistry, tool: Tool) -> Tool:
    """A handoff whose target was given by name gets that member's description."""
    if isinstance(tool, Transfer) and tool.declared and isinstance(tool.declared.target, str):
        return tool.with_target_description(registry.configs[tool.declared.target].member)
    return tool
