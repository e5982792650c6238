"""Admission of the input that a call brings: a message, answers and state. All checks come before the first event."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.answers import CheckedAnswer, check_answers, queue_answers
from gravity._engine.closing import close_crashed_run, close_open_calls, resolve_request
from gravity._engine.commands import InputCommand, RunCommand, SubmitCommand
from gravity._engine.execution import Execution
from gravity._engine.guards import check_input
from gravity._engine.handoff_step import complete_handoff
from gravity._engine.registry import AgentConfig
from gravity._journal import prompts
from gravity._journal.repeats import drop_known_messages, fingerprint_input
from gravity._journal.scheduler import get_status, has_work
from gravity._journal.state import BranchState, RequestState, SessionState, TurnState
from gravity._validation.content import get_text
from gravity._validation.inputs import UserInput
from gravity.aliases import Json
from gravity.errors import (
    ConfigError,
    GuardError,
    MessageConflictError,
    RemoteAgentError,
    SessionBusyError,
    SessionWaitingError,
)
from gravity.limits import dump_limits

type CreateRun = Callable[[AgentConfig, BranchState], AgentRun]

type MessageRole = Literal["absent", "repeat", "note", "same_turn", "new_turn"]
"""What a message is to the session. A `note` is text for the agent that a handoff waits for."""

_OWED_PHASES = ("submitted", "abandoned", "running")
"""A caller that takes such work over does not release the workers from it."""


@dataclass(slots=True)
class _Admission:
    """The checked input of a command.

    Attributes:
        message: The message without what the session holds already.
        displaced: The requests that stay open or are cancelled, as `on_pending` says.
        answer_id: The mailbox command with which the answers won against any that need no lease.
    """

    role: MessageRole
    message: UserInput | None
    answers: list[CheckedAnswer]
    overdue: list[RequestState]
    displaced: list[RequestState]
    answer_id: str | None = None


async def admit_input(execution: Execution, command: InputCommand, create_run: CreateRun) -> bool:
    """Store what `command` brings. Returns whether the loop runs."""
    state = execution.state
    registry = execution.registry
    if isinstance(command, RunCommand) and command.expected_origin not in (None, state.origin):
        raise ConfigError(
            f"{registry.entry!r} was handed session {state.session_id!r}, but that handoff is in another store, so it "
            "would lose the conversation. Let the agents share one store, or pass result.session instead of the id."
        )
    role, message = _classify_message(execution, command)
    if role == "repeat" and not command.answers and _report_repeat(execution, command):
        return False
    admission = _check_input(execution, command, role, message)
    agent = _choose_agent(execution, admission)
    has_input = role in ("same_turn", "new_turn") or bool(admission.answers or admission.overdue)
    needs_run = has_input or has_work(state)
    branch = execution.get_current_branch() if role == "note" else state.root
    # A single agent runs the branches one at a time, and there the loop opens each run.
    is_left_to_loop = bool(branch.groups) and not registry.is_team and role != "new_turn"
    works = needs_run and isinstance(command, RunCommand)
    opens_run = works and registry.can_run(agent) and not is_left_to_loop
    run = create_run(registry.get_config(agent) if opens_run else registry.get_config_or_entry(agent), branch)
    given_state = None if role == "repeat" else command.options.state
    changes = run.build_initial_state(given_state) if needs_run or given_state else {}
    if opens_run:
        await run.load_deps(_iter_continued_turns(state, admission))
    guard_updates = None
    if role == "new_turn" and run.config.guards and _displaces_work(run.state, command, admission, opens_run):
        guard_updates = await _check_guards_first(run, command, admission, changes, opens_run)
    if admission.answers and command.session.store.has_mailbox:
        position, queued = await queue_answers(registry, command, admission.answers)
        admission.answer_id = queued.id
        execution.mailbox.consume(position)
    _store_input(run, command, admission, opens_run)
    run.change_state(changes)
    if isinstance(command, SubmitCommand) and role != "new_turn":
        _submit_open_turn(run, command)
    if (
        guard_updates is not None
        and opens_run
        and len(state.unanswered_messages) == 1
        and message
        and not message.messages
    ):
        run.update_state(*guard_updates)
        run.mark_guards_passed()
    return opens_run or (works and is_left_to_loop)


def _report_repeat(execution: Execution, command: InputCommand) -> bool:
    """A repeated message gets the result of its own turn. Returns whether the call has nothing else to do."""
    turn = execution.state.find_turn(command.options.message_id)
    if isinstance(command, SubmitCommand) and command.command_id:
        return True  # it comes from the mailbox, and nobody waits for it
    execution.mark_repeat()
    is_earlier = turn is not execution.state.turn
    if is_earlier or turn.status in ("completed", "failed", "cancelled"):
        execution.report_on(turn)
    return is_earlier


def takes_pending_handoff(execution: Execution) -> bool:
    """Whether this is a single agent, called for the handoff that waits for it."""
    branch = execution.get_current_branch()
    registry = execution.registry
    return branch.pending_handoff is not None and not registry.is_team and branch.active_agent == registry.entry


def _classify_message(execution: Execution, command: InputCommand) -> tuple[MessageRole, UserInput | None]:
    state = execution.state
    message = command.message
    takes_handoff = takes_pending_handoff(execution)
    if message and takes_handoff and type(message.content) is str:
        return "note", message
    message_id = command.options.message_id
    if message_id is not None and message_id in state.messages_by_id:
        check_same_message(state.session_id, message_id, message, state.messages_by_id[message_id].fingerprints)
        return "repeat", None
    if message is None:
        return "absent", None
    if message.messages and state.length:
        message = UserInput(None, drop_known_messages(state.root.log.entries, state.refused_texts, message.messages))
        if not message.messages:
            return "repeat", None
    joins_turn = (takes_handoff and not state.branches) or state.root.human_request_id
    return "same_turn" if joins_turn else "new_turn", message


def check_same_message(session_id: str, message_id: str, message: UserInput | None, fingerprints: list[str]) -> None:
    if message and fingerprint_input(*message) not in fingerprints:
        raise MessageConflictError(
            f"Session {session_id!r} already holds another message with message_id {message_id!r:.100}. "
            "Nothing was stored. Give each message an id of its own."
        )


def _check_input(
    execution: Execution, command: InputCommand, role: MessageRole, message: UserInput | None
) -> _Admission:
    state = execution.state
    overdue = state.list_overdue(time.time()) if state.open_requests else []
    answers = check_answers(execution.registry, state, command.answers) if command.answers else []
    admission = _Admission(role, message, answers, overdue, [])
    if role != "new_turn":
        return admission
    if isinstance(command, SubmitCommand) and command.queue and _has_unfinished_turn(state):
        raise SessionBusyError(
            f"Session {state.session_id!r} has an earlier turn that no worker has finished. Nothing was stored. "
            "Check that a worker runs, and try again."
        )
    if state.open_requests:
        closing_ids = {each.request.id for each in (*overdue, *(answer.request_state for answer in answers))}
        admission.displaced = [
            each
            for each in state.open_requests.values()
            if each.request.id not in closing_ids and each.request.kind != "signal"
        ]
    if admission.displaced and command.options.on_pending == "raise":
        ids = ", ".join(each.request.id for each in admission.displaced[:5])
        raise SessionWaitingError(
            f"Session {state.session_id!r} waits for {len(admission.displaced)} request(s) ({ids}), so the message was "
            'not stored. Answer them first, or pass on_pending="cancel" or "keep".'
        )
    return admission


def _has_unfinished_turn(state: SessionState) -> bool:
    status = get_status(state)
    return status in ("ready", "running") or (status == "stopped" and state.root.phase == "cancelled")


def _choose_agent(execution: Execution, admission: _Admission) -> str:
    """The member that works first."""
    registry = execution.registry
    branch = execution.state.root
    if admission.role == "new_turn":
        holder = registry.configs.get(branch.get_user_facing_agent()) if registry.is_team else None
        if holder and _has_remote_agent_failed(execution.state):
            holder = registry.configs.get(branch.sender or registry.entry)
        if holder and holder.is_human and branch.pending_handoff:
            return holder.name  # a hand-written loop left the handoff to the person pending
        if holder and registry.is_sticky and not holder.is_human:
            return holder.home or holder.name
        return registry.entry
    for answer in admission.answers:
        call = answer.request_state.call
        if answer.runs_call and call and call.is_detached and not branch.pending_handoff:
            return call.agent
    return execution.get_next_step(execution.get_current_branch()).agent or registry.entry


def _has_remote_agent_failed(state: SessionState) -> bool:
    """Whether the user talks to a remote agent that failed. It cannot hand the conversation back itself."""
    branch = state.root
    is_delegated = bool(branch.return_stack or branch.groups)
    is_remote_error = branch.last_failure is not None and branch.last_failure.type == RemoteAgentError.__name__
    return is_remote_error and state.turn.status == "open" and not is_delegated


def _iter_continued_turns(state: SessionState, admission: _Admission) -> Iterator[TurnState]:
    """The earlier turns whose work the run would do."""
    if admission.role != "new_turn" and state.turn.status == "open":
        yield state.turn
    answered = [answer.request_state.call for answer in admission.answers]
    for call in state.open_calls.values():
        if call.stage == "approved" or call in answered:
            yield state.get_turn_of(call)


def _displaces_work(state: SessionState, command: InputCommand, admission: _Admission, opens_run: bool) -> bool:
    """Whether storing the message would cancel or replace other work, which a refused message must not do."""
    if admission.answers:
        return False
    if not opens_run:
        return bool(admission.displaced) and command.options.on_pending == "cancel"
    return bool(state.open_calls) or has_work(state)


async def _check_guards_first(
    run: AgentRun, command: InputCommand, admission: _Admission, changes: dict[str, Json], has_deps: bool
) -> list[dict[str, Json]]:
    """Run the guards before the message is stored. A refused message is stored apart from any turn."""
    assert admission.message is not None
    if not has_deps:
        await run.load_deps()
    try:
        return await check_input(run, get_input_text(admission.message), changes)
    except GuardError as error:
        store_refused_message(run, command, admission.message, error)
        raise


def store_refused_message(run: AgentRun, command: InputCommand, message: UserInput, error: Exception) -> None:
    """Store a message apart from any turn, so that its sender learns that it failed."""
    if not run.is_open:
        close_crashed_run(run)
    event = _add_user_message(run, command, message, agent=run.name, refused=True)
    run.add(e.InputRefused, agent=run.name, message=event.seq or 0, error=type(error).__name__)


def get_input_text(message: UserInput) -> str:
    if message.messages is None:
        return get_text(message.content)
    return next((get_text(each["content"]) for each in reversed(message.messages) if each["role"] == "user"), "")


def _store_input(run: AgentRun, command: InputCommand, admission: _Admission, opens_run: bool) -> None:
    execution = run.execution
    options = command.options
    begins_turn = admission.role == "new_turn"
    if opens_run and run.branch.phase in _OWED_PHASES and has_work(run.state):
        execution.mark_owed()
    close_crashed_run(run)
    if opens_run:
        run.open(for_message=begins_turn)
    for request_state in admission.overdue:
        resolve_request(run, request_state, "expired")
    for answer in admission.answers:
        resolve_request(run, *answer, admission.answer_id)
    if options.on_pending == "cancel":
        for request_state in admission.displaced:
            resolve_request(run, request_state, "cancelled")
    message = admission.message
    if opens_run and run.branch.pending_handoff and takes_pending_handoff(execution):
        has_note = message and admission.role == "note" and message.content.strip()
        complete_handoff(run, message.content if message and has_note else None)
    if message and begins_turn:
        drop_work_in_progress(run, next_agent=run.name)
        limits = execution.registry.merge_limits(options.limits)
        _add_user_message(run, command, message, agent=run.name, limits=dump_limits(limits) if limits else None)
        if isinstance(command, RunCommand):
            execution.set_own_message(run.state.length)
    elif message and admission.role == "same_turn":
        _add_user_message(run, command, message, agent=run.branch.active_agent, same_turn=True)


def _submit_open_turn(run: AgentRun, command: SubmitCommand) -> None:
    """Make a turn that stopped due for a worker at once, and give it the call's limits."""
    limits = command.options.limits
    is_due = run.branch.phase == "submitted" and run.branch.retry is None
    if (has_work(run.state) and not is_due) or (limits and run.state.length):
        run.add(e.TurnSubmitted, limits=dump_limits(limits) if limits else None)


