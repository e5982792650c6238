"""Calls that repeat an earlier one. Two calls are identical if their tools' names and validated arguments are."""

from collections.abc import Iterable

from gravity._engine.agent_run import AgentRun
from gravity._handoffs.transfer import Transfer
from gravity._journal import prompts
from gravity._journal.calls import ToolCallState
from gravity._journal.state import SessionState
from gravity.tools import Tool

MAX_IDENTICAL_CALLS = 5
"""Replies in a row that may make one call and get one result."""


def is_repeatable(tool: Tool) -> bool:
    """Whether a model may repeat a call freely. A declared handoff is idempotent, but its `on_handoff` is not."""
    return tool.idempotent and not (isinstance(tool, Transfer) and tool.on_handoff)


def list_identities(tool: Tool, call: ToolCallState) -> set[str]:
    """The identity of `call` as the model made it, and as a person edited it. Empty for a call of another tool."""
    if call.tool != tool.name:
        return set()
    return set(map(tool.parameters.get_identity, filter(None, (call.arguments, call.edited_arguments))))


def is_repeat_blocked(state: SessionState, call: ToolCallState) -> bool:
    """Whether an attempt with the key of `call` ended unknown since the user's latest message."""
    unknown = state.unknown_calls.get(call.idempotency_key)
    return unknown is not None and unknown.blocked_seq > (state.input_seq or 0)


type _CallIndex = dict[str, list[ToolCallState]]


def _index_calls(tool: Tool, calls: Iterable[ToolCallState]) -> _CallIndex:
    index: _CallIndex = {}
    for call in calls:
        for identity in list_identities(tool, call):
            index.setdefault(identity, []).append(call)
    return index


class RepeatFinder:
    """Compares the calls of one reply with earlier ones. Each earlier call is validated once."""

    def __init__(self, run: AgentRun) -> None:
        self._run = run
        self._unknown_by_tool: dict[str, _CallIndex] = {}
        self._replies_by_tool: dict[str, list[_CallIndex]] = {}

    def take_unknown_attempt(self, tool: Tool, arguments: str) -> ToolCallState | None:
        """The call with an unknown outcome that this one repeats. The retries in one reply take one each, in order."""
        state = self._run.state
        if tool.name not in self._unknown_by_tool:
            calls = sorted(self._list_unknown_calls(), key=lambda call: call.id)
            self._unknown_by_tool[tool.name] = _index_calls(tool, calls)
        index = self._unknown_by_tool[tool.name]
        attempts = index.get(tool.parameters.get_identity(arguments)) if index else None
        if not attempts:
            return None
        own_branch_id = self._run.branch.id
        attempts.sort(key=lambda call: call.branch_id != own_branch_id)  # a branch retries its own attempt first
        if len(attempts) == 1 and is_repeat_blocked(state, attempts[0]):
            return attempts[0]  # it blocks every further repeat too
        return attempts.pop(0)

    def _list_unknown_calls(self) -> list[ToolCallState]:
        """Those that this branch can repeat: not a sibling's, nor one whose key a sibling is using for a retry."""
        state = self._run.state
        lineage = self._run.branch.lineage
        calls = [unknown.call for unknown in state.unknown_calls.values() if unknown.call.branch_id in lineage]
        if not (calls and state.branches):
            return calls
        taken_keys = {call.idempotency_key for call in state.open_calls.values() if call.branch_id not in lineage}
        return [call for call in calls if call.idempotency_key not in taken_keys or is_repeat_blocked(state, call)]

    def is_stuck(self, tool: Tool, arguments: str) -> bool:
        """Whether each of the run's last `MAX_IDENTICAL_CALLS` replies made this call and got the same result."""
        replies = self._run.replies[-MAX_IDENTICAL_CALLS:]
        if len(replies) < MAX_IDENTICAL_CALLS or is_repeatable(tool):
            return False
        if tool.name not in self._replies_by_tool:
            self._replies_by_tool[tool.name] = [_index_calls(tool, reply) for reply in reversed(replies)]
        identity = tool.parameters.get_identity(arguments)
        results = set()
        for index in self._replies_by_tool[tool.name]:
            if identity not in index:
                return False
            if index[identity][0].error == prompts.REPEATED_CALL:
                return True
            results.add(index[identity][0].result)
        return len(results) == 1
