"""The SDK's request handler, on the journal in place of a task store."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Iterator
from typing import NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import (
    ListTasksCursor,
    apply_history_length,
    decode_list_tasks_cursor,
    encode_list_tasks_cursor,
    validate_history_length,
    validate_page_size,
)
from google.protobuf.message import Message as ProtoMessage
from starlette.exceptions import HTTPException

import gravity
from gravity.a2a._served_tasks import ServedTasks
from gravity.a2a._task_reducer import TaskReducer

logger = logging.getLogger("gravity")

_INVALID_PARAMS_MESSAGES: dict[type[Exception], str] = {
    gravity.MessageConflictError: "The context has a different message with that messageId. Use a new id.",
    gravity.AlreadyResolvedError: "That question is closed already.",
    gravity.SessionWaitingError: "A task of this context waits for an answer, so the message was not stored.",
    gravity.LimitError: "The message is too large.",
}
"""Gravity's own messages may name tools, agents and operators."""


@contextlib.contextmanager
def _handle_errors(params: ProtoMessage) -> Iterator[None]:
    """Validate `params`, and convert errors: the SDK would send the text of any exception to the caller."""
    try:
        validate_proto_required_fields(params)
        yield
    except errors.A2AError, HTTPException:
        raise
    except gravity.SessionBusyError:
        raise errors.InternalError("The context is busy, so the message was not stored. Try again.") from None
    except Exception as error:
        if message := _INVALID_PARAMS_MESSAGES.get(type(error)):
            raise errors.InvalidParamsError(message) from None
        logger.exception("An A2A request failed")
        raise errors.InternalError("The request failed. The server's log has the cause.") from None


class TeamRequestHandler(RequestHandler):
    """Handles one request of one caller."""

    def __init__(self, tasks: ServedTasks) -> None:
        self._tasks = tasks

    async def on_message_send(self, params: types.SendMessageRequest, context: ServerCallContext) -> types.Task:
        with _handle_errors(params):
            task = await self._accept_message(params)
            if not params.configuration.return_immediately:
                async for _ in self._stream_updates(task, ends_when_suspended=True):
                    pass
            return apply_history_length(task.build_task(), params.configuration)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _handle_errors(params):
            task = await self._accept_message(params)
            async with contextlib.aclosing(self._stream_updates(task, ends_when_suspended=True)) as updates:
                yield apply_history_length(task.build_task(), params.configuration)
                async for update in updates:
                    yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _handle_errors(params):
            task = await self._tasks.load_task(params.id)
            if task.is_terminal:
                raise errors.UnsupportedOperationError("The task has ended. Read it with GetTask.")
            async with contextlib.aclosing(self._stream_updates(task, ends_when_suspended=False)) as updates:
                yield task.build_task()
                async for update in updates:
                    yield update

    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        with _handle_errors(params):
            validate_history_length(params)
            task = await self._tasks.load_task(params.id)
            return apply_history_length(task.build_task(), params)

    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with _handle_errors(params):
            task = await self._tasks.cancel_task(params.id)
            return task.build_task()

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with _handle_errors(params):
            page_size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
            validate_page_size(page_size)
            validate_history_length(params)
            tasks = [task.build_task() for task in await self._tasks.list_tasks(params.context_id)]
            return _build_page(tasks, params, page_size)

    async def _accept_message(self, params: types.SendMessageRequest) -> TaskReducer:
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        return await self._tasks.accept_message(params.message)

    async def _stream_updates(self, task: TaskReducer, ends_when_suspended: bool) -> AsyncGenerator[Event]:
        """The changes of `task`, until it ends or needs the caller's input."""
        task_id = str(task.id)
        context_id = task.id.context_id
        if task.is_terminal:
            return
        async with contextlib.aclosing(self._tasks.watch_task(task)) as changes:
            async for _ in changes:
                status = task.build_status()
                for artifact in task.artifacts:
                    yield types.TaskArtifactUpdateEvent(
                        task_id=task_id, context_id=context_id, artifact=artifact, last_chunk=True
                    )
                is_working = status.state == types.TaskState.TASK_STATE_WORKING
                if not is_working or (ends_when_suspended and task.is_suspended):
                    yield types.TaskStatusUpdateEvent(task_id=task_id, context_id=context_id, status=status)
                    return

    # A push notification would be a request to an address that a client chose.

    async def on_create_task_push_notification_config(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_get_task_push_notification_config = on_create_task_push_notification_config
    on_list_task_push_notification_configs = on_create_task_push_notification_config
    on_delete_task_push_notification_config = on_create_task_push_notification_config

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has no extended card.")


def _build_page(tasks: list[types.Task], params: types.ListTasksRequest, page_size: int) -> types.ListTasksResponse:
    """The most recently changed task comes first."""
    min_time = params.status_timestamp_after.ToNanoseconds()
    matches = [task for task in tasks if params.status in (types.TaskState.TASK_STATE_UNSPECIFIED, task.status.state)]
    matches = [task for task in matches if task.status.timestamp.ToNanoseconds() >= min_time]
    matches.sort(key=lambda task: _build_cursor(task).sort_key(), reverse=True)
    remaining = matches
    if params.page_token:
        cursor = decode_list_tasks_cursor(params.page_token)
        if cursor is None:
            raise errors.InvalidParamsError("pageToken is not a nextPageToken of this server.")
        remaining = [task for task in matches if _build_cursor(task).sort_key() < cursor.sort_key()]
    page = remaining[:page_size]
    return types.ListTasksResponse(
        tasks=[apply_history_length(task, params) for task in page],
        next_page_token=encode_list_tasks_cursor(_build_cursor(page[-1])) if len(remaining) > page_size else "",
        page_size=page_size,
        total_size=len(matches),
    )


def _build_cursor(task: types.Task) -> ListTasksCursor:
    return ListTasksCursor(task.status.timestamp.ToNanoseconds(), task.id)
