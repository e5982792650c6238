"""What an operator does to a session: speak for a person, or hand the session on."""

from gravity import events as e
from gravity._engine.admission import drop_work_in_progress
from gravity._engine.agent_run import AgentRun
from gravity._engine.answers import check_human_request
from gravity._engine.closing import close_crashed_run, resolve_request
from gravity._engine.commands import SayCommand, TransferCommand
from gravity._engine.handoff_records import build_handoff_record
from gravity._engine.handoff_step import add_agent_message, complete_turn
from gravity._engine.registry import AgentConfig, AgentRegistry
from gravity._handoffs.values import Exit
from gravity._journal.state import SessionState
from gravity.aliases import Json
from gravity.errors import ConfigError, MessageConflictError, SelfHandoffError, ToolError


def admit_say(run: AgentRun, command: SayCommand) -> None:
    stored_text = run.state.reply_texts.get(command.message_id) if command.message_id is not None else None
    if stored_text == command.text:
        run.execution.is_repeat = True
        return
    if stored_text is not None:
        raise MessageConflictError(f"message_id {command.message_id!r:.100} is stored with other text. Use a new id.")
    check_human_request(run.state, command.request_id)
    if not run.branch.human_request_id:
        raise ConfigError(f"No person holds session {run.state.session_id!r}. Take it over with transfer() first.")
    close_crashed_run(run)
    run.add(e.AgentMessage, content=command.text, by=command.by, message_id=command.message_id)


async def admit_transfer(run: AgentRun, command: TransferCommand) -> None:
    """An operator's handoff begins a turn, so the tracker has nothing to count."""
    branch = run.branch
    sender = branch.active_agent or run.execution.registry.entry
    if command.ticket is not None:
        run.execution.mailbox.consume(command.ticket)
    close_crashed_run(run)
    target = check_transfer_target(run.execution.registry, run.state, command)
    if target:
        await run.execution.load_deps(target, ())
    try:
        record = await build_handoff_record(run, command.handoff, sender)
        changes = _build_state_changes(run, target, record)
    except ToolError as error:
        raise ConfigError(str(error)) from None
    human_request = run.state.open_requests.get(branch.human_request_id or "")
    returns = human_request is not None and bool(branch.return_stack) and record.get("exit") == "PARENT"
    if returns:
        await run.execution.load_deps(
            run.execution.registry.get_config(branch.return_stack[-1].sender), [run.state.turn]
        )
    payload = record.get("payload")
    if not (target or returns):
        run.open()
    if human_request is None:
        drop_work_in_progress(run)
    run.change_state(changes)
    by = command.by
    if target:
        view = record.get("view")
        run.add(e.HandoffStarted, agent=sender, target=target.name, depth=1, payload=payload, view=view, by=by)
    elif returns:
        frame = branch.return_stack[-1]
        run.add(e.HandoffStarted, target=frame.sender, depth=frame.depth, payload=payload, returned=True, by=by)
    if human_request:
        resolve_request(run, human_request, "answered", by)
    if run.is_open:
        add_agent_message(run, payload, by, is_public=True)
        complete_turn(run, payload, keep_requests=True)


def check_transfer_target(registry: AgentRegistry, state: SessionState, command: TransferCommand) -> AgentConfig | None:
    """The member that gets the session; None for `END` and `PARENT`."""
    check_human_request(state, command.request_id)
    handoff = command.handoff
    branch = state.root
    target = None if isinstance(handoff.target, Exit) else registry.get_config(handoff.target)
    if handoff.returns:
        raise ConfigError("An operator's handoff has no call to return to. Leave out returns=True.")
    if target and target.name == branch.active_agent and (branch.human_request_id or not target.is_human):
        raise SelfHandoffError(f"{target.name!r} holds session {state.session_id!r} already.", [target.name] * 2)
    return target


def _build_state_changes(run: AgentRun, target: AgentConfig | None, record: e.HandoffRecord) -> dict[str, Json]:
    given = run.execution.options.state
    changes = run.build_initial_state(given, target) if given else {}
    if "update" in record:
        changes |= run.get_state_rules(run.config).reduce(run.branch.values | changes, record["update"])
    return changes
