"""Carrying an exception from a worker to the caller, without its text entering Temporal's history."""

import gravity
from gravity import GravityError, GuardError, HandoffLoopError, ModelError
from gravity.temporal._workflow import Failure


class TemporalError(GravityError):
    """Temporal could not be reached or did not finish the turn, or the application's code raised on a worker."""


def to_failure(error: Exception) -> Failure:
    name = _get_public_type_name(error)
    if isinstance(error, ModelError):
        return Failure(name, status=error.status, retryable=error.retryable, retry_after=error.retry_after)
    if isinstance(error, HandoffLoopError):
        return Failure(name, path=error.path)
    return Failure(name)


def to_error(failure: Failure, message: str = "") -> GravityError:
    """Rebuild the worker's exception. `message` is the journal's, which stores only Gravity's own messages."""
    if failure.type == "Interrupted":
        return TemporalError("The turn lost its worker repeatedly. See the workers' logs, and call resume().")
    error_type = find_error_type(failure.type)
    if error_type is GuardError:
        return GuardError(message or "A guard refused the message or its answer.")
    message = message or f"The turn raised {failure.type} on a worker, whose log has the details."
    if error_type is None:
        return TemporalError(message)
    if issubclass(error_type, HandoffLoopError):
        return error_type(message, failure.path)
    if issubclass(error_type, ModelError):
        return error_type(message, status=failure.status, retryable=failure.retryable, retry_after=failure.retry_after)
    return error_type(message)


def find_error_type(name: str) -> type[GravityError] | None:
    """The exception class that Gravity exports under this name."""
    value = getattr(gravity, name, None)
    if isinstance(value, type) and issubclass(value, GravityError):
        return value
    return None


def _get_public_type_name(error: Exception) -> str:
    """An application's subclass of a Gravity error is named after the base class that the caller can rebuild."""
    for error_type in type(error).__mro__:
        if error_type is not GravityError and find_error_type(error_type.__name__) is error_type:
            return error_type.__name__
    return type(error).__name__
