"""The events. A session's journal is the list of its stored events.

Comparing `event.type` narrows an `AnyEvent` to its class.
"""

from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal, NotRequired, TypedDict, dataclass_transform

from gravity._validation.json_data import copy_json
from gravity.aliases import Json
from gravity.usage import Tokens

FORMAT = 2
"""The version of the events that this release stores."""

type ToolStatus = Literal["ok", "error", "denied", "expired", "cancelled", "unknown"]
type RequestKind = Literal["approval", "ask", "human", "signal"]
type Outcome = Literal["approved", "denied", "answered", "expired", "cancelled"]
type ReplyKind = Literal["answer", "calls", "mistake", "refused", "summary"]
type SuspendReason = Literal["handoff", "waiting"]

TYPES: dict[str, type[Event]] = {}
"""The event classes, by `type`."""


class CallRecord(TypedDict):
    """A tool call in a reply.

    Attributes:
        arguments: The text of a JSON object.
        transfer: The tool exists to hand off.
        error: Why the call cannot run.
        retry_of: The idempotency key of an identical call whose outcome is unknown. This call has that key too.
    """

    id: str
    tool: str
    arguments: str
    transfer: NotRequired[bool]
    error: NotRequired[str]
    retry_of: NotRequired[str]


class EditedCall(TypedDict):
    """A call that a filter changed or made. `of` is the index of the call that it was changed from."""

    tool: str
    arguments: str
    result: str | None
    of: int | None


class EditedExchange(TypedDict):
    """An exchange that a filter made, or changed from the entry at index `at`. An integer is an unchanged call."""

    at: NotRequired[int]
    role: Literal["user", "assistant", "summary"]
    agent: str | None
    content: Json
    calls: list[int | EditedCall]


type FilterResult = list[list[int] | EditedExchange]
"""What a filter kept. A pair `[start, stop]` is a range of the entries that the sender may see."""


class HandoffRecord(TypedDict, total=False):
    """A `Handoff` that a tool returned. It has a `target` or an `exit`; `view` is the result of its filter.

    With `parallel` it runs in a branch. A `Parallel` has its handoffs in `branches`, in place of a target.
    """

    target: str
    exit: str
    payload: Json
    returns: bool
    update: dict[str, Json]
    view: FilterResult
    parallel: bool
    branches: list[HandoffRecord]
    max_concurrency: int


class StoredLimits(TypedDict, total=False):
    """The fields of `Limits` that were given for a turn. Costs are decimal strings."""

    max_depth: int
    max_visits: int
    max_turns: int
    max_tokens: int | None
    max_result: int
    max_cost: str | None
    max_session_cost: str | None


class PatchOperation(TypedDict):
    """One change to the value at `path` in the state. `append` and `prepend` extend a list or a string."""

    op: Literal["set", "remove", "append", "prepend"]
    path: list[str | int]
    value: NotRequired[Json]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Event:
    """The fields that every event has.

    Attributes:
        type: The name that listeners subscribe to.
        run_id: None for an event that is stored outside any run, as by `Team.submit`.
        time: Seconds since the epoch.
        seq: The position in the journal, from 1; None for an event that is not stored.
        internal: The event is part of the work under a returning or parallel handoff, which the user does not see.
        branch: The branch of a parallel handoff that the event belongs to; None at the root.
    """

    v: ClassVar[int] = FORMAT
    """The format in which the event was stored."""

    type: str = ""
    session_id: str = ""
    run_id: str | None = None
    agent: str = ""
    time: float = 0.0
    seq: int | None = None
    internal: bool = False
    branch: str | None = None

    def to_dict(self) -> dict[str, Json]:
        """The event as JSON data."""
        return {each.name: copy_json(getattr(self, each.name)) for each in fields(self)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.type, self.session_id, self.seq, self.time))

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items() if name != "type")
        return f"{type(self).__name__}({values})"


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def _register_event[E: Event](cls: type[E]) -> type[E]:
    TYPES[cls.type] = dataclass(frozen=True, kw_only=True, repr=False, eq=False)(cls)
    return cls


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class RunOpened(Event):
    """The base of the first event of a run.

    Attributes:
        limits: If given, they replace those of the turn.
        trace: What the run's `Observer` returned, such as a W3C traceparent.
        reduced: The state fields with reducers that the agent's state type adds to the session.
        own_deps: The call brought its own `deps`, so the team's fixed value must not continue this turn.
    """

    limits: StoredLimits | None = None
    trace: str | None = None
    reduced: list[str] | None = None
    own_deps: bool = False


