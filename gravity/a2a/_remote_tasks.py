"""The A2A operations of a remote agent's model."""

import itertools

import anyio
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Message,
    SendMessageConfiguration,
    SendMessageRequest,
    Task,
    TaskState,
)
from a2a.utils.constants import MAX_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError

from gravity import RemoteAgentError
from gravity.a2a._connection import Connection
from gravity.toolkit import Backoff

_POLL_BACKOFF = Backoff(initial=0.02, maximum=2.0, jitter=0.2)
_MAX_POLL_FAILURES = 3
_MAX_SEARCH_PAGES = 10
_ACTIVE_STATES = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)


class AnswerRefusedError(Exception):
    """The remote agent found an answer invalid, and its question is still open."""


def get_status_key(task: Task) -> str:
    """Text that tells one question of a task from the next."""
    return f"{task.status.message.message_id}@{task.status.timestamp.ToNanoseconds()}"


def has_message(task: Task, message_id: str) -> bool:
    return any(message.message_id == message_id for message in task.history)


class TaskClient:
    """Each method raises `RemoteAgentError`."""

    def __init__(self, connection: Connection) -> None:
        self.errors = connection.errors
        self._client = connection.client

    async def send_message(self, message: Message) -> Task | Message:
        """A message that starts a task returns at once, so that the task's id can be stored."""
        is_answer = bool(message.task_id)
        configuration = SendMessageConfiguration(return_immediately=not is_answer, history_length=0)
        request = SendMessageRequest(message=message, configuration=configuration)
        with self.errors.convert():
            try:
                [response] = [each async for each in self._client.send_message(request)]
            except InvalidParamsError as error:
                if not is_answer:
                    raise
                refusal = str(error)
            else:
                return response.message if response.HasField("message") else self._check_task(response.task)
        raise AnswerRefusedError(refusal)

    async def get_task(self, task_id: str, *, history_length: int | None = 0) -> Task:
        with self.errors.convert():
            task = await self._client.get_task(GetTaskRequest(id=task_id, history_length=history_length))
        if task.id != task_id:
            raise self.errors.build("returned another task than the one requested")
        return self._check_task(task)

    async def wait_for_task(self, task_id: str, answered_status: str | None = None) -> Task:
        """Poll until the task ends or needs input, other than the question whose status key is `answered_status`."""
        failure_count = 0
        attempts = itertools.count()
        while True:
            try:
                task = await self.get_task(task_id)
            except RemoteAgentError as error:
                failure_count += 1
                if not error.retryable or failure_count == _MAX_POLL_FAILURES:
                    raise
            else:
                failure_count = 0
                if not is_active(task) and not is_asking(task, answered_status):
                    return task
            await anyio.sleep(_POLL_BACKOFF.get_delay(next(attempts)))

    async def find_task(self, message_id: str, context_id: str) -> Task | None:
        """The recent task that has this message. None also if the remote agent cannot list its tasks."""
        request = ListTasksRequest(context_id=context_id, page_size=MAX_LIST_TASKS_PAGE_SIZE)
        for _ in range(_MAX_SEARCH_PAGES):
            try:
                with self.errors.convert():
                    page = await self._client.list_tasks(request)
            except RemoteAgentError as error:
                if error.retryable:
                    raise
                return None
            for task in page.tasks:
                if has_message(task, message_id):
                    return self._check_task(task)
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        return None

    async def cancel_task(self, task_id: str) -> None:
        with self.errors.convert():
            await self._client.cancel_task(CancelTaskRequest(id=task_id))

    def _check_task(self, task: Task) -> Task:
        if not task.id or task.status.state == TaskState.TASK_STATE_UNSPECIFIED:
            raise self.errors.build("sent a malformed response: a task without an id or a state")
        return task


def is_active(task: Task) -> bool:
    return task.status.state in _ACTIVE_STATES


def is_asking(task: Task, status_key: str | None) -> bool:
    """Whether the task waits for the answer to the question with this status key."""
    return task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED and get_status_key(task) == status_key
