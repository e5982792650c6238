"""A `Handoff` as the journal keeps it, and whether it may be taken."""

import copy
from typing import NamedTuple

from gravity._engine.agent_run import AgentRun
from gravity._engine.filters import run_handoff_filter
from gravity._engine.fork_step import list_targets
from gravity._handoffs.transfer import Transfer
from gravity._handoffs.values import Exit, Handoff, Parallel
from gravity._journal.tracker import find_loop_error
from gravity._validation.json_data import copy_json
from gravity.errors import ConfigError, HandoffLoopError
from gravity.events import FilterResult, HandoffRecord
from gravity.limits import load_limits
from gravity.tools import Tool


class HandoffRefusal(NamedTuple):
    """Why the handoff `record` may not be taken."""

    record: HandoffRecord
    error: HandoffLoopError | ConfigError


async def build_handoff_record(
    run: AgentRun, handoff: Handoff, sender: str, is_parallel: bool = False
) -> HandoffRecord:
    """Check the update of `handoff`, and run its filter."""
    target = handoff.target
    record: HandoffRecord = {"exit": target.name} if isinstance(target, Exit) else {"target": target}
    if handoff.payload is not None:
        record["payload"] = run.redact(copy_json(handoff.payload))
    if handoff.returns:
        record["returns"] = True
    if is_parallel and "target" in record:
        record["parallel"] = True
    if handoff.update:
        (record["update"],) = run.redact_updates([copy_json(handoff.update)])
        run.reduce_updates(record["update"])
    if handoff.history and "target" in record:
        # A branch starts with no history, and the view of a refused handoff goes to the `on_loop` member.
        knows_receiver = not (is_parallel or find_refusal(run, record))
        receiver = run.branch.log.histories.get(target) if knows_receiver else None
        record["view"] = await run_handoff_filter(run, handoff.history, sender, receiver)
    return record


async def build_parallel_record(run: AgentRun, parallel: Parallel, tool: Tool | None = None) -> HandoffRecord:
    """A filter that several handoffs share runs once."""
    views: dict[int, FilterResult] = {}
    branches = []
    for handoff in parallel.handoffs:
        if isinstance(tool, Transfer):
            handoff = tool.apply_defaults(handoff)
        history = handoff.history
        unfiltered = copy.replace(handoff, history=None) if history else handoff
        record = await build_handoff_record(run, unfiltered, run.name, is_parallel=True)
        if history:
            if id(history) not in views:
                views[id(history)] = await run_handoff_filter(run, history, run.name, None)
            record["view"] = views[id(history)]
        branches.append(record)
    return {"branches": branches, "max_concurrency": parallel.max_concurrency, "parallel": True, "returns": True}


def find_refusal(run: AgentRun, record: HandoffRecord) -> HandoffRefusal | None:
    """One target that is refused keeps all of a `Parallel` from starting."""
    for target in list_targets(record):
        if "target" in target and (error := _find_error(run, target["target"], "parallel" in record)):
            return HandoffRefusal(target, error)
    return None


def _find_error(run: AgentRun, target: str, is_parallel: bool) -> HandoffLoopError | ConfigError | None:
    registry = run.execution.registry
    if registry.is_team and target not in registry.configs:
        return registry.build_unknown_agent_error(target)
    if (is_parallel or run.branch.id) and (error := registry.find_branch_target_error(target)):
        return error
    limits = run.state.turn.limits
    for scope in run.config.limit_scopes:
        if target in scope.members:  # the innermost team that both are in
            limits = load_limits(scope.limits, limits)
            break
    return find_loop_error(run.branch.trail, limits, run.name, target)
