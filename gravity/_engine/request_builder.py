"""An agent's request to its model, as its functions of `ctx` and its window decide it."""

from dataclasses import dataclass

import anyio.lowlevel

from gravity._engine.agent_run import AgentRun
from gravity._engine.filters import run_window
from gravity._engine.hooks import call_hook
from gravity._engine.registry import ToolSet
from gravity._handoffs.transfer import Transfer
from gravity._journal.calls import EntryKey, ToolCallState
from gravity._journal.entries import Entry
from gravity._journal.render import RenderOptions, cache_next_entries, render_entries, render_history
from gravity._journal.windows import insert_notes, list_questions, trim_entries
from gravity.errors import ConfigError
from gravity.models._resolve import resolve_model
from gravity.models.base import Model, ModelRequest

_ENTRIES_PER_SLICE = 2000
"""A longer history is first rendered in slices, between which other tasks run."""


@dataclass(slots=True)
class RequestPlan:
    """All that a request is made of. `window` is None where the agent is shown its whole history."""

    model: Model
    instructions: str
    tools: ToolSet
    window: list[Entry] | None = None
    trimmed_before: EntryKey | None = None


async def plan_request(run: AgentRun, may_call_model: bool = True) -> RequestPlan:
    config = run.config
    model = config.model
    is_static = not (config.tools.conditional or config.window)
    if is_static and isinstance(model, Model) and isinstance(config.instructions, str):
        plan = RequestPlan(model, config.instructions, config.tools)
    else:
        await run.recorder.flush()
        plan = await _call_request_hooks(run)
    if config.window:
        plan.window = await run_window(run, config.window, may_call_model)
    history = run.branch.log.get_history(run.name)
    if history.trimmed_before:
        plan.trimmed_before = history.trimmed_before
        entries = history.entries if plan.window is None else plan.window
        plan.window = trim_entries(entries, history.trimmed_before, list_required_keys(run))
    if plan.window is None and len(history.entries) > _ENTRIES_PER_SLICE:
        while cache_next_entries(history, _build_render_options(run, plan), _ENTRIES_PER_SLICE):
            await anyio.lowlevel.checkpoint()
    return plan


async def _call_request_hooks(run: AgentRun) -> RequestPlan:
    config = run.config
    ctx = run.build_context(is_writable=False)
    model = config.model
    if not isinstance(model, Model):
        assert model is not None
        model = resolve_model(await call_hook(model, ctx))
    instructions = config.instructions
    if callable(instructions):
        instructions = await call_hook(instructions, ctx) or ""
    if not isinstance(instructions, str):
        raise ConfigError(f"The instructions of {run.name!r} must be text, not {type(instructions).__name__}.")
    hidden_names = set()
    for tool in config.tools.conditional:
        is_offered = await call_hook(tool.when, ctx) if callable(tool.when) else tool.when
        if not is_offered:
            hidden_names.add(tool.name)
    tools = config.tools
    if hidden_names:
        tools = ToolSet({name: tool for name, tool in tools.by_name.items() if name not in hidden_names})
    return RequestPlan(model, instructions, tools)


def list_required_keys(run: AgentRun) -> set[EntryKey]:
    """The entries that stay in a trimmed view: the messages to answer, and the agent's brief."""
    state = run.state
    history = run.branch.log.get_history(run.name)
    return {entry.key for entry in (*list_questions(state, history), history.brief) if entry}


def _build_render_options(run: AgentRun, plan: RequestPlan) -> RenderOptions:
    return RenderOptions(
        run.name,
        bool(plan.tools.specs),
        bool(plan.instructions) and not plan.instructions.isspace(),
        run.state.turn.limits.max_result,
        plan.tools.has_action_tools,
    )


def _list_rewind_notes(run: AgentRun) -> list[Entry]:
    """The agent's notes on its withdrawn calls, without the declared handoffs that ran no code."""

    def has_run_code(call: ToolCallState) -> bool:
        tool = run.config.tools.by_name.get(call.tool)
        is_declared = isinstance(tool, Transfer) and tool.declared is not None
        return call.has_callback_started or not is_declared

    notes = []
    for note in run.state.rewind_notes.get(run.name, ()):
        if calls := [call for call in note.calls if has_run_code(call)]:
            notes.append(Entry(note.key, note.role, note.agent, note.content, calls))
    return notes


def build_request(run: AgentRun, plan: RequestPlan) -> ModelRequest:
    options = _build_render_options(run, plan)
    history = run.branch.log.get_history(run.name)
    notes = _list_rewind_notes(run) if run.state.rewind_notes else None
    if plan.window is not None:
        entries = insert_notes(plan.window, notes, plan.trimmed_before) if notes else plan.window
        view = render_entries(entries, options._replace(turn_seq=run.state.turn.start_seq), plan.instructions)
    elif notes:
        view = render_entries(insert_notes(history.entries, notes, None), options, plan.instructions)
    else:
        view = render_history(history, options, plan.instructions)
    has_results = bool(run.branch.reply) or run.state.is_reply_owed
    return ModelRequest(
        run.name,
        view.messages,
        plan.tools.specs.copy(),
        view.native,
        output_schema=run.config.output.schema if run.config.output else None,
        is_first_call=not (run.replies or run.invalid_reply_count or has_results),
        session_id=run.state.session_id,
    )
