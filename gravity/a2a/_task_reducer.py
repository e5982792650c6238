"""A served task: a fold over the events of one turn, with only what its caller may see."""

import base64
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from a2a.utils.errors import TaskNotFoundError

from gravity import Event, GuardError, Team, events
from gravity.a2a._parts import build_parts, build_text_part, build_value_part
from gravity.aliases import Json
from gravity.toolkit import replace_surrogates
from gravity.transcript import extract_messages

type MayAnswer = Callable[[str, str | None], bool]
"""Whether the caller may answer a request, given its kind and its tool."""

_TASK_ID = re.compile(r"(?P<seq>[1-9][0-9]{0,14})\.(?P<milliseconds>[0-9]{1,15})\.(?P<context>[A-Za-z0-9_-]+)")


@dataclass(frozen=True)
class TaskId:
    """The event that began a task. Its time tells it from that of a deleted session with the same id."""

    context_id: str
    seq: int
    milliseconds: int

    @classmethod
    def from_event(cls, event: Event) -> Self:
        return cls(event.session_id, event.seq or 0, int(event.time * 1000))

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _TASK_ID.fullmatch(text)
        if match is None:
            raise TaskNotFoundError
        try:
            context_id = base64.urlsafe_b64decode(match["context"] + "==").decode()
        except ValueError:
            raise TaskNotFoundError from None
        return cls(context_id, int(match["seq"]), int(match["milliseconds"]))

    def __str__(self) -> str:
        context = base64.urlsafe_b64encode(self.context_id.encode()).decode().rstrip("=")
        return f"{self.seq}.{self.milliseconds}.{context}"


