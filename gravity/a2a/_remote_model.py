"""A remote agent's protocol as a model. Each reply is one step, and the journal holds all state between steps.

1. Choose a message id.
2. Send the view, and get a task id.
3. Wait for the task. A question is a call of a tool that returns `Ask`, and the next step sends its answer.

Steps 1 and 2 reply with a call of a tool that does nothing, so that the engine stores them and asks again.
"""

import contextlib
import hashlib
import json
import uuid

import anyio
from a2a.types import Message, Part, Role, Task, TaskState

from gravity import Event, Model, ModelRequest, RemoteAgentError, Reply, ToolCall, events
from gravity.a2a._connection import ErrorFactory, RemoteEndpoint
from gravity.a2a._parts import build_text_part, format_parts
from gravity.a2a._remote_tasks import AnswerRefusedError, TaskClient, get_status_key, has_message, is_active, is_asking
from gravity.a2a._view import CHECKPOINT_TOOL, QUESTION_TOOL, Checkpoint, Phase, View
from gravity.toolkit import truncate_text
from gravity.usage import Tokens

_EMPTY_REPLY = "(The task was completed without a reply.)"
_DEFAULT_QUESTION = "More input is required."
_MAX_QUESTION_LENGTH = 100_000
_CANCEL_TIMEOUT = 5.0


class RemoteModel(Model):
    name = "a2a"
    timeout = None  # `complete` applies its own, to raise a RemoteAgentError

    def __init__(self, endpoint: RemoteEndpoint, url: str, step_timeout: float) -> None:
        self._endpoint = endpoint
        self._url = url
        self._step_timeout = step_timeout
        self._aborted_task_ids: dict[str, list[str]] = {}
        """By session id, the tasks whose wait was aborted. The event that ends the run says why."""

    async def complete(self, request: ModelRequest) -> Reply:
        owner = hashlib.sha256(json.dumps([request.session_id, self._url]).encode()).hexdigest()[:32]
        view = View(request, owner)
        checkpoint = view.checkpoint
        if checkpoint is None or checkpoint.phase == "completed" or view.has_new_input():
            return await self._prepare_message(view, owner)
        try:
            with anyio.move_on_after(self._step_timeout):
                async with self._endpoint.connect() as connection:
                    return await _continue_task(TaskClient(connection), view, checkpoint, request.is_first_call)
        except anyio.get_cancelled_exc_class():
            if checkpoint.task_id:
                self._aborted_task_ids.setdefault(request.session_id, []).append(checkpoint.task_id)
            raise
        raise ErrorFactory(request.agent).build(f"timed out after {self._step_timeout:g} s", retryable=True)

    async def cancel_aborted_tasks(self, event: Event) -> None:
        """A listener for the end of a run. After a shutdown the turn stays open, and so its task must keep running."""
        task_ids = self._aborted_task_ids.pop(event.session_id, [])
        if isinstance(event, events.RunCancelled) and event.ends_turn:
            for task_id in task_ids:
                await self._cancel_task(task_id)

    async def _prepare_message(self, view: View, owner: str) -> Reply:
        if view.checkpoint and view.checkpoint.phase in ("started", "asked"):  # new input replaces that task
            await self._cancel_task(view.checkpoint.task_id)
        message_id = str(uuid.uuid4())
        checkpoint = Checkpoint(phase="prepared", owner=owner, message_id=message_id, context_id=view.get_context_id())
        return _build_checkpoint_reply(checkpoint)

    async def _cancel_task(self, task_id: str) -> None:
        """Best effort: the task may have ended, and nothing waits for its result."""
        with anyio.move_on_after(_CANCEL_TIMEOUT), contextlib.suppress(RemoteAgentError):
            async with self._endpoint.connect() as connection:
                await TaskClient(connection).cancel_task(task_id)


async def _continue_task(client: TaskClient, view: View, checkpoint: Checkpoint, is_resumed: bool) -> Reply:
    if checkpoint.phase == "prepared":
        return await _start_task(client, view, checkpoint, is_resumed)
    if checkpoint.phase == "asked":
        return await _send_answer(client, view.get_answer(), checkpoint)
    return _build_final_reply(await client.wait_for_task(checkpoint.task_id), checkpoint, client.errors)


