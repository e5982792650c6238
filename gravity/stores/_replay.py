"""Reading and replaying journals, in slices that keep the event loop responsive."""

import functools
import time
from collections.abc import Callable
from typing import Protocol

import anyio.lowlevel

from gravity._journal.codec import decode_event, mark_internal
from gravity._journal.reducer import begin_replay, replay_records
from gravity._journal.reducer.rewinds import has_rewind
from gravity._journal.state import SessionState
from gravity._runtime.garbage import defer_full_collections
from gravity.events import AnyEvent
from gravity.stores._state_cache import StateCache

PAGE_SIZE = 2_000
"""The most rows that one read returns."""
_SLICE_SIZE = 32
_SLICE_SECONDS = 0.004


class JournalReader(Protocol):
    """The part of `Store` that this module uses."""

    state_cache: StateCache

    async def read(self, session_id: str, after: int, limit: int | None) -> list[str]: ...


async def process_in_slices[T](items: list[T], process: Callable[[list[T]], object]) -> None:
    """Call `process` on consecutive slices of `items`, and let other tasks run every few milliseconds."""
    if len(items) <= _SLICE_SIZE:
        process(items)
        return
    with defer_full_collections(len(items)) as exempt_new_objects:
        deadline = time.monotonic() + _SLICE_SECONDS
        for start in range(0, len(items), _SLICE_SIZE):
            process(items[start : start + _SLICE_SIZE])
            if time.monotonic() >= deadline:
                exempt_new_objects()
                await anyio.lowlevel.checkpoint()
                deadline = time.monotonic() + _SLICE_SECONDS


async def read_encoded_events(store: JournalReader, session_id: str, after: int, limit: int | None) -> list[str]:
    """`store.read`, a page at a time. The result never mixes a deleted journal with its successor."""
    encoded: list[str] = []
    while True:
        page_size = PAGE_SIZE if limit is None else min(PAGE_SIZE, limit - len(encoded))
        overlap = encoded[-1:]
        page = await store.read(session_id, after + len(encoded) - len(overlap), page_size + len(overlap))
        if page[: len(overlap)] != overlap:
            encoded = []
            continue
        encoded += page[len(overlap) :]
        if len(page) - len(overlap) < page_size or len(encoded) == limit:
            return encoded
        await anyio.lowlevel.checkpoint()


async def decode_events(store: JournalReader, encoded: list[str], session_id: str, after: int) -> list[AnyEvent]:
    """Decode the events that follow the first `after` of a journal."""
    events: list[AnyEvent] = []

    def decode_slice(texts: list[str]) -> None:
        for seq, text in enumerate(texts, after + len(events) + 1):
            events.append(decode_event(text, session_id, seq))

    await process_in_slices(encoded, decode_slice)
    if events and events[0].v == 1:  # that format did not store `internal`
        internal_seqs = await read_state(store, session_id, lambda state: state.internal_seqs)
        return [mark_internal(event) if event.seq in internal_seqs else event for event in events]
    return events


def get_overlap_position(state: SessionState) -> int:
    """Where to read from, to get the last event of `state` again and all that follow it."""
    return max(state.length - 1, 0)


async def catch_up(store: JournalReader, state: SessionState, encoded: list[str]) -> SessionState:
    """Bring `state` up to date with the events that were read from `get_overlap_position(state)` on.

    They begin with `state.last_record`, unless the session was deleted since. After that, and after a rewind, the
    whole journal is replayed on a new state.
    """
    if state.length:
        if encoded and encoded[0] == state.last_record and not has_rewind(encoded[1:]):
            encoded = encoded[1:]
        else:
            state = SessionState(state.session_id)
            encoded = await read_encoded_events(store, state.session_id, 0, None)
    if encoded:
        state = state if state.length else begin_replay(state.session_id, encoded)
        await process_in_slices(encoded, functools.partial(replay_records, state))
    return state


async def load_state(store: JournalReader, session_id: str) -> SessionState:
    """The state of what is stored now, which the caller owns and may change. Takes no lease."""
    state = store.state_cache.take(session_id)
    return await catch_up(store, state, await read_encoded_events(store, session_id, get_overlap_position(state), None))


async def read_state[T](store: JournalReader, session_id: str, read: Callable[[SessionState], T]) -> T:
    """Apply `read` to the state of what is stored now. It must neither change the state nor keep it."""
    state = await load_state(store, session_id)
    try:
        return read(state)
    finally:
        store.state_cache.put(state)
