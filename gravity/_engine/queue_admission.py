"""Admission of a command to a session whose mailbox may hold others that came first."""

import time

from gravity._engine.admission import CreateRun, takes_pending_handoff
from gravity._engine.agent_run import AgentRun
from gravity._engine.commands import InputCommand, RunCommand, SubmitCommand
from gravity._engine.intake import fire_due_prompt, store_ready_messages
from gravity._engine.queue_order import (
    get_caller_deadline,
    has_caller,
    has_turn_in_progress,
    list_queue,
    list_ready_messages,
)
from gravity._journal.scheduler import get_status, has_work


class QueueingRequiredError(Exception):
    """Other input came first, so the command must enter the mailbox."""


class NotFirstError(Exception):
    """It is another caller's turn: that of ticket `position`, or of the loop that was returned a handoff.

    That caller is taken for dead at the time `deadline`.
    """

    def __init__(self, position: int | None, deadline: float) -> None:
        self.position = position
        self.deadline = deadline


class EarlierWorkError(Exception):
    """Submitted work came first, and must run as a turn of its own, with the team's options."""


def drop_dead_tickets(run: AgentRun, own_position: int | None = None) -> None:
    """Remove the ticket at the head of the queue if its caller has not come. One that lives only loses its position."""
    mailbox = run.execution.mailbox
    for position in list_queue(mailbox.commands):
        command = mailbox.commands[position]
        if position == own_position or not has_caller(command) or time.time() < get_caller_deadline(run.state, command):
            return
        mailbox.consume(position)


async def wait_in_queue(run: AgentRun, command: InputCommand, create_run: CreateRun) -> None:
    """Return if the message of `command` is next. Otherwise raise an error that tells the caller what to do."""
    execution = run.execution
    mailbox = execution.mailbox
    ticket = command.ticket if isinstance(command, RunCommand) else None
    is_repeat = command.options.message_id in run.state.messages_by_id
    if not (is_repeat or takes_pending_handoff(execution)):
        drop_dead_tickets(run, ticket)
        if ticket is None and (list_queue(mailbox.commands) or _would_lend_deps(run, command)):
            raise QueueingRequiredError
        if ticket is not None:
            assert isinstance(command, RunCommand)
            await _clear_queue_ahead(run, command, ticket, create_run)
    if ticket is not None:
        mailbox.consume(ticket)


def _would_lend_deps(run: AgentRun, command: InputCommand) -> bool:
    """Whether the call would answer a submitted message together with its own, under its own `deps`."""
    if isinstance(command, SubmitCommand) or command.options.deps is None or not run.execution.registry.is_team:
        return False
    return (
        command.session.store.has_mailbox and bool(run.state.unanswered_messages) and get_status(run.state) == "ready"
    )


async def _clear_queue_ahead(run: AgentRun, command: RunCommand, ticket: int, create_run: CreateRun) -> None:
    state = run.state
    commands = run.execution.mailbox.commands
    queue = list_queue(commands)
    ahead = queue[: queue.index(ticket)] if ticket in queue else []
    status = get_status(state)
    has_earlier_work = status in ("ready", "running") or bool(ahead and list_ready_messages(state, commands))
    callers_ahead = [position for position in ahead if has_caller(commands[position])]
    if callers_ahead:
        raise NotFirstError(callers_ahead[-1], get_caller_deadline(state, commands[callers_ahead[0]]))
    if status == "handoff" and has_turn_in_progress(state, time.time()):
        raise NotFirstError(None, get_caller_deadline(state))
    if has_earlier_work and run.execution.registry.is_team and not command.joins_earlier_work:
        raise EarlierWorkError
    await store_ready_messages(run, create_run, command.options.on_pending)


async def store_next_input(run: AgentRun, create_run: CreateRun) -> None:
    """For a worker or `resume`: store the queued messages that are next, or else fire a scheduled prompt."""
    mailbox = run.execution.mailbox
    state = run.state
    if mailbox.commands:
        drop_dead_tickets(run)
        if not has_turn_in_progress(state, time.time()):
            await store_ready_messages(run, create_run)
    is_busy = has_work(state) and get_status(state) in ("ready", "running")
    if state.scheduled_prompts and not is_busy and not has_turn_in_progress(state, time.time()):
        while fire_due_prompt(run) and not has_work(state):
            pass
