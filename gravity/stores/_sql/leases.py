"""The leases that a store object holds in one process."""

import os
from collections.abc import Callable

from gravity.stores._mailbox import CommandSubscription, notify_subscribers
from gravity.stores._sql.schema import VERSION

_RENEWALS_PER_LEASE = 4
_MAX_RENEWAL_INTERVAL = 3600


class _HeldLease:
    epoch: int | None = None
    """None until the claim has returned."""
    reported_position = 0
    """The holder knows of the commands up to this position, from its claim or from a callback."""
    has_new_commands = False

    def __init__(self) -> None:
        self.subscriptions: set[CommandSubscription] = set()


class LeaseHolder:
    """A store object's identity in one process, and the leases that it renews, by key. Any thread may use it."""

    def __init__(self, lease: float) -> None:
        self.owner = f"v{VERSION}-{os.getpid()}-{os.urandom(8).hex()}"
        self.lease = lease
        self.renewal_interval = min(lease / _RENEWALS_PER_LEASE, _MAX_RENEWAL_INTERVAL)
        self._leases: dict[str, _HeldLease] = {}

    def has_leases(self) -> bool:
        return bool(self._leases)

    def list_keys(self) -> list[str]:
        return list(self._leases.copy())

    def start_renewing(self, key: str) -> None:
        self._leases[key] = _HeldLease()

    def record_claim(self, key: str, epoch: int, last_position: int) -> None:
        if held := self._leases.get(key):
            held.epoch = epoch
            held.reported_position = max(held.reported_position, last_position)

    def stop_renewing(self, key: str, epoch: int | None = None) -> None:
        """With `epoch`, a lease that was claimed again since is left alone."""
        held = self._leases.get(key)
        if held and epoch in (None, held.epoch):
            self._leases.pop(key, None)

    def subscribe_commands(self, key: str, callback: Callable[[], object]) -> CommandSubscription:
        held = self._leases.get(key) or _HeldLease()
        subscription = CommandSubscription(held.subscriptions, callback)
        if held.has_new_commands:
            callback()
        return subscription

    def report_position(self, key: str, last_position: int) -> None:
        """Call the session's subscribers if they do not know of the command at `last_position`."""
        held = self._leases.get(key)
        if held and last_position > held.reported_position:
            # In this order, a concurrent subscription or report can repeat a callback, and cannot skip one.
            held.has_new_commands = True
            notify_subscribers(held.subscriptions)
            held.reported_position = last_position
