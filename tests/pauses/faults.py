"""The faults that the state-machine test injects, and the store that injects those of storage."""

import json
from dataclasses import dataclass

from gravity import StoreError
from tests.cancellation import Canceller, CancellingStore


@dataclass(frozen=True)
class WriteFailure:
    """Write number `write`, from 1, raises after it is `stored` or before. If `fatal`, so does every later call."""

    write: int
    stored: bool
    fatal: bool


@dataclass(frozen=True)
class LostResult:
    """A crash before the first `tool_finished` is stored. A write chosen at random is seldom this one."""


@dataclass(frozen=True)
class Cancellation:
    """The call is cancelled at checkpoint number `checkpoint`: as an asyncio task if `native`, else by a scope."""

    checkpoint: int
    native: bool


@dataclass(frozen=True)
class ToolTimeout:
    """Every tool hangs after its side effect, until its timeout."""


@dataclass(frozen=True)
class DroppedConnection:
    """Every tool raises `OutcomeUnknownError` after its side effect."""


@dataclass(frozen=True)
class HookFailure:
    """The hook with this name raises `HookError`."""

    hook: str


class HookError(Exception):
    pass


class FaultyStore(CancellingStore):
    """One store object serves every step, so that whatever a fault leaves in its cache is used by the next step."""

    def __init__(self, store):
        super().__init__(store, Canceller(native=False), cancel_at=0)
        self.journal_lengths = {}
        self.set_fault(None)

    def set_fault(self, fault):
        self.fault = fault
        self.dead = False
        self.write_count = 0
        self.remaining_checkpoints = 0
        if isinstance(fault, Cancellation):
            self.canceller = Canceller(native=fault.native)
            self.remaining_checkpoints = fault.checkpoint

    async def append(self, batch):
        self.write_count += 1
        self.journal_lengths[batch.session_id] = batch.start + len(batch.facts)
        match self.fault:
            case LostResult() if any(json.loads(event)["type"] == "tool_finished" for event in batch.facts):
                self.dead = True
            case WriteFailure(write, stored, fatal) if write == self.write_count:
                if stored:
                    await super().append(batch)
                self.dead = fatal
                raise StoreError(f"Injected {self.fault}.")
        return await super().append(batch)
