"""What the mailboxes of all stores share: their limits, and the notification of a session's holder."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gravity.errors import ConfigError, LimitError

_logger = logging.getLogger("gravity")


class MailboxLimit(NamedTuple):
    """A mailbox that has reached either number accepts no further command."""

    command_count: int
    character_count: int

    def is_reached(self, command_count: int, character_count: int) -> bool:
        return command_count >= self.command_count or character_count >= self.character_count

    def make_error(self, session_id: str) -> LimitError:
        return LimitError(
            f"The mailbox of session {session_id!r} is full: its limit is {self.command_count:,} commands or "
            f"{self.character_count:,} characters. Nothing was stored. Run a worker or call resume(), and try again."
        )


_LIMIT = MailboxLimit(1_000, 64_000_000)
_HARD_LIMIT = MailboxLimit(2_000, 128_000_000)


def get_mailbox_limit(is_bounded: bool) -> MailboxLimit:
    return _LIMIT if is_bounded else _HARD_LIMIT


def check_command(text: str, keys: Sequence[str]) -> None:
    if not isinstance(text, str) or not text.isascii() or "\0" in text:
        raise ConfigError("The text of a command must be an ASCII string without NUL.")
    if isinstance(keys, str) or not keys or not all(isinstance(key, str) for key in keys):
        raise ConfigError(f"keys must be a sequence of at least one string; got {keys!r}.")


class CommandSubscription:
    """The result of `Store.subscribe_commands`. It is in the set `subscriptions` until it is closed."""

    __slots__ = ("_subscriptions", "callback")

    def __init__(self, subscriptions: set[CommandSubscription], callback: Callable[[], object]) -> None:
        self._subscriptions = subscriptions
        self.callback = callback
        subscriptions.add(self)

    def close(self) -> None:
        """Idempotent."""
        self._subscriptions.discard(self)


def notify_subscribers(subscriptions: set[CommandSubscription]) -> None:
    """A callback's exception is logged, because it must not fail the write of another caller."""
    for subscription in subscriptions.copy():
        try:
            subscription.callback()
        except Exception:
            _logger.exception("A callback of subscribe_commands raised")
