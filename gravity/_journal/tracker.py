"""The tracker: which handoffs a branch may make."""

from gravity._journal.state import Trail
from gravity.errors import HandoffCycleError, HandoffDepthError, HandoffLoopError, SelfHandoffError
from gravity.limits import Limits


def find_loop_error(trail: Trail, limits: Limits, sender: str, target: str) -> HandoffLoopError | None:
    """The error for a handoff from `sender` to `target`, or None if it is allowed."""
    visit_count = trail.visits.count(target)
    is_within_limits = trail.depth < limits.max_depth and visit_count < limits.max_visits
    if target != sender and is_within_limits:
        return None
    path = [*trail.path, target]
    route = " -> ".join(path)
    if target == sender:
        return SelfHandoffError(f"{sender!r} handed off to itself: {route}. Have it answer, or pick another.", path)
    if visit_count >= limits.max_visits:
        return HandoffCycleError(
            f"{target!r} would hold the conversation {visit_count + 1} times in one turn: {route}. "
            f"To allow hand-backs, raise Limits(max_visits=...), which is {limits.max_visits}.",
            path,
        )
    return HandoffDepthError(
        f"The turn would make more than {limits.max_depth} handoffs: {route}. "
        "If that is intended, raise Limits(max_depth=...).",
        path,
    )
