"""What format 1 did not store, and the reducer therefore works out for its events."""

import json

from gravity import events as e
from gravity._journal.calls import ToolCallState
from gravity._journal.state import SessionState


def derive_internal(state: SessionState, event: e.Event, seq: int) -> None:
    """Work out `internal` before `event` is applied."""
    branch = state.root
    if not branch.return_stack:
        return
    match event:
        case e.RunCompleted() if event.output is not None:
            state.internal_seqs.discard(branch.log.entries[-1].key[0])  # the payload of END
        case e.RunCompleted() | e.UserMessage() | e.AgentMessage(by=str()):
            pass
        case _ if isinstance(event, e.RunOpened) or branch.is_internal():
            state.internal_seqs.add(seq)


def find_retried_call(state: SessionState, call: ToolCallState) -> ToolCallState | None:
    """Format 1 did not store `retry_of`. A call repeated the latest unknown one whose JSON was the same."""

    def normalize_arguments(arguments: str) -> str:
        return json.dumps(json.loads(arguments), sort_keys=True)

    expected = normalize_arguments(call.arguments)
    for earlier, _ in reversed(state.unknown_calls.values()):
        spellings = filter(None, (earlier.arguments, earlier.edited_arguments))
        if earlier.tool == call.tool and expected in map(normalize_arguments, spellings):
            return earlier
    return None
