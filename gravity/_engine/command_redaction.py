"""Redaction of what a command brings, before the mailbox or the journal sees it."""

from dataclasses import replace

from gravity._engine.commands import Command, InputCommand, SayCommand
from gravity._engine.intake import ControlCommand
from gravity._engine.queued_commands import QueuedPrompt, QueuedSignal
from gravity._validation.redaction import Redactor


def redact_command(redactor: Redactor, command: Command) -> Command:
    """Answers are redacted where they are checked, and an operator's handoff where it is recorded."""
    if state := command.options.state:
        values = {name: redactor.redact_value(value) for name, value in state.items()}
        command = replace(command, options=replace(command.options, state=values))
    match command:
        case InputCommand() if command.message:
            return replace(command, message=redactor.redact_input(command.message))
        case SayCommand():
            return replace(command, text=redactor.redact_text(command.text))
        case ControlCommand(queued=QueuedSignal() as signal):
            return replace(command, queued=replace(signal, data=redactor.redact_value(signal.data)))
        case ControlCommand(queued=QueuedPrompt() as prompt):
            return replace(command, queued=replace(prompt, text=redactor.redact_text(prompt.text)))
    return command
