"""How a command reaches its session: under the lease if that is free, and otherwise through the mailbox."""

import math
import time
from dataclasses import replace

from gravity._engine.access import SessionAccess, return_lease
from gravity._engine.answers import check_answers, check_won, queue_answers
from gravity._engine.command_redaction import redact_command
from gravity._engine.commands import (
    DEFAULT_OPTIONS,
    Command,
    InputCommand,
    RunCommand,
    SubmitCommand,
    TransferCommand,
)
from gravity._engine.intake import ControlCommand
from gravity._engine.lifecycle import execute_command
from gravity._engine.operator_commands import check_transfer_target
from gravity._engine.queue_admission import QueueingRequiredError
from gravity._engine.queue_order import cancels_current_turn
from gravity._engine.queued_commands import (
    QueuedAnswers,
    QueuedCancellation,
    QueuedCommand,
    QueuedSignal,
    Ticket,
    add_command,
)
from gravity._engine.queueing import run_message, submit_message
from gravity._engine.registry import AgentRegistry
from gravity._engine.report import TurnReport, build_queued_report, build_report
from gravity._engine.signals import check_signal
from gravity._engine.stream import EventBuffer
from gravity._journal.state import SessionState, TurnState
from gravity.errors import AlreadyResolvedError
from gravity.stores._lease import SessionLease


async def send_command(registry: AgentRegistry, command: Command, stream: EventBuffer | None = None) -> TurnReport:
    if registry.redactor:
        command = redact_command(registry.redactor, command)
    session = command.session
    requested_at = time.monotonic()
    lease = await SessionLease.try_acquire(session.store, session.id)
    if lease and lease.has_commands and _is_plain_submit(command):
        await return_lease(session.store, lease)  # the message goes behind the commands, without reading them
    elif lease:
        try:
            return await execute_command(registry, command, lease, requested_at, stream)
        except QueueingRequiredError:
            pass
    access = SessionAccess(registry, command, stream)
    if not session.store.has_mailbox:
        return await access.execute(command)
    return await _send_through_mailbox(access, command)


def _is_plain_submit(command: Command) -> bool:
    if not isinstance(command, SubmitCommand):
        return False
    return bool(command.message) and not (command.answers or command.queue or command.alias)


async def _send_through_mailbox(access: SessionAccess, command: Command) -> TurnReport:
    match command:
        case ControlCommand(queued=QueuedCancellation() as cancellation):
            return await _cancel(access, cancellation)
        case ControlCommand():
            return await _send_control(access, command.queued)
        case SubmitCommand() if await _needs_lease(access, command):
            return await access.execute(replace(command, passes_queue=True))
        case SubmitCommand() if command.message:
            return await submit_message(access, command)
        case SubmitCommand():
            await _queue_answers(access, command)
            return await access.read_state(build_queued_report)
        case _ if access.is_inside_holder():
            pass  # taking the lease raises, and says why
        case RunCommand() if command.message:
            return await run_message(access, command)
        case RunCommand() if command.answers:
            return await _run_answers(access, command)
        case TransferCommand():
            await access.read_state(lambda state: check_transfer_target(access.registry, state, command))
            ticket = Ticket(entry=access.registry.entry, interrupts=True, operator=command.by)
            return await access.hold_ticket(ticket, lambda position: access.execute(replace(command, ticket=position)))
    return await access.execute(command)


async def _needs_lease(access: SessionAccess, command: SubmitCommand) -> bool:
    """`queue` and a new alias depend on the session's state, and so does input that is not one message or answers."""
    if command.queue or bool(command.message) == bool(command.answers):
        return True
    return command.alias is not None and await access.store.locate(command.alias) is None


async def _queue_answers(access: SessionAccess, command: InputCommand) -> QueuedAnswers:
    answers = command.answers or {}
    checked = await access.read_state(lambda state: check_answers(access.registry, state, answers))
    try:
        position, queued = await queue_answers(access.registry, command, checked)
    except AlreadyResolvedError:
        # The answer in the mailbox may itself have lost to one in the journal, which then names the winner.
        await access.read_state(lambda state: check_answers(access.registry, state, answers))
        raise
    try:
        await access.read_state(lambda state: check_won(state, queued))
    except AlreadyResolvedError:
        await access.store.remove_command(access.session.id, position)
        raise
    return queued


async def _run_answers(access: SessionAccess, command: RunCommand) -> TurnReport:
    if command.options.deps is not None:  # no other holder may act on these answers
        await access.read_state(lambda state: check_answers(access.registry, state, command.answers or {}))
        return await access.execute(command)
    await access.start_forwarding()
    request_ids = [answer["request_id"] for answer in (await _queue_answers(access, command)).answers]

    def find_turn(state: SessionState) -> TurnState | None:
        request_state = state.requests[request_ids[-1]]
        return request_state.turn.get_answering_turn() if request_state.outcome else None

    resume = replace(command, answers=None, passes_queue=True)
    return await access.follow_turn(find_turn, resume, access.deadline) or await access.read_state(build_queued_report)


async def _send_control(access: SessionAccess, queued: QueuedCommand) -> TurnReport:
    is_duplicate = isinstance(queued, QueuedSignal) and not await _check_new_signal(access, queued)
    if not is_duplicate:
        _, stored = await add_command(access.session, queued)
        is_duplicate = stored is not queued
    return replace(await access.read_state(build_queued_report), is_duplicate=is_duplicate)


async def _check_new_signal(access: SessionAccess, signal: QueuedSignal) -> bool:
    """Raise if the signal must be refused. Returns False for a repeat of one in the mailbox or the journal."""
    # A command moves from the mailbox to the journal, so reading them in this order misses none.
    queued_signals = [each for each in await access.read_commands() if isinstance(each, QueuedSignal)]
    queued_ids = {each.message_id for each in queued_signals} - {None}

    def check(state: SessionState) -> bool:
        if signal.message_id in queued_ids or signal.message_id in state.signal_ids:
            return False
        check_signal(access.registry, state, signal, queued_signals)
        return True

    return await access.read_state(check)


async def _cancel(access: SessionAccess, cancellation: QueuedCancellation) -> TurnReport:
    length = await access.read_length()
    queued = replace(cancellation, length=length)
    if not await access.read_state(lambda state: cancels_current_turn(state, queued)):
        return await access.read_state(lambda state: build_report(access.registry, state, state.find_turn_at(length)))
    await add_command(access.session, queued)
    if access.is_inside_holder():  # the turn cannot stop before this call returns
        return await access.read_state(build_queued_report)
    command = ControlCommand(access.session, DEFAULT_OPTIONS, queued)
    report = await access.follow_turn(lambda state: state.find_turn_at(length), command, math.inf)
    assert report is not None
    return report
