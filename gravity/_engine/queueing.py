"""Sending a message to a session that another call holds, or that has other input first."""

import functools
import logging
import math
import time
from dataclasses import replace

from gravity._engine.access import SessionAccess
from gravity._engine.admission import check_same_message
from gravity._engine.commands import (
    DEFAULT_OPTIONS,
    InputCommand,
    RunCommand,
    SubmitCommand,
    SweepCommand,
)
from gravity._engine.queue_admission import EarlierWorkError, NotFirstError
from gravity._engine.queued_commands import (
    QueuedMessage,
    Ticket,
    add_command,
)
from gravity._engine.report import ENDED_STATUSES, TurnReport, build_queued_report, build_report
from gravity._engine.sweeping import NothingDueError
from gravity._journal.repeats import fingerprint_input
from gravity._journal.scheduler import get_status
from gravity._journal.state import SessionState, TurnState
from gravity.errors import GuardError, LimitError, SessionBusyError, StoreError
from gravity.limits import dump_limits
from gravity.stores.base import generate_session_id

logger = logging.getLogger("gravity")


async def submit_message(access: SessionAccess, command: SubmitCommand) -> TurnReport:
    """Add the message first, and look for a repeat in the journal afterwards, so that one read is enough."""
    assert command.message is not None
    message_id = command.options.message_id
    queued = _build_queued_message(access, command, has_caller=False)
    if queued.interrupts:
        queued.length = await access.read_length()
    try:
        position, stored = await add_command(access.session, queued)
    except LimitError:
        if report := await access.read_state(lambda state: _report_repeat(access, state, command)):
            return report
        raise

    def build_report_if_new(state: SessionState) -> TurnReport | None:
        record = state.messages_by_id.get(message_id or "")
        is_in_journal = record is not None and record.command_id != queued.id
        return None if is_in_journal else build_queued_report(state)

    report = await access.read_state(build_report_if_new)
    if report is None:
        if stored is queued:  # if this call dies first, the holder drops the repeat
            await access.store.remove_command(access.session.id, position)
        return await access.read_state(
            lambda state: _report_repeat(access, state, command) or build_queued_report(state)
        )
    if stored is not queued:
        assert isinstance(stored, QueuedMessage)
        fingerprint = fingerprint_input(stored.content, stored.messages)
        check_same_message(access.session.id, message_id or "", command.message, [fingerprint])
    return replace(report, is_duplicate=stored is not queued)


def _report_repeat(access: SessionAccess, state: SessionState, command: InputCommand) -> TurnReport | None:
    message_id = command.options.message_id
    if message_id is None or message_id not in state.messages_by_id:
        return None
    check_same_message(state.session_id, message_id, command.message, state.messages_by_id[message_id].fingerprints)
    return replace(build_report(access.registry, state, state.find_turn(message_id)), is_duplicate=True)


def _build_queued_message(access: SessionAccess, command: InputCommand, has_caller: bool) -> QueuedMessage:
    assert command.message is not None
    options = command.options
    return QueuedMessage(
        entry=access.registry.entry,
        content=command.message.content,
        messages=command.message.messages,
        message_id=options.message_id,
        tag=options.tag,
        on_pending=options.on_pending,
        state=options.state,
        limits=dump_limits(options.limits) if options.limits else None,
        interrupts=options.on_busy == "interrupt",
        steers=options.on_busy == "steer",
        has_caller=has_caller,
    )


async def run_message(access: SessionAccess, command: RunCommand) -> TurnReport:
    """Add a ticket to the queue, and run the message when it is next."""
    options = command.options
    if report := await access.read_state(lambda state: _report_repeat(access, state, command)):
        # A repeat needs no ticket: its turn has ended, or it waits for that turn to end.
        return report if report.status in ENDED_STATUSES else await _await_turn(access, command, access.deadline)
    if options.on_busy == "steer" and command.message and command.message.messages is None:
        command = replace(command, options=replace(options, message_id=options.message_id or generate_session_id()))
        queued = _build_queued_message(access, command, has_caller=True)
        await access.start_forwarding()
        return await access.hold_ticket(queued, functools.partial(_steer, access, command, queued.id))
    interrupts = options.on_busy == "interrupt"
    ticket = Ticket(entry=access.registry.entry, message_id=options.message_id, interrupts=interrupts)
    if interrupts:
        ticket.length = await access.read_length()
    command = replace(command, joins_earlier_work=interrupts)
    return await access.hold_ticket(ticket, functools.partial(_run_when_next, access, command))


