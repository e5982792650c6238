"""Encoding Gravity's events as the server-sent events of one AG-UI run."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ag_ui import core as agui
from pydantic_core import to_jsonable_python

from gravity import Event, Result, Session, Team, events
from gravity.transcript import GENERATED_ID_PREFIX, Message, drop_withdrawn_events, extract_messages, is_customer_facing
from gravity.web._access import Caller, Customer, Operator
from gravity.web._client_tools import is_client_tool_request
from gravity.web._requests import make_interrupt
from gravity.web._snapshot import build_snapshot
from gravity.web._state import ConversationState
from gravity.web._work_encoder import AGUIEvents, CustomerWorkEncoder, OperatorWorkEncoder, WorkEncoder

_REFUSAL_ERROR_TYPES = ("GuardError", "ContentFilterError")
_STATE_EVENT_TYPES = ("state_changed", "parallel_joined", "rewound")


@dataclass(frozen=True)
class ClientRun:
    """A run's id, and the user messages and tool results that the client sent in it, which are not echoed."""

    id: str
    message_ids: Collection[str] = ()
    result_call_ids: Collection[str] = ()


class AGUIEncoder:
    """Encodes what one caller may see. Each `encode_` method returns the text to send next."""

    def __init__(self, team: Team, session: Session, caller: Caller, state: ConversationState, run: ClientRun) -> None:
        self.team = team
        self.session = session
        self.state = state
        self._caller = caller
        self._run_id = run.id
        self._client_message_ids = run.message_ids
        self._open_message_id: str | None = None
        self._open_reasoning_id: str | None = None
        self._sent_values: dict[str, Any] = {}
        self._work: WorkEncoder
        if isinstance(caller, Operator):
            self._work = OperatorWorkEncoder(state, run.result_call_ids)
        else:
            self._work = CustomerWorkEncoder(state, run.result_call_ids, caller)

    async def encode_start(self) -> str:
        started = agui.RunStartedEvent(
            thread_id=self.session.id, run_id=self._run_id, protocol_version=agui.PROTOCOL_VERSION
        )
        return _encode_frames(started, *await self._convert_state_values())

    async def encode_stored_events(self, stored_events: Sequence[Event]) -> str:
        """Consecutive events. A turn that is withdrawn within them is not sent."""
        last_sent_seq = self.state.seq
        kept_seqs = {event.seq for event in drop_withdrawn_events(stored_events)}
        frames = []
        for event in stored_events:
            withdraws_sent_events = isinstance(event, events.Rewound) and event.message <= last_sent_seq
            if event.seq in kept_seqs or withdraws_sent_events:
                frames.append(await self.encode_event(event))
            else:
                self.state.apply_event(event)
        return "".join(frames)

    async def encode_event(self, event: Event) -> str:
        if event.seq is not None:
            if event.seq <= self.state.seq:
                return ""
            return _encode_frames(*await self._convert_stored_event(event), seq=event.seq)
        if not is_customer_facing(self.team, event):
            return ""
        # The reply is normally the next stored event, so it has the same id live and in a replay.
        message_id = f"{GENERATED_ID_PREFIX}{self.state.seq + 1}"
        match event:
            case events.TextDelta() if event.text:
                message = Message(self._open_message_id or message_id, event.agent, event.text)
                return _encode_frames(*self._append_text(message))
            case events.ReasoningDelta() if event.text and self._may_see_reasoning():
                return _encode_frames(*self._append_reasoning(f"{message_id}-reasoning", event.text))
            case events.TextReset() if self._open_message_id:
                return await self.encode_snapshot()  # the protocol's only way to retract text
        return ""

    async def encode_snapshot(self) -> str:
        return _encode_frames(*await self._convert_thread())

    async def encode_result(self, result: Result) -> str:
        if result.error:
            return self.encode_failure(result.error[0])
        requests = [await self.state.read_request(self.session, request.id) for request in result.pending]
        finished = agui.RunFinishedEvent(
            thread_id=self.session.id,
            run_id=self._run_id,
            result=to_jsonable_python(result.output),
            outcome=self._build_outcome(result, requests),
            usage=self._work.build_usage(),
        )
        request_events = [each for request in requests for each in self._convert_open_request(request)]
        return _encode_frames(
            *self._end_message(), *request_events, *self._work.close(None), finished, seq=self.state.seq
        )

    def encode_failure(self, error_type: str) -> str:
        if error_type in _REFUSAL_ERROR_TYPES:
            message = "The message or its answer was refused."
            customer_code = "refused"
        else:
            message = "The turn failed."
            customer_code = "failed"
        return self.encode_error(message, error_type if isinstance(self._caller, Operator) else customer_code)

    def encode_error(self, message: str, code: str) -> str:
        error = agui.RunErrorEvent(message=message, code=code, usage=self._work.build_usage())
        return _encode_frames(*self._end_message(), *self._work.close(code), error, seq=self.state.seq)

    def _build_outcome(self, result: Result, requests: list[events.RequestOpened]) -> agui.RunFinishedOutcome:
        # A person who holds the session and a wait for a signal are no interrupts, since the chat continues.
        interrupts = [
            make_interrupt(request, self._caller)
            for request in requests
            if request.kind in ("approval", "ask") and not is_client_tool_request(request)
        ]
        if interrupts:
            return agui.RunFinishedInterruptOutcome(interrupts=interrupts)
        if result.status == "cancelled":
            return agui.RunFinishedCancelledOutcome()
        call_ids = [request.call_id for request in requests if request.call_id and is_client_tool_request(request)]
        return agui.RunFinishedSuccessOutcome(pending_tool_call_ids=call_ids or None)

    def _convert_open_request(self, request: events.RequestOpened) -> AGUIEvents:
        is_approvable = request.kind == "approval" and self._caller.may_answer(request.kind, request.tool)
        if is_approvable or is_client_tool_request(request):
            yield from self._work.convert_requested_call(request)
        elif request.kind == "human":
            yield agui.CustomEvent(name="human", value={"agent": request.agent})
        elif request.kind == "signal":
            value = {"signal": request.signal} if isinstance(self._caller, Operator) else {}
            yield agui.CustomEvent(name="waiting", value=value)

    async def _convert_stored_event(self, event: Event) -> list[agui.BaseEvent]:
        if isinstance(event, events.RequestResolved):
            await self.state.read_request(self.session, event.request_id)  # the call's result needs it
        messages = extract_messages(self.team, event)
        # An event was stored during the model call, so the streamed text has another id than its stored message.
        has_other_id = bool(messages) and self._open_message_id not in (None, messages[0].id)
        needs_snapshot = has_other_id or isinstance(event, events.Rewound)
        converted: list[agui.BaseEvent] = []
        if isinstance(event, events.ModelFinished):
            converted += self._end_reasoning()
        if not needs_snapshot:
            converted += self._convert_messages(messages)
        converted += self._work.apply_event(event)
        if needs_snapshot:
            converted += await self._convert_thread()
        if event.type in _STATE_EVENT_TYPES:
            converted += await self._convert_state_values()
        return converted

    def _convert_messages(self, messages: list[Message]) -> AGUIEvents:
        for message in messages:
            is_known_to_client = message.id == self._open_message_id or message.id in self._client_message_ids
            if message.text and not is_known_to_client:
                yield from self._append_text(message)
            yield from self._end_message()

    async def _convert_thread(self) -> list[agui.BaseEvent]:
        self._client_message_ids = ()  # the snapshot removes those that are not stored yet
        self._work.forget_calls()
        return [*self._end_message(), build_snapshot(self.team, await self.session.events(limit=self.state.seq))]

    async def _convert_state_values(self) -> list[agui.BaseEvent]:
        """The session's latest state, if the part that the caller may see differs from what this run has sent."""
        caller = self._caller
        if isinstance(caller, Customer) and not caller.sees_state:
            return []
        values = await self.session.state()
        if isinstance(caller, Customer):
            values = {name: value for name, value in values.items() if name in caller.sees_state}
        if values == self._sent_values:
            return []
        self._sent_values = values
        return [agui.StateSnapshotEvent(snapshot=values)]

    def _may_see_reasoning(self) -> bool:
        return isinstance(self._caller, Operator) or self._caller.sees_reasoning

    def _append_text(self, message: Message) -> AGUIEvents:
        yield from self._end_reasoning()
        if self._open_message_id != message.id:
            yield from self._end_message()
            self._open_message_id = message.id
            if message.agent is None:
                yield agui.TextMessageStartEvent(message_id=message.id, role="user")
            else:
                yield from self._work.switch_step(message.agent)
                yield agui.TextMessageStartEvent(message_id=message.id, role="assistant", name=message.agent)
        yield agui.TextMessageContentEvent(message_id=message.id, delta=message.text)

    def _end_message(self) -> AGUIEvents:
        yield from self._end_reasoning()
        if self._open_message_id is not None:
            yield agui.TextMessageEndEvent(message_id=self._open_message_id)
            self._open_message_id = None

    def _append_reasoning(self, message_id: str, text: str) -> AGUIEvents:
        if self._open_reasoning_id is None:
            self._open_reasoning_id = message_id
            yield agui.ReasoningStartEvent(message_id=message_id)
            yield agui.ReasoningMessageStartEvent(message_id=message_id)
        yield agui.ReasoningMessageContentEvent(message_id=self._open_reasoning_id, delta=text)

    def _end_reasoning(self) -> AGUIEvents:
        if self._open_reasoning_id is not None:
            yield agui.ReasoningMessageEndEvent(message_id=self._open_reasoning_id)
            yield agui.ReasoningEndEvent(message_id=self._open_reasoning_id)
            self._open_reasoning_id = None


def _encode_frames(*agui_events: agui.BaseEvent, seq: int | None = None) -> str:
    """The last frame carries `seq` as its id, so a client that has the id has every frame of that stored event."""
    frames = [f"data: {json.dumps(event.model_dump(by_alias=True, exclude_none=True))}\n\n" for event in agui_events]
    if frames and seq:
        frames[-1] = f"id: {seq}\n{frames[-1]}"
    return "".join(frames)
