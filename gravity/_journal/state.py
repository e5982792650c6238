"""The records that describe a session. Only the reducer changes them.

A session has turns. A turn's work is done in a branch, whose active agent makes tool calls (`calls.py`). The
transitions of `TurnState.status`, `BranchState.phase` and `ToolCallState.stage` are in `transitions.py`.
The class attributes are the initial values.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gravity._journal.calls import ToolCallState
from gravity._journal.entries import CallReference, Entry, PendingHandoff
from gravity._journal.transitions import RUN_TRANSITIONS, TURN_TRANSITIONS, RunPhase, TurnStatus, check_transition
from gravity._journal.visibility import EntryLog
from gravity._validation.json_data import copy_json
from gravity.aliases import Json
from gravity.events import Outcome
from gravity.limits import DEFAULT_LIMITS, Limits
from gravity.pauses import Request
from gravity.usage import Charge


class Failure(NamedTuple):
    """An error as it is stored: the name of its type, and its text if Gravity wrote that."""

    type: str
    message: str


class AgentAnswer(NamedTuple):
    """The active agent's answer, until it has become the output, a return or a `then`."""

    value: Json


class Trail:
    """The handoffs of one branch in one turn: what the tracker counts."""

    depth = 0
    inherited_length = 0
    """The start of `path` that belongs to the branch's ancestors."""
    note: str | None = None
    """The caller's note on the handoff that the active agent took."""
    update_error: str | None = None
    """Why the latest join refused a state update, if the active member is the router that opened the branches."""
    returned_to: str | None = None
    """The active agent, if it holds the conversation again after a returning handoff."""
    was_rescued = False

    def __init__(self, agent: str) -> None:
        self.path = [agent] if agent else []
        self.visits = self.path.copy()
        """`path` without routers, and without the handoffs that have returned."""
        self.router_inputs: dict[str, Json] = {}
        """For each member that got a handoff, its payload, or without one the answer that came before it."""


class TurnState:
    """From a user's message to its answer. Limits and usage cover all of its branches."""

    start_seq = 0
    message_seq: int | None = None
    run_id = ""
    step_count = 0
    """Model calls, and returns to a router: what `Limits.max_turns` bounds."""
    token_count = 0
    branch_count = 0
    has_own_deps = False
    has_cancelled_request = False
    omitted_attachments: Sequence[str] = ()
    output: Json = None
    failure: Failure | None = None
    successor: TurnState | None = None
    """The turn that answers for this one, once its status is `superseded`."""

    def __init__(self, trail: Trail, limits: Limits, status: TurnStatus = "open") -> None:
        self.trail = trail
        """The trail of the root branch."""
        self.limits = limits
        self.status = status
        self.messages: dict[int, str] = {}
        """The text of each user message that the turn answers, by `seq`. `message_seq` is the latest."""
        self.charges: list[Charge] = []

    def move_to(self, status: TurnStatus) -> None:
        self.status = check_transition(TURN_TRANSITIONS, self.status, status)

    def get_answering_turn(self) -> TurnState:
        turn = self
        while turn.successor:
            turn = turn.successor
        return turn


@dataclass(slots=True)
class OpenRun:
    id: str
    agent: str
    is_internal: bool
    has_own_deps: bool


class ReturnFrame(NamedTuple):
    """An agent that waits for a returning handoff, and the branch's values that the return restores."""

    sender: str
    call: ToolCallState | None
    reply: Sequence[ToolCallState]
    visits: list[str]
    depth: int
    note: str | None


class RetrySchedule(NamedTuple):
    """The failures in a row of work that a worker owes."""

    failure_count: int
    first_failed_at: float
    retry_at: float


class BranchGroup(NamedTuple):
    """The branches that one call or router opened."""

    call: ToolCallState | None
    returns_list: bool
    max_concurrency: int
    branches: list[BranchState]


class BranchResult(NamedTuple):
    """The answer of a branch. `text` is what `agent` wrote beside the `payload`."""

    agent: str
    payload: Json
    text: str | None


class PendingUpdate(NamedTuple):
    """State updates that `agent` made in a branch. They count together or not at all."""

    agent: str
    updates: list[dict[str, Json]]