@_register_event
class RunStarted(RunOpened):
    """An agent begins, for a user message or a handoff."""

    type: Literal["run_started"] = "run_started"


@_register_event
class RunResumed(RunOpened):
    """An agent continues after a pause, a return, an error or a crash."""

    type: Literal["run_resumed"] = "run_resumed"


@_register_event
class RunCompleted(Event):
    """The turn ended with an answer. `call_id` is the call that returned `END`, if one did."""

    type: Literal["run_completed"] = "run_completed"
    output: Json = None
    call_id: str | None = None


@_register_event
class RunSuspended(Event):
    """The run stopped for a handoff, or to wait for a person."""

    type: Literal["run_suspended"] = "run_suspended"
    reason: SuspendReason


@_register_event
class RunFailed(Event):
    """The run raised.

    Attributes:
        error: The name of the exception's type.
        message: The exception's text, for Gravity's own errors only.
        ends_turn: The turn is over. Otherwise `resume` continues it.
        crashed: The run's worker died, and the next worker stored this event.
        back_to: The sender that is active again.
        retry_at: When a worker tries again, in seconds since the epoch.
        abandoned: No worker tries again, and the session's status is `failed`.
        location: Where code outside Gravity raised, as `file.py:12`.
    """

    type: Literal["run_failed"] = "run_failed"
    error: str
    message: str = ""
    ends_turn: bool = False
    crashed: bool = False
    back_to: str | None = None
    retry_at: float | None = None
    abandoned: bool = False
    location: str | None = None


@_register_event
class RunCancelled(Event):
    """The run was cancelled.

    Attributes:
        submitted: A worker continues the work that is left.
        ends_turn: `Team.cancel_turn`, an interrupting message or an operator's transfer ended the turn. Otherwise the
            call itself was cancelled, and the turn stays open.
        by: Who ended the turn.
    """

    type: Literal["run_cancelled"] = "run_cancelled"
    submitted: bool = False
    ends_turn: bool = False
    by: str | None = None


@_register_event
class TurnSubmitted(Event):
    """`Team.submit` left a turn that had begun to a worker. `limits`, if given, replace those of the turn."""

    type: Literal["turn_submitted"] = "turn_submitted"
    limits: StoredLimits | None = None


@_register_event
class ModelStarted(Event):
    """Live only: a model call begins."""

    type: Literal["model_started"] = "model_started"
    model: str


@_register_event
class TextDelta(Event):
    """Live only, in a stream: the next piece of the reply's text."""

    type: Literal["text_delta"] = "text_delta"
    text: str


@_register_event
class ReasoningDelta(Event):
    """Live only, in a stream: the next piece of the model's reasoning, which is never part of an answer."""

    type: Literal["reasoning_delta"] = "reasoning_delta"
    text: str


@_register_event
class TextReset(Event):
    """Live only, in a stream: discard this reply's text so far."""

    type: Literal["text_reset"] = "text_reset"


@_register_event
class ModelFinished(Event):
    """A model replied.

    Attributes:
        usage: The token counts; None if the provider reported none.
        provider: The provider whose list price applies, where the model's name does not say.
        kind: An `answer`; `calls`; a `mistake`, which `correction` explains to the model; a `refused` reply,
            whose text is not kept; or a `summary` for `gravity.history.summary`.
        parsed: For an agent with `output=`, a list of one item: the answer as data.
        native: Data that only the provider understands, such as signed reasoning.
        covers: For the summary in an agent's window, the keys of the first and last exchange that it replaces.
        filtered: The provider refused to reply, so the message is withdrawn if the user sends another.
        trimmed_before: The request overflowed, and the exchanges before this key left the agent's view.
        omitted_attachments: The attachments that the model was shown a placeholder for.
    """

    type: Literal["model_finished"] = "model_finished"
    model: str
    kind: ReplyKind
    usage: Tokens | None = None
    provider: str | None = None
    content: str = ""
    calls: tuple[CallRecord, ...] | list[CallRecord] = ()
    parsed: list[Json] | None = None
    correction: str | None = None
    native: Json = None
    covers: list[list[int]] | None = None
    filtered: bool = False
    trimmed_before: list[int] | None = None
    omitted_attachments: list[str] | None = None


@_register_event
class ToolStarted(Event):
    """A tool's body is about to run."""

    type: Literal["tool_started"] = "tool_started"
    call_id: str
    tool: str
    args: dict[str, Json]


