"""The workflow, and all that enters Temporal's history. A change here must still replay the recorded histories."""

import contextlib
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

ACTIVITY_NAME = "gravity.resume"
MAX_ATTEMPTS = 8
"""Of one activity, whether its worker died or its store failed."""
_RETRY_POLICY = RetryPolicy(
    initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=15), maximum_attempts=MAX_ATTEMPTS
)
_ACTIVITIES_PER_RUN = 10
"""More than one, because the server delays a run that continues a very short one."""
_ACTIVITY_TIMEOUT = timedelta(days=7)
_MAX_TIMER_SECONDS = timedelta(days=365).total_seconds()


@dataclass
class Failure:
    """An exception without its text: the type's name, a loop error's agents, and a model error's numbers."""

    type: str
    path: list[str] = field(default_factory=list)
    status: int | None = None
    retryable: bool = False
    retry_after: float | None = None


@dataclass
class ActivityResult:
    """What one activity did.

    Attributes:
        seq: The last event that it stored, or 0.
        due: When the next activity is due, in seconds since the epoch.
        unfinished: It left the turn to the next activity.
        missing: The worker's store has no such session.
        retrying: The turn's last run failed, and a later activity retries it.
        has_more_input: Queued commands or a due prompt are left for the next activity.
    """

    seq: int = 0
    due: float | None = None
    failure: Failure | None = None
    unfinished: bool = False
    missing: bool = False
    retrying: bool = False
    has_more_input: bool = False


@dataclass
class WorkflowInput:
    """The store's lease in seconds, and when the first activity is due, if not at once."""

    lease: float
    due: float | None = None


def make_exhausted_result(error_type: str | None) -> ActivityResult:
    """The result for an activity whose last attempt raised `error_type`, or timed out."""
    return ActivityResult(failure=Failure(error_type or "Interrupted"))


# The sandbox would import all of Gravity again for each workflow task, and this code touches nothing outside itself.
@workflow.defn(name="gravity.session", sandboxed=False)
class SessionWorkflow:
    """Runs one activity each time a session may have work. It ends when there is no work, retry or deadline."""

    def __init__(self) -> None:
        self._is_signaled = False

    @workflow.signal
    def wake(self, token: str = "") -> None:
        """The journal may hold new work. The sender finds its signal in the history by `token`."""
        self._is_signaled = True

    @workflow.run
    async def run(self, plan: WorkflowInput) -> None:
        due = plan.due
        for _ in range(_ACTIVITIES_PER_RUN):
            if due:
                await self._wait_for_signal(until=due)
            self._is_signaled = False
            result = await self._run_activity(plan.lease)
            if self._is_signaled:
                due = None
            elif result.due:
                due = result.due
            elif result.failure:
                raise ApplicationError("The turn failed.", type=result.failure.type, non_retryable=True)
            else:
                return
        workflow.continue_as_new(WorkflowInput(plan.lease, due))

    async def _wait_for_signal(self, until: float) -> None:
        timeout = min(until - workflow.time(), _MAX_TIMER_SECONDS)
        if timeout > 0 and not self._is_signaled:
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._is_signaled, timeout=timeout)

    async def _run_activity(self, lease: float) -> ActivityResult:
        try:
            result: ActivityResult = await workflow.execute_activity(
                ACTIVITY_NAME,
                result_type=ActivityResult,
                start_to_close_timeout=_ACTIVITY_TIMEOUT,
                heartbeat_timeout=timedelta(seconds=lease),
                retry_policy=_RETRY_POLICY,
            )
        except ActivityError as error:
            if is_cancelled_exception(error):
                raise
            return make_exhausted_result(error.cause.type if isinstance(error.cause, ApplicationError) else None)
        return result
