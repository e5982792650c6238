"""Printing a turn while it runs: the agents' text, with tool calls and handoffs between."""

import contextlib
from collections.abc import Callable

from gravity import Event, ModelError, Result, Stream, events
from gravity.cli._app import App
from gravity.cli._errors import CommandError
from gravity.cli._terminal import escape_block, escape_line, stdout
from gravity.cli._timeline import format_branch, format_details, get_style


class EventPrinter:
    """Prints the events of a stream as a conversation.

    Attributes:
        has_printed_text: Whether any agent's text was printed.
        session_id: That of the last event.
    """

    def __init__(self) -> None:
        self.has_printed_text = False
        self.session_id = "SESSION"
        self._is_line_open = False
        self._is_reply_streamed = False
        self._pending_whitespace = ""
        self._transfer_call_ids: set[str] = set()

    def print_event(self, event: Event) -> None:
        self.session_id = event.session_id
        if isinstance(event, events.ModelFinished):
            self._transfer_call_ids.update(call["id"] for call in event.calls if call.get("transfer"))
        if event.branch is None:
            self._print_reply(event)
        elif text := _get_whole_text(event):
            # Branches write at the same time, so their text is not streamed.
            self._print_note(f"{format_branch(event)} {event.agent}: {text}", "dim")
        if note := self._describe_action(event):
            style = "dim" if isinstance(event, events.ToolFinished) and event.status == "ok" else get_style(event)
            self._print_note(f"{format_branch(event)} {note}".lstrip(), style)

    def _print_reply(self, event: Event) -> None:
        match event:
            case events.TextDelta():
                self._is_reply_streamed = True
                self._print_text(event.agent, event.text)
            case events.TextReset() | events.ModelFinished(kind="mistake" | "refused"):
                self._retract_reply()
            case events.ModelFinished(kind="answer" | "calls") | events.AgentMessage(partial=False):
                if not self._is_reply_streamed:
                    self._print_text(event.agent, event.content)
                self.end_line()

    def _describe_action(self, event: Event) -> str | None:
        match event:
            case events.ToolStarted() if event.call_id not in self._transfer_call_ids:
                return f"{event.agent} calls {format_details(event)}"
            case events.ToolFinished() if event.status != "ok" or event.call_id not in self._transfer_call_ids:
                return format_details(event)
            case events.HandoffStarted() | events.HandoffRejected():
                return f"{event.agent} {format_details(event)}"
            case events.RequestResolved() | events.Custom() | events.RunCancelled(ends_turn=True):
                return format_details(event)
        return None

    def print_message(self, agent: str, text: str) -> None:
        self._print_text(agent, text)
        self.end_line()

    def end_line(self) -> None:
        self._is_reply_streamed = False
        if self._is_line_open:
            self._is_line_open = False
            stdout.print_line()

    def _print_text(self, agent: str, text: str) -> None:
        """Trailing whitespace is buffered until more text follows it."""
        if self._is_line_open:
            label = ""
            text = self._pending_whitespace + text
        else:
            label = stdout.apply_style(f"{escape_line(agent)}:", "bold green") + " "
            text = text.lstrip()
        stripped = text.rstrip()
        self._pending_whitespace = text[len(stripped) :]
        if stripped:
            self._is_line_open = True
            self.has_printed_text = True
            stdout.write(label + escape_block(stripped))

    def _retract_reply(self) -> None:
        if self._is_line_open:
            self._print_note("That reply was withdrawn.", "red")
        self._is_reply_streamed = False

    def _print_note(self, text: str, style: str) -> None:
        self.end_line()
        stdout.print_line(f"* {text}", style)


def _get_whole_text(event: Event) -> str:
    match event:
        case events.ModelFinished(kind="answer" | "calls") | events.AgentMessage():
            return event.content.strip()
    return ""


async def consume_stream(stream: Stream, print_event: Callable[[Event], object]) -> Result:
    """Run a turn to its end even if the output is closed, so that `| head` cannot abandon an approved call."""
    pipe_error = None
    async with stream:
        async for event in stream:
            try:
                print_event(event)
            except BrokenPipeError as error:
                pipe_error = error
    if pipe_error:
        raise pipe_error
    return stream.result


def run_turn(app: App, stream: Stream) -> Result:
    """Run and print a turn. Raises if it fails."""
    printer = EventPrinter()
    try:
        result = app.run(consume_stream(stream, printer.print_event))
    except ModelError as error:
        if not app.is_durable:
            raise
        command = app.format_command("resume", printer.session_id)
        raise CommandError(f"{error}\nThe turn is stored up to this point. To continue it: {command}") from error
    finally:
        with contextlib.suppress(BrokenPipeError):
            printer.end_line()
    if result.error:
        error_type, message = result.error
        raise CommandError(f"The turn ended with {error_type}. {message}")
    if not printer.has_printed_text and isinstance(result.output, str):
        printer.print_message(result.last_agent.name, result.output)
    return result
