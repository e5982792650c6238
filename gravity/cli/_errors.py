"""Reporting errors."""

import logging
import traceback

from gravity import GravityError
from gravity.cli._terminal import escape_block, stderr


class CommandError(GravityError):
    """The command cannot do what was asked."""


def format_location(error: BaseException) -> str:
    """The file and line where `error` was raised, in parentheses after a space, or "" if they are unknown."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith("<"):
            return f" ({frame.filename}, line {frame.lineno})"
    return ""


def describe_error(error: Exception) -> str:
    """The message of a `GravityError`. Of another exception only the type and location, as its text may be secret."""
    if isinstance(error, GravityError):
        return str(error) or type(error).__name__
    return f"{type(error).__name__} was raised{format_location(error)}. Run `gravity --debug ...` for the traceback."


def print_error(error: Exception, *, prefix: str = "", debug: bool = False) -> None:
    if debug:
        stderr.write(escape_block("".join(traceback.format_exception(error)).rstrip(), indent="") + "\n")
    stderr.write(f"{stderr.apply_style('Error:', 'bold red')} {escape_block(prefix + describe_error(error))}\n")


class LogFormatter(logging.Formatter):
    """For an app that has not configured logging. A `GravityError` is logged as its message, without a traceback.

    If it wraps another exception, as for a model that raised, the message alone would not locate the fault.
    """

    def format(self, record: logging.LogRecord) -> str:
        if record.exc_info and isinstance(record.exc_info[1], GravityError) and not record.exc_info[1].__cause__:
            return escape_block(f"{record.getMessage()}: {record.exc_info[1]}")
        return escape_block(super().format(record))
