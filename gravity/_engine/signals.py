"""Signals from other systems, and the waits that they answer."""

import time
from collections.abc import Sequence

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.answers import validate_answer
from gravity._engine.closing import resolve_request
from gravity._engine.queued_commands import QueuedSignal
from gravity._engine.registry import AgentRegistry
from gravity._journal.state import RequestState, SessionState, is_expired
from gravity.errors import ConfigError, InvalidAnswerError, LimitError, ToolError

MAX_EARLY_SIGNALS = 100
"""The signals that a session keeps while nothing waits for them."""


def find_wait(state: SessionState, signal: str, arrival_time: float) -> RequestState | None:
    """The oldest open wait for `signal` that had not expired at `arrival_time`."""
    for request_state in state.open_requests.values():
        if request_state.request.signal == signal and not is_expired(request_state.request, arrival_time):
            return request_state
    return None


def check_signal(
    registry: AgentRegistry, state: SessionState, command: QueuedSignal, queued_signals: Sequence[QueuedSignal] = ()
) -> None:
    """Refuse a signal that does not fit its wait, or that is one early signal too many with `queued_signals`."""
    wait = find_wait(state, command.signal, command.time)
    queued_early_count = sum(not find_wait(state, each.signal, each.time) for each in queued_signals)
    if wait is None and len(state.early_signals) + queued_early_count >= MAX_EARLY_SIGNALS:
        raise LimitError(
            f"Session {state.session_id!r} already keeps {MAX_EARLY_SIGNALS} signals that nothing waits for, so signal "
            f"{command.signal!r:.100} was not stored. Check its name against the Wait(...) that the tool returns."
        )
    if wait is None:
        return
    try:
        validate_answer(registry, wait, command.data)
    except ToolError as error:
        raise InvalidAnswerError(
            f"The data of signal {command.signal!r:.100} does not fit its wait, which is still open. {error}"
        ) from None


def store_signal(run: AgentRun, command: QueuedSignal) -> None:
    if command.message_id in run.state.signal_ids:
        return
    agent = run.branch.active_agent or command.entry
    run.add(e.SignalReceived, agent=agent, signal=command.signal, data=command.data, message_id=command.message_id)
    if len(run.state.early_signals) > MAX_EARLY_SIGNALS and not find_wait(run.state, command.signal, command.time):
        run.add(e.SignalConsumed, agent=agent, signal_seq=run.state.length, error="Too many signals came early.")
    match_signals(run, command.signal, command.time)


def match_signals(run: AgentRun, signal: str, arrival_time: float | None = None) -> None:
    """Answer the open waits for `signal` with the signals that the session keeps, each in order."""
    for seq, received in list(run.state.early_signals.items()):
        wait = find_wait(run.state, signal, arrival_time or time.time())
        if wait is None:
            return
        if received.signal != signal:
            continue
        try:
            value = validate_answer(run.execution.registry, wait, received.data)
        except (ToolError, ConfigError) as error:
            run.add(e.SignalConsumed, signal_seq=seq, error=str(error))
        else:
            run.add(e.SignalConsumed, signal_seq=seq, request_id=wait.request.id)
            resolve_request(run, wait, "answered", value=value)
