"""Printing open requests."""

from collections.abc import Iterable

from gravity import Request
from gravity.cli._app import App
from gravity.cli._terminal import escape_line, format_time, format_value, stdout

_TITLES = {"approval": "Approval", "ask": "Question", "human": "Conversation", "signal": "Signal"}


def format_request(request: Request) -> str:
    """A request in a few escaped lines. Arguments are never truncated, since they are what a person approves."""
    fields: dict[str, object] = {"session": request.session_id, "agent": request.agent, "message": request.message}
    match request.kind:
        case "approval":
            fields["call"] = f"{request.tool} {format_value(request.args)}"
        case "human":
            fields["payload"] = request.args
        case "ask":
            fields["answer"] = request.schema
        case "signal":
            fields["signal"] = request.signal
            fields["data"] = request.schema
    fields["opened"] = format_time(request.opened_at)
    if request.expires_at:
        fields["expires"] = format_time(request.expires_at)
    lines = [stdout.apply_style(f"{_TITLES[request.kind]} {escape_line(request.id)} is waiting", "bold yellow")]
    for name, value in fields.items():
        if value:
            lines.append(f"  {stdout.apply_style(name.ljust(8), 'dim')} {escape_line(format_value(value))}")
    return "\n".join(lines) + "\n"


def format_next_command(app: App, request: Request) -> str:
    """The command that responds to `request`."""
    if request.kind == "approval":
        return app.format_command("approve", request.id)
    if request.kind == "ask":
        return app.format_command("answer", request.id, "VALUE")
    if request.signal is not None:
        return app.format_command("signal", request.session_id, request.signal, "DATA")
    return app.format_command("say", request.session_id, "TEXT")


def print_requests(app: App, requests: Iterable[Request]) -> None:
    for request in requests:
        stdout.write(format_request(request))
        if app.is_durable:
            stdout.print_line(f"  {'next':8} {format_next_command(app, request)}", "dim")
