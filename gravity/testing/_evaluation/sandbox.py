"""A team in which only routing has effects: no listener, no `on_handoff`, no other tool, and a store of its own."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gravity._engine.registry import AgentConfig, AgentRegistry, ToolSet
from gravity._handoffs.transfer import Transfer
from gravity._handoffs.values import END, PARENT, Exit, Handoff, Named, Parallel
from gravity._signatures.annotations import list_return_types
from gravity._signatures.functions import ToolSignature
from gravity._validation.parameters import Arguments
from gravity.agent import Member, get_member
from gravity.context import Context
from gravity.driver import Driver
from gravity.emitter import Emitter
from gravity.errors import ToolError
from gravity.events import HandoffRecord
from gravity.middleware import CallTool, Middleware, ToolInvocation
from gravity.models.base import Model
from gravity.stores.memory import MemoryStore
from gravity.testing._evaluation.stored_turns import RecordedCall
from gravity.testing.models import FunctionModel
from gravity.tools import Tool, tool

PLACEHOLDER_RESULT = "Done."
_REMOTE_AGENT_MODEL = "a2a"
"""The name of a `RemoteAgent`'s model. Calling it would run the remote agent's own tools."""


class Sandbox(Driver):
    """Runs the members of `registry` for one case. `calls` answer the tools that do not run."""

    def __init__(self, registry: AgentRegistry, calls: Sequence[RecordedCall]) -> None:
        self.name = registry.entry
        self.events = Emitter()
        self.store = MemoryStore()
        configs = {name: _isolate_config(config, calls) for name, config in registry.configs.items()}
        self._registry = replace(registry, configs=configs, emitters=(), store=self.store)

    def _get_registry(self) -> AgentRegistry:
        return self._registry

    def _get_member(self, name: str) -> Member:
        return get_member(self._registry, name)


class StubTool(Tool):
    """Is offered as `original` is, and returns a recorded result or a placeholder."""

    def __init__(self, original: Tool, calls: list[RecordedCall]) -> None:
        signature = ToolSignature(original.description, original.parameters)
        super().__init__(original.name, original.description, signature, self._replay, when=original.when)
        self.transfers = original.transfers
        self.wants_context = True
        self._calls = calls
        self._unused_calls = calls.copy()

    def invoke(self, args: dict[str, Any], ctx: Context | None) -> Any:
        assert ctx is not None
        return self._replay(args, ctx)

    async def _replay(self, args: dict[str, Any], ctx: Context) -> object:
        # Only a call that was approved before the replayed turn has a plain dict, and no recorded call matches it.
        call = self._take_call(args.text) if isinstance(args, Arguments) else None
        if call is None:
            return PLACEHOLDER_RESULT
        outcome = call.outcome
        if outcome.status != "ok":
            raise ToolError(outcome.result)
        for update in call.updates:
            ctx.update(**update)
        if outcome.handoff:
            return _restore_handoff(outcome.handoff)
        return [outcome.result, *outcome.images] if outcome.images else outcome.result

    def _take_call(self, arguments: str) -> RecordedCall | None:
        """The next call with these arguments, else the next with any: a model words free text differently each time."""
        identity = self.parameters.get_identity(arguments)
        matches = [call for call in self._calls if self.parameters.get_identity(call.arguments) == identity]
        candidates = [call for call in matches if call in self._unused_calls] or matches[-1:] or self._unused_calls
        if not candidates:
            return None
        self._unused_calls = [call for call in self._unused_calls if call is not candidates[0]]
        return candidates[0]


class _StubBypass(Middleware):
    """Keeps the team's middleware from a stub's call, which it could cache, audit or execute elsewhere."""

    async def wrap_tool_call(self, ctx: Context, call: ToolInvocation, call_next: CallTool) -> Any:
        if isinstance(call.tool, StubTool):
            return await call.tool.invoke(call.args, ctx)
        return await call_next(call)


def _isolate_config(config: AgentConfig, calls: Sequence[RecordedCall]) -> AgentConfig:
    own_calls = [call for call in calls if call.outcome.agent == config.name]
    tools = {
        name: _isolate_tool(original, [call for call in own_calls if call.outcome.tool == name])
        for name, original in config.tools.by_name.items()
    }
    config = replace(config, emitters=(), tools=ToolSet(tools), middleware=config.middleware.wrap_in([_StubBypass()]))
    if isinstance(config.model, Model) and config.model.name == _REMOTE_AGENT_MODEL:
        placeholder = FunctionModel(lambda request: PLACEHOLDER_RESULT, name=_REMOTE_AGENT_MODEL)
        return replace(config, model=placeholder, output=None, answer_guards=())
    return config


def _isolate_tool(original: Tool, calls: list[RecordedCall]) -> Tool:
    if isinstance(original, Transfer) and original.declared:
        return tool(original.without_callback(), needs_approval=False)
    # A function that needs approval never runs without one. With no recorded outcome, the turn waits at it.
    if not _is_handoff_tool(original) or (original.needs_approval and calls):
        return StubTool(original, calls)
    return original.without_callback() if isinstance(original, Transfer) else original


def _is_handoff_tool(candidate: Tool) -> bool:
    if candidate.transfers:
        return True
    handoff_types = (Handoff, Parallel, Named, Exit)
    return any(
        isinstance(each, type) and issubclass(each, handoff_types) for each in list_return_types(candidate.execute)
    )


def _restore_handoff(record: HandoffRecord) -> Handoff | Parallel:
    if "branches" in record:
        handoffs = [_restore_single_handoff(branch) for branch in record["branches"]]
        return Parallel(handoffs, max_concurrency=record["max_concurrency"])
    return _restore_single_handoff(record)


def _restore_single_handoff(record: HandoffRecord) -> Handoff:
    target = {"END": END, "PARENT": PARENT}[record["exit"]] if "exit" in record else record["target"]
    handoff = Handoff(target, record.get("payload"), returns=record.get("returns", False), update=record.get("update"))
    if "view" in record:
        # The filter is not stored, and its result refers to the original turn. Showing nothing cannot leak.
        return copy.replace(handoff, history=lambda exchanges: [])
    return handoff