class BranchState:
    """One line of work, in which one agent at a time is active. The root's `phase` is that of the session."""

    active_agent = ""
    sender: str | None = None
    """The member that handed the conversation to `active_agent` in this turn."""
    pending_handoff: PendingHandoff | None = None
    human_request_id: str | None = None
    """Set while a `Human` holds the conversation."""

    phase: RunPhase = "suspended"
    run: OpenRun | None = None
    """Set while `phase` is `running`."""
    is_agent_new = True
    """True until a run opens for `active_agent`."""
    trace: str | None = None
    crash_count = 0
    retry: RetrySchedule | None = None
    last_failure: Failure | None = None
    """The error of the latest run that failed, until a model replies."""

    reply: Sequence[ToolCallState] = ()
    """The calls of the active agent's latest reply."""
    reply_text = ""
    answer: AgentAnswer | None = None
    outranked_targets: Sequence[str] = ()

    groups: Sequence[BranchGroup] = ()
    """The parallel handoffs that `active_agent` waits for."""
    parent: BranchState | None = None
    origin: CallReference | None = None
    """Below the root: the root's call that led to this branch."""
    lineage: frozenset[str | None] = frozenset({None})
    """The ids of the branch and of its ancestors."""
    parent_agent = ""
    parent_depth = 0
    result: BranchResult | None = None

    def __init__(self, id: str | None, values: dict[str, Json]) -> None:
        self.id = id
        self.log = EntryLog()
        self.values = values
        """What `ctx.state` reads. It is replaced on each change, and never changed in place."""
        self.calls_with_updates: dict[str, ToolCallState] = {}
        self.pending_updates: list[PendingUpdate] = []
        self.unfinished_children: dict[str | None, BranchState] = {}
        """The branches of `groups` that have no result yet, in order."""
        self.trail = Trail("")
        self.return_stack: list[ReturnFrame] = []

    def move_to(self, phase: RunPhase) -> None:
        self.phase = check_transition(RUN_TRANSITIONS, self.phase, phase)

    def is_internal(self) -> bool:
        """Whether the open run works for an agent that waits for it: the default of `Event.internal`."""
        return bool(self.return_stack) and self.run is not None and self.run.is_internal

    def list_children(self) -> list[BranchState]:
        return [branch for group in self.groups for branch in group.branches]

    def get_user_facing_agent(self) -> str:
        """The agent that answers the user: the active one, unless another waits for it."""
        return self.return_stack[0].sender if self.return_stack else self.active_agent


@dataclass(slots=True)
class RequestState:
    """A request, open or closed.

    Attributes:
        call: The call that waits for it; None while a `Human` holds the session.
        has_validated_args: `request.args` are the arguments that will run. Format 1 stored the model's text.
    """

    request: Request
    call: ToolCallState | None
    turn: TurnState
    has_validated_args: bool
    outcome: Outcome | None = None
    by: str | None = None
    command_id: str | None = None


class DetachedCall(NamedTuple):
    """A call whose request outlived its turn. Its outcome reaches the conversation as an `OutcomeEntry`.

    Attributes:
        input: The user's text that led to the call, for the guards of the run that executes it.
        prerequisites: What an agent must be able to see to be shown the outcome.
        branch: The branch in which the call was made. It has the payload that the call runs with.
    """

    call: ToolCallState
    turn: TurnState
    input: str
    prerequisites: Sequence[CallReference]
    branch: BranchState


class UnknownCall(NamedTuple):
    """A call that may or may not have taken effect. Only a user message after `blocked_seq` allows a repeat of it.

    That is 0 if the attempt used its idempotency key, and may be repeated at once.
    """

    call: ToolCallState
    blocked_seq: int


class MessageRecord(NamedTuple):
    """What was stored under a `message_id`: its turn, and a fingerprint of each input (the message, or a note)."""

    turn: TurnState
    fingerprints: list[str]
    command_id: str | None = None


class EarlySignal(NamedTuple):
    signal: str
    data: Json


class ScheduledPrompt(NamedTuple):
    text: str
    due_at: float
    cancel_on_message: bool


