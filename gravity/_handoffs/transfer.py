"""The tool that `handoff(...)` builds."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, TypedDict, cast

from pydantic import BaseModel

from gravity._handoffs.parameters import build_handoff_parameters
from gravity._handoffs.values import END, PARENT, Exit, Handoff, Named, Target, check_returns
from gravity._signatures.callables import accepts_arguments, get_signature
from gravity._signatures.functions import ToolSignature, read_signature
from gravity._signatures.names import build_tool_name, get_function_tool_name
from gravity._validation.json_data import to_json
from gravity._validation.suggestions import check_keywords
from gravity.aliases import Duration, Json
from gravity.context import Context
from gravity.errors import ConfigError
from gravity.history import Filter, check_filter
from gravity.tools import ApprovalCondition, Condition, Tool, ToolOptions, tool

_EXIT_TOOL_NAMES = {END: "finish", PARENT: "return_to_caller"}


class HandoffOptions(TypedDict, total=False):
    """How a declared handoff is offered and taken.

    Attributes:
        name: The tool's name. By default `transfer_to_billing_agent` for `Billing Agent`.
        description: What the model reads. By default, made from the target's description.
        payload: A pydantic model whose fields are the tool's arguments. Without one, there is an optional `reason`,
            unless the handoff has a filter and does not return.
        history: A filter that narrows what the target is shown.
        when: Whether the handoff is on offer, or a function of `ctx` that decides it before each model call.
        on_handoff: Takes `()`, `(ctx)` or `(ctx, payload)`, and runs only when this handoff is about to be taken.
            If it raises, the handoff is not taken and the model is told.
        returns: The sender waits, and the target's answer becomes the result of its call.
        parallel: The handoff returns, and runs at the same time as the other parallel ones of its reply.
        needs_approval: Whether the handoff waits for a person, or a function of `ctx` and the arguments.
        expires_in: How long the request for approval stays open.
    """

    name: str | None
    description: str | None
    payload: type[BaseModel] | None
    history: Filter | None
    when: Condition | None
    on_handoff: Callable[..., Any] | None
    returns: bool
    parallel: bool
    needs_approval: ApprovalCondition
    expires_in: Duration | None


_TOOL_KEYWORDS = ToolOptions.__optional_keys__
_KEYWORDS = HandoffOptions.__optional_keys__ | _TOOL_KEYWORDS


class Transfer(Tool):
    """A tool that exists to hand off. `declared` is its handoff, unless a function decides that."""

    transfers = True

    def __init__(self, source: Target | Handoff | Callable[..., Any], options: HandoffOptions) -> None:
        check_keywords(options, _KEYWORDS, "handoff()", ConfigError)
        self.payload_type = options.get("payload")
        self.on_handoff = options.get("on_handoff")
        self.history = options.get("history")
        self.is_parallel = options.get("parallel", False)
        self.returns = self.is_parallel or options.get("returns", False)
        self.declared: Handoff | None = None
        self._has_own_description = options.get("description") is not None
        self._callback_argument_count = _count_callback_arguments(self.on_handoff)
        check_filter(self.history)
        tool_options = cast(ToolOptions, {key: value for key, value in options.items() if key in _TOOL_KEYWORDS})
        name = options.get("name")
        execute: Callable[..., Any]
        if isinstance(source, str | Named | Exit | Handoff):
            declared = self.apply_defaults(source if isinstance(source, Handoff) else Handoff(source))
            check_returns(declared.target, self.returns)
            self.declared = declared
            self.instant = True
            tool_options.setdefault("idempotent", True)
            name = name or _EXIT_TOOL_NAMES.get(declared.target) or build_tool_name("transfer_to_", declared.target)
            description = _build_description(declared, declared.member)
            signature = ToolSignature(description, build_handoff_parameters(declared, self.payload_type))
            execute = self._build_handoff
        else:
            if not callable(source):
                raise ConfigError(f"A handoff needs an agent, a name, a Handoff or a function, not {source!r}.")
            if self.payload_type is not None:
                raise ConfigError("A function's own parameters are its tool's arguments. Leave out payload=.")
            name = get_function_tool_name(source) if name is None else name
            signature = read_signature(source, name, inject_bare_context=True)
            execute = source
        given = options.get("description")
        super().__init__(name, signature.description if given is None else given, signature, execute, **tool_options)

    def _build_handoff(self, /, **args: Any) -> Handoff:
        assert self.declared is not None
        if not args and self.payload_type is None:
            return self.declared
        fixed = self.declared.payload
        given = to_json(args, "The handoff's payload")
        return copy.replace(self.declared, payload=given | fixed if isinstance(fixed, dict) else given)

    def apply_defaults(self, handoff: Handoff) -> Handoff:
        """`handoff`, with this tool's `history` and `returns` where it has none of its own."""
        returns = handoff.returns or (self.returns and not isinstance(handoff.target, Exit))
        history = handoff.history or self.history
        if returns == handoff.returns and history is handoff.history:
            return handoff
        return copy.replace(handoff, history=history, returns=returns)

    def run_callback(self, ctx: Context, arguments: str, payload: Json) -> Any:
        """Run `on_handoff`. What it returns may be awaitable."""
        assert self.on_handoff is not None
        if self._callback_argument_count == 2 and self.payload_type is not None:
            payload = self.parameters.parse(arguments).validated
        return self.on_handoff(*[ctx, payload][: self._callback_argument_count])

    def without_callback(self) -> Transfer:
        """This tool, without its `on_handoff`."""
        changed = copy.copy(self)
        changed.on_handoff = None
        return changed

    def with_target_description(self, member: Named) -> Tool:
        """This tool, for a team in which the name of its target stands for `member`."""
        if self.declared is None or self.declared.member:
            return self
        if self._has_own_description or not member.description:
            return self
        return tool(self, description=_build_description(self.declared, member))


def _count_callback_arguments(callback: Callable[..., Any] | None) -> int:
    """How many of `(ctx, payload)` a callback takes. A default of its own, as in `lambda n=n:`, is left alone."""
    if callback is None:
        return 0
    counts = [count for count in (0, 1, 2) if callable(callback) and accepts_arguments(callback, count)]
    if not counts:
        raise ConfigError("on_handoff must be a function that takes (), (ctx) or (ctx, payload).")
    with contextlib.suppress(ValueError):  # a builtin without a signature
        for index, parameter in enumerate(get_signature(callback).parameters.values()):
            is_own = parameter.default is not parameter.empty and parameter.name not in ("ctx", "context", "payload")
            if is_own and index in counts:
                return index
    return counts[-1]


def _build_description(declared: Handoff, member: Named | None) -> str:
    if declared.target is END:
        return "Finish the conversation's current turn."
    if declared.target is PARENT:
        return "Give your result back to the agent that is waiting for it."
    purpose = (member and member.description) or ""
    if declared.returns:
        action = f"Give a task to {declared.target} and get its answer back."
    elif purpose and declared.target.isascii():
        return purpose  # the tool's name says the rest; with a sentence on transferring, a small model routed no better
    else:
        action = f"Transfer the conversation to {declared.target}."
    return f"{purpose} {action}" if purpose else action
