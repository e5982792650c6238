"""Handlers for parallel handoffs: branches start from their sender's branch, and are joined back into it."""

from gravity import events as e
from gravity._journal import prompts
from gravity._journal.entries import CallReference, Entry, PendingHandoff
from gravity._journal.reducer.operations import detach_calls, set_call_result
from gravity._journal.state import BranchGroup, BranchResult, BranchState, SessionState
from gravity._validation.json_data import dump_json
from gravity.aliases import Json


def apply_parallel_started(state: SessionState, branch: BranchState, event: e.ParallelStarted) -> None:
    call = state.open_calls[event.call_id] if event.call_id else None
    if call:
        call.move_to("delegated")
    branch.groups = [*branch.groups, BranchGroup(call, event.returns_list, event.max_concurrency, [])]


def open_branch(
    state: SessionState, parent: BranchState, event: e.HandoffStarted, payload: Json, filtered: list[Entry] | None
) -> None:
    """The new branch sees what its sender sees, narrowed by its filter, and nothing of its siblings."""
    assert event.target_branch is not None
    group = parent.groups[-1]
    branch = BranchState(event.target_branch, parent.values)
    branch.origin = parent.origin or _get_origin(state, parent, group)
    branch.parent = parent
    branch.lineage = parent.lineage | {branch.id}
    branch.parent_agent = event.agent
    branch.parent_depth = parent.trail.depth
    branch.active_agent = event.target
    branch.pending_handoff = PendingHandoff(event.agent, payload, True, False, ())
    trail = branch.trail
    trail.path = [*parent.trail.path, event.target]
    trail.inherited_length = len(parent.trail.path)
    trail.visits = [*(parent.trail.visits[:-1] if event.routed else parent.trail.visits), event.target]
    trail.depth = event.depth
    trail.router_inputs[event.target] = payload
    history = branch.log.get_history(event.target)
    history.merge(parent.log.get_history(event.agent).entries if filtered is None else filtered)
    history.payload = payload
    group.branches.append(branch)
    parent.unfinished_children[branch.id] = branch
    state.branches[event.target_branch] = branch
    state.turn.branch_count += 1


def _get_origin(state: SessionState, root: BranchState, group: BranchGroup) -> CallReference:
    """The root branch's request for the work."""
    call = root.return_stack[0].call if root.return_stack else group.call
    return CallReference(call.reply_key, call) if call else CallReference((state.input_seq or 0, 0), None)


def finish_branch(state: SessionState, branch: BranchState, event: e.HandoffStarted, payload: Json) -> None:
    if event.call_id:
        set_call_result(state, branch, event, state.open_calls[event.call_id], prompts.describe_handoff(event.target))
    branch.result = BranchResult(event.agent, payload, event.text)
    assert branch.parent is not None
    del branch.parent.unfinished_children[branch.id]
    branch.answer = None
    branch.reply = ()


def apply_parallel_joined(state: SessionState, branch: BranchState, event: e.ParallelJoined) -> None:
    assert branch.groups
    sender = branch.active_agent
    refused_updates = event.refused_updates or {}
    children = {child.id: child for child in branch.list_children()}
    if branch.unfinished_children:
        detach_calls(state, branch.unfinished_children)
        branch.unfinished_children.clear()
    for unknown in state.unknown_calls.values():
        if unknown.call.branch_id in children:  # from now on, the sender and its later branches could repeat it
            unknown.call.branch_id = branch.id
    for group in branch.groups:
        errors = [refused_updates[child.id] for child in group.branches if child.id and child.id in refused_updates]
        _deliver_results(state, branch, event, group, " ".join(errors))
        for child in group.branches:
            branch.trail.path += child.trail.path[child.trail.inherited_length :]
            del state.branches[child.id or ""]
    branch.groups = ()
    branch.trail.path.append(sender)
    branch.trail.returned_to = sender


def _deliver_results(
    state: SessionState, branch: BranchState, event: e.ParallelJoined, group: BranchGroup, update_error: str
) -> None:
    call = group.call
    if call is None:  # a router, whose function is entered again
        state.turn.step_count += 1
        branch.trail.router_inputs[branch.active_agent] = list(map(_get_answer, group.branches))
        branch.trail.update_error = update_error or None
        return
    if group.returns_list:
        call.is_transfer = False  # its result is shown like that of any tool
        result = dump_json(list(map(_get_answer, group.branches)))
    elif returned := group.branches[0].result:
        call.answered_by = returned.agent
        result = prompts.format_returned_value(returned.text, returned.payload)
    else:
        result = _get_answer(group.branches[0])
    call.update_error = f"{call.update_error} {update_error}".strip()
    set_call_result(state, branch, event, call, result)


def _get_answer(branch: BranchState) -> Json:
    if branch.result is None:
        return prompts.describe_abandoned_handoff(branch.trail.path[branch.trail.inherited_length], prompts.MOVED_ON)
    if branch.result.text:
        return prompts.format_returned_value(branch.result.text, branch.result.payload)
    return branch.result.payload
