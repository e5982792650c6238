"""A call's access to a session that it does not hold: reading it, waiting for it, and taking its lease."""

import contextlib
import time
from collections.abc import Awaitable, Callable

from gravity._engine.commands import (
    Command,
    SweepCommand,
)
from gravity._engine.lifecycle import execute_command
from gravity._engine.queued_commands import (
    QueuedCommand,
    add_command,
    decode_command,
)
from gravity._engine.registry import AgentRegistry
from gravity._engine.report import TurnReport, build_report
from gravity._engine.stream import EventBuffer
from gravity._journal.scheduler import get_status
from gravity._journal.state import SessionState, TurnState
from gravity._runtime import portal
from gravity._validation.json_data import to_seconds
from gravity.errors import SessionBusyError, StoreError
from gravity.limits import DEFAULT_LIMITS
from gravity.stores._lease import SessionLease, read_state
from gravity.stores._session_lock import make_busy_error
from gravity.stores.base import Store


async def return_lease(store: Store, lease: SessionLease) -> None:
    """Release a lease under which nothing was written."""
    try:
        await portal.run_shielded(lease.release)
        store.state_cache.put(lease.state)
    finally:
        lease.unlock()


class SessionAccess:
    """`deadline`, on the monotonic clock, is when the call stops waiting for the session."""

    _forwarded_seq: int | None = None

    def __init__(self, registry: AgentRegistry, command: Command, stream: EventBuffer | None) -> None:
        self.registry = registry
        self.session = command.session
        self.store = command.session.store
        self._stream = stream
        limits = registry.merge_limits(command.options.limits) or DEFAULT_LIMITS
        self._timeout = 0.0 if isinstance(command, SweepCommand) else to_seconds(limits.wait, "wait")
        self.deadline = time.monotonic() + self._timeout

    def is_inside_holder(self) -> bool:
        """Whether the call comes from a tool or listener of the holder, so that waiting would never end."""
        return self.store.session_lock.is_held_by_current_context(self.session.id)

    def build_busy_error(self) -> SessionBusyError:
        return make_busy_error(self.session.id, self._timeout)

    async def read_state[T](self, read: Callable[[SessionState], T]) -> T:
        return await read_state(self.store, self.session.id, read)

    async def read_length(self) -> int:
        return await self.read_state(lambda state: state.length)

    def get_remaining_time(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    async def execute(self, command: Command, is_own_turn: bool = True) -> TurnReport:
        """Wait for the lease until the call's deadline, and execute `command`. Only its own turn is streamed."""
        requested_at = time.monotonic()
        try:
            lease = await SessionLease.acquire(self.store, self.session.id, self.get_remaining_time())
        except SessionBusyError:
            if self.is_inside_holder():
                raise
            raise self.build_busy_error() from None
        return await execute_command(self.registry, command, lease, requested_at, self._stream if is_own_turn else None)

    async def hold_ticket(self, ticket: QueuedCommand, use: Callable[[int], Awaitable[TurnReport]]) -> TurnReport:
        position, _ = await add_command(self.session, ticket)
        try:
            return await use(position)
        except BaseException:
            with contextlib.suppress(StoreError):  # the next holder takes the ticket for that of a dead caller
                await portal.run_shielded(lambda: self.store.remove_command(self.session.id, position))
            raise

    async def read_commands(self) -> list[QueuedCommand]:
        return [decode_command(stored, self.session.id) for stored in await self.store.read_commands(self.session.id)]

    async def is_queued(self, position: int) -> bool:
        commands = await self.store.read_commands(self.session.id, position - 1)
        return bool(commands) and commands[0].position == position

    async def is_lease_free(self) -> bool:
        lease = await SessionLease.try_acquire(self.store, self.session.id)
        if lease:
            await return_lease(self.store, lease)
        return lease is not None

    async def follow_turn(
        self, find_turn: Callable[[SessionState], TurnState | None], command: Command, deadline: float
    ) -> TurnReport | None:
        """The report on a turn once it has stopped, or on `command` if the lease comes free. None after `deadline`."""
        await self.start_forwarding()

        def build_if_stopped(state: SessionState) -> TurnReport | None:
            turn = find_turn(state)
            if turn is None or (turn is state.turn and get_status(state) not in ("idle", "waiting", "failed")):
                return None
            return None if state.root.phase == "abandoned" else build_report(self.registry, state, turn)

        with self.session.watch() as watch:
            while True:
                report = await self.read_state(build_if_stopped)
                await self._forward_events()
                if report:
                    return report
                requested_at = time.monotonic()
                lease = await SessionLease.try_acquire(self.store, self.session.id)
                if lease and self._forwarded_seq in (None, lease.state.length):
                    return await execute_command(self.registry, command, lease, requested_at, self._stream)
                if lease:  # the stream must first get the last holder's final events
                    await return_lease(self.store, lease)
                    continue
                if requested_at >= deadline:
                    return None
                await watch.wait(min(deadline - requested_at, self.store.change_watcher.max_claim_delay))

    async def start_forwarding(self) -> None:
        """`follow_turn` streams the events that are stored after the first call of this method."""
        if self._stream is not None and self._forwarded_seq is None:
            self._forwarded_seq = await self.read_length()

    async def _forward_events(self) -> None:
        """Give this call's stream the events that another holder has stored."""
        if self._stream is not None and self._forwarded_seq is not None:
            for event in await self.session.events(self._forwarded_seq):
                self._stream.push(event)
                self._forwarded_seq += 1