async def _run_when_next(access: SessionAccess, command: RunCommand, position: int) -> TurnReport:
    command = replace(command, ticket=position)
    has_run_earlier_work = False
    while True:
        try:
            report = await access.execute(command)
        except NotFirstError as blocker:
            await _wait_for_caller(access, blocker)
        except EarlierWorkError:
            has_run_earlier_work = await _run_earlier_work(access)
            command = replace(command, joins_earlier_work=not has_run_earlier_work)
        else:
            # The earlier work may have been the first copy of this very message.
            return replace(report, is_duplicate=False) if has_run_earlier_work else report


async def _wait_for_caller(access: SessionAccess, blocker: NotFirstError) -> None:
    if not access.get_remaining_time():
        raise access.build_busy_error()
    with access.session.watch() as watch:
        while (timeout := min(blocker.deadline - time.time(), access.get_remaining_time())) > 0:
            if blocker.position is None:
                if await access.read_state(get_status) != "handoff":
                    return
            elif not await access.is_queued(blocker.position):
                return
            await watch.wait(timeout)


async def _run_earlier_work(access: SessionAccess) -> bool:
    """Do a worker's part for the work ahead, so that the order holds where no worker runs."""
    try:
        await access.execute(SweepCommand(access.session, DEFAULT_OPTIONS, is_isolated=True), is_own_turn=False)
    except NothingDueError:
        return False
    except StoreError, SessionBusyError, AssertionError:
        raise
    except Exception:
        logger.exception("The earlier work on session %r failed", access.session.id)
    return True


async def _steer(access: SessionAccess, command: RunCommand, command_id: str, position: int) -> TurnReport:
    """The report on the turn that the message, sent as `command_id`, joined or began."""
    report = await _wait_until_taken(access, command, position) or await _await_turn(access, command, math.inf)
    if report.error and report.error[0] == GuardError.__name__:
        raise GuardError("A guard refused the message, or the answer of the turn that it joined.")
    record = await access.read_state(lambda state: state.messages_by_id.get(command.options.message_id or ""))
    is_first_copy = record is not None and record.command_id == command_id
    return replace(report, is_duplicate=report.is_duplicate and not is_first_copy)


async def _wait_until_taken(access: SessionAccess, command: RunCommand, position: int) -> TurnReport | None:
    """None once the holder has taken the message. If the turn stops first, the message is run as a queued one."""
    with access.session.watch() as watch:
        while await access.is_queued(position):
            if await access.read_state(get_status) != "running" or await access.is_lease_free():
                if not await access.is_queued(position):  # the holder took it just before it stopped
                    break
                return await _run_when_next(access, command, position)
            if not access.get_remaining_time() and await access.store.remove_command(access.session.id, position):
                raise access.build_busy_error()
            await watch.wait(min(access.get_remaining_time(), access.store.change_watcher.max_claim_delay))
    return None


async def _await_turn(access: SessionAccess, command: RunCommand, deadline: float) -> TurnReport:
    """Wait for the end of the turn that the message is in. If its holder leaves first, continue it.

    The report is a duplicate unless this call ran that turn.
    """
    message_id = command.options.message_id

    def find_turn(state: SessionState) -> TurnState | None:
        return state.find_turn(message_id) if message_id in state.messages_by_id else None

    report = await access.follow_turn(find_turn, replace(command, passes_queue=True), deadline)
    if report is None:
        raise access.build_busy_error()
    was_run_here = report.was_executed and not report.is_duplicate
    return replace(report, is_duplicate=not was_run_here)
