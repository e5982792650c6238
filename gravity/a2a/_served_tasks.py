"""One caller's operations on the tasks of a served team. All of them read the journal, and keep nothing."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import AsyncGenerator, Sequence

from a2a import types
from a2a.utils.errors import InvalidParamsError, TaskNotCancelableError, TaskNotFoundError, UnsupportedOperationError
from pydantic import BaseModel, StrictBool, ValidationError
from starlette.exceptions import HTTPException

from gravity import Answer, Approve, Deny, Event, GuardError, InvalidAnswerError, Session, events
from gravity.a2a._host import Caller, Host
from gravity.a2a._parts import Content, parse_content, read_data
from gravity.a2a._task_reducer import TaskId, TaskReducer
from gravity.pauses import Decision
from gravity.transcript import GENERATED_ID_PREFIX, Message

_PAGE_SIZE = 500
_MAX_ID_LENGTH = 500


class _Approval(BaseModel, extra="forbid"):
    approved: StrictBool
    reason: str | None = None


class ServedTasks:
    def __init__(self, host: Host, caller: Caller) -> None:
        self._host = host
        self._team = host.team
        self._caller = caller

    async def load_task(self, text_id: str) -> TaskReducer:
        """Another caller's task is not found, so that its existence stays private."""
        task_id = TaskId.parse(text_id)
        if not await self._caller.owns(task_id.context_id):
            raise TaskNotFoundError
        task = TaskReducer(self._team, self._caller.may_answer, await self._read_start(task_id))
        await self._update_task(task)
        return task

    async def list_tasks(self, context_id: str) -> list[TaskReducer]:
        context_ids = [context_id] if context_id else self._caller.sessions
        if callable(context_ids):
            raise InvalidParamsError("ListTasks needs a contextId on this server.")
        tasks: list[TaskReducer] = []
        for each in context_ids:
            session = await self._open_context(each)
            tasks += self._reduce_tasks(await session.events())
        return tasks

    async def watch_task(self, task: TaskReducer) -> AsyncGenerator[None]:
        """Update `task` and yield, whenever it may have changed, until a timeout or a shutdown."""
        async with contextlib.aclosing(self._host.watch_session(self._get_session(task.id))) as changes:
            async for _ in changes:
                await self._read_start(task.id)  # the session may have been deleted
                await self._update_task(task)
                yield

    async def cancel_task(self, text_id: str) -> TaskReducer:
        task = await self.load_task(text_id)
        if task.is_terminal or task.is_replaced:
            raise TaskNotCancelableError("The task has ended, or a later task has begun in its context.")
        if task.is_suspended and task.waits_for_others():
            raise TaskNotCancelableError("The task waits for someone else, so only an operator can cancel it.")
        await self._team.cancel_turn(self._get_session(task.id), by=self._caller.name)
        await self._update_task(task)
        if task.build_status().state != types.TaskState.TASK_STATE_CANCELED:
            raise TaskNotCancelableError("The task has ended.")
        return task

    async def accept_message(self, message: types.Message) -> TaskReducer:
        """Store a new message or an answer, start on it, and return its task. A repeat only returns the task."""
        if message.role != types.Role.ROLE_USER:
            raise InvalidParamsError("message.role must be ROLE_USER.")
        if max(len(message.message_id), len(message.context_id)) > _MAX_ID_LENGTH:
            raise InvalidParamsError(f"messageId and contextId may have at most {_MAX_ID_LENGTH} characters.")
        if message.message_id.startswith(GENERATED_ID_PREFIX):
            raise InvalidParamsError(f"A messageId that starts with {GENERATED_ID_PREFIX!r} is reserved.")
        content = parse_content(message.parts)
        if message.task_id:
            return await self._continue_task(message, content)
        session = await self._open_context(message.context_id or await self._choose_context_id(message))
        start = await self._store_message(session, Message(message.message_id, None, content))
        task = TaskReducer(self._team, self._caller.may_answer, start)
        await self._update_task(task)
        return task

    async def _store_message(self, session: Session, message: Message) -> events.UserMessage:
        earlier_events = await session.events()
        if stored := _find_message(earlier_events, message):
            if stored.content != message.content:
                # The stored text may be redacted, so the engine decides whether this is a repeat or a conflict.
                await self._team.submit(message.content, session, message_id=message.id)
            return stored
        with contextlib.suppress(GuardError):  # the message is stored as refused
            await self._host.start_turn(session, message)
        async with contextlib.aclosing(self._host.watch_session(session)) as changes:
            async for _ in changes:
                if stored := _find_message(await session.events(len(earlier_events)), message):
                    return stored
        raise HTTPException(503, "The message is not stored yet. Send it again with the same messageId.")

    async def _continue_task(self, message: types.Message, content: Content) -> TaskReducer:
        task = await self.load_task(message.task_id)
        if message.context_id not in ("", task.id.context_id):
            raise InvalidParamsError("message.contextId is not the context of message.taskId.")
        # An answer is stored without its message id. The alias keeps a repeat from answering the next question.
        key = json.dumps([str(task.id), message.message_id])
        alias = f"a2a-{hashlib.sha256(key.encode()).hexdigest()}"
        if await self._team.store.locate(alias) or task.has_message(message.message_id):
            return task
        session = self._get_session(task.id)
        question = task.get_question()
        if task.is_terminal:
            raise UnsupportedOperationError("The task has ended. Send the message with its contextId and no taskId.")
        if question:
            await self._submit_answer(session, question, self._list_decisions(question, message, content), alias)
            self._host.continue_turn(session)
        elif task.is_held_by_person():
            await self._store_message(session, Message(message.message_id, None, content))
        else:
            raise UnsupportedOperationError("The task does not wait for input from this caller.")
        await self._update_task(task)
        return task

    def _list_decisions(
        self, question: events.RequestOpened, message: types.Message, content: Content
    ) -> list[Decision]:
        """The readings of an answer, in the order to try them: text may also be the JSON of a typed answer."""
        name = self._caller.name
        if not isinstance(content, str):
            raise InvalidParamsError("An answer must be text or data, not a file.")
        if question.kind == "approval":
            return [_parse_approval(content, name)]
        if data_parts := [part for part in message.parts if part.HasField("data")]:
            return [Answer(read_data(data_parts[0]), name)]
        try:
            return [Answer(content, name), Answer(json.loads(content), name)]
        except ValueError, RecursionError:
            return [Answer(content, name)]

    async def _submit_answer(
        self, session: Session, question: events.RequestOpened, decisions: list[Decision], alias: str
    ) -> None:
        for decision in decisions:
            with contextlib.suppress(InvalidAnswerError):
                await self._team.submit(session=session, answers={question.request_id: decision}, alias=alias)
                return
        raise InvalidParamsError("The answer does not fit the question, which is still open.")

    async def _choose_context_id(self, message: types.Message) -> str:
        caller = self._caller
        if not callable(caller.sessions) and len(caller.sessions) == 1:
            return next(iter(caller.sessions))
        try:
            # A repeat must reach the same context. Only a UUID is safe for that: two callers may both send "1".
            suffix = uuid.uuid5(uuid.UUID(message.message_id), caller.name)
        except ValueError:
            suffix = uuid.uuid4()
        context_id = f"{caller.name}:{suffix.hex}"
        if not await caller.owns(context_id):
            raise InvalidParamsError("message.contextId is required, and must name a context of this caller.")
        return context_id

    async def _open_context(self, context_id: str) -> Session:
        if not await self._caller.owns(context_id):
            raise HTTPException(403, "This context is not yours.")
        return self._team.store.session(context_id)

    def _get_session(self, task_id: TaskId) -> Session:
        return self._team.store.session(task_id.context_id)

    async def _read_start(self, task_id: TaskId) -> events.UserMessage:
        match await self._get_session(task_id).events(task_id.seq - 1, limit=1):
            case [events.UserMessage() as start] if TaskId.from_event(start) == task_id:
                return start
        raise TaskNotFoundError

    async def _update_task(self, task: TaskReducer) -> None:
        while not task.is_terminal:
            page = await self._get_session(task.id).events(task.seq, limit=_PAGE_SIZE)
            task.apply_events(page)
            if len(page) < _PAGE_SIZE:
                return

    def _reduce_tasks(self, stored_events: Sequence[Event]) -> list[TaskReducer]:
        tasks: list[TaskReducer] = []
        open_tasks: list[TaskReducer] = []
        for event in stored_events:
            for task in open_tasks:
                task.apply_events([event])
            open_tasks = [task for task in open_tasks if not task.is_terminal]
            if isinstance(event, events.UserMessage) and not event.same_turn:
                tasks.append(TaskReducer(self._team, self._caller.may_answer, event))
                open_tasks.append(tasks[-1])
        return tasks


def _find_message(stored_events: Sequence[Event], message: Message) -> events.UserMessage | None:
    """A rewind frees the ids of the messages that it withdraws."""
    found = None
    for event in stored_events:
        if isinstance(event, events.UserMessage) and event.message_id == message.id:
            found = event
        elif isinstance(event, events.Rewound) and found and event.message <= (found.seq or 0):
            found = None
    return found


def _parse_approval(text: str, by: str) -> Approve | Deny:
    try:
        approval = _Approval.model_validate_json(text)
    except ValidationError:
        raise InvalidParamsError('The answer must be {"approved": true} or {"approved": false}.') from None
    return Approve(by=by) if approval.approved else Deny(approval.reason, by)
