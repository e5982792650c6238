"""Reading a session with a team's configuration, without its lease and without changing it."""

from gravity._engine.agent_run import AgentRun
from gravity._engine.answers import find_schema_mismatch
from gravity._engine.commands import Command
from gravity._engine.dispatcher import EventDispatcher
from gravity._engine.execution import Execution
from gravity._engine.handoff_step import complete_handoff
from gravity._engine.mailbox import Mailbox
from gravity._engine.queued_commands import QueuedMessage, decode_command
from gravity._engine.recorder import Recorder
from gravity._engine.registry import AgentRegistry
from gravity._engine.report import TurnReport, build_queued_report, build_report
from gravity._engine.request_builder import build_request, plan_request
from gravity._engine.writer import SessionWriter
from gravity._journal.calls import ToolCallState
from gravity._journal.state import SessionState
from gravity.errors import ConfigError, ToolError
from gravity.models.base import ModelRequest, add_output_prompt
from gravity.stores._arguments import check_page
from gravity.stores._replay import catch_up, load_state, read_encoded_events, read_state
from gravity.stores.base import Session


class _NoLease:
    epoch = 0
    has_commands = False

    def __init__(self, state: SessionState) -> None:
        self.state = state

    async def release(self) -> None:
        pass

    def unlock(self) -> None:
        pass


class _DryRunRecorder(Recorder):
    """Its events reach a private copy of the state, and no store or listener."""

    async def flush(self, verify_lease: bool = False) -> None:
        pass


async def build_current_request(
    registry: AgentRegistry, command: Command, agent: str | None, at: int | None, branch_id: str | None
) -> ModelRequest:
    """The request that `agent`, or the active agent, would get if it ran now."""
    session = command.session
    check_page(at)
    state = await (load_state(session.store, session.id) if at is None else _load_past_state(session, at))
    branch = state.root if branch_id is None else state.branches.get(branch_id)
    if branch is None:
        raise ConfigError(f"Session {session.id!r} has no open branch {branch_id!r:.100} at that event.")
    config = registry.get_config(agent or branch.active_agent or registry.entry)
    if config.is_human or config.router:
        raise ConfigError(f"{config.name!r} has no model, so it is shown nothing.")
    if branch_id is None and config.name != branch.active_agent:  # it may work in branches, and the first is shown
        unfinished = (child for child in state.branches.values() if not child.result)
        branch = next((child for child in unfinished if child.active_agent == config.name), branch)
    writer = SessionWriter(session.store, _NoLease(state), 0.0)
    recorder = _DryRunRecorder(writer, EventDispatcher(registry, None, None))
    run = AgentRun(Execution(registry, command, recorder, Mailbox(session, writer, has_commands=False)), branch, config)
    if branch.pending_handoff and config.name == branch.active_agent:
        complete_handoff(run)
    branch.log.catch_up(config.name)
    await run.load_deps()
    run.change_state(run.build_initial_state(None))
    plan = await plan_request(run, may_call_model=False)
    request = build_request(run, plan)
    return request if plan.model.enforces_output else add_output_prompt(request)


def find_resume_errors(registry: AgentRegistry, state: SessionState) -> list[str]:
    """Why this team could not continue the session from where it stopped."""
    branch = state.root
    calls = list(state.open_calls.values())
    names = [call.agent for call in calls] + state.list_waiting_senders()
    names += [child.active_agent for child in state.branches.values() if not child.result]
    names += [call.handoff["target"] for call in calls if call.handoff and "target" in call.handoff]
    needs_active_agent = state.turn.status in ("open", "escalated") or registry.is_sticky
    if branch.active_agent and needs_active_agent:
        names.insert(0, branch.active_agent)
    missing_names = [name for name in dict.fromkeys(names) if name not in registry.configs]
    errors = [str(registry.build_unknown_agent_error(name)) for name in missing_names]
    errors += filter(None, (_find_call_error(registry, state, call) for call in calls))
    config = registry.configs.get(branch.active_agent)
    if config and config.rules.model:
        try:
            config.rules.reduce(branch.values, {}, assign=True)
        except ToolError as error:
            errors.append(f"The stored state does not fit {config.rules.model.__name__}. {error}")
    return errors


def _find_call_error(registry: AgentRegistry, state: SessionState, call: ToolCallState) -> str | None:
    config = registry.configs.get(call.agent)
    if config is None:
        return None
    request = state.requests[call.request_id].request if call.request_id else None
    if request and request.kind == "approval" and not call.handoff:
        mismatch = find_schema_mismatch(config, request)
        return mismatch and f"Request {request.id}: {mismatch}"
    if call.stage == "new" and not call.error and call.tool not in config.tools.by_name:
        return f"{config.name!r} has no tool {call.tool!r} any more, and a call to it has not run yet."
    return None


async def read_report(registry: AgentRegistry, session: Session, message_id: str | None, at: int | None) -> TurnReport:
    """The report on the turn of `message_id`, or on the current turn, as of the event whose `seq` is `at`."""
    check_page(at)
    # The mailbox is read first, since a message moves from there to the journal.
    is_queued = message_id is not None and at is None and await _is_message_queued(session, message_id)

    def build_if_current(state: SessionState) -> TurnReport | None:
        if at is not None and at < state.length:
            return None
        if is_queued and message_id not in state.messages_by_id:
            return build_queued_report(state)
        return build_report(registry, state, state.find_turn(message_id))

    if report := await read_state(session.store, session.id, build_if_current):
        return report
    past = await _load_past_state(session, at)
    return build_report(registry, past, past.find_turn(message_id))


async def _load_past_state(session: Session, length: int | None) -> SessionState:
    records = await read_encoded_events(session.store, session.id, 0, length)
    return await catch_up(session.store, SessionState(session.id), records)


async def _is_message_queued(session: Session, message_id: str) -> bool:
    stored_commands = await session.store.read_commands(session.id) if session.store.has_mailbox else []
    commands = [decode_command(stored, session.id) for stored in stored_commands]
    return any(isinstance(command, QueuedMessage) and command.message_id == message_id for command in commands)
