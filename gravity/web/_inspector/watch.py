"""One stream for each page, which tells it when to read again and carries text as a model writes it."""

import asyncio
import contextlib
import hashlib
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.responses import Response, StreamingResponse

from gravity import Event, Session, StoreError
from gravity.web._followers import Follower
from gravity.web._inspector.command import Command, CommandContext
from gravity.web._inspector.overview import get_versions

logger = logging.getLogger("gravity")

_LIVE_EVENT_TYPES = ("model_started", "text_delta", "reasoning_delta", "text_reset", "model_finished")
_LIST_POLL_INTERVAL = 1.0
_KEEP_ALIVE_INTERVAL = 25.0
_STREAM_LIFETIME = 300.0
"""Seconds. The page then connects again, and so is authorised again."""
_MAX_QUEUED_UPDATES = 10_000
_RUN_LOOKBACK = 1_000
"""The number of latest events in which the run of a live event is looked for."""

type _Update = dict[str, Any] | Event


class WatchChanges(Command):
    """Answers with lines of JSON: `session` and `lists` for a possible change, `live` for an event, and `ping`.

    Attributes:
        session: The open session, if there is one.
    """

    session: str | None = None

    async def execute(self, context: CommandContext) -> Response:
        session = None if self.session is None else await context.open_session(self.session)
        lines = _ChangeStream(context, session).iter_lines()
        return StreamingResponse(lines, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


class _ChangeStream:
    def __init__(self, context: CommandContext, session: Session | None) -> None:
        self._context = context
        self._session = session
        self._updates: asyncio.Queue[_Update] = asyncio.Queue(_MAX_QUEUED_UPDATES)
        self._is_own_run: dict[str | None, bool] = {}

    async def iter_lines(self) -> AsyncIterator[str]:
        with self._context.followers.register() as follower, self._listen_to_models():
            tasks = [asyncio.create_task(self._watch_lists(follower))]
            if self._session:
                tasks.append(asyncio.create_task(self._watch_session(self._session, follower)))
            for task in tasks:
                task.add_done_callback(self._end_stream)
            try:
                while update := await self._receive_update():
                    yield f"data: {json.dumps(update)}\n\n"
            finally:
                for task in tasks:
                    task.cancel()

    async def _receive_update(self) -> dict[str, Any] | None:
        """None once the stream has ended."""
        try:
            update = await asyncio.wait_for(self._updates.get(), _KEEP_ALIVE_INTERVAL)
            if not isinstance(update, Event):
                return update
            if await self._check_run(update):
                return {"type": "live", "event": _dump_live_event(update)}
        except TimeoutError:
            pass
        except asyncio.QueueShutDown, StoreError:
            return None
        return {"type": "ping"}

    def _put_update(self, update: _Update) -> None:
        try:
            self._updates.put_nowait(update)
        except asyncio.QueueFull, asyncio.QueueShutDown:
            self._updates.shutdown(immediate=True)  # a page that falls behind connects again, and reads the store

    def _end_stream(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("The inspector could not watch the store", exc_info=error)
        self._updates.shutdown()

    async def _watch_session(self, session: Session, follower: Follower) -> None:
        with session.watch() as watch:
            while not follower.is_closed:
                self._put_update({"type": "session"})
                await follower.wait_for_change(watch, _STREAM_LIFETIME * 2)

    async def _watch_lists(self, follower: Follower) -> None:
        deadline = time.monotonic() + _STREAM_LIFETIME
        sent_version = None
        while not follower.is_closed and time.monotonic() < deadline:
            version = await self._read_list_version()
            if version != sent_version:
                self._put_update({"type": "lists", "version": version})
                sent_version = version
            await asyncio.sleep(_LIST_POLL_INTERVAL)

    async def _read_list_version(self) -> str:
        """A digest of the operator's own part of the overview."""
        operator = self._context.operator
        overview = await self._context.overviews.read_overview(_LIST_POLL_INTERVAL)
        sessions = [info for info in overview.recent_sessions if await operator.owns(info.id)]
        request_ids = [request.id for request in overview.requests if await operator.owns(request.session_id)]
        return hashlib.sha256(json.dumps([get_versions(sessions), request_ids]).encode()).hexdigest()

    @contextlib.contextmanager
    def _listen_to_models(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        emitter = self._context.team.events

        def forward_event(event: Event) -> None:
            if self._session and event.session_id == self._session.id:
                loop.call_soon_threadsafe(self._put_update, event)  # the team may also run on other threads

        for event_type in _LIVE_EVENT_TYPES:
            emitter.add_listener(event_type, forward_event)
        try:
            yield
        finally:
            for event_type in _LIVE_EVENT_TYPES:
                emitter.remove_listener(event_type, forward_event)

    async def _check_run(self, event: Event) -> bool:
        """Whether the event is of this session. Teams on other stores may share the emitter, and use the same id."""
        if self._session and event.run_id not in self._is_own_run:
            self._is_own_run[event.run_id] = False
            for stored_event in await _read_latest_events(self._session):
                self._is_own_run[stored_event.run_id] = True
        return self._is_own_run[event.run_id]


async def _read_latest_events(session: Session) -> list[Event]:
    """At least the last `_RUN_LOOKBACK` events."""
    start = 0
    step = _RUN_LOOKBACK
    while step >= _RUN_LOOKBACK:
        if await session.events(start + step + _RUN_LOOKBACK, limit=1):
            start += step
            step *= 2
        else:
            step //= 2
    return list(await session.events(start))


def _dump_live_event(event: Event) -> dict[str, Any]:
    fields = event.to_dict()
    return {name: fields.get(name) for name in ("type", "run_id", "agent", "internal", "seq", "text")}
