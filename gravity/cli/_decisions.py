"""Building the decision for a request from command-line text, and applying it."""

import getpass
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gravity import Answer, Approve, Deny, InvalidAnswerError, Request, Result, Session
from gravity.cli._app import App
from gravity.cli._errors import CommandError
from gravity.cli._turns import run_turn
from gravity.cli._values import interpret_text, parse_json

_MAX_CANDIDATES = 256


@dataclass(frozen=True)
class Candidates:
    """The decisions that the input may stand for, the likeliest first, and the error to report if none is accepted."""

    decisions: Sequence[Approve | Deny | Answer]
    syntax_error: str | None = None


def get_operator_name(by: str | None) -> str:
    """The value of `--by`, or else the login name."""
    if by and by.strip():
        return by.strip()
    try:
        return getpass.getuser()
    except OSError:
        return "operator"


def make_answers(request: Request | None, text: str, by: str) -> Candidates:
    interpretations = interpret_text(text, request.schema if request else None)
    answers = [Answer(value, by) for value in interpretations.values]
    if interpretations.syntax_error:
        return Candidates(answers, f"The answer is not valid JSON: {interpretations.syntax_error}.")
    return Candidates(answers)


def make_approvals(
    request: Request | None, by: str, args_json: str | None = None, edits: Sequence[str] = ()
) -> Candidates:
    """`args_json` replaces all the arguments, and each `name=value` of `edits` changes one."""
    args = None if args_json is None else _parse_arguments(args_json)
    if not edits or request is None:
        return Candidates([Approve(args, by)])
    if args is None:
        args = request.args or {}
    values_by_name = {}
    syntax_error = None
    for edit in edits:
        name, text = _split_edit(edit, request)
        interpretations = interpret_text(text, request.schema, name)
        values_by_name[name] = interpretations.values
        if interpretations.syntax_error:
            syntax_error = f"The value of {name!r} is not valid JSON: {interpretations.syntax_error}."
    combinations = itertools.islice(itertools.product(*values_by_name.values()), _MAX_CANDIDATES)
    approvals = [Approve(args | dict(zip(values_by_name, values, strict=True)), by) for values in combinations]
    return Candidates(approvals, syntax_error)


def apply_decision(app: App, session: Session, request_id: str, candidates: Candidates) -> Result:
    """Resume with the first candidate that the engine accepts. One that it refuses changes nothing."""
    errors = []
    for decision in candidates.decisions:
        try:
            return run_turn(app, app.team.stream(session=session, answers={request_id: decision}))
        except InvalidAnswerError as error:
            errors.append(error)
    if candidates.syntax_error:
        raise InvalidAnswerError(f"{candidates.syntax_error} Request {request_id} is still open.")
    raise errors[0]


def _split_edit(edit: str, request: Request) -> tuple[str, str]:
    name, separator, text = edit.partition("=")
    schema = request.schema or {}
    parameter_names = list(schema.get("properties", ()))
    is_parameter = name.strip() in parameter_names or schema.get("additionalProperties")
    if not separator or not is_parameter:
        raise CommandError(
            f"Cannot set {name!r}. Write NAME=VALUE, with an argument of {request.tool}: {', '.join(parameter_names)}."
        )
    return name.strip(), text


def _parse_arguments(text: str) -> dict[str, Any]:
    requirement = """--args must be a JSON object, such as '{"amount": 20}'"""
    try:
        value = parse_json(text)
    except ValueError as error:
        raise CommandError(f"{requirement}, but it is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CommandError(f"{requirement}; got {text!r:.100}.")
    return value
