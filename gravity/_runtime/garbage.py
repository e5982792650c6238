"""Keeping full garbage collections out of work that allocates many long-lived objects."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

from gravity._runtime.forks import ProcessLocal

_MIN_ITEM_COUNT = 5_000
_MAX_BLOCKS_PER_COLLECTION = 16
"""Freezing resets the collector's counters, so blocks in quick succession could defer it for ever."""


class _Freezer:
    """Counts the blocks that freeze objects, so that the last one unfreezes them."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._block_count = 0
        self._collection_count = 0
        self._blocks_since_collection = 0

    def enter(self) -> bool:
        """Whether the block may freeze objects. Only then must it call `exit`."""
        collection_count = gc.get_stats()[-1]["collections"]
        with self._mutex:
            if collection_count != self._collection_count:
                self._collection_count = collection_count
                self._blocks_since_collection = 0
            if self._blocks_since_collection >= _MAX_BLOCKS_PER_COLLECTION:
                return False
            if self._block_count == 0 and gc.get_freeze_count():
                return False  # the application froze these, and unfreezing would undo that
            self._blocks_since_collection += 1
            self._block_count += 1
            return True

    def exit(self) -> None:
        with self._mutex:
            self._block_count -= 1
            if self._block_count == 0:
                gc.unfreeze()


_freezer = ProcessLocal(_Freezer)


@contextlib.contextmanager
def defer_full_collections(item_count: int) -> Iterator[Callable[[], None]]:
    """Yields a function that exempts all existing objects from collection until the block ends.

    A growing heap triggers one full collection after another, and each stops every thread for a time proportional to
    the heap. Objects that are frozen and unfrozen reach the oldest generation without triggering one. For a small
    `item_count` the function does nothing.
    """
    freezer = _freezer.get()
    if item_count < _MIN_ITEM_COUNT or not freezer.enter():
        yield lambda: None
        return
    try:
        yield gc.freeze
    finally:
        freezer.exit()
