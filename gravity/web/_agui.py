"""The AG-UI endpoint: POST runs a turn, GET sends the events that a client missed, and two routes reach a turn."""

import asyncio
import copy
import time
import uuid
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field
from pydantic.alias_generators import to_camel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from gravity import Event, Result, Session, Team, events
from gravity.web._access import Caller, Customer, Operator
from gravity.web._client_context import add_client_context
from gravity.web._client_tools import parse_client_tools
from gravity.web._encoder import AGUIEncoder, ClientRun
from gravity.web._followers import FollowerRegistry
from gravity.web._http import Seq, make_json_response, read_body, validate_data
from gravity.web._run_input import RunInput, read_turn_input
from gravity.web._state import ConversationState
from gravity.web._supervisor import ServerStoppingError, Turn, TurnSupervisor, TurnUpdate

_PAGE_SIZE = 1_000
_KEEP_ALIVE_INTERVAL = 25.0
"""Below 30 s, the shortest idle timeout that proxies commonly have."""
_KEEP_ALIVE_FRAME = ": \n\n"
_FOLLOW_TIMEOUT = 600.0


class _Cursor(BaseModel):
    after: Seq | None = None


class _FollowQuery(BaseModel):
    thread_id: str = Field(alias="threadId")
    wait: bool = False


class _CancelBody(BaseModel, alias_generator=to_camel):
    thread_id: str


class _SignalBody(BaseModel, alias_generator=to_camel, extra="forbid"):
    thread_id: str
    signal: str
    data: Any = None
    message_id: str | None = None


@dataclass(frozen=True)
class ClientPolicy:
    """What a run may bring besides messages, as the options `client_tools` and `client_context` of `App` say."""

    tools: Collection[str] | bool
    allows_context: bool


class AGUIEndpoint:
    def __init__(self, supervisor: TurnSupervisor, followers: FollowerRegistry, policy: ClientPolicy) -> None:
        self._policy = policy
        self._team = supervisor.team
        self._supervisor = supervisor
        self._followers = followers

    async def run_turn(self, request: Request, caller: Caller) -> Response:
        run_input = await read_body(request, RunInput)
        session = await self._open_session(caller, run_input.thread_id)
        cursor = await _read_cursor(request, session)
        turn_input = await read_turn_input(self._team, session, caller, run_input)
        turn = Turn(session, copy.replace(turn_input, team=self._extend_team(run_input)), has_reader=True)
        first_update = await self._supervisor.start_turn(turn)
        start_seq = cursor or 0
        if cursor is None and isinstance(first_update, Event):
            start_seq = (first_update.seq or 1) - 1
        state = await ConversationState.load(self._team, session, start_seq)
        message_ids = {message.id for message in turn_input.messages}
        run = ClientRun(run_input.run_id, message_ids, run_input.index_tool_results())
        encoder = AGUIEncoder(self._team, session, caller, state, run)
        return _make_sse_response(_stream_turn(encoder, turn, first_update, has_cursor=cursor is not None))

    async def follow_thread(self, request: Request, caller: Caller) -> Response:
        query = validate_data(_FollowQuery, dict(request.query_params))
        session = await self._open_session(caller, query.thread_id)
        state = await ConversationState.load(self._team, session, await _read_cursor(request, session) or 0)
        encoder = AGUIEncoder(self._team, session, caller, state, ClientRun(uuid.uuid4().hex))
        return _make_sse_response(self._stream_stored_events(encoder, must_wait=query.wait))

    async def cancel_turn(self, request: Request, caller: Caller) -> Response:
        body = await read_body(request, _CancelBody)
        session = await self._open_session(caller, body.thread_id)
        if isinstance(caller, Customer) and await self._waits_for_others(session, caller):
            raise HTTPException(403, "The turn waits for someone else, so only an operator can cancel it.")
        # Not bounded by `max_turns`: a server at its limit must still be able to stop turns.
        result = await self._team.cancel_turn(session, by=caller.name)
        return make_json_response({"status": result.status})

    async def send_signal(self, request: Request, caller: Caller) -> Response:
        if not isinstance(caller, Operator):
            raise HTTPException(403, "Only an operator may send a signal.")
        body = await read_body(request, _SignalBody)
        session = await self._open_session(caller, body.thread_id)
        if not await session.events(limit=1):
            raise HTTPException(404, "There is no such thread.")
        result = await self._team.send_signal(session, body.signal, body.data, body.message_id)
        return make_json_response({"duplicate": result.duplicate}, 202)

    async def _waits_for_others(self, session: Session, customer: Customer) -> bool:
        """Whether a request that `customer` cannot answer is open, and no turn runs."""
        if all(customer.may_answer(request.kind, request.tool) for request in await session.pending()):
            return False
        state = ConversationState(self._team)
        for event in await session.events():
            state.apply_event(event)
        return not state.is_running

    def _extend_team(self, run_input: RunInput) -> Team:
        team = self._team
        if run_input.context and self._policy.allows_context:
            team = add_client_context(team, run_input.context)
        if tools := parse_client_tools(run_input.tools or [], self._policy.tools):
            team = team.with_tools(tools)
        return team

    async def _open_session(self, caller: Caller, thread_id: str) -> Session:
        if not await caller.owns(thread_id):
            raise HTTPException(403, "This thread is not yours.")
        session = self._team.store.session(thread_id)
        if not thread_id and not await session.events(limit=1):
            raise HTTPException(422, "threadId is empty. Give each conversation an id of its own.")
        return session

    async def _stream_stored_events(self, encoder: AGUIEncoder, must_wait: bool) -> AsyncIterator[str]:
        """Send the events of any worker until the turn ends or pauses. With `must_wait`, at least one new event."""
        deadline = time.monotonic() + _FOLLOW_TIMEOUT
        with self._followers.register() as follower, encoder.session.watch() as watch:
            yield await encoder.encode_start()
            has_changed = True
            while not follower.is_closed and time.monotonic() < deadline:
                if not has_changed:
                    yield _KEEP_ALIVE_FRAME
                elif (new_events := await encoder.state.read_new_events(encoder.session, _PAGE_SIZE)) is None:
                    yield encoder.encode_error("The thread was deleted.", "deleted")
                    return
                elif new_events:
                    yield await encoder.encode_stored_events(new_events)
                    must_wait = False
                    continue
                elif not must_wait and (last_frames := await _encode_turn_end(encoder)):
                    yield last_frames
                    return
                # Timeouts fall on whole seconds, so that one iteration of the loop serves many idle streams.
                has_changed = await follower.wait_for_change(watch, _KEEP_ALIVE_INTERVAL - time.monotonic() % 1)


