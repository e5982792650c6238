"""Classifying and translating the driver's errors."""

import ssl

from gravity.errors import StoreError

_CONNECTION_STATES = ("08", "25006", "40001", "40P01", "53300", "57P")
"""SQLSTATEs that a new connection may avoid: a broken one, a failover, a lost race, too many clients, a restart."""
_RETRYABLE_STATES = (*_CONNECTION_STATES, "53", "55P03", "57014", "58030")
"""Also: insufficient resources, a lock timeout, a statement timeout, an I/O error."""
_CONFIGURATION_ERRORS = (ssl.SSLCertVerificationError, PermissionError)


def _get_sqlstate(error: Exception) -> str:
    return getattr(error, "sqlstate", None) or ""


def is_connection_error(error: Exception) -> bool:
    """Whether an immediate attempt on a new connection may succeed."""
    if isinstance(error, OSError):
        return not isinstance(error, _CONFIGURATION_ERRORS)
    return _get_sqlstate(error).startswith(_CONNECTION_STATES)


def translate_error(error: Exception, database: str) -> StoreError:
    """Do not chain the result to `error`, which may quote the DSN."""
    if isinstance(error, StoreError):
        return error
    if isinstance(error, TimeoutError):
        cause = "it did not answer in time"
    elif isinstance(error, ConnectionRefusedError):
        cause = "the connection was refused"
    elif type(error) is ValueError:
        cause = "the DSN, or a PG* environment variable, holds a value that is not valid"
    else:
        # Later lines are the server's details, which quote stored values.
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return StoreError(
        f"Could not use {database}: {cause}. Check the database and the DSN, then try again.",
        retryable=is_connection_error(error) or _get_sqlstate(error).startswith(_RETRYABLE_STATES),
    )
