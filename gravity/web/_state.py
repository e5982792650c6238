"""What the server needs to know about a session, derived from its events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gravity import Event, Human, Session, Team, events
from gravity.transcript import GENERATED_ID_PREFIX

_MIN_PAGE_SIZE = 200


@dataclass(frozen=True, eq=False)
class Delegation:
    """The work under one returning handoff, or of one branch. `id` is unique in the session."""

    id: str
    target: str
    call_id: str | None
    parent: Delegation | None


class ConversationState:
    """A session's state as of one stored event.

    Attributes:
        seq: That of the last event applied.
        is_running: A run is open, or a handoff's target or a worker is about to open one.
        error_type: The type of the error that stopped the last run, unless a worker will retry.
        retry_at: When a worker will retry the last run, in seconds since the epoch.
        has_failed: An error ended the turn, or workers gave it up, so the session's status is `failed`.
        is_delegated: The active member works for an agent that waits for its answer. Unlike `Event.internal`, this
            stays true while that member is a `Human`. Branches do not count.
        ended_delegations: Those that the last event ended, each before its parent.
        request_by_call: The requests that were applied or read, by the id of their call.
    """

    def __init__(self, team: Team) -> None:
        self.seq = 0
        self.is_running = False
        self.error_type: str | None = None
        self.retry_at: float | None = None
        self.has_failed = False
        self.is_delegated = False
        self.ended_delegations: list[Delegation] = []
        self.request_by_call: dict[str, events.RequestOpened] = {}
        self._requests: dict[str, events.RequestOpened] = {}
        self._delegations_by_branch: dict[str | None, list[Delegation]] = {}
        self._team = team
        self._last_event_time: float | None = None

    @classmethod
    async def load(cls, team: Team, session: Session, seq: int) -> Self:
        """The state after event `seq`. It reads back only as far as the end of an earlier turn."""
        recent_events: list[Event] = []
        start = seq
        while start:
            page_size = min(start, max(_MIN_PAGE_SIZE, len(recent_events)))
            start -= page_size
            page = await session.events(start, limit=page_size)
            recent_events[:0] = page
            if not page or any(isinstance(event, events.RunCompleted) and not event.branch for event in page):
                break
        state = cls(team)
        for event in recent_events:
            state.apply_event(event)
        return state

    async def read_new_events(self, session: Session, limit: int) -> Sequence[Event] | None:
        """The events after `seq`, or None if the session was deleted, whether or not its id is in use again."""
        if not self.seq:
            return await session.events(limit=limit)
        page = await session.events(self.seq - 1, limit=limit + 1)
        if not page or page[0].time != self._last_event_time:
            return None
        return page[1:]

    async def read_request(self, session: Session, request_id: str) -> events.RequestOpened:
        """The event that opened a request. The journal is read only if that event was not applied."""
        if request_id not in self._requests:
            for event in await session.events():
                if isinstance(event, events.RequestOpened):
                    self._add_request(event)
        return self._requests[request_id]

    def get_delegation(self, branch: str | None) -> Delegation | None:
        """The innermost open delegation of `branch`."""
        delegations = self._delegations_by_branch.get(branch)
        return delegations[-1] if delegations else None

    def apply_event(self, event: Event) -> None:
        self.seq = event.seq or 0
        self._last_event_time = event.time
        self.ended_delegations = []
        if isinstance(event, events.RequestOpened):
            self._add_request(event)
        elif isinstance(event, events.RequestResolved):
            self._clear_failure()
        elif isinstance(event, events.HandoffStarted):
            self._apply_handoff(event)
        if not event.branch:
            self._apply_root_event(event)

    def _add_request(self, request: events.RequestOpened) -> None:
        self._requests[request.request_id] = request
        if request.call_id:
            self.request_by_call[request.call_id] = request

    def _apply_handoff(self, event: events.HandoffStarted) -> None:
        innermost = self.get_delegation(event.branch)
        if event.returned and innermost:
            self.ended_delegations.append(self._delegations_by_branch[event.branch].pop())
        elif event.returns or event.target_branch:
            delegation = Delegation(
                f"{GENERATED_ID_PREFIX}{event.seq}-subagent", event.target, event.call_id, innermost
            )
            self._delegations_by_branch.setdefault(event.target_branch or event.branch, []).append(delegation)

    def _apply_root_event(self, event: Event) -> None:
        match event:
            case events.UserMessage(refused=False):
                self._clear_failure()  # a worker may open the run much later
                if not event.same_turn:
                    self._end_delegations()
            case events.PromptFired() if not self._is_human(event.agent):
                self._clear_failure()
                self._end_delegations()
            case events.TurnSubmitted():
                self._clear_failure()
                self.is_running = True
            case events.RunStarted() | events.RunResumed():
                self._clear_failure()
                self.is_running = True
                if not self._is_human(event.agent):
                    self.is_delegated = event.internal
                if not self.is_delegated:
                    self.ended_delegations += reversed(self._delegations_by_branch.pop(None, []))
            case events.HandoffStarted() if event.returns and not event.target_branch:
                self.is_delegated = True
            case events.HandoffStarted() if event.by and not self._is_human(event.agent):
                self._end_delegations()  # an operator took over from the agents
            case events.RunSuspended():
                self.is_running = event.reason == "handoff"
            case events.RunCancelled(ends_turn=True):
                self._clear_failure()
                self._end_delegations()
                self.is_running = event.submitted
            case events.RunCancelled():
                self.is_running = event.submitted
                self.error_type = None if event.submitted else "Cancelled"
            case events.RunFailed():
                self.retry_at = event.retry_at
                self.has_failed = event.abandoned or event.ends_turn
                self.is_running = event.retry_at is not None
                self.error_type = None if self.is_running else event.error
                if event.ends_turn:
                    self._end_delegations()
            case events.RunCompleted() | events.Rewound():
                self._clear_failure()
                self._end_delegations()
                self.is_running = False

    def _end_delegations(self) -> None:
        self.is_delegated = False
        for delegations in reversed(self._delegations_by_branch.values()):
            self.ended_delegations += reversed(delegations)
        self._delegations_by_branch.clear()

    def _clear_failure(self) -> None:
        self.error_type = None
        self.retry_at = None
        self.has_failed = False

    def _is_human(self, name: str) -> bool:
        return isinstance(self._team.agents.get(name), Human)
