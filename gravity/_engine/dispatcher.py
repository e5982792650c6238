"""Delivery of one call's events to listeners and to its stream."""

import inspect
import logging
from collections import deque
from collections.abc import Iterator

from gravity._engine.registry import AgentRegistry
from gravity._engine.stream import EventBuffer
from gravity._runtime import portal
from gravity.emitter import Emitter, Listener
from gravity.events import Event

logger = logging.getLogger("gravity")

_LOGGED_FIELDS = ("tool", "status", "target", "model", "outcome", "error")


class EventDispatcher:
    """Calls listeners one at a time, in the order of the events. A stored event waits in `queue` until it is stored.

    Attributes:
        assertion: The first `AssertionError` of a listener, which is raised to the caller at the end.
    """

    def __init__(self, registry: AgentRegistry, call_emitter: Emitter | None, stream: EventBuffer | None) -> None:
        self.queue: deque[Event] = deque()
        self.stream = stream
        self._registry = registry
        self._call_emitter = call_emitter
        self._emitters: dict[str, tuple[Emitter, ...]] = {}
        self.assertion: AssertionError | None = None
        self._remaining_listeners: Iterator[Listener] | None = None
        """Listeners not yet called for `queue[0]`, so that a cancellation during delivery skips none."""

    def get_emitters(self, agent: str) -> tuple[Emitter, ...]:
        """The emitters for the events of `agent`, from the innermost."""
        emitters = self._emitters.get(agent)
        if emitters is None:
            config = self._registry.configs.get(agent)
            emitters = config.emitters if config else self._registry.emitters
            if self._call_emitter is not None and self._call_emitter not in emitters:
                emitters = (*emitters, self._call_emitter)
            self._emitters[agent] = emitters
        return emitters

    async def deliver(self, stored_length: int, hold_back: int = 0) -> None:
        """Deliver the live events and those up to `stored_length`, except the last `hold_back` of the queue."""
        queue = self.queue
        is_debugging = logger.isEnabledFor(logging.DEBUG)
        while len(queue) > hold_back and ((event := queue[0]).seq or 0) <= stored_length:
            if self._remaining_listeners is None:
                listeners: tuple[Listener, ...] = ()
                for emitter in self._emitters.get(event.agent) or self.get_emitters(event.agent):
                    if emitter.has_listeners:
                        listeners += emitter.listeners_of(event.type)
                self._remaining_listeners = iter(listeners)
                if is_debugging and event.seq:
                    _log_event(event)
            for listener in self._remaining_listeners:
                try:
                    returned = listener(event)
                    if returned is not None and inspect.isawaitable(returned):
                        await returned
                except BaseException as error:
                    self._handle_listener_error(error, event)
            self._remaining_listeners = None
            queue.popleft()
            if self.stream:
                self.stream.push(event)

    def _handle_listener_error(self, error: BaseException, event: Event) -> None:
        if isinstance(error, AssertionError):
            self.assertion = self.assertion or error
        elif isinstance(error, Exception) or portal.is_stray_cancellation(error):
            logger.error("A listener of %s raised", event.type, exc_info=error)
        else:
            raise error

    def discard_unstored(self, stored_length: int) -> list[Event]:
        """Remove and return the first event after `stored_length`, and all that follow it."""
        for index, event in enumerate(self.queue):
            if (event.seq or 0) > stored_length:
                return [self.queue.pop() for _ in range(len(self.queue) - index)][::-1]
        return []


def _log_event(event: Event) -> None:
    values = vars(event)
    details = "".join(f" {name}={values[name]!r}" for name in _LOGGED_FIELDS if name in values)
    logger.debug("%s agent=%r%s session=%r", event.type, event.agent, details, event.session_id)
