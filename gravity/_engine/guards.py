"""Guards, which may refuse a run, and answer guards, which may refuse its answer. Both fail closed."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.closing import cancel_call, withdraw_message
from gravity._engine.hooks import call_hook
from gravity._journal.scheduler import list_runnable_detached
from gravity._validation.content import get_text
from gravity.aliases import Json
from gravity.context import Context
from gravity.errors import ConfigError, GuardError

logger = logging.getLogger("gravity")


async def _call_guards(run: AgentRun, guards: Sequence[Callable[..., Any]], ctx: Context, *args: object) -> None:
    for guard in guards:
        verdict = await call_hook(guard, ctx, *args)
        if verdict is None or verdict is True:
            continue
        name = getattr(guard, "__name__", type(guard).__name__)
        if verdict is False:
            raise GuardError(f"Guard {name} of {run.name!r} refused the {'answer' if args else 'input'}.")
        raise ConfigError(
            f"Guard {name} of {run.name!r} returned a {type(verdict).__name__}. "
            "Return True or None to pass, and return False or raise GuardError to refuse."
        )


async def check_input(run: AgentRun, text: str, changes: Mapping[str, Json] | None = None) -> list[dict[str, Json]]:
    """Run the agent's guards on `text`, as if the state had `changes`. Returns their state updates."""
    ctx = run.build_context(input=text, changes=changes)
    await _call_guards(run, run.config.guards, ctx)
    return ctx.updates


async def _check_and_update(run: AgentRun, text: str) -> None:
    run.update_state(*await check_input(run, text))


async def run_guard_step(run: AgentRun) -> None:
    """Check the input of a run. A refused message costs only that message: other work of the turn goes on."""
    state = run.state
    await run.recorder.flush()
    is_active = run.name == run.branch.active_agent
    failing_seqs = await _check_earlier_messages(run) if is_active else {}
    approved = [detached for detached in list_runnable_detached(state) if detached.call.agent == run.name]
    has_new_message = is_active and state.input_seq in state.unanswered_messages
    is_input_unread = has_new_message or (is_active and not approved and not _has_replied(run))
    try:
        for text in _list_imported_questions(run) if is_input_unread else ():
            await _check_and_update(run, text)
        await _check_and_update(run, approved[0].input if approved and not has_new_message else state.input)
    except GuardError as error:
        if is_active and _withdraw_refused_input(run, error):
            return
        for detached in approved:
            cancel_call(run, detached.call)
        raise
    for seq, failure in failing_seqs.items():  # the guards work, so it is this message that breaks them
        withdraw_message(run, seq, failure)
    run.mark_guards_passed()


async def _check_earlier_messages(run: AgentRun) -> dict[int, Exception]:
    """Check the turn's other messages that are new to the agent. Returns those on which a guard itself failed."""
    failures = {}
    messages = run.state.unanswered_messages
    if len(run.state.turn.messages) > 1 and not _has_replied(run):
        messages = run.state.turn.messages | messages
    for seq, text in list(messages.items()):
        if seq == run.state.input_seq:
            continue
        try:
            await _check_and_update(run, text)
        except GuardError as error:
            withdraw_message(run, seq, error)
        except Exception as error:
            logger.exception("A guard of %r raised on an earlier message", run.name)
            failures[seq] = error
    return failures


def _list_imported_questions(run: AgentRun) -> list[str]:
    """If the latest input was a list, its user messages between the last reply and the last message."""
    texts = []
    for entry in reversed(run.branch.log.entries):
        if entry.key[0] > (run.state.input_seq or 0):
            continue
        if entry.role != "user" or entry.key[0] != run.state.input_seq:
            break
        texts.append(get_text(entry.content))
    return texts[:0:-1]


def _has_replied(run: AgentRun) -> bool:
    return any(charge.agent == run.name for charge in run.state.turn.charges)


def _withdraw_refused_input(run: AgentRun, error: GuardError) -> bool:
    """Withdraw what is new to the agent: the message, or else its brief. Returns whether the turn goes on."""
    state = run.state
    seq = state.input_seq
    is_message_new = seq in state.unanswered_messages or (seq == state.turn.message_seq and not _has_replied(run))
    entries = run.branch.log.entries
    if seq and is_message_new:
        if withdraw_message(run, seq, error):
            return True
    elif entries and entries[-1].role == "brief":
        run.add(e.InputRefused, message=entries[-1].key[0])
    run.execution.mark_ends_turn(error, back_to=run.branch.sender)
    return False


async def check_answer(run: AgentRun, output: object) -> None:
    ctx = run.build_context()
    try:
        await _call_guards(run, run.config.answer_guards, ctx, output)
    except GuardError as error:
        run.execution.mark_ends_turn(error)
        raise
    run.update_state(*ctx.updates)