def _add_user_message(run: AgentRun, command: InputCommand, message: UserInput, **fields: Any) -> e.UserMessage:
    message_id = command.options.message_id
    digest = None
    if message_id is not None and command.message and message is not command.message:
        digest = fingerprint_input(*command.message)
    if isinstance(command, SubmitCommand):
        fields["command_id"] = command.command_id
    content, messages = message
    return run.add(
        e.UserMessage,
        content=content,
        messages=messages,
        message_id=message_id,
        digest=digest,
        tag=command.options.tag,
        internal=False,
        **fields,
    )


def drop_work_in_progress(run: AgentRun, next_agent: str | None = None) -> None:
    """Close what the current turn has begun, as a new turn for `next_agent` replaces it. Requests stay open."""
    branch = run.branch
    handoff = branch.pending_handoff
    if handoff and branch.active_agent == next_agent:
        complete_handoff(run)
    elif handoff and not handoff.returns:
        run.add(e.HandoffRejected, agent=handoff.source, target=branch.active_agent, reason=prompts.MOVED_ON)
    if run.state.open_calls or branch.calls_with_updates or branch.groups:
        close_open_calls(run, keep_requests=True)
    if run.state.filtered_message_seq:
        run.add(e.InputRefused, message=run.state.filtered_message_seq, error="ContentFilterError")