class TaskReducer:
    """The state of a task after the events applied so far. A terminal state is final.

    Attributes:
        seq: That of the last event applied.
        artifacts: The answer, once the task is completed.
        is_replaced: A later turn has begun, and the task only waits for a request that was kept open.
    """

    def __init__(self, team: Team, may_answer: MayAnswer, start: events.UserMessage) -> None:
        self.id = TaskId.from_event(start)
        self.seq = self.id.seq
        self.is_replaced = False
        self._team = team
        self._may_answer = may_answer
        self._time = start.time
        self._is_running = start.run_id is not None or not start.same_turn
        self._began_while_held = start.same_turn
        self._requests: dict[str, events.RequestOpened] = {}
        self._history: list[Message] = []
        self._person_message: Message | None = None
        self._final_status: TaskStatus | None = None
        self.artifacts: list[Artifact] = []
        self._add_messages(start)
        if start.refused:
            self._reject()

    @property
    def is_terminal(self) -> bool:
        return self._final_status is not None

    @property
    def is_suspended(self) -> bool:
        """Whether nothing runs until someone answers, or a signal comes."""
        return not self._is_running

    def get_question(self) -> events.RequestOpened | None:
        """The oldest open request that the caller may answer."""
        answerable = (each for each in self._requests.values() if self._may_answer(each.kind, each.tool))
        return next(answerable, None)

    def waits_for_others(self) -> bool:
        """Whether a request is open that the caller may not answer."""
        return self._is_held() or not all(self._may_answer(each.kind, each.tool) for each in self._requests.values())

    def is_held_by_person(self) -> bool:
        """Whether a person has written to the caller, and waits for a reply."""
        return self._person_message is not None

    def has_message(self, message_id: str) -> bool:
        """Whether the caller has sent this message."""
        return any(each.message_id == message_id and each.role == Role.ROLE_USER for each in self._history)

    def apply_events(self, new_events: Sequence[Event]) -> None:
        for event in new_events:
            if self.is_terminal:
                return
            self.seq = event.seq or 0
            resolves_own_request = isinstance(event, events.RequestResolved) and event.request_id in self._requests
            if resolves_own_request or not self.is_replaced:
                self._time = event.time
                self._apply_event(event)

    def _apply_event(self, event: Event) -> None:
        match event:
            case events.UserMessage(same_turn=False, refused=False):
                self._replace()
            case events.PromptFired() if not self._is_held():
                self._replace()
            case events.Rewound():
                self._finish(TaskState.TASK_STATE_CANCELED, "The task was withdrawn.")
            case events.InputRefused(results=None) if event.message == self.id.seq:
                self._reject()
            case events.RequestOpened():
                self._requests[event.request_id] = event
                if self._may_answer(event.kind, event.tool):
                    self._history.append(self._build_question(event))
            case events.RequestResolved():
                self._close_request(event)
            case _ if event.branch is not None:
                pass  # the root's runs say where the turn stands
            case events.RunStarted() | events.RunResumed() | events.TurnSubmitted() | events.HandoffStarted():
                self._is_running = True
                self._person_message = None
            case events.RunSuspended():
                self._is_running = event.reason == "handoff"
            case events.RunCompleted():
                self._complete(event.output)
            case events.RunCancelled(ends_turn=True):
                self._finish(TaskState.TASK_STATE_CANCELED)
            case events.RunFailed():
                self._apply_failure(event)
            case _:
                self._add_messages(event)

    def _is_held(self) -> bool:
        return self._began_while_held or any(request.kind == "human" for request in self._requests.values())

    def _replace(self) -> None:
        self.is_replaced = True
        self._is_running = False
        if not self._requests:
            self._finish(TaskState.TASK_STATE_CANCELED, "A later turn replaced this task.")

    def _close_request(self, event: events.RequestResolved) -> None:
        self._began_while_held = False
        was_open = self._requests.pop(event.request_id, None) is not None
        if self._requests or not was_open:
            return
        if event.outcome != "cancelled":
            self._is_running = True
            self.is_replaced = False  # the run that reports the outcome completes the task
        elif self.is_replaced:
            self._replace()

    def _apply_failure(self, event: events.RunFailed) -> None:
        will_continue = event.crashed or event.retry_at is not None
        if will_continue and not (event.ends_turn or event.abandoned):
            return
        if event.error == GuardError.__name__:
            self._reject()
        else:  # the error's text may name agents, tools and models
            self._finish(TaskState.TASK_STATE_FAILED, f"The task failed with {event.error}.")

    def _reject(self) -> None:
        self._finish(TaskState.TASK_STATE_REJECTED, "The message or its answer was refused.")

    def _complete(self, output: Json) -> None:
        if output is not None:
            self.artifacts.append(Artifact(artifact_id="answer", name="answer", parts=[build_value_part(output)]))
        self._finish(TaskState.TASK_STATE_COMPLETED)

    def _finish(self, state: TaskState, text: str | None = None) -> None:
        message = None if text is None else self._build_message(f"status-{self.seq}", [build_text_part(text)])
        self._final_status = _build_status(state, self._time, message)

    def _add_messages(self, event: Event) -> None:
        for each in extract_messages(self._team, event):
            role = Role.ROLE_USER if each.agent is None else Role.ROLE_AGENT
            message = self._build_message(replace_surrogates(each.id), build_parts(each.content), role)
            self._history.append(message)
            is_from_person = isinstance(event, events.AgentMessage) and event.by is not None
            self._person_message = message if is_from_person else None

    def _build_message(self, message_id: str, parts: list[Part], role: Role = Role.ROLE_AGENT) -> Message:
        return Message(
            message_id=message_id, context_id=self.id.context_id, task_id=str(self.id), role=role, parts=parts
        )

    def _build_question(self, request: events.RequestOpened) -> Message:
        parts = [build_text_part(request.message)]
        if request.kind == "approval":
            parts.append(build_value_part({"tool": request.tool, "args": request.args}))
            parts.append(build_text_part('Reply with {"approved": true} or {"approved": false}.'))
        elif request.schema not in (None, {"type": "string"}):
            parts.append(build_value_part({"answerSchema": request.schema}))
        return self._build_message(request.request_id, parts)

    def build_status(self) -> TaskStatus:
        if self._final_status is not None:
            return self._final_status
        if self.is_suspended and (question := self.get_question()):
            return _build_status(TaskState.TASK_STATE_INPUT_REQUIRED, question.time, self._build_question(question))
        if self._person_message is not None:
            return _build_status(TaskState.TASK_STATE_INPUT_REQUIRED, self._time, self._person_message)
        return _build_status(TaskState.TASK_STATE_WORKING, self._time, None)

    def build_task(self) -> Task:
        return Task(
            id=str(self.id),
            context_id=self.id.context_id,
            status=self.build_status(),
            artifacts=self.artifacts,
            history=self._history,
        )


def _build_status(state: TaskState, time: float, message: Message | None) -> TaskStatus:
    status = TaskStatus(state=state, message=message)
    status.timestamp.FromMilliseconds(int(time * 1000))
    return status
