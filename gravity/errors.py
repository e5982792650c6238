"""Everything that Gravity raises, split by whose mistake it is."""

from collections.abc import Sequence


class GravityError(Exception):
    """The base of every error that Gravity raises."""


class ConfigError(GravityError):
    """The program is put together wrongly, or passed an argument that cannot work."""


class UnknownAgentError(ConfigError):
    """A handoff or a stored session names an agent that is not there."""


class HandoffLoopError(GravityError):
    """The tracker refused a handoff. `path` ends with the refused target."""

    def __init__(self, message: str, path: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.path = list(path)


class SelfHandoffError(HandoffLoopError):
    """An agent handed off to itself."""


class HandoffCycleError(HandoffLoopError):
    """An agent would hold the conversation more than `Limits.max_visits` times in one turn."""


class HandoffDepthError(HandoffLoopError):
    """A turn would make more than `Limits.max_depth` handoffs."""


class LimitError(GravityError):
    """A turn used up its model calls or tokens, or a value is too large or too deeply nested."""


class ModelError(GravityError):
    """A model gave no usable reply. The turn stays open, and `resume` tries again.

    `status` is the HTTP status, if there was one. `retryable` says that a later attempt may succeed, and
    `retry_after` how many seconds the provider asked for.
    """

    def __init__(
        self, message: str, *, status: int | None = None, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class ContextOverflowError(ModelError):
    """The request does not fit the model's context window."""


class ContentFilterError(ModelError):
    """The provider's content filter refused the request's input."""


class RemoteAgentError(ModelError):
    """An agent that another system runs is down, slow or malformed, or its task did not complete."""


class GuardError(GravityError):
    """Raise it in a guard to refuse the input or the answer. It ends the turn and reaches the caller."""


class SessionBusyError(GravityError):
    """Another call holds the session, or took it over."""


class SessionWaitingError(GravityError):
    """A message arrived while requests wait. Nothing was stored."""


class MessageConflictError(GravityError):
    """A `message_id` was used before, for other content. Nothing was stored."""


class AlreadyResolvedError(GravityError):
    """The request was answered, cancelled or expired before. `outcome` and `by` say how and by whom."""

    def __init__(self, message: str, outcome: str = "", by: str | None = None) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.by = by


class InvalidAnswerError(GravityError):
    """The answer names no request of the session, is of the wrong kind, or holds a bad value. Nothing changed."""


class StoreError(GravityError):
    """The store could not be read or written. What it had stored is whole.

    `retryable` says that the same call may succeed later: the database was locked, unreachable, slow or out of space.
    It is false for damaged data, a newer format, or wrong settings.
    """

    def __init__(self, message: str = "", *, retryable: bool = True) -> None:
        super().__init__(message)
        self.retryable = retryable


class ToolError(GravityError):
    """Raise it in a tool to tell the model what went wrong. The model reads its text."""


class OutcomeUnknownError(ToolError):
    """Raise it in a tool that cannot tell whether it took effect, as after a dropped connection.

    The call is closed as `unknown`, so an identical retry gets the same idempotency key. The model reads the text.
    """
