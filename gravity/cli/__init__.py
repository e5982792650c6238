"""The `gravity` command."""

import io
import logging
import sys

from typer.main import get_command

from gravity.cli._commands import Settings, cli
from gravity.cli._errors import LogFormatter, print_error

__all__ = ["main"]


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    if logging.lastResort:
        logging.lastResort.setFormatter(LogFormatter())
    settings = Settings()
    try:
        get_command(cli)(prog_name="gravity", obj=settings)
    except Exception as error:
        print_error(error, debug=settings.debug)
        sys.exit(1)
