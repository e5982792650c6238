"""The step that joins branches back into their sender's branch."""

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity.errors import ToolError


def join_branches(run: AgentRun) -> None:
    """Apply the branches' state updates in the order of the handoffs, and give the sender their answers."""
    refused_updates: dict[str, str] = {}
    for child in run.branch.list_children():
        errors = []
        for agent, updates in child.pending_updates:
            try:
                run.update_state(*updates, agent=agent)
            except ToolError as error:
                errors.append(f"In the work of {agent!r}: {error}")
        if errors:
            refused_updates[child.id or ""] = " ".join(errors)
    run.add(e.ParallelJoined, refused_updates=refused_updates or None)


def join_unfinished_branches(run: AgentRun) -> None:
    """As the turn ends, keep the updates and answers that its branches have. Their calls are closed already."""
    for child in run.branch.list_children():
        join_unfinished_branches(run.for_branch(child))
    for call_id in sorted(run.branch.calls_with_updates):
        run.apply_call_updates(run.branch.calls_with_updates[call_id])
    if run.branch.groups:
        join_branches(run)
