"""The reducer: how each stored event changes a `SessionState`. It runs no user code, and reads no clock.

Listeners get the same event object afterwards, so a handler copies whatever mutable data it keeps.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gravity import events as e
from gravity._journal.codec import build_damage_error, decode_event
from gravity._journal.reducer import branches, calls, format_1, handoffs, messages, rewinds, runs, signals
from gravity._journal.state import BranchState, SessionState
from gravity.errors import ConfigError

type _Handler = Callable[[SessionState, BranchState, Any], None]


def _ignore_event(state: SessionState, branch: BranchState, event: e.Event) -> None:
    pass


_HANDLERS: Mapping[type[e.Event], _Handler] = {
    e.RunStarted: runs.apply_run_opened,
    e.RunResumed: runs.apply_run_opened,
    e.RunSuspended: runs.apply_run_suspended,
    e.RunCompleted: runs.apply_run_completed,
    e.RunFailed: runs.apply_run_failed,
    e.RunCancelled: runs.apply_run_cancelled,
    e.TurnSubmitted: runs.apply_turn_submitted,
    e.UserMessage: messages.apply_user_message,
    e.AgentMessage: messages.apply_agent_message,
    e.InputRefused: messages.apply_input_refused,
    e.ModelFinished: messages.apply_model_finished,
    e.ToolStarted: calls.apply_tool_started,
    e.ToolFinished: calls.apply_tool_finished,
    e.StateChanged: calls.apply_state_changed,
    e.RequestOpened: calls.apply_request_opened,
    e.RequestJoined: calls.apply_request_joined,
    e.RequestResolved: calls.apply_request_resolved,
    e.CallbackStarted: handoffs.apply_callback_started,
    e.HandoffStarted: handoffs.apply_handoff_started,
    e.HandoffCompleted: handoffs.apply_handoff_completed,
    e.HandoffRejected: handoffs.apply_handoff_rejected,
    e.ParallelStarted: branches.apply_parallel_started,
    e.ParallelJoined: branches.apply_parallel_joined,
    e.SignalReceived: signals.apply_signal_received,
    e.SignalConsumed: signals.apply_signal_consumed,
    e.PromptScheduled: signals.apply_prompt_scheduled,
    e.PromptFired: signals.apply_prompt_fired,
    e.Rewound: rewinds.apply_rewound,
    e.Forked: rewinds.apply_forked,
    e.Custom: _ignore_event,
}


def apply_event(state: SessionState, event: e.Event, record: str) -> None:
    """Advance `state` by the next event of its journal, whose stored form is `record`."""
    _count_record(state, record)
    if state.length == 1:
        state.origin = (event.time, event.run_id)
    branch = state.branches[event.branch] if event.branch else state.root
    _HANDLERS[type(event)](state, branch, event)


def begin_replay(session_id: str, records: list[str]) -> SessionState:
    """An empty state, on which the whole journal `records` is to be replayed."""
    state = SessionState(session_id)
    try:
        state.withdrawn_ranges = rewinds.find_withdrawn_ranges(records)
    except (LookupError, TypeError, ValueError) as error:
        raise build_damage_error(session_id, len(records)) from error
    return state


def _skip_if_withdrawn(state: SessionState, event: e.AnyEvent, record: str) -> bool:
    withdrawn = state.withdrawn_ranges[-1]
    seq = state.length + 1
    if seq == withdrawn.stop:
        state.withdrawn_ranges.pop()
    if seq not in withdrawn:
        return False
    _count_record(state, record)
    rewinds.apply_withdrawn_event(state, event)
    return True


def _count_record(state: SessionState, record: str) -> None:
    state.length += 1
    state.size += len(record)
    state.last_record = record


def replay_records(state: SessionState, records: Iterable[str]) -> None:
    """Advance `state` by the stored events that follow it. Raises `StoreError` for one that does not fit."""
    for seq, record in enumerate(records, state.length + 1):
        event = decode_event(record, state.session_id, seq)
        try:
            if state.withdrawn_ranges and _skip_if_withdrawn(state, event, record):
                continue
            if event.v == 1:
                format_1.derive_internal(state, event, seq)
            apply_event(state, event, record)
        except (
            ArithmeticError,
            AssertionError,
            AttributeError,
            ConfigError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise build_damage_error(state.session_id, seq) from error