@_register_event
class ToolFinished(Event):
    """A call has its outcome. A call that never ran has no `tool_started`.

    Attributes:
        images: The result's attachments, as content parts.
        updates: What the tool passed to `ctx.update`.
        in_doubt: The tool raised an unexpected exception, such as its own timeout, and may have taken effect.
        used_key: That attempt read `ctx.idempotency_key`, so a retry with the same key may run at once.
        location: Where the tool raised an unexpected exception, as `file.py:12`. No model is shown it.
    """

    type: Literal["tool_finished"] = "tool_finished"
    call_id: str
    tool: str
    status: ToolStatus
    result: str = ""
    images: list[Json] | None = None
    updates: list[dict[str, Json]] | None = None
    handoff: HandoffRecord | None = None
    in_doubt: bool = False
    used_key: bool = False
    location: str | None = None


@_register_event
class CallbackStarted(Event):
    """A handoff's `on_handoff` is about to run."""

    type: Literal["callback_started"] = "callback_started"
    call_id: str


@_register_event
class HandoffStarted(Event):
    """The conversation goes to `target`.

    Attributes:
        depth: The handoffs of this turn that count toward `Limits.max_depth`, this one included.
        returns: The sender waits for the target's answer.
        returned: This is such an answer, going back to the agent that waited.
        routed: The sender is a `Router`, whose visit does not count.
        rescue: The tracker refused a handoff, and the team's `on_loop` member takes over.
        by: The operator who made the handoff, with `Team.transfer`.
        view: The result of the handoff's filter, for a handoff that no tool call made.
        text: What the sender wrote beside a returned payload.
        target_branch: The branch that this parallel handoff opens.
    """

    type: Literal["handoff_started"] = "handoff_started"
    target: str
    depth: int
    payload: Json = None
    call_id: str | None = None
    returns: bool = False
    returned: bool = False
    routed: bool = False
    rescue: bool = False
    by: str | None = None
    view: FilterResult | None = None
    text: str | None = None
    target_branch: str | None = None


@_register_event
class HandoffCompleted(Event):
    """The target, which is also this event's `agent`, took over. `note` is the caller's."""

    type: Literal["handoff_completed"] = "handoff_completed"
    source: str
    target: str
    note: str | None = None
    message_id: str | None = None


@_register_event
class HandoffRejected(Event):
    """A handoff was not taken, or was abandoned.

    Attributes:
        outranked: An earlier handoff of the same reply was taken.
        in_doubt: Its `on_handoff` did not finish, and may have taken effect.
    """

    type: Literal["handoff_rejected"] = "handoff_rejected"
    target: str
    reason: str
    call_id: str | None = None
    outranked: bool = False
    in_doubt: bool = False


@_register_event
class ParallelStarted(Event):
    """A call or a router hands off in parallel. A `handoff_started` follows for each branch.

    `returns_list` is true for a `Parallel`, whose result is the list of the answers.
    """

    type: Literal["parallel_started"] = "parallel_started"
    call_id: str | None = None
    returns_list: bool = False
    max_concurrency: int = 1


@_register_event
class ParallelJoined(Event):
    """The sender has the answers of all its branches. `refused_updates` says, by branch, what no longer fitted."""

    type: Literal["parallel_joined"] = "parallel_joined"
    refused_updates: dict[str, str] | None = None


@_register_event
class RequestOpened(Event):
    """Something waits for a person or a signal. The fields are those of `Request`, and an `Ask`'s `continuation`."""

    type: Literal["request_opened"] = "request_opened"
    request_id: str
    kind: RequestKind
    call_id: str | None = None
    tool: str | None = None
    args: dict[str, Json] | None = None
    message: str = ""
    schema: dict[str, Json] | None = None
    expires_at: float | None = None
    signal: str | None = None
    continuation: Json = None
    updates: list[dict[str, Json]] | None = None


@_register_event
class RequestJoined(Event):
    """A call repeats one whose request is still open, and waits on that request."""

    type: Literal["request_joined"] = "request_joined"
    request_id: str
    call_id: str


@_register_event
class RequestResolved(Event):
    """A request is closed.

    Attributes:
        value: The answer, the edited arguments, or the reason for a denial.
        command_id: The mailbox command that brought the answer.
    """

    type: Literal["request_resolved"] = "request_resolved"
    request_id: str
    outcome: Outcome
    by: str | None = None
    value: Json = None
    command_id: str | None = None


