"""Names that callers choose."""

from gravity.errors import ConfigError

MAX_SIGNAL_NAME = 1_000


def check_signal_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_SIGNAL_NAME:
        raise ConfigError(f"A signal's name must be text of 1 to {MAX_SIGNAL_NAME:,} characters; got {name!r:.100}.")