class SessionState:
    """A session after its first `length` events."""

    length = 0
    size = 0
    """The characters in those events' records."""
    last_record = ""
    origin: object = None
    """Equal for two states of the same journal."""

    input = ""
    """The text of the user's latest message, whose event is `input_seq`."""
    input_seq: int | None = None
    filtered_message_seq: int | None = None
    """The message that the provider refused to reply to."""
    is_reply_owed = False
    """Something other than a message awaits a reply: a late outcome, a prompt, or submitted work that was replaced."""
    call_count = 0

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.root = BranchState(None, {})
        self.branches: dict[str, BranchState] = {}
        """The branches below the root that are not joined yet, by id."""
        self.turn = TurnState(self.root.trail, DEFAULT_LIMITS, "completed")
        self.turns = [self.turn]
        self.charges: list[Charge] = []

        self.reduced_fields: dict[str, str] = {}
        """The state's fields that have a reducer, each with the agent that declared it."""

        self.unanswered_messages: dict[int, str] = {}
        """The text of each user message that no model has replied to, by `seq`."""
        self.refused_texts: set[str] = set()
        self.messages_by_id: dict[str, MessageRecord] = {}
        self.message_ids: dict[int, str] = {}

        self.open_calls: dict[str, ToolCallState] = {}
        self.detached_calls: dict[str, DetachedCall] = {}
        self.unknown_calls: dict[str, UnknownCall] = {}
        """By idempotency key."""
        self.filtered_entries: dict[str, deque[list[Entry] | None]] = {}
        """By call id and for each of its handoffs, what the filter kept, until the handoff is decided."""

        self.requests: dict[str, RequestState] = {}
        self.open_requests: dict[str, RequestState] = {}

        self.early_signals: dict[int, EarlySignal] = {}
        """The signals that no wait has taken yet, by `seq`."""
        self.signal_ids: set[str] = set()
        self.reply_texts: dict[str, str] = {}  # what operators said, by message id
        self.scheduled_prompts: dict[int, ScheduledPrompt] = {}

        self.withdrawn_ranges: list[range] = []
        """The ranges of `seq` that rewinds withdraw and that the replay has yet to pass, from the last to the first."""
        self.withdrawn_calls: dict[str, ToolCallState] = {}
        self.withdrawn_effects: list[ToolCallState] = []
        """The calls that ran in the range that is being replayed."""
        self.rewind_notes: dict[str, list[Entry]] = {}
        """By agent, the notes on its withdrawn calls. They are in no history, so no handoff or filter gets them."""

        self.internal_seqs: set[int] = set()
        """The format 1 events whose `internal` is true. That format did not store the field."""

    def list_pending(self) -> list[Request]:
        """Copies of the open requests, oldest first."""
        requests = [each.request for each in self.open_requests.values()]
        return [replace(each, args=copy_json(each.args), schema=copy_json(each.schema)) for each in requests]

    def list_overdue(self, now: float) -> list[RequestState]:
        return [each for each in self.open_requests.values() if is_expired(each.request, now)]

    def list_waiting_senders(self) -> list[str]:
        """The agents that wait for a returning or a parallel handoff."""
        branches = [self.root, *self.branches.values()]
        senders = [frame.sender for branch in branches for frame in branch.return_stack]
        return senders + [branch.active_agent for branch in branches if branch.groups]

    def get_turn_of(self, call: ToolCallState) -> TurnState:
        """The turn in which the open `call` was made."""
        return self.detached_calls[call.id].turn if call.is_detached else self.turn

    def find_turn(self, message_id: str | None) -> TurnState:
        """The turn that answers for `message_id`; the current one for None or an unknown id."""
        record = None if message_id is None else self.messages_by_id.get(message_id)
        return record.turn.get_answering_turn() if record else self.turn

    def find_turn_at(self, length: int) -> TurnState:
        """The turn that was the current one after `length` events."""
        return next(turn for turn in reversed(self.turns) if turn.start_seq <= length)


def is_expired(request: Request, now: float) -> bool:
    return request.expires_at is not None and request.expires_at <= now
