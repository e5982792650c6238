"""Cancellation of a call at a chosen checkpoint."""

import asyncio

import anyio

from gravity.testing import CrashingStore


class Canceller:
    """Runs a coroutine that `cancel()` cancels: as an asyncio task if `native`, otherwise in a cancel scope."""

    def __init__(self, native):
        self.native = native
        self.cancel = None

    async def run(self, coroutine):
        """Await `coroutine`, and return whether it was cancelled."""
        if self.native:
            task = asyncio.ensure_future(coroutine)
            self.cancel = task.cancel
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
            return task.cancelled()
        with anyio.CancelScope() as scope:
            self.cancel = scope.cancel
            await coroutine
        return scope.cancelled_caught


class CancellingStore(CrashingStore):
    """Calls `checkpoint()` around each claim and append. Call number `cancel_at`, from 1, cancels `canceller`."""

    def __init__(self, store, canceller, cancel_at):
        super().__init__(store)
        self.canceller = canceller
        self.remaining_checkpoints = cancel_at

    async def checkpoint(self, *_):
        self.remaining_checkpoints -= 1
        if self.remaining_checkpoints == 0:
            self.canceller.cancel()
        await anyio.lowlevel.checkpoint()

    async def claim(self, *args):
        return await self._call_between_checkpoints(super().claim, *args)

    async def append(self, batch):
        return await self._call_between_checkpoints(super().append, batch)

    async def _call_between_checkpoints(self, method, *args):
        await self.checkpoint()
        value = await method(*args)
        await self.checkpoint()
        return value
