"""What to do when a provider refuses a whole request, for its size or its content.

One bad item must not end a session. A smaller request is tried first, and what it leaves out is stored only if it
succeeds. Otherwise the item at fault is withdrawn.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gravity import events as e
from gravity._engine.agent_run import AgentRun
from gravity._engine.closing import withdraw_message
from gravity._engine.request_builder import RequestPlan, list_required_keys
from gravity._journal import prompts
from gravity._journal.calls import EntryKey
from gravity._journal.entries import ASIDE_ROLES, BriefEntry, Entry
from gravity._journal.windows import list_questions, measure_entry, trim_entries
from gravity.errors import ContentFilterError, ContextOverflowError

type RequestRefusal = ContextOverflowError | ContentFilterError

_MAX_PROBES = 16
"""The requests that may go into finding which of several messages a content filter refuses."""


class SmallerView(NamedTuple):
    """The entries of a request to try, which lacks those before `trimmed_before`, or the messages `omitted_seqs`."""

    entries: list[Entry]
    trimmed_before: EntryKey | None = None
    omitted_seqs: Sequence[int] = ()


def iter_smaller_views(run: AgentRun, plan: RequestPlan, error: RequestRefusal) -> Iterator[SmallerView]:
    entries = list(run.branch.log.get_history(run.name).entries if plan.window is None else plan.window)
    if isinstance(error, ContextOverflowError):
        yield from _iter_trimmed_views(run, entries)
        return
    seqs = list(run.state.unanswered_messages)
    omissions = [[seq] for seq in seqs] if len(seqs) > 1 or run.state.is_reply_owed else []
    if len(seqs) > 2:
        omissions += [[other for other in seqs if other != kept] for kept in reversed(seqs)]
    for omitted in omissions[:_MAX_PROBES]:
        yield SmallerView([entry for entry in entries if not entry.key or entry.key[0] not in omitted], None, omitted)
    failure = run.branch.last_failure
    if failure and failure.type == type(error).__name__:  # a second refusal in a row: the cause may be an old entry
        yield from list(_iter_trimmed_views(run, entries))[-1:]


def _iter_trimmed_views(run: AgentRun, entries: list[Entry]) -> Iterator[SmallerView]:
    """Views without the oldest exchanges, each half the size of the one before, down to the latest exchange."""
    required_keys = list_required_keys(run)
    max_result = run.state.turn.limits.max_result
    entries = [entry for entry in entries if entry.key]  # without the marker of an earlier trim
    sizes = [measure_entry(entry, max_result) for entry in entries]
    last_index = _find_latest_exchange(entries)
    size = sum(sizes)
    target_size = size // 2
    has_dropped = False
    for index in range(last_index):
        if entries[index].key not in required_keys:
            size -= sizes[index]
            has_dropped = True
        if has_dropped and (size <= target_size or index + 1 == last_index):
            before = entries[index + 1].key
            yield SmallerView(trim_entries(entries, before, required_keys), trimmed_before=before)
            target_size = size // 2
            has_dropped = False


def _find_latest_exchange(entries: list[Entry]) -> int:
    return next((index for index in reversed(range(len(entries))) if entries[index].role not in ASIDE_ROLES), 0)


def withdraw_cause(run: AgentRun, error: RequestRefusal) -> bool:
    """Withdraw the item that every smaller request still held. Returns whether the turn goes on without it."""
    state = run.state
    history = run.branch.log.get_history(run.name)
    if not history.entries:
        return False
    is_overflow = isinstance(error, ContextOverflowError)
    measure = functools.partial(measure_entry, max_result=state.turn.limits.max_result)
    latest = history.entries[_find_latest_exchange(history.entries)]
    suspects = list_questions(state, history)
    new_questions = [entry for entry in suspects if entry.key[0] in state.unanswered_messages]
    has_new_results = bool(latest.calls) and (latest.agent == run.name or latest.role == "outcome")
    if has_new_results and not (is_overflow and any(measure(entry) > measure(latest) for entry in new_questions)):
        text = prompts.RESULT_TOO_LARGE if is_overflow else prompts.RESULT_FILTERED
        return _replace_largest_result(run, latest, text)
    suspects = new_questions or suspects
    if history.entries[-1] is history.brief and (is_overflow or not suspects):
        suspects.append(history.entries[-1])
    if not suspects:
        return False
    if is_overflow:
        suspects = [max(suspects, key=measure)]
    continues = [withdraw_message(run, entry.key[0], error) for entry in suspects][-1]
    if not continues:
        is_brief = isinstance(suspects[-1], BriefEntry)
        run.execution.mark_ends_turn(error, back_to=run.branch.sender if is_brief else None)
    return continues


def _replace_largest_result(run: AgentRun, entry: Entry, text: str) -> bool:
    """Returns False if every result of `entry` was replaced already."""
    sizes = {
        index: len(call.result or "") + len(str(call.attachments))
        for index, call in enumerate(entry.calls)
        if call.result != text
    }
    if sizes:
        run.add(e.InputRefused, message=entry.key[0], results=text, call_index=max(sizes, key=sizes.__getitem__))
    return bool(sizes)
