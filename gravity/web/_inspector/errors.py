"""Gravity's errors, worded for an operator, who cannot change the program's arguments."""

import re

from starlette.exceptions import HTTPException

from gravity import AlreadyResolvedError, GravityError, GuardError, InvalidAnswerError, SessionBusyError
from gravity.web._http import to_client_error

_SENTENCE_BOUNDARY = re.compile(r"(?<=[.?!])\s+")
_LIMIT_NAME = re.compile(r"\b(?:Limits\.)?max_(\w+)=?")
_PYTHON_SYNTAX = re.compile(r"\w\((?:\)|\w+=|\.\.\.)|\b[a-z_]+=")


def remove_python_advice(message: str) -> str:
    """`message` without the sentences that name a Python call or keyword argument."""
    sentences = _SENTENCE_BOUNDARY.split(message)
    kept = " ".join(sentence for sentence in sentences if not _PYTHON_SYNTAX.search(sentence))
    return _LIMIT_NAME.sub(lambda match: f"the {match[1].replace('_', ' ')} limit", kept)


def to_operator_error(error: GravityError) -> HTTPException | None:
    """The 4xx for an error that the command caused, or None for any other error."""
    match error:
        case AlreadyResolvedError():
            actor = f" by {error.by!r}" if error.by else ""
            return HTTPException(409, f"This request was already {error.outcome}{actor}, so nothing changed.")
        case SessionBusyError():
            return HTTPException(409, "The session is still busy, so nothing changed. Stop its turn, or try again.")
        case GuardError():
            return HTTPException(422, "A guard refused the message.")
    client_error = to_client_error(error, is_operator=True)
    if client_error and not isinstance(error, InvalidAnswerError):  # that message quotes the application's validators
        client_error.detail = remove_python_advice(client_error.detail) or "The request could not be carried out."
    return client_error
