"""The holder turns the commands in the mailbox into events."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from gravity import events as e
from gravity._engine.admission import (
    CreateRun,
    admit_input,
    drop_work_in_progress,
    get_input_text,
    store_refused_message,
)
from gravity._engine.agent_run import AgentRun
from gravity._engine.closing import close_crashed_run, close_open_calls, resolve_request
from gravity._engine.commands import CallOptions, Command, OnPending, SubmitCommand
from gravity._engine.guards import check_input
from gravity._engine.queue_order import Stop, find_stop, list_ready_messages
from gravity._engine.queued_commands import (
    QueuedAnswers,
    QueuedCancellation,
    QueuedCommand,
    QueuedMessage,
    QueuedPrompt,
    QueuedSignal,
)
from gravity._engine.signals import check_signal, find_wait, store_signal
from gravity._journal.state import is_expired
from gravity._validation.inputs import UserInput
from gravity.errors import ConfigError, GuardError, MessageConflictError
from gravity.limits import Limits, load_limits

logger = logging.getLogger("gravity")


@dataclass(slots=True)
class ControlCommand(Command):
    """Store a cancellation, a signal or a scheduled prompt."""

    queued: QueuedCommand


def admit_control(run: AgentRun, command: ControlCommand) -> None:
    """For a call that got the lease, and so needs no mailbox."""
    queued = command.queued
    if isinstance(queued, QueuedSignal) and queued.message_id in run.state.signal_ids:
        run.execution.mark_repeat()
        return
    if isinstance(queued, QueuedSignal):
        check_signal(run.execution.registry, run.state, queued)
    elif isinstance(queued, QueuedCancellation):
        run.execution.report_on(run.state.find_turn_at(queued.length))
    apply_control(run, queued)


def stop_turn(run: AgentRun, stop: Stop) -> None:
    """End the current turn as cancelled."""
    state = run.state
    if not run.is_open:
        close_crashed_run(run)
    if not stop.keeps_requests:
        close_open_calls(run, keep_requests=False)
        if human_request := state.open_requests.get(run.branch.human_request_id or ""):
            resolve_request(run, human_request, "cancelled", stop.by)
    drop_work_in_progress(run)
    is_owed = any(call.stage in ("approved", "started") for call in state.open_calls.values())
    run.add(e.RunCancelled, ends_turn=True, by=stop.by, submitted=is_owed, internal=False)


def apply_control(run: AgentRun, command: QueuedCommand) -> None:
    """Store a command that is no message. One that came too late changes nothing."""
    if not run.is_open and not isinstance(command, QueuedCancellation):
        close_crashed_run(run)
    match command:
        case QueuedCancellation():
            if stop := find_stop(run.state, {0: command}):
                stop_turn(run, stop)
        case QueuedAnswers():
            _store_answers(run, command)
        case QueuedSignal():
            store_signal(run, command)
        case QueuedPrompt():
            run.add(
                e.PromptScheduled,
                agent=run.branch.active_agent or command.entry,
                text=command.text,
                due_at=command.due_at,
                cancel_on_message=command.cancel_on_message,
            )


def _store_answers(run: AgentRun, command: QueuedAnswers) -> None:
    for answer in command.answers:
        request_state = run.state.open_requests.get(answer["request_id"])
        if request_state and not is_expired(request_state.request, command.time):
            resolve_request(run, request_state, answer["outcome"], answer["by"], answer["value"], command.id)
    if command.limits:
        run.add(e.TurnSubmitted, limits=command.limits)
    _assign_state(run, command.state)


def _assign_state(run: AgentRun, given: dict[str, Any] | None) -> None:
    try:
        run.change_state(run.build_initial_state(given) if given else {})
    except ConfigError:
        logger.exception("The state= of a queued command no longer fits session %r", run.state.session_id)


def apply_controls(run: AgentRun, may_stop: bool = True) -> None:
    """Handle, in order, the commands that pass queued messages: cancellations, answers, signals and prompts."""
    mailbox = run.execution.mailbox
    for position, command in list(mailbox.commands.items()):
        is_control = isinstance(command, QueuedAnswers | QueuedSignal | QueuedPrompt)
        is_control = is_control or (may_stop and isinstance(command, QueuedCancellation))
        if is_control and _may_apply(run, command):
            mailbox.consume(position)
            apply_control(run, command)
    if may_stop and (stop := find_stop(run.state, mailbox.commands)):
        stop_turn(run, stop)


def _may_apply(run: AgentRun, command: QueuedCommand) -> bool:
    """Once a call has begun its own turn, it does not take on the work of another turn."""
    execution = run.execution
    if not execution.has_begun:
        return True
    if isinstance(command, QueuedAnswers):
        requests = [run.state.open_requests.get(answer["request_id"]) for answer in command.answers]
    elif isinstance(command, QueuedSignal):
        requests = [find_wait(run.state, command.signal, command.time)]
    else:
        return True
    if not any(each and each.call and each.call.is_detached for each in requests):
        return True
    # Once the model has answered, this turn would end without a reply to the outcome.
    has_model_call_left = run.state.turn.status == "open" and not run.branch.answer
    return has_model_call_left and execution.options.deps is None


async def store_steering_messages(run: AgentRun) -> None:
    """Join the messages that steer to the running turn. The guards see each before it is stored."""
    mailbox = run.execution.mailbox
    for position, command in list(mailbox.commands.items()):
        if not (isinstance(command, QueuedMessage) and command.steers and command.messages is None):
            continue
        if command.has_caller and not await mailbox.take_from_caller(position):
            continue
        if command.message_id not in run.state.messages_by_id:
            await _store_steering_message(run, command)
        mailbox.consume(position)


async def _store_steering_message(run: AgentRun, command: QueuedMessage) -> None:
    submit = _build_submit_command(run, command, command.on_pending)
    message = UserInput(command.content, None)
    try:
        updates = await check_input(run, get_input_text(message))
    except Exception as error:
        if not isinstance(error, GuardError):
            logger.exception("A guard of %r raised on a steering message", run.name)
        store_refused_message(run, submit, message, error)
        return
    run.add(
        e.UserMessage,
        content=command.content,
        message_id=command.message_id,
        tag=command.tag,
        command_id=command.id,
        same_turn=True,
        internal=False,
    )
    run.update_state(*updates)
    _assign_state(run, command.state)


async def store_ready_messages(run: AgentRun, create_run: CreateRun, next_on_pending: OnPending = "raise") -> None:
    """Store the submitted messages at the head of the queue. Together they get one reply."""
    mailbox = run.execution.mailbox
    for position, command, on_pending in list_ready_messages(run.state, mailbox.commands, next_on_pending):
        submit = _build_submit_command(run, command, on_pending)
        try:
            await admit_input(run.execution, submit, create_run)
        except GuardError:
            pass  # the refusal is stored
        except MessageConflictError:
            logger.exception("A queued message of session %r was dropped", run.state.session_id)
        except ConfigError as error:
            logger.exception("A queued message of session %r was refused", run.state.session_id)
            store_refused_message(run, submit, UserInput(command.content, command.messages), error)
        mailbox.consume(position)


def _build_submit_command(run: AgentRun, command: QueuedMessage, on_pending: OnPending) -> SubmitCommand:
    options = CallOptions(
        state=command.state,
        limits=load_limits(command.limits, Limits()) if command.limits else None,
        message_id=command.message_id,
        tag=command.tag,
        on_pending=on_pending,
    )
    message = UserInput(command.content, command.messages)
    return SubmitCommand(run.execution.mailbox.session, options, message, None, command_id=command.id)


def fire_due_prompt(run: AgentRun) -> bool:
    """Fire the earliest scheduled prompt that is due. Returns whether there was one."""
    state = run.state
    seq = min(state.scheduled_prompts, key=lambda seq: state.scheduled_prompts[seq].due_at, default=None)
    if seq is None or state.scheduled_prompts[seq].due_at > time.time():
        return False
    agent = run.branch.active_agent
    if not run.branch.human_request_id:
        config = run.execution.registry.configs.get(run.branch.get_user_facing_agent())
        agent = config.name if config and not config.is_human else run.execution.registry.entry
        drop_work_in_progress(run, next_agent=agent)
    run.add(e.PromptFired, agent=agent, prompt_seq=seq, text=state.scheduled_prompts[seq].text)
    return True
