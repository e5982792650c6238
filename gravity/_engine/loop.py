"""The one loop: ask the scheduler for the next step, execute it, append. It runs, streams, resumes and recovers."""

import functools
from collections.abc import Awaitable, Callable, Mapping

import anyio

from gravity._engine.agent_run import AgentRun
from gravity._engine.branch_pool import BranchPool
from gravity._engine.failures import close_branch_run
from gravity._engine.guards import run_guard_step
from gravity._engine.handoff_step import (
    EndInBranchError,
    complete_handoff,
    decide_handoff,
    deliver_answer,
    end_with_output,
    run_router,
    wait_for_human,
)
from gravity._engine.intake import apply_controls, store_steering_messages
from gravity._engine.join_step import join_branches
from gravity._engine.model_step import run_model_step
from gravity._engine.queue_order import find_stop
from gravity._engine.registry import AgentConfig
from gravity._engine.tool_step import run_tool_step
from gravity._journal import scheduler as steps
from gravity._journal.state import BranchState

_MAILBOX_STEPS = frozenset({steps.RequestReply, steps.DeliverAnswer, *steps.IDLE_STEPS})
"""The steps before which the mailbox is handled."""


class BranchRunner:
    """Executes the steps of one branch. `run` belongs to the agent of its latest step."""

    def __init__(self, run: AgentRun) -> None:
        self.run = run
        self._branch = run.branch

    def create_run(self, config: AgentConfig, branch: BranchState) -> AgentRun:
        self.run = AgentRun(self.run.execution, branch, config)
        return self.run

    async def run_until_idle(self) -> None:
        """The loop."""
        execution = self.run.execution
        while True:
            branch = self._branch if self._branch.id else execution.get_current_branch()
            step = execution.get_next_step(branch)
            run = self.run
            if type(step) in _MAILBOX_STEPS and not branch.id and await _take_commands(run, step):
                continue
            if type(step) in steps.IDLE_STEPS:
                run.suspend("waiting")
                return
            if not (run.is_open and run.name == step.agent and run.branch is branch):
                run.suspend("waiting" if run.branch is not branch and not run.branch.groups else "handoff")
                if not execution.registry.can_run(step.agent):
                    return  # the caller's own loop runs the next agent
                run = self.create_run(execution.registry.get_config(step.agent), branch)
                run.open()
                await run.prepare()
            await _execute_step(run, step)

    async def run_turn(self) -> None:
        """`run_until_idle` at the root. A command in the mailbox, or `END` in a branch, can stop it within a step."""
        execution = self.run.execution
        mailbox = execution.mailbox
        execution.mark_begun()

        def react_to_commands() -> None:
            if find_stop(execution.state, mailbox.commands):
                execution.set_stopping(True)
                scope.cancel()
            for wake in execution.branch_wakers:
                wake()

        while True:
            with anyio.CancelScope() as scope:
                mailbox.watch(react_to_commands)
                try:
                    return await self.run_until_idle()
                except EndInBranchError as ending:
                    end_with_output(self._return_to_root(), ending.output, ending.call)
                finally:
                    mailbox.watch(None)
            execution.set_stopping(False)
            apply_controls(self._return_to_root())

    def _return_to_root(self) -> AgentRun:
        """In a hand-written loop, the latest run may be that of a branch."""
        if self.run.branch.id:
            self.run.suspend("handoff")
            self.run = self.run.for_branch(self._branch)
        return self.run


async def _run_branch(parent: AgentRun, branch: BranchState) -> Exception | None:
    """Run the loop for one branch. An error is returned, unless it must stop the siblings."""
    execution = parent.execution
    runner = BranchRunner(parent.for_branch(branch))
    failure = None
    try:
        await runner.run_until_idle()
    except BaseException as error:
        failure = error
        close_branch_run(runner.run, error)
        ends_turn = isinstance(error, EndInBranchError) or execution.find_turn_ending(error)
        if ends_turn or execution.recorder.writer.failure or not isinstance(error, Exception):
            raise
        return error
    finally:
        execution.close_observers(failure, branch.id)
    return None


async def _execute_step(run: AgentRun, step: steps.Step) -> None:
    if type(step) is steps.CompleteHandoff:
        complete_handoff(run)
    elif type(step) is steps.ApplyUpdates:
        run.apply_call_updates(step.call)
    elif run.needs_guard_check:  # the steps above only record; those below act, so the guards come first
        await run_guard_step(run)
    else:
        await _ACTING_STEPS[type(step)](run)


async def _request_reply(run: AgentRun) -> None:
    if run.config.is_human:
        wait_for_human(run, run.name)
    elif run.config.router:
        await run_router(run, run.config.router)
    else:
        await run_model_step(run)


async def _join_branches(run: AgentRun) -> None:
    join_branches(run)


_ACTING_STEPS: Mapping[type[steps.Step], Callable[[AgentRun], Awaitable[None]]] = {
    steps.RequestReply: _request_reply,
    steps.RunCalls: lambda run: run_tool_step(run, run.branch.reply),
    steps.RunDetachedCalls: lambda run: run_tool_step(run, run.list_own_detached_calls()),
    steps.DecideHandoff: decide_handoff,
    steps.RunBranches: lambda run: BranchPool(run, functools.partial(_run_branch, run)).run_until_idle(),
    steps.JoinBranches: _join_branches,
    steps.DeliverAnswer: deliver_answer,
}


async def _take_commands(run: AgentRun, step: steps.Step) -> bool:
    """Handle the mailbox before a model call and before the turn stops. Returns whether that changed the state."""
    mailbox = run.execution.mailbox
    if run.branch.id:
        return False
    is_steerable = type(step) not in steps.IDLE_STEPS
    if is_steerable and not (run.is_open and run.name == step.agent):
        return False
    must_read = False
    if type(step) is steps.DeliverAnswer:
        if run.config.then or run.branch.return_stack:
            return False
        must_read = mailbox.session.store.durable  # no write lies between a reply and the turn's end to bring news
    elif is_steerable and run.config.model:
        await run.recorder.flush()  # a write also tells whether commands have come
    if mailbox.is_empty() and not must_read:
        return False
    length = run.state.length
    await mailbox.read(even_without_news=must_read)
    apply_controls(run)
    if is_steerable and run.is_open and not run.config.is_human:
        await store_steering_messages(run)
    return run.state.length > length
