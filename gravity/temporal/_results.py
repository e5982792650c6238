"""Waiting for the turn that a call's input belongs to, and reading its result from the journal."""

from dataclasses import dataclass

from gravity import ConfigError, Result, Team, events
from gravity.temporal._client import SignalReceipt, WorkflowClient
from gravity.temporal._errors import find_error_type, to_error
from gravity.temporal._workflow import ActivityResult, Failure

_MODEL_ATTEMPTS = 3
"""The failed attempts after which a waiting caller gets a retryable `ModelError`. Each has the model's own retries."""
_ENDED_STATUSES = ("completed", "failed", "cancelled")


@dataclass(frozen=True)
class Submission:
    """What one call stored, and its signal.

    Attributes:
        result: The turn's result just after the input was stored.
        request_ids: The requests that the call answered.
        seq: The last event that the call stored; 0 if there is none, as for input in the mailbox.
        advice: What to do if Temporal becomes unreachable.
    """

    result: Result
    message_id: str | None
    request_ids: frozenset[str]
    seq: int
    receipt: SignalReceipt
    advice: str


async def wait_for_turn(team: Team, workflows: WorkflowClient, submission: Submission) -> Result:
    if submission.result.status in _ENDED_STATUSES and not submission.request_ids:
        return submission.result
    result: Result | None = None

    async def has_turn_ended() -> bool:
        nonlocal result
        current = await _peek_turn(team, submission)
        is_answer_queued = any(request.id in submission.request_ids for request in current.pending)
        if current.status in _ENDED_STATUSES and not is_answer_queued:
            result = current
        return result is not None

    activity_result = await workflows.wait_for_result(
        submission.receipt,
        submission.advice,
        stored_seq=submission.seq,
        model_attempts=_MODEL_ATTEMPTS,
        has_turn_ended=has_turn_ended,
    )
    if activity_result.missing:
        raise ConfigError(
            f"A worker of task queue {workflows.task_queue!r} did not find session "
            f"{submission.result.session.id!r:.100}. Unless it was deleted, that worker has another database or "
            "namespace: give each deployment a task_queue= of its own."
        )
    result = result or await _peek_turn(team, submission, activity_result.seq or None)
    await _raise_if_failed(result, activity_result)
    # A repeat that stored an event has restarted a turn that was stopped, so no other caller waits for it.
    result.duplicate = submission.result.duplicate and not submission.seq
    return result


async def _peek_turn(team: Team, submission: Submission, at: int | None = None) -> Result:
    if submission.message_id is None and (submission.seq or submission.request_ids):
        at = await _find_turn_end(submission) or at
    return await team.peek(submission.result.session, message_id=submission.message_id, at=at)


async def _find_turn_end(submission: Submission) -> int | None:
    """For a call without a message, the last event of the turn that it continued, if a later turn has begun."""
    is_input_stored = submission.seq > 0
    for event in await submission.result.session.events(submission.seq):
        match event:
            case events.RequestResolved() if event.request_id in submission.request_ids:
                is_input_stored = True
            case events.UserMessage(same_turn=False, refused=False) | events.PromptFired() if is_input_stored:
                return (event.seq or 1) - 1
    return None


async def _raise_if_failed(result: Result, activity_result: ActivityResult) -> None:
    failure = activity_result.failure
    if failure and not activity_result.seq:  # the activity could store nothing
        raise to_error(failure)
    if result.error:
        error_type, message = result.error
        # The activity's failure has more detail. It names Gravity's base class where the journal names a subclass.
        is_same_error = failure is not None and (failure.type == error_type or find_error_type(error_type) is None)
        raise to_error(failure if failure and is_same_error else Failure(error_type), message)
    if failure and result.status == "waiting":
        message = ""
        for event in await result.session.events(activity_result.seq - 1, limit=1):
            if isinstance(event, events.RunFailed):
                message = event.message
        error = to_error(failure, message)
        if activity_result.retrying:
            error.add_note("The input is stored, and a worker keeps retrying the turn.")
        raise error
