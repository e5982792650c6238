"""The commands that change a session without running a model."""

from typing import Any

from gravity import InvalidAnswerError, Result, Session
from gravity.cli._app import App
from gravity.cli._errors import CommandError
from gravity.cli._terminal import stdout
from gravity.cli._values import interpret_text


def cancel_turn(app: App, session: Session, by: str) -> None:
    result = app.run(app.team.cancel_turn(session, by=by))
    if result.status == "cancelled":
        stdout.print_line(f"The turn of session {session.id} is cancelled.")
    else:
        stdout.print_line(f"Session {session.id} has no turn in progress, so nothing changed.")


def send_signal(app: App, session: Session, name: str, text: str | None, message_id: str | None) -> None:
    wait = next((request for request in app.run(session.pending()) if request.signal == name), None)
    values = [None]
    if text is not None:
        # Unlike an answer, data without a schema may be any JSON value.
        interpretations = interpret_text(text, (wait and wait.schema) or {"title": name})
        if interpretations.syntax_error:
            raise CommandError(f"DATA is not valid JSON: {interpretations.syntax_error}. No signal was stored.")
        values = interpretations.values
    if _send_first_accepted(app, session, name, values, message_id).duplicate:
        stdout.print_line(f"A signal with the id {message_id} is stored already, so nothing changed.")
    elif wait:
        command = app.format_command("resume", session.id)
        stdout.print_line(f"Signal {name} is stored. A worker continues the turn, or run: {command}")
    else:
        stdout.print_line(f"Signal {name} is stored. Nothing waits for it yet, so the session keeps it.")


def _send_first_accepted(app: App, session: Session, name: str, values: list[Any], message_id: str | None) -> Result:
    errors = []
    for value in values:
        try:
            return app.run(app.team.send_signal(session, name, value, message_id))
        except InvalidAnswerError as error:
            errors.append(error)
    raise errors[0]