@_register_event
class UserMessage(Event):
    """The user's text or content parts, or imported `messages`, for `agent`.

    Attributes:
        same_turn: The message joins the current turn.
        refused: A guard refused the message before it could begin a turn. An `input_refused` follows.
        digest: With `message_id` and `messages`, a hash of the input as it was sent, to recognise a repeat.
        command_id: The mailbox command that brought the message.
        tag: The `tag=` of the call that first brought the message.
    """

    type: Literal["user_message"] = "user_message"
    content: str | list[Json] | None = None
    messages: list[dict[str, Json]] | None = None
    message_id: str | None = None
    limits: StoredLimits | None = None
    same_turn: bool = False
    refused: bool = False
    digest: str | None = None
    command_id: str | None = None
    tag: str | None = None


@_register_event
class AgentMessage(Event):
    """Text for the user that no model wrote: a router's answer, the payload of `END`, or a person's, with `by`.

    With `partial`, it is what a model had streamed when its turn was cancelled.
    """

    type: Literal["agent_message"] = "agent_message"
    content: str
    by: str | None = None
    partial: bool = False
    message_id: str | None = None


@_register_event
class InputRefused(Event):
    """A guard or a provider refused the user message or the brief whose `seq` is `message`. No model sees it again.

    Attributes:
        error: The turn continues without the message, which alone has failed with an error of this type.
        results: `message` is a reply, and models are shown this text in place of the result of call `call_index`.
    """

    type: Literal["input_refused"] = "input_refused"
    message: int
    error: str | None = None
    results: str | None = None
    call_index: int = 0


@_register_event
class SignalReceived(Event):
    """`Team.send_signal` brought a signal. The session keeps it until a `signal_consumed` names it."""

    type: Literal["signal_received"] = "signal_received"
    signal: str
    data: Json = None
    message_id: str | None = None


@_register_event
class SignalConsumed(Event):
    """The signal whose event is `signal_seq` answers the wait `request_id`, or is discarded because of `error`."""

    type: Literal["signal_consumed"] = "signal_consumed"
    signal_seq: int
    request_id: str | None = None
    error: str | None = None


@_register_event
class PromptScheduled(Event):
    """`Team.schedule_prompt` set a note for the time `due_at`. With `cancel_on_message`, a user message cancels it."""

    type: Literal["prompt_scheduled"] = "prompt_scheduled"
    text: str
    due_at: float
    cancel_on_message: bool = False


@_register_event
class PromptFired(Event):
    """`agent` gets the note that event `prompt_seq` scheduled. It begins a turn, unless a person holds the session."""

    type: Literal["prompt_fired"] = "prompt_fired"
    prompt_seq: int
    text: str


@_register_event
class StateChanged(Event):
    """The state changed.

    Attributes:
        changes: The new values of the fields, after reducers. Listeners get every changed field.
        patch: The changes to large fields. The journal holds them in this form only, and not in `changes`.
        refused: Why the update of call `call_id` was not applied.
        updates: In a branch, the updates behind the changes, which are applied to the sender's state at the join.
        at_join: The changes come from the updates of a branch that is being joined.
    """

    type: Literal["state_changed"] = "state_changed"
    changes: dict[str, Json]
    patch: list[PatchOperation] | None = None
    call_id: str | None = None
    refused: str | None = None
    updates: list[dict[str, Json]] | None = None
    at_join: bool = False


@_register_event
class Rewound(Event):
    """The events from the `user_message` whose `seq` is `message` up to this one are withdrawn."""

    type: Literal["rewound"] = "rewound"
    message: int


@_register_event
class Forked(Event):
    """The events before this one were copied from session `source`. `id` is unique to this copy."""

    type: Literal["forked"] = "forked"
    source: str
    id: str


@_register_event
class Custom(Event):
    """What a tool or hook passed to `ctx.emit`."""

    type: Literal["custom"] = "custom"
    name: str
    data: Json = None


type AnyEvent = (
    RunStarted
    | RunResumed
    | RunCompleted
    | RunSuspended
    | RunFailed
    | RunCancelled
    | TurnSubmitted
    | ModelStarted
    | TextDelta
    | ReasoningDelta
    | TextReset
    | ModelFinished
    | ToolStarted
    | ToolFinished
    | CallbackStarted
    | HandoffStarted
    | HandoffCompleted
    | HandoffRejected
    | ParallelStarted
    | ParallelJoined
    | RequestOpened
    | RequestJoined
    | RequestResolved
    | UserMessage
    | AgentMessage
    | InputRefused
    | SignalReceived
    | SignalConsumed
    | PromptScheduled
    | PromptFired
    | StateChanged
    | Rewound
    | Forked
    | Custom
)
"""The union of all event classes."""
