"""The cache of replayed session states."""

import copy
import threading
from collections import OrderedDict
from typing import NamedTuple, Self

from gravity._journal.state import SessionState
from gravity._runtime.forks import ProcessLocal

_MAX_STATES = 1_000
_MIN_STATES = 4
"""This many stay whatever their size, or a few large sessions that take turns would evict one another."""
_MAX_BYTES = 256_000_000
_BYTES_PER_EVENT = 1_000
"""An estimate of the objects that an event adds to a state, beside its text."""


class _Key(NamedTuple):
    namespace: str
    session_id: str
    is_spare: bool


class _Entries:
    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.states: OrderedDict[_Key, SessionState] = OrderedDict()
        self._byte_count = 0

    def add(self, key: _Key, state: SessionState) -> None:
        self.pop(key)
        self.states[key] = state
        self._byte_count += _estimate_bytes(state)

    def pop(self, key: _Key) -> SessionState | None:
        state = self.states.pop(key, None)
        if state is not None:
            self._byte_count -= _estimate_bytes(state)
        return state

    def evict(self) -> None:
        while len(self.states) > _MAX_STATES or (self._byte_count > _MAX_BYTES and len(self.states) > _MIN_STATES):
            self.pop(next(iter(self.states)))


def _estimate_bytes(state: SessionState) -> int:
    return state.size + state.length * _BYTES_PER_EVENT


class StateCache:
    """The most recently used states. `take` removes the state that it returns, so no two callers share one.

    A session can have a spare state too. Without it, reading during a run would replay the whole journal every turn.
    """

    def __init__(self) -> None:
        self._entries = ProcessLocal(_Entries)
        self._namespace = ""

    def with_namespace(self, namespace: str) -> Self:
        """A cache with its own states, within the limits of this one."""
        cache = copy.copy(self)
        cache._namespace = namespace
        return cache

    def take(self, session_id: str) -> SessionState:
        """A cached state, which may be out of date, or else an empty one."""
        entries = self._entries.get()
        with entries.mutex:
            state = entries.pop(_Key(self._namespace, session_id, False)) or entries.pop(
                _Key(self._namespace, session_id, True)
            )
        return state or SessionState(session_id)

    def put(self, state: SessionState) -> None:
        """`state` must hold stored events only, and the caller must not use it afterwards."""
        entries = self._entries.get()
        key = _Key(self._namespace, state.session_id, False)
        with entries.mutex:
            if previous := entries.pop(key):
                entries.add(_Key(self._namespace, state.session_id, True), previous)
            entries.add(key, state)
            entries.evict()

    def discard(self, session_id: str) -> None:
        while self.take(session_id).length:
            pass
