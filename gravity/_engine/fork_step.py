"""The step that opens the branches of a parallel handoff."""

from collections.abc import Mapping, Sequence

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._handoffs.values import MAX_BRANCHES
from gravity._journal.calls import ToolCallState
from gravity._validation.json_data import copy_json
from gravity.aliases import Json
from gravity.errors import LimitError


def list_targets(record: e.HandoffRecord) -> list[e.HandoffRecord]:
    """The handoffs of a `Parallel`, or else `record` itself."""
    return record.get("branches", [record])


def list_updates(record: e.HandoffRecord) -> list[dict[str, Json]]:
    """The `update` of one handoff, if it has one."""
    return [record["update"]] if "update" in record else []


def check_updates(run: AgentRun, record: e.HandoffRecord, callback_updates: Sequence[Mapping[str, Json]] = ()) -> None:
    """Raise `ToolError` unless the updates of each handoff in `record` fit the sender's state."""
    for target in list_targets(record):
        run.reduce_updates(*list_updates(target), *callback_updates)


def check_branch_limits(run: AgentRun, record: e.HandoffRecord) -> None:
    """End the turn before a fan-out that could not finish, so that none of it is paid for."""
    turn = run.state.turn
    records = [record]
    if not run.branch.groups:  # the first handoff of a reply is checked together with those that follow it
        handoffs = [call.handoff for call in run.branch.reply if call.stage == "handoff_pending"]
        records += [other for other in handoffs if other and other is not record and "parallel" in other]
    targets = [target for each in records for target in list_targets(each)]
    if turn.branch_count + len(targets) > MAX_BRANCHES:
        message = f"The turn would have more than {MAX_BRANCHES:,} branches, and was ended. Split the work into turns."
        raise run.execution.mark_ends_turn(LimitError(message))
    configs = [run.execution.registry.configs.get(target["target"]) for target in targets]
    call_count = sum(config is not None and config.model is not None for config in configs)
    # The sender goes on after the join. A router's return counts as a step, and must leave room for another.
    needed = turn.step_count + run.execution.model_calls_in_flight + call_count + (2 if run.config.router else 1)
    if call_count and needed > turn.limits.max_turns:
        raise run.execution.mark_ends_turn(
            LimitError(
                f"The turn was ended, because {len(targets):,} more branches do not fit its limit of "
                f"{turn.limits.max_turns:,} model calls. Set Limits(max_turns={needed}) or more: that allows one call "
                "in each branch, and a branch that uses tools makes several."
            )
        )


def open_branches(
    run: AgentRun, record: e.HandoffRecord, call: ToolCallState | None, callback_updates: Sequence[Mapping[str, Json]]
) -> None:
    """The updates of a handoff and of its `on_handoff` belong to its branch. The caller has checked that they fit."""
    call_id = call.id if call else None
    started = run.add(
        e.ParallelStarted,
        call_id=call_id,
        returns_list="branches" in record,
        max_concurrency=record.get("max_concurrency", 1),
    )
    for index, target in enumerate(list_targets(record)):
        run.add(
            e.HandoffStarted,
            target=target["target"],
            target_branch=f"{started.seq}.{index}",
            depth=run.branch.trail.depth + 1,
            payload=copy_json(target.get("payload")),
            call_id=call_id,
            returns=True,
            routed=run.config.router is not None,
            view=None if call else target.get("view"),
        )
        if updates := [*list_updates(target), *callback_updates]:
            AgentRun(run.execution, run.branch.groups[-1].branches[-1], run.config).update_state(*updates)