async def _start_task(client: TaskClient, view: View, checkpoint: Checkpoint, is_resumed: bool) -> Reply:
    # An earlier run may have sent the message, and not every server recognises a repeated message id.
    response: Task | Message | None = None
    if is_resumed:
        response = await client.find_task(checkpoint.message_id, checkpoint.context_id)
    if response is None:
        response = await client.send_message(_build_message(checkpoint, view.build_unsent_parts()))
    if isinstance(response, Message):
        return _build_final_reply(response, checkpoint, client.errors)
    return _build_checkpoint_reply(_advance_checkpoint(checkpoint, "started", response))


async def _send_answer(client: TaskClient, answer: str, checkpoint: Checkpoint) -> Reply:
    task = await client.get_task(checkpoint.task_id, history_length=None)
    if has_message(task, checkpoint.message_id):  # an earlier run sent it
        task = await client.wait_for_task(task.id, answered_status=checkpoint.status_key)
    elif is_active(task):
        task = await client.wait_for_task(task.id)
    response: Task | Message = task
    if is_asking(task, checkpoint.status_key):
        try:
            response = await client.send_message(_build_message(checkpoint, [build_text_part(answer)]))
        except AnswerRefusedError as error:
            with client.errors.convert():
                return _build_question_reply(task, checkpoint, preface=f"{error}\n")
    if isinstance(response, Task) and is_active(response):
        response = await client.wait_for_task(task.id)
    return _build_final_reply(response, checkpoint, client.errors)


def _build_message(checkpoint: Checkpoint, parts: list[Part]) -> Message:
    return Message(
        message_id=checkpoint.message_id,
        context_id=checkpoint.context_id,
        task_id=checkpoint.task_id,
        role=Role.ROLE_USER,
        parts=parts,
    )


def _advance_checkpoint(previous: Checkpoint, phase: Phase, response: Task | Message) -> Checkpoint:
    task = response if isinstance(response, Task) else Task()
    return Checkpoint(
        phase=phase,
        owner=previous.owner,
        message_id=str(uuid.uuid4()),
        context_id=response.context_id or previous.context_id,
        task_id=task.id,
        status_key=get_status_key(task),
    )


def _build_reply(checkpoint: Checkpoint, text: str = "", *, call: ToolCall | None = None) -> Reply:
    # A2A reports no usage. Without counts, a price for this model could not make the turn's cost known.
    usage = Tokens(input_tokens=0, output_tokens=0, cached_tokens=0)
    return Reply(text, [call] if call else [], usage=usage, native=checkpoint.to_native())


def _build_checkpoint_reply(checkpoint: Checkpoint) -> Reply:
    return _build_reply(checkpoint, call=ToolCall(CHECKPOINT_TOOL, "{}"))


def _build_question_reply(task: Task, checkpoint: Checkpoint, preface: str = "") -> Reply:
    question = preface + (format_parts(task.status.message.parts).strip() or _DEFAULT_QUESTION)
    call = ToolCall(QUESTION_TOOL, json.dumps({"question": truncate_text(question, _MAX_QUESTION_LENGTH)}))
    return _build_reply(_advance_checkpoint(checkpoint, "asked", task), call=call)


def _build_final_reply(response: Task | Message, checkpoint: Checkpoint, errors: ErrorFactory) -> Reply:
    """The answer or the question in `response`. Raises `RemoteAgentError` for a task in any other state."""
    with errors.convert():
        if isinstance(response, Message):
            text = format_parts(response.parts)
        elif response.status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
            return _build_question_reply(response, checkpoint)
        elif response.status.state == TaskState.TASK_STATE_COMPLETED:
            text = _format_result(response)
        else:
            state = TaskState.Name(response.status.state)
            raise errors.build(f"left its task in {state}", format_parts(response.status.message.parts))
    return _build_reply(_advance_checkpoint(checkpoint, "completed", response), text if text.strip() else _EMPTY_REPLY)


def _format_result(task: Task) -> str:
    """The artifacts, or else the status message."""
    texts = []
    for artifact in task.artifacts:
        are_text_chunks = all(part.HasField("text") for part in artifact.parts)  # as a streamed artifact has
        texts.append(format_parts(artifact.parts, "" if are_text_chunks else "\n"))
    return "\n\n".join(filter(None, texts)) or format_parts(task.status.message.parts)