async def _stream_turn(
    encoder: AGUIEncoder, turn: Turn, first_update: Event | Result, has_cursor: bool
) -> AsyncIterator[str]:
    is_repeat = not turn.input.answers or isinstance(first_update, Result)
    message_ids = {message.id for message in turn.input.messages}
    update: TurnUpdate | None = first_update
    try:
        yield await encoder.encode_start()
        if isinstance(first_update, Result):
            missed_events = await encoder.session.events(encoder.state.seq)
            if has_cursor:
                yield await encoder.encode_stored_events(missed_events)
            else:
                for event in missed_events:
                    encoder.state.apply_event(event)
        while not isinstance(update, Result | Exception):
            if update is None:
                yield _KEEP_ALIVE_FRAME
            elif frames := await _encode_skipped_events(encoder, update) + await encoder.encode_event(update):
                yield frames
            if isinstance(update, events.UserMessage) and update.message_id in message_ids:
                is_repeat = False
            update = await _receive_update(turn)
    finally:
        turn.detach_reader()

    # After a repeat the client may have any part of the answer. A worker may have answered an earlier message.
    needs_snapshot = is_repeat or len(turn.input.messages) > 1
    if needs_snapshot and not has_cursor:
        yield await encoder.encode_snapshot()
    match update:
        case Result():
            yield await encoder.encode_result(update)
        case ServerStoppingError():
            yield encoder.encode_error(update.detail, "interrupted")
        case _:
            yield encoder.encode_failure(type(update).__name__)


async def _encode_skipped_events(encoder: AGUIEncoder, update: Event) -> str:
    """The stored events between the encoder's position and `update`, which other calls stored."""
    skipped_count = (update.seq or 0) - 1 - encoder.state.seq
    if skipped_count <= 0:
        return ""
    return await encoder.encode_stored_events(await encoder.session.events(encoder.state.seq, limit=skipped_count))


async def _receive_update(turn: Turn) -> TurnUpdate | None:
    """None if there is no update within the keep-alive interval."""
    try:
        async with asyncio.timeout(_KEEP_ALIVE_INTERVAL):
            return await turn.updates.get()
    except TimeoutError:
        return None


async def _encode_turn_end(encoder: AGUIEncoder) -> str | None:
    """The run's last frames, or None while the turn has work left."""
    state = encoder.state
    if state.is_running:
        return None
    if state.error_type:
        return encoder.encode_failure(state.error_type)
    result = await encoder.team.peek(encoder.session, at=state.seq)
    if result.status == "waiting" and not result.pending:
        return None
    return await encoder.encode_result(result)


async def _read_cursor(request: Request, session: Session) -> int | None:
    """The `seq` of the last stored event that the client has, if it sent one."""
    text = request.headers.get("last-event-id") or request.query_params.get("after")
    cursor = validate_data(_Cursor, {"after": text}).after
    if cursor and not await session.events(cursor - 1, limit=1):
        raise HTTPException(409, "The thread has no event with that id. Read it again from the start.")
    return cursor


def _make_sse_response(frames: AsyncIterator[str]) -> Response:
    return StreamingResponse(frames, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
