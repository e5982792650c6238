"""Handlers for input from the application: signals and scheduled prompts."""

from gravity import events as e
from gravity._journal import prompts
from gravity._journal.entries import Entry
from gravity._journal.reducer.operations import activate_agent, begin_turn, mark_submitted, unwind_branch
from gravity._journal.state import BranchState, EarlySignal, ScheduledPrompt, SessionState
from gravity._validation.json_data import copy_json


def apply_signal_received(state: SessionState, branch: BranchState, event: e.SignalReceived) -> None:
    state.early_signals[state.length] = EarlySignal(event.signal, copy_json(event.data))
    if event.message_id is not None:
        state.signal_ids.add(event.message_id)


def apply_signal_consumed(state: SessionState, branch: BranchState, event: e.SignalConsumed) -> None:
    del state.early_signals[event.signal_seq]


def apply_prompt_scheduled(state: SessionState, branch: BranchState, event: e.PromptScheduled) -> None:
    branch.active_agent = branch.active_agent or event.agent  # so that the workers of its team find a new session
    state.scheduled_prompts[state.length] = ScheduledPrompt(event.text, event.due_at, event.cancel_on_message)


def cancel_prompts_on_message(state: SessionState) -> None:
    state.scheduled_prompts = {seq: each for seq, each in state.scheduled_prompts.items() if not each.cancel_on_message}


def apply_prompt_fired(state: SessionState, branch: BranchState, event: e.PromptFired) -> None:
    del state.scheduled_prompts[event.prompt_seq]
    if not branch.human_request_id:
        unwind_branch(state, branch)
        begin_turn(state, branch, event.agent, state.turn.limits)
        activate_agent(state, branch, event.agent)
        mark_submitted(branch)
    entry = Entry((state.length, 0), "outcome", None, prompts.format_scheduled_prompt(event.text), is_public=False)
    branch.log.append(entry, branch.active_agent)
    state.is_reply_owed = True
