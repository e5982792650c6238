"""A session's mailbox, as the holder of its lease sees it."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Protocol

import anyio

from gravity._engine.queued_commands import QueuedCommand, decode_command
from gravity._engine.writer import SessionWriter
from gravity._runtime import portal
from gravity.errors import StoreError
from gravity.stores.base import Session


class _Subscription(Protocol):
    def close(self) -> None: ...


class Mailbox:
    """Reads commands only once the store has reported some, so an empty mailbox costs no query.

    Attributes:
        commands: The commands that were read and are not consumed, by position.
        has_news: The store may hold commands that were not read yet.
    """

    _last_position = 0
    _subscription: _Subscription | None = None
    _on_commands: Callable[[], None] | None = None
    _background_read: anyio.Event | None = None
    """Set when the task that reads news ends; None without such a task."""

    def __init__(self, session: Session, writer: SessionWriter, has_commands: bool) -> None:
        self.session = session
        self.commands: dict[int, QueuedCommand] = {}
        self.has_news = has_commands
        self._writer = writer

    def subscribe(self) -> None:
        if self.session.store.has_mailbox:
            self._schedule = portal.make_scheduler()
            self._subscription = self.session.store.subscribe_commands(self.session.id, self._note_news)

    def is_empty(self) -> bool:
        return not (self.has_news or self.commands or self._background_read)

    async def read(self, even_without_news: bool = False) -> None:
        if self._background_read:
            await self._background_read.wait()
        if self.has_news or (even_without_news and self._subscription):
            await self._read_new_commands()

    async def _read_new_commands(self) -> None:
        self.has_news = False
        try:
            stored_commands = await self.session.store.read_commands(self.session.id, self._last_position)
        except BaseException:
            self.has_news = True
            raise
        for stored in stored_commands:
            if stored.position > self._last_position:
                self.commands[stored.position] = decode_command(stored, self.session.id)
                self._last_position = stored.position

    def consume(self, position: int) -> None:
        """Remove a command with the next write, in one transaction with the events that it became."""
        self.commands.pop(position, None)
        self._writer.consume_command(position)

    async def take_from_caller(self, position: int) -> bool:
        """Remove a command that its caller may withdraw at this moment. Returns whether the holder got it."""
        del self.commands[position]
        return await self.session.store.remove_command(self.session.id, position)

    def watch(self, on_commands: Callable[[], None] | None) -> None:
        """From now on, read news at once, also during a model call or a tool, and then call `on_commands`."""
        self._on_commands = on_commands
        if on_commands and self.has_news:
            self._start_background_read()

    def _note_news(self) -> None:
        """Called by the store, from any thread."""
        self.has_news = True
        self._schedule(self._start_background_read)

    def _start_background_read(self) -> None:
        if self._background_read or not (self._on_commands and self.has_news):
            return
        ended = self._background_read = anyio.Event()

        async def read_news() -> None:
            try:
                with contextlib.suppress(StoreError):  # the loop meets the same error at its next step
                    while self.has_news and self._on_commands:
                        await self._read_new_commands()
                        self._notify()
            finally:
                self._background_read = None
                ended.set()

        self._background_task = portal.spawn_task(read_news, contextvars.Context())

    def _notify(self) -> None:
        if self._on_commands:
            self._on_commands()

    def close(self) -> None:
        self._on_commands = None
        if self._subscription:
            self._subscription.close()
            self._subscription = None
