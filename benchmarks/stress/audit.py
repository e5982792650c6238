"""Checks the store against what the customers received and what the tools did."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.locations import open_store
from benchmarks.stress.model import format_answer
from gravity import Event

GAUGE_TOLERANCES = {"megabytes": 5, "objects": 5000, "tasks": 50, "threads": 10, "sockets": 50}
"""A gauge has grown if its last quarter's median exceeds 1.1 times its second quarter's by more than this."""


@dataclass
class Turn:
    """What a customer received about one order."""

    order: int
    approve: bool
    answered_requests: set[str] = field(default_factory=set)
    streamed_events: list = field(default_factory=list)
    output: str | None = None


@dataclass
class RunRecord:
    """What a stress run observed.

    Attributes:
        turns: The turns of each session.
        effects: For each tool name and order, the idempotency key of each call that took effect.
        gauge_samples: The gauges of the worker that is never killed.
    """

    counts: Counter[str] = field(default_factory=Counter)
    turns: dict[str, list[Turn]] = field(default_factory=lambda: defaultdict(list))
    effects: dict[tuple[str, int], list[str]] = field(default_factory=lambda: defaultdict(list))
    initial_gauges: dict[str, int] = field(default_factory=dict)
    gauge_samples: list[dict[str, int]] = field(default_factory=list)
    final_gauges: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


async def audit_store(location: str, record: RunRecord) -> list[str]:
    """Return the problems found in the store. Every worker must have exited."""
    async with open_store(location) as store:
        problems = [f"{info.id} is {info.status}" for info in await store.sessions() if info.status != "idle"]
        problems += [f"Request {request.id} is still open" for request in await store.pending()]
        for session_id, turns in record.turns.items():
            events = await store.session(session_id).events()
            record.counts["runs recovered"] += len(_find_events(events, "run_failed", crashed=True))
            for turn in turns:
                turn_problems = [*_check_turn(turn, events), *_check_effects(turn, events, record)]
                problems += [f"{session_id}, order {turn.order}: {problem}" for problem in turn_problems]
    return problems


def _find_events(events: list[Event], event_type: str, **fields: object) -> list[Event]:
    of_type = [event for event in events if event.type == event_type]
    return [event for event in of_type if all(getattr(event, name) == value for name, value in fields.items())]


def _check_turn(turn: Turn, events: list[Event]) -> Iterator[str]:
    if turn.output != format_answer(turn.order) or len(_find_events(events, "run_completed", output=turn.output)) != 1:
        yield "the answer is wrong, or not stored once"
    if len(_find_events(events, "user_message", content=f"Refund #{turn.order}")) != 1:
        yield "the message is not stored once"
    outcome = "approved" if turn.approve else "denied"
    decision_counts = [
        len(_find_events(events, "request_resolved", request_id=request_id, outcome=outcome))
        for request_id in turn.answered_requests
    ]
    if decision_counts != [1]:
        yield "the decision is not stored once"
    if not set(map(tuple, turn.streamed_events)) <= {(event.seq, event.time) for event in events}:
        yield "a streamed event is not stored"


def _check_effects(turn: Turn, events: list[Event], record: RunRecord) -> Iterator[str]:
    for name in ("reserve", "notify", "refund"):
        keys = record.effects[name, turn.order]
        starts = _find_events(events, "tool_started", tool=name, args={"order": turn.order})
        statuses = [
            end.status for start in starts[:1] for end in _find_events(events, "tool_finished", call_id=start.call_id)
        ]
        record.counts.update(f"{name}: {status}" for status in statuses)
        record.counts[f"{name}: entered again"] += len(keys) > 1
        is_idempotent = name == "reserve"
        if len(set(keys) if is_idempotent else keys) > 1:
            yield f"{name} was repeated"
        if statuses != ["unknown"] and bool(keys) != (statuses == ["ok"]):
            yield f"{name} took effect {len(keys)} times, and is stored as {statuses}"
    if record.effects["refund", turn.order] and not turn.approve:
        yield "a denied refund was paid"


def find_resource_growth(record: RunRecord) -> list[str]:
    """Print each gauge, and return a problem for each that grew. Caches fill during the first quarter of the run."""
    sample_count = len(record.gauge_samples)
    problems = []
    for name, tolerance in GAUGE_TOLERANCES.items():
        values = [sample[name] for sample in record.gauge_samples]
        quarters = [values[index * sample_count // 4 : (index + 1) * sample_count // 4] for index in range(4)]
        medians = [statistics.median_low(quarter) for quarter in quarters]
        print(f"{name}: before {record.initial_gauges[name]}, by quarter {medians}, after {record.final_gauges[name]}")
        if medians[3] > 1.1 * medians[1] + tolerance:
            problems.append(f"The worker's {name} grew.")
    return problems
