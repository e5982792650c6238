"""Validation of the arguments of stores and sessions."""

from typing import get_args

from gravity.errors import ConfigError
from gravity.stores._records import Status

_STATUSES = get_args(Status.__value__)


def check_page(limit: int | None, after: int = 0) -> None:
    for name, value in (("limit", 0 if limit is None else limit), ("after", after)):
        if type(value) is not int or not 0 <= value < 2**62:
            raise ConfigError(f"{name} must be a whole number, 0 or more; got {value!r}.")


def check_text(name: str, value: object) -> None:
    """None passes."""
    if value is not None and not isinstance(value, str):
        raise ConfigError(f"{name} must be a string, not {type(value).__name__}.")


def check_namespace(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"The name of a namespace must be a non-empty string; got {name!r}.")


def check_status(status: object) -> None:
    """None passes."""
    if status is not None and status not in _STATUSES:
        raise ConfigError(f"status must be one of {', '.join(map(repr, _STATUSES))}; got {status!r}.")
