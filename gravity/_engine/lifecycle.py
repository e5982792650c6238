"""A command under its lease, from admission through the loop to the release."""

import contextlib
import functools
import time

import anyio

from gravity._engine.admission import admit_input
from gravity._engine.agent_run import AgentRun
from gravity._engine.commands import (
    Command,
    InputCommand,
    RunCommand,
    SayCommand,
    SubmitCommand,
    SweepCommand,
    TransferCommand,
)
from gravity._engine.dispatcher import EventDispatcher
from gravity._engine.execution import Execution
from gravity._engine.failures import record_failure
from gravity._engine.intake import ControlCommand, admit_control, apply_controls
from gravity._engine.loop import BranchRunner
from gravity._engine.mailbox import Mailbox
from gravity._engine.operator_commands import admit_say, admit_transfer
from gravity._engine.queue_admission import store_next_input, wait_in_queue
from gravity._engine.queue_order import find_parking
from gravity._engine.recorder import Recorder
from gravity._engine.registry import AgentRegistry
from gravity._engine.report import ENDED_STATUSES, TurnReport, build_report
from gravity._engine.stream import EventBuffer
from gravity._engine.sweeping import admit_sweep, check_sweep
from gravity._engine.writer import SessionWriter
from gravity._runtime import portal
from gravity.errors import ConfigError, ToolError
from gravity.stores._lease import SessionLease

_CLOSE_TIMEOUT = 60.0


async def execute_command(
    registry: AgentRegistry, command: Command, lease: SessionLease, requested_at: float, stream: EventBuffer | None
) -> TurnReport:
    """`requested_at`, on the monotonic clock, is when `lease` was asked for."""
    writer = SessionWriter(command.session.store, lease, requested_at)
    dispatcher = EventDispatcher(registry, command.options.events, stream)
    mailbox = Mailbox(command.session, writer, lease.has_commands)
    execution = Execution(registry, command, Recorder(writer, dispatcher), mailbox)
    root = lease.state.root
    runner = BranchRunner(AgentRun(execution, root, registry.get_config_or_entry(root.active_agent)))
    failure: BaseException | None = None
    try:
        mailbox.subscribe()
        if await _admit_command(runner, command):
            await runner.run_turn()
        report = _build_final_report(execution)
        await _release(execution)
    except GeneratorExit:
        raise
    except BaseException as error:
        failure = error
        await portal.run_shielded(functools.partial(_close_after_error, runner.run, error))
        if dispatcher.assertion and (stream or isinstance(error, Exception)):  # a stream's cancellation is its own
            raise dispatcher.assertion from error
        if isinstance(error, ToolError):  # from a router or a guard, where there is no model to tell
            raise ConfigError(str(error)) from error
        raise
    finally:
        mailbox.close()
        writer.unlock()
        execution.close_observers(failure)
    if deferred_error := dispatcher.assertion or execution.refusal:
        raise deferred_error
    return report


async def _admit_command(runner: BranchRunner, command: Command) -> bool:
    """Handle what waits in the mailbox, and then store what `command` brings. Returns whether the loop runs."""
    run = runner.run
    mailbox = run.execution.mailbox
    if not run.state.session_id and not run.state.length:
        raise ConfigError('The session id is "", which all callers without an id would share. Pass an id, or None.')
    if mailbox.has_news:
        await mailbox.read()
    if isinstance(command, SweepCommand):
        check_sweep(run, command)
    if mailbox.commands:
        apply_controls(run)
    match command:
        case InputCommand():
            return await _admit_input(runner, command)
        case SweepCommand():
            await store_next_input(run, runner.create_run)
            await admit_sweep(runner.run)
            return True
        case TransferCommand():
            await admit_transfer(run, command)
            return True
        case SayCommand():
            admit_say(run, command)
        case ControlCommand():
            admit_control(run, command)
    return False


async def _admit_input(runner: BranchRunner, command: InputCommand) -> bool:
    execution = runner.run.execution
    is_plain_resume = isinstance(command, RunCommand) and not (command.message or command.answers)
    if command.message and not command.passes_queue:
        await wait_in_queue(runner.run, command, runner.create_run)
    elif is_plain_resume and not command.passes_queue:
        await store_next_input(runner.run, runner.create_run)
    opens_run = await admit_input(execution, command, runner.create_run)
    if isinstance(command, SubmitCommand) and command.alias and execution.state.length:
        execution.recorder.writer.add_alias(command.alias)
    return opens_run


def _build_final_report(execution: Execution) -> TurnReport:
    state = execution.state
    report = build_report(execution.registry, state, execution.reported_turn or state.turn)
    has_ended_turn = execution.has_begun and report.status in ENDED_STATUSES
    report.is_duplicate = execution.is_repeat and not has_ended_turn
    report.was_executed = True
    report.has_more_work = not execution.mailbox.is_empty() or bool(state.scheduled_prompts)
    return report


async def _release(execution: Execution) -> None:
    """Store the rest, with the commands that need no worker now, and release the session."""
    commands = execution.mailbox.commands
    if commands:
        execution.recorder.writer.park_commands(*find_parking(execution.state, commands, time.time()))
    # A sweep that found nothing due still corrects the due time that made it come.
    await execution.recorder.close(must_write=bool(commands) or execution.is_sweep)


async def _close_after_error(run: AgentRun, error: BaseException) -> None:
    """End the open run after `error`, which may be a cancellation, and release the session."""
    recorder = run.recorder
    with anyio.move_on_after(_CLOSE_TIMEOUT):
        if not (recorder.writer.failure or recorder.writer.is_released):
            record_failure(run, error)
        with contextlib.suppress(Exception):  # the caller gets the first error
            await _release(run.execution)
            return
    await recorder.discard_unstored(run.branch, error, run.is_open)
