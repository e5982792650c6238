"""Running the branches of one sender at the same time. Each starts as soon as it can run and there is room."""

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
import anyio.abc

from gravity._engine.agent_run import AgentRun
from gravity._engine.intake import apply_controls
from gravity._journal.scheduler import is_runnable
from gravity._journal.state import BranchGroup, BranchState
from gravity._runtime.tasks import open_task_group

type RunBranch = Callable[[BranchState], Awaitable[Exception | None]]
"""Runs a branch until it is idle. It raises an error that must stop the siblings, and returns any other."""


class _GroupQueue:
    def __init__(self, group: BranchGroup) -> None:
        self.group = group
        self.waiting: deque[BranchState] = deque()
        self.task_count = 0


class BranchPool:
    """The tasks that run the branches of `run`."""

    _tasks: anyio.abc.TaskGroup

    def __init__(self, run: AgentRun, run_branch: RunBranch) -> None:
        self._run = run
        self._run_branch = run_branch
        self._queues = [_GroupQueue(group) for group in run.branch.groups]
        self._taken_ids: set[str | None] = set()
        """The branches that wait for a task, run, or have failed."""
        self._task_count = 0
        self._errors: dict[str | None, Exception] = {}
        self._wakeup = anyio.Event()
        self._context = contextvars.copy_context()

    async def run_until_idle(self) -> None:
        """Return once no branch can go on. If one failed, raise its error then, so that the others finish first."""
        execution = self._run.execution
        execution.recorder.allow_concurrent_flushes()
        execution.branch_wakers.append(self.wake)
        try:
            async with open_task_group() as self._tasks:
                await self._take_answers()  # those that came before this pool could be woken
                while self._start_runnable_branches():
                    await self._wakeup.wait()
                    self._wakeup = anyio.Event()
                    await self._take_answers()
        finally:
            execution.branch_wakers.remove(self.wake)
        for branch in self._run.branch.list_children():  # in the order given, so that timing does not choose the error
            if branch.id in self._errors:
                raise self._errors[branch.id]

    def wake(self) -> None:
        self._wakeup.set()

    async def _take_answers(self) -> None:
        """The root's pool stores the answers that come while branches run, and wakes the pools below it."""
        execution = self._run.execution
        if self._run.branch.id or execution.is_stopping or not execution.mailbox.commands:
            return
        length = execution.state.length
        apply_controls(self._run, may_stop=False)
        if execution.state.length > length:
            for wake in execution.branch_wakers:
                wake()
            await execution.recorder.flush()

    def _start_runnable_branches(self) -> bool:
        """Returns whether any task runs."""
        for queue in self._queues:
            for branch in queue.group.branches:
                if branch.id not in self._taken_ids and is_runnable(self._run.state, branch):
                    self._taken_ids.add(branch.id)
                    queue.waiting.append(branch)
            self._start_waiting_branches(queue)
        return self._task_count > 0

    def _start_waiting_branches(self, queue: _GroupQueue) -> None:
        while queue.waiting and queue.task_count < queue.group.max_concurrency:
            queue.task_count += 1
            self._task_count += 1
            # A task copies the context that starts it, which must be the sender's and not a finished sibling's.
            self._tasks.create_task(self._run_task(queue, queue.waiting.popleft()), context=self._context)

    async def _run_task(self, queue: _GroupQueue, branch: BranchState) -> None:
        if error := await self._run_branch(branch):
            self._errors[branch.id] = error
        else:
            self._taken_ids.discard(branch.id)
        await self._run.recorder.flush()  # a finished branch stays finished
        queue.task_count -= 1
        self._task_count -= 1
        self._start_waiting_branches(queue)
        if not self._task_count:
            self.wake()
